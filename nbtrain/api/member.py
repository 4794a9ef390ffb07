"""One member of a sweep: made when its turn comes, and let go when it has ended."""

from __future__ import annotations

import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrain.api.trainer import Trainer
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.interrupts import interruptible
from nbtrain.fit.commands import Stop
from nbtrain.fit.schedule import ChunkSizer, Sizers
from nbtrain.session.last_fit import LastFit
from nbtrain.session.resume import RunSpec, resumable_in
from nbtrain.session.runners.driver import trained
from nbtrain.tracking.format import records
from nbtrain.tracking.format.config import flatten, merged, plain_config
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import ownership
from nbtrain.tracking.write.folder_writer import FolderWriter

TURN_SECONDS = 0.5
_BUDGETS = ("epochs", "max_steps", "steps")


@dataclass(frozen=True)
class Plan:
    """What all members have in common. They even learn their chunks' length together."""

    make: Callable[..., Any]
    options: dict[str, Any]
    name: str
    count: int
    prune: tuple[str, str] | None
    sizers: Sizers = field(default_factory=lambda: Sizers(ChunkSizer))


class Member:
    def __init__(self, plan: Plan, name: str, config: dict[str, Any]) -> None:
        self.name, self.config, self._plan = name, config, plan
        self.settings = plain_config(config)
        self.source: RunSource | None = None  # for reading, once the run exists
        self.trainer: Trainer | None = None
        self.error: BaseException | None = None
        self.has_halted = self.was_stopped = False
        self._fit: Iterator[Any] | None = None

    @property
    def is_training(self) -> bool:
        return self._fit is not None

    @property
    def is_ending(self) -> bool:
        """Only its last save is left."""
        return bool(self.trainer and self.trainer._driver and self.trainer._driver.has_ended)

    def is_its_run(self, run: Manifest) -> bool:
        """By the settings, whose order and spelling may have changed since the run got its name."""
        own, stored = flatten(self.settings), flatten(run.config)
        named = (key for key in stored if re.search(rf"[-,]{re.escape(key)}=", run.base_name))
        return all(stored.get(k, ...) == x for k, x in own.items()) and own.keys() >= set(named)

    def make(self, others: list[Member]) -> None:
        made = interruptible(lambda: self._plan.make(**self.config))
        trainer, own = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
        if not isinstance(trainer, Trainer) or not isinstance(own, Mapping):
            raise TypeError(
                f"make must return a Trainer, or one and a dict for its fit, not {made!r:.80}."
            )
        adapter = trainer._live.adapter
        models = [x.trainer._live.adapter.model for x in others if x.trainer] + [
            trained.get(id(adapter.model))
        ]
        is_shared = not adapter.is_immutable and any(one is adapter.model for one in models)
        if trainer._handle.is_open or is_shared or any(x.trainer is trainer for x in others):
            raise ValueError(
                "make must build a new model and a new Trainer at each call, without resume=, and "
                "must not use its run: the sweep gives it one."
            )
        common = self._plan.options
        if own.keys() & _BUDGETS:
            common = {key: value for key, value in common.items() if key not in _BUDGETS}
        bound = inspect.signature(Trainer.fit).bind(trainer, **(common | dict(own)))
        bound.apply_defaults()
        self.trainer, self._arguments = trainer, LastFit().completed(bound.arguments, trainer._live)
        if self._arguments["max_steps"] is None:  # so that a resume ends at the same step
            self._arguments |= {"max_steps": self._arguments["steps"], "steps": None}

    def share_of_memory(self) -> float:
        """Of the room on a device, what it takes while it waits for its turn."""
        assert self.trainer is not None
        live, data = self.trainer._live, self._arguments["data"]
        size = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x in live.value.graph.structs
        )
        if isinstance(data, Arrays):  # a feed deals small ones, and one of its own is not shared
            is_own = data is not self._plan.options["data"]
            size += data._contents.whole.batch_bytes * is_own + min(
                data._contents.whole.batch_bytes * 16, 2**26
            )
        return float(size / live.mesh.room_for_data())

    def begin(self, folder: Folder, halt: float | None) -> None:
        """Check its arguments, and have it ready for its turn."""
        trainer, arguments = self.trainer, self._arguments
        assert trainer is not None
        self.has_halted = False
        if not trainer._handle.is_open:
            if self._is_finished():
                return
            config = merged(trainer._handle.spec.config, self.settings)
            spec = RunSpec(folder, self.name, config)
            trainer._join(spec, resumable_in(spec, self.source.folder) if self.source else None)
            trainer._sizers, trainer._journal.share = self._plan.sizers, 1 / self._plan.count
        if halt is not None and arguments["save_every"] is False:
            raise ValueError("prune saves the members that it stops. Leave save_every=False out.")
        extras = {"has_reader": False, "display": "none", "background": False, "turn": TURN_SECONDS}
        self._fit = trainer._start(arguments | extras | {"halt": halt})

    def take_turn(self) -> None:
        trainer = self.trainer
        assert trainer is not None and self._fit is not None
        ended = True
        try:
            ended = next(self._fit, self) is self
        finally:
            self._fit = None if ended else self._fit
            if trainer._handle.is_open and self.source is None:
                self.source = RunSource.open(trainer._handle.open().folder)
        if ended and (driver := trainer._driver) is not None:
            at_the_halt = driver.options.schedule.halts(trainer._live.value.counts)
            self.has_halted = at_the_halt and driver.outcome == "stopped" and not driver.status.stop
            self.was_stopped = driver.stopped_from_outside
            if driver.status.error is not None:
                raise driver.status.error

    def stop(self) -> None:
        if self.trainer is not None and (driver := self.trainer._driver) is not None:
            driver.post(Stop())

    def fail(self, error: Exception, folder: Folder) -> None:
        """Each member has a run, also one that has failed before its first step."""
        self.error, self._fit = error, None
        traceback.clear_frames(error.__traceback__)  # they hold its arrays
        if self.source is None:
            writer = FolderWriter(
                *ownership.new_run(folder, self.name, self.settings, "trainer", [])
            )
            writer.report(error=f"{type(error).__name__}: {error!s:.500}")
            writer.release("failed")
            self.source = RunSource.open(writer.folder)

    def release(self) -> None:
        self.trainer, self._arguments = None, {}

    def score(self) -> float:
        """Lower is better."""
        assert self._plan.prune is not None and self.source is not None
        key, mode = self._plan.prune
        series = RunSource.open(self.source.folder).reader().series(records.SCALAR, key)
        value = np.nan if series is None else float(records.as_floats(series.values[-1:])[0])
        return math.inf if math.isnan(value) else value if mode == "min" else -value

    def _is_finished(self) -> bool:
        """Without a checkpoint, a resume would train it again."""
        if self.source is None or (run := self.source.manifest()).status != "finished":
            return False
        steps, epochs = self._arguments["max_steps"], self._arguments["epochs"]
        return bool(run.step >= steps if steps is not None else run.progress.epoch >= (epochs or 0))
