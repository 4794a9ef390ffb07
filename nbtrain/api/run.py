"""A run as users see it: queries from `tracking`, and displays from `views`."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nbtrain._checks import notice, step_number
from nbtrain.api.config import Config
from nbtrain.tracking.format.config import plain_config
from nbtrain.tracking.manage import tags
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.storage import locations
from nbtrain.tracking.write.values import flat

if TYPE_CHECKING:
    import ipywidgets
    import pandas as pd
    from matplotlib.axes import Axes
    from tensorboardX import SummaryWriter

    from nbtrain.tracking.manage.amending import Amendment
    from nbtrain.tracking.read.reader import Reader
    from nbtrain.tracking.write.writer import Author


class Run:
    """A run's folder, or a folder of TensorBoard files that another tool wrote.

    Every query reads what is on the disk now, so a `Run` follows a run that is still going.
    As a cell's value it shows its dashboard.
    """

    _is_entered = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._source = RunSource.open(locations.at(path))
        self._author: Author | None = None

    @classmethod
    def _of(cls, source: RunSource, author: Author | None = None) -> Run:
        run = cls.__new__(cls)
        run._source, run._author = source, author
        return run

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def path(self) -> Path | str:
        """The run's folder; a string if it is a URL."""
        return self._source.folder.path()

    @property
    def config(self) -> dict[str, Any]:
        """The settings that you have declared. Assigning to it, or to a key, changes the run."""
        return Config(self._config(), self._config, self._set_config)

    @config.setter
    def config(self, new: Any) -> None:
        self._set_config(plain_config(new))

    @property
    def recipe(self) -> dict[str, Any]:
        """What nbtrain saw of the job, as a flat dict: the optimizer, the model, the data, the
        numbers that the functions read, and a digest of the loss. After a change, the newest."""
        return copy.deepcopy(self._source.manifest(recount=False).recipe)

    @property
    def code(self) -> dict[str, str]:
        """The source of your functions and classes that the step ran, by their qualified names."""
        from nbtrain.tracking.format import recipe, records

        stored = recipe.by_step(self._reader().notes(records.RECIPE))
        return recipe.in_force(stored, math.inf).code.copy()

    @property
    def provenance(self) -> dict[str, Any]:
        """The Python and package versions, the devices, and the git commit, at the run's start."""
        return copy.deepcopy(self._source.known.provenance)

    @property
    def status(self) -> str:
        """One of created, running, finished, stopped, diverged, failed and crashed."""
        return self._source.manifest(recount=False).status

    @property
    def step(self) -> int:
        return self._source.manifest().step

    @property
    def summary(self) -> dict[str, Any]:
        """The last value of each metric. A fork that has moved on has only its own."""
        return dict(self._source.manifest().summary)

    @property
    def parent(self) -> tuple[str, int] | None:
        """For a fork, the name of the run that it came from, and the step."""
        parent = self._source.manifest().parent
        return (parent["name"], parent["step"]) if parent else None

    @property
    def tags(self) -> list[str]:
        """Words to find the run by. Assign a list, or use `+=`, even while a fit runs."""
        return tags.TagList(tags.read(self._source.folder).tags)

    @tags.setter
    def tags(self, new: Iterable[str]) -> None:
        self._source.check_same()
        tags.change(self._source.folder, lambda old: old._replace(tags=tags.checked_tags(new)))

    @property
    def notes(self) -> str:
        """Your own text about the run. It can be set at any time."""
        return tags.read(self._source.folder).notes

    @notes.setter
    def notes(self, new: str) -> None:
        self._source.check_same()
        tags.change(self._source.folder, lambda old: old._replace(notes=new))

    def rename(self, name: str) -> None:
        """Give a run that is not running another name. A local folder is renamed with it."""
        self._amendment().rename(name)

    def delete(self) -> None:
        """Remove a run that is not running, checkpoints included. Files of your own stay."""
        from nbtrain.tracking.manage import deleting

        if left := deleting.delete(self._source):
            notice(f"{self.path} stays, since it holds more than the run: {', '.join(left[:5])}.")

    def history(self, keys: str | Iterable[str] | None = None) -> pd.DataFrame:
        """One row per step and one column per key, with NaN where a key was not recorded."""
        from nbtrain.tracking.read import queries

        return queries.history(self._reader(), key_list(keys))

    def replicas(self, key: str) -> pd.DataFrame:
        """One row per step and one column per replica."""
        from nbtrain.tracking.read import queries

        return queries.replicas(self._reader(), key)

    def tensor(self, key: str, step: int | None = None) -> Any:
        """A stored array, image, histogram, string or table: by default the newest."""
        return self._reader().find_tensor(key, step)

    def tensors(self) -> pd.DataFrame:
        """What `tensor` can read: a row for each key and step, with shape, dtype and kind."""
        from nbtrain.tracking.read import queries

        return queries.tensors(self._reader())

    def changes(self) -> pd.DataFrame:
        """One row for each change in the course of the run, such as those of `Trainer.update`: the
        completed step at which it was made, its name and its new value. For a key of the recipe,
        the value is a pair: the old and the new."""
        from nbtrain.tracking.read import queries

        return queries.changes(self._source.changes())

    def spikes(self, key: str = "loss") -> pd.DataFrame:
        """The steps at which a metric jumps far above its recent values, the largest first: `step`,
        `value`, and the `replica` with the highest. `Trainer.explain` tells why."""
        from nbtrain.tracking.read import queries

        return queries.spikes(self._source.whole_reader(), key)

    def examples(self) -> pd.DataFrame:
        """The rows of the training `Arrays`, the worst first, as `watch="examples"` has seen them:
        `loss` is the mean over a row's `visits`, and `last` that at the newest."""
        from nbtrain.tracking.read import queries, ways

        self._reader()
        own = getattr(self._author, "examples", self._source.examples)()
        trainer = ways.variable(self._source.manifest()) or "trainer"
        line = f'{trainer}.backfill(data, watch="examples")'
        if own is None:
            way = f"To get them by a replay, with its Trainer, run: {line}"
            if self._source.known.source != "trainer":
                way = 'Only a Trainer records them, with watch="examples".'
            raise ValueError(f"{self.name!r} has no losses for its training rows. {way}")
        first, last, count, _ = own["span"].tolist()
        if count < (step := self.step) and self.status != "running":
            notice(
                f"these losses are from {count:,} of the run's {step:,} steps, between {first:,} "
                f"and {last:,}. If the others had the same data, {line} adds them."
            )
        return queries.examples(own)

    def plot(self, key: str) -> Axes:
        """Every step of a metric, as a matplotlib figure. It needs the `plot` extra."""
        from nbtrain.tracking.read import grouped, queries

        queries.check_known(reader := self._reader(), key)
        curve = queries.curve(reader, key)
        return grouped.plot(key, [self._source.manifest()], [curve], None)  # type: ignore[no-any-return]

    def report(self, path: str | os.PathLike[str], code: bool = False) -> Path | str:
        """Write the dashboard as one HTML file that needs no network, and return its path. Only
        with `code` does it hold the run's source."""
        from nbtrain.views.render import report

        return report.write([self._source], path, compare=False, code=code)

    def widget(self) -> ipywidgets.DOMWidget:
        """The live dashboard, for layouts. It follows a run that another process writes."""
        from nbtrain.views.hosts import widget

        return widget.following([self._source], compare=False)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers, arrays, strings, tables, figures and `Image`s, by key. Nested dicts give
        keys such as `train/loss`.

        In a Trainer's run, `step` is by default the trainer's. Under `track` it starts at 1, and
        moves on when a key repeats. In a run that has ended, it is the last step.
        """
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(
                f'log takes a dict, as in run.log({{"loss": 0.3}}), not {values!r:.60}.'
            )
        (self._author or self._amendment()).log(flat(values), step)

    def rewind(self, step: int) -> None:
        """Under `track`, drop the steps after this one, for a loop that goes back to a checkpoint.

        The next `log` without a step is at `step + 1`.
        """
        (self._author or self._amendment()).rewind(step_number(step))

    def summary_writer(self) -> SummaryWriter:
        """A `tensorboardX.SummaryWriter` that writes into this run. Outside of the run's own
        `with`, closing it ends a run that `track` began."""
        from nbtrain.api.summary_writer import SummaryWriter

        author = self._author or self._amendment()
        return SummaryWriter(
            author, self._source.folder, lambda x: None if self._is_entered else author.rest(x)
        )

    def finish(self) -> None:
        """End a run that `track` began, and wait until all of it is written."""
        if self._author is None:
            self._source.check_idle("finished")
        (self._author or self._amendment()).finish("finished")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the run, which another process can then read."""
        return _unpickled, (self._source,)

    def __copy__(self) -> Run:
        return self._of(self._source, self._author)

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        from nbtrain.tracking.write.writer import status_after

        self._is_entered = False
        (self._author or self._amendment()).finish(status_after(kind))

    def __repr__(self) -> str:
        manifest = self._source.manifest()
        state = "gone" if self._source.is_gone else f"{manifest.status} at step {manifest.step}"
        return f"<Run {manifest.name!r}: {state}>"

    def _ipython_display_(self) -> None:
        from nbtrain.views.hosts import notebook

        notebook.show([self._source], compare=False)

    def _display_(self) -> Any:
        from nbtrain.views.hosts import notebook

        return notebook.for_marimo([self._source], compare=False)

    def _config(self) -> dict[str, Any]:
        return copy.deepcopy(self._source.manifest(recount=False).config)

    def _set_config(self, config: dict[str, Any]) -> None:
        (self._author or self._amendment()).set_config(config)

    def _reader(self) -> Reader:
        reader = self._source.reader()
        self._source.check_there()
        return reader

    def _amendment(self) -> Amendment:
        from nbtrain.tracking.manage.amending import Amendment

        return Amendment(self._source)


def _unpickled(source: RunSource) -> Run:
    return Run._of(source)


def key_list(keys: str | Iterable[str] | None) -> list[str] | None:
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)
