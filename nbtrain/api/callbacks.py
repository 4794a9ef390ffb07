"""The callbacks that ship with nbtrain. Any `callback(trainer, event)` works like them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtrain import events
from nbtrain._checks import check_int, notice, one_of, suggest
from nbtrain.checkpoints.goal import Goal
from nbtrain.fit.callbacks import Builtin, Outline
from nbtrain.tracking.format import records

if TYPE_CHECKING:
    from nbtrain.api.trainer import Trainer


class HostCall(Builtin):
    """Calls `fn` on the host once per training step, in order; with `on="eval"`, once per batch.

    `names` picks the arguments from the metrics, the `"each"` tensors and `"step"`: a list passes
    them by position, and a dict of keyword and name passes them by keyword.

    >>> callback = HostCall(lambda step, loss: print(step, loss), ["step", "loss"])
    """

    _only_reads = True

    def __init__(
        self, fn: Callable[..., Any], names: Sequence[str] | Mapping[str, str], on: str = "train"
    ) -> None:
        one_of("on", on, ("train", "eval"))
        names = [names] if isinstance(names, str) else names
        self._fn, self._on = _function("HostCall", fn), on
        self._arguments = (fn, names, on), {}
        self._by_keyword = dict(names) if isinstance(names, Mapping) else {}
        self._by_position = [] if isinstance(names, Mapping) else list(names)
        try:
            signature = inspect.signature(fn)
        except ValueError:  # some built-ins, such as print, have none
            return
        try:
            signature.bind(*self._by_position, **self._by_keyword)
        except TypeError as error:
            raise TypeError(
                f"HostCall would pass {len(names)} arguments, {list(names)}, to a function that "
                f"takes {len(signature.parameters)}, {signature}: {error}. Make them match."
            ) from None

    def __call__(self, trainer: Trainer, event: events.Event) -> None:
        columns: dict[str, Any]
        if isinstance(event, events.Chunk) and self._on == "train":
            count = event.num_steps
            columns = event.metrics | {name: event.tensors[name] for name in event.per_step}
            columns["step"] = range(event.step - count + 1, event.step + 1)
        elif isinstance(event, events.Evaluation) and self._on == "eval":
            count = max(map(len, event.batches.values()), default=0)
            columns = {**event.batches, "step": [event.step] * count}
        else:
            return
        self._require(list(columns))
        for i in range(count):
            keywords = {word: columns[name][i] for word, name in self._by_keyword.items()}
            self._fn(*(columns[name][i] for name in self._by_position), **keywords)

    def _check(self, outline: Outline) -> None:
        if self._on == "eval" and not outline.eval:
            raise ValueError('HostCall with on="eval" needs eval_data.')
        for known in outline.eval.values() if self._on == "eval" else [outline.train]:
            if known is not None:
                self._require([*known, "step"])

    def _wants(self, event: events.Event) -> bool:
        return isinstance(event, events.Chunk if self._on == "train" else events.Evaluation)

    def _require(self, known: list[str]) -> None:
        for name in (*self._by_position, *self._by_keyword.values()):
            if name not in known:
                raise ValueError(
                    f'HostCall asks for {name!r}, which is no metric and no "each" tensor. '
                    + suggest(name, known)
                )


class Every(Builtin):
    """Ends a chunk at each multiple of `n` steps, and calls `fn(trainer)` there.

    A dict that `fn` returns is logged.

    >>> callback = Every(500, lambda trainer: {"note": f"epoch {trainer.epoch}"})
    """

    _only_reads = True

    def __init__(self, n: int, fn: Callable[[Trainer], Any]) -> None:
        self._period = check_int("n", n)
        self._fn, self._arguments = _function("Every", fn), ((n, fn), {})

    def __call__(self, trainer: Trainer, event: events.Event) -> None:
        if self._wants(event) and isinstance(result := self._fn(trainer), Mapping):
            trainer.run.log(result)

    def _wants(self, event: events.Event) -> bool:
        return isinstance(event, events.Chunk) and event.step % self._period == 0


class EarlyStopping(Builtin):
    """Stops the fit after `patience` evaluations in a row that do not improve on the best.

    It starts from the run's history, so the count survives a resume.

    >>> callback = EarlyStopping("eval/accuracy", patience=3, mode="max")
    """

    def __init__(self, key: str, *, patience: int, mode: str = "min") -> None:
        one_of("mode", mode, ("min", "max"))
        self._goal = Goal(key, mode, "EarlyStopping")
        self._patience = check_int("patience", patience)
        self._arguments = (key,), {"patience": patience, "mode": mode}
        self._best: float | None = None
        self._misses = 0

    def __call__(self, trainer: Trainer, event: events.Event) -> None:
        if isinstance(event, events.Start):
            self._recall(trainer)
            if self._misses >= self._patience:
                notice(
                    f"this run has stopped early. To go on, raise patience above {self._misses}."
                )
                trainer.stop()
        elif isinstance(event, events.Evaluation) and event.scheduled:
            value = self._goal.value(event)
            if value is not None and self._observe(value) >= self._patience:
                trainer.stop()

    def _check(self, outline: Outline) -> None:
        self._goal.check(outline.eval, outline.summarized)

    def _wants(self, event: events.Event) -> bool:
        return isinstance(event, events.Start | events.Evaluation)

    def _recall(self, trainer: Trainer) -> None:
        reader = trainer.run._source.reader()
        series = reader.series(records.SCALAR, self._goal.key)
        skipped = reader.notes(records.UNSCHEDULED) | reader.notes(records.ADDED + self._goal.key)
        self._best, self._misses = None, 0
        for step, value in zip(series.steps, series.values, strict=True) if series else ():
            if step not in skipped:
                self._observe(float(value))

    def _observe(self, value: float) -> int:
        better = self._goal.improves(value, self._best)
        self._best, self._misses = (value, 0) if better else (self._best, self._misses + 1)
        return self._misses


def _function(owner: str, fn: Any) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"{owner} needs a function as fn, not {fn!r:.60}.")
    return fn  # type: ignore[no-any-return]
