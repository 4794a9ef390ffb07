"""What `Trainer.examples` does, and what it returns."""

import functools
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from nbtrain._checks import warn
from nbtrain.engine import errors, hosts
from nbtrain.engine.data import sources
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.batches import Columns
from nbtrain.engine.data.position import open_feed
from nbtrain.engine.execute import results
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.models.adapter import Changes, ModelGraph
from nbtrain.engine.row_losses import RowLosses
from nbtrain.engine.step.calling import StepInput
from nbtrain.engine.step.metrics import (
    Mean,
    Measures,
    Rows,
    Tensor,
    Values,
    Weighted,
    array_of,
    reduce,
    row_sums,
)
from nbtrain.engine.step.steps import Step, Steps
from nbtrain.tracking.format import examples
from nbtrain.tracking.format.images import Image
from nbtrain.views.model import row_columns
from nbtrain.views.render import gallery

_PICTURE_BYTES = 64 * 2**20  # of a loader's worst rows. Twice that is held between two siftings
_TEXT_CHARACTERS = 500
_WEIGHT, _OF_THE_BATCH = "\0weight", "\0batch"  # of the loss
_OTHER_MEAN = 0.05

Table = dict[str, np.ndarray]


class Gallery(pd.DataFrame):
    """A DataFrame that shows the `Image`s in it as thumbnails."""

    @property
    def _constructor(self) -> type["Gallery"]:
        return Gallery

    def _repr_html_(self) -> str:
        return gallery.html(self)

    def _display_(self) -> Any:
        """marimo would draw its own table, without the pictures."""
        return sys.modules["marimo"].Html(gallery.html(self))


class RowStep(Step):
    """Evaluates, and gives each row's own value of each metric that has one. The loss comes first.

    Where the function takes the mean itself, a row's values are those of a batch of it alone.
    """

    def __call__(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, Measures]:
        values = self.values(graph, leaves, given)[1]
        if not (loss := next(iter(self.losses(values)), None)):
            raise NoLossError(
                f"examples sorts the rows by their loss, and {self.function.role} returns none."
            )
        found: Measures = OrderedDict()
        mean = reduce(loss, values[loss], rows)  # it raises if the first axis is not the rows
        if isinstance(mean, Mean) and not rows.are_an_axis_of(values[loss]):
            values = self._one_by_one(graph, rows, leaves, given, values)
            found[_OF_THE_BATCH] = Tensor(jnp.full(rows.total, mean.value()), "each")
        for name, value in sorted(values.items(), key=lambda pair: pair[0] != loss):
            is_each = not isinstance(value, Tensor) or (value.reduce, value.x.ndim) == ("each", 1)
            if is_each and rows.are_an_axis_of(array := array_of(value)):
                if isinstance(value, Weighted) or array.ndim > 1:
                    total, weight = row_sums(value, rows)
                    array = total / weight
                    found |= {_WEIGHT: Tensor(weight, "each")} if name == loss else {}
                found[name] = Tensor(array, "each")
        return {}, found

    def _one_by_one(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput, whole: Values
    ) -> Values:
        """The values, with one for each row in the place of each scalar."""
        means = {k: x for k, x in whole.items() if not isinstance(x, Tensor)}
        scalars = [name for name, value in means.items() if not rows.are_an_axis_of(value)]

        def of_a_row(batch: Any) -> dict[str, Any]:
            values = self.values(graph, leaves, given._replace(batch=batch))[1]
            return {name: values[name] for name in scalars}

        apart = jax.tree.map(lambda x: x[:, None] if x.ndim else x, given.batch)
        axes = jax.tree.map(lambda x: 0 if x.ndim else None, given.batch)
        try:
            return whole | jax.vmap(of_a_row, (axes,))(apart)
        except Exception as error:
            error.add_note(
                f"{self.function.role} returns one loss for the whole batch, so examples has "
                "called it with each row alone. Leave its last .mean() out: nbtrain takes the mean."
            )
            raise


class NoLossError(ValueError):
    """The function returns metrics alone."""


def examples_of(executor: Executor, steps: Steps, data: Any, seen: RowLosses | None) -> Gallery:
    """The gallery. `seen` are the losses of the training rows."""
    sources.check(data, "data")
    executor.live.mesh.check_runnable()
    executor.live.pull()
    read = _of_arrays if isinstance(data, Arrays) else _of_a_loader
    run = functools.partial(_pass, executor, steps)
    metrics, columns, pictures, digest = read(executor, run, data)
    weights, together = metrics.pop(_WEIGHT, None), metrics.pop(_OF_THE_BATCH, None)
    losses = metrics.pop(next(iter(metrics))).astype(float)
    if together is not None and abs(losses.mean() - together.mean()) > _OTHER_MEAN * abs(
        together.mean()
    ):
        warn(
            f"The function's loss is {together.mean():.3g} for whole batches, and "
            f"{losses.mean():.3g} for each row alone, which is what this table has. Return one "
            "loss for each row."
        )
    own = [*([pictures] if pictures else []), ("loss", losses)]
    if seen is not None and seen.data == digest:
        own.append(("mean_loss", examples.mean_losses(seen.arrays())))
    own += [(k, x.astype(float) if x.dtype.kind == "V" else x) for k, x in metrics.items()]
    order = examples.worst_first(losses, True if weights is None else weights != 0)
    table = {name: x[order] for name, x in row_columns.joined(*own, *columns).items()}
    return Gallery(table, pd.Index(order, name="row"), copy=False)


def _pass(executor: Executor, steps: Steps, feed: Any) -> Iterator[Table]:
    """The values of the rows, a dispatch at a time. Without a loss, `eval_fn` gives way."""
    step = RowStep(steps.eval.function)
    try:
        executor.programs.trace(step, feed.spec())
    except NoLossError:
        step = RowStep(steps.train.function)
    with errors.arising_in(errors.EVALUATION):
        while (batches := feed.peek(2**31)) is not None:
            each = results.read([executor.run(step, feed, batches, {})]).each
            yield {name: results.join_batches(x) for name, x in each.items()}


def _of_arrays(executor: Executor, run: Any, data: Arrays) -> Any:
    feed = open_feed(data._plain(), executor.live)
    assert feed.arrays is not None
    own = feed.arrays._contents.columns
    columns = dict(zip(own.names, own.arrays, strict=True))
    found = row_columns.pictures(columns)
    pictures = found and (found[0], Image._each(found[1]))
    return _joined(list(run(feed))), row_columns.single(columns), pictures, feed.digest


def _of_a_loader(executor: Executor, run: Any, data: Any) -> Any:
    """It keeps the single values of all rows, and the pictures of the worst."""
    if hosts.several():
        raise RuntimeError("With several processes, examples takes nbtrain.Arrays, and no loader.")
    singles, waiting, worst = list[Table](), deque[Any](), _WorstPictures()

    def batches() -> Iterator[Any]:
        for batch in sources.open_pass(sources.iterable_of(data), 0, 0, None):
            if not (own := Columns.of(batch)).is_empty:
                rows = own.for_the_devices("batch")[1].rows
                pairs = zip(own.names, own.arrays, strict=True)
                columns = {name: x for name, x in pairs if x.shape[:1] == (rows,)}
                single = row_columns.joined(*row_columns.single(columns))
                singles.append(
                    {"": np.zeros(rows, bool)} | {k: _kept(x) for k, x in single.items()}
                )
                worst.name, pictures = row_columns.pictures(columns) or (worst.name, [None] * rows)
                waiting.extend(x if x is None else x.copy() for x in pictures)  # it may be reused
            yield batch

    parts = []
    for part in run(open_feed(batches(), executor.live)):
        losses = next(x for name, x in part.items() if name not in (_WEIGHT, _OF_THE_BATCH))
        worst.add([waiting.popleft() for _ in losses], losses)
        parts.append(part)
    return _joined(parts), list(_joined(singles).items())[1:], worst.column(), None


class _WorstPictures:
    """The pictures of the rows with the highest losses so far."""

    def __init__(self) -> None:
        self.name, self._rows, self._bytes = "", 0, 0
        self._held: list[tuple[float, int, np.ndarray]] = []

    def add(self, pictures: list[Any], losses: np.ndarray) -> None:
        for picture, loss in zip(pictures, losses.astype(float).tolist(), strict=True):
            if picture is not None:
                self._held.append((-np.inf if np.isnan(loss) else -loss, self._rows, picture))
                self._bytes += picture.nbytes
            self._rows += 1
        if self._bytes > 2 * _PICTURE_BYTES:
            self._sift()

    def column(self) -> tuple[str, np.ndarray] | None:
        self._sift()
        found = np.full(self._rows, None)
        found[[row for _, row, _ in self._held]] = Image._each([x for *_, x in self._held])
        return (self.name, found) if self._held else None

    def _sift(self) -> None:
        self._held.sort(key=lambda one: one[:2])
        while self._bytes > _PICTURE_BYTES and self._held[1:]:
            self._bytes -= self._held.pop()[2].nbytes


def _joined(parts: list[Table]) -> Table:
    """The columns that all parts have."""
    names = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _kept(values: np.ndarray) -> np.ndarray:
    """A copy of a batch's column, with the beginnings of its texts."""
    if values.dtype.kind not in "OUST":
        return values.copy()
    cut = (x[:_TEXT_CHARACTERS] if isinstance(x, str | bytes) else x for x in values.tolist())
    return np.fromiter(cut, object, len(values))
