"""When to save and what to keep: joins the engine's checkpoints to the run's shelf."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain._callbacks import Goal
from nbtrain._checks import warn
from nbtrain.engine import hosts
from nbtrain.engine.checkpoints import Checkpoints
from nbtrain.engine.core import Engine
from nbtrain.tracking.folder import Folder
from nbtrain.tracking.shelf import Shelf
from nbtrain.tracking.writer import Writer

_THREAD = "nbtrain-save"
PERIOD = 600.0


@dataclass(frozen=True)
class Policy:
    """`by_clock` and `at_end` are off with save_every=False. The plan has the period in steps."""

    by_clock: bool = False
    at_end: bool = False
    keep: int | None = None
    best: Goal | None = None


@dataclass
class _Best:
    """The best evaluation, as a checkpoint's note holds it: key, mode, step and value."""

    seen: dict[str, Any] | None = None
    on_shelf: dict[str, Any] | None = None  # what counts again if a save fails
    is_due: bool = False

    def observe(self, goal: Goal, event: events.Evaluation) -> None:
        value = goal.value(event)
        before = None if self.seen is None else float(self.seen["value"])
        if value is not None and goal.improves(value, before):
            self.seen = {"key": goal.key, "mode": goal.mode, "step": event.step}
            self.seen["value"], self.is_due = repr(value), True


class Saver:
    """All processes write a checkpoint's arrays. The one with the writer then commits it."""

    def __init__(self, engine: Engine, folder: Folder) -> None:
        self.shelf = Shelf(folder)
        self.writer: Writer | None = None
        self._engine = engine
        self._checkpoints = Checkpoints(engine)
        self._policy = Policy()
        self._best = _Best()
        self._saved: Any = None
        self._saved_at = 0.0
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._warned = False

    def restore(self, step: int) -> dict[str, Any]:
        path, note = self.shelf.fetch(step)
        self._checkpoints.restore(path, note)
        self._best = _Best(note["best"], note["best"])
        self._saved = self._mark()
        return note

    def begin(self, policy: Policy) -> None:
        self._policy, self._saved_at, self._warned = policy, time.monotonic(), False
        if self.writer is not None:
            self.shelf.sweep()
            if (step := self.writer.rewound_to) is not None:  # the later ones are now abandoned
                self.shelf.keep_only(lambda steps: (known for known in steps if known <= step))
        if (seen := self._best.seen) is not None:
            goal = policy.best
            other = goal is not None and (goal.key, goal.mode) != (seen["key"], seen["mode"])
            gone = hosts.from_first(lambda: seen["step"] not in self.shelf.notes())
            self._best.seen = self._best.on_shelf = None if other or gone else seen

    def observe(self, event: events.Evaluation) -> None:
        if self._policy.best is not None:
            self._best.observe(self._policy.best, event)

    def is_due(self, *, ending: bool) -> bool:
        policy = self._policy
        if ending and policy.at_end:
            return self._best.is_due or self._mark() != self._saved
        return self._best.is_due or (policy.by_clock and time.monotonic() - self._saved_at > PERIOD)

    def save(self, *, wait: bool) -> Path | None:
        """Start a save, which ends in the background. None if it has failed already."""
        self.wait()
        step = self._engine.counts.step
        self._saved, self._saved_at, self._best.is_due = self._mark(), time.monotonic(), False
        frozen = f"frozen-{step}"
        try:
            note = self._checkpoints.begin(self.shelf.draft(step), self.shelf.draft(frozen), frozen)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError
            self._failure = error
        else:
            progress = None if self.writer is None else self.writer.manifest.progress
            note |= {"best": self._best.seen, "examples": progress.examples if progress else 0}
            self._thread = threading.Thread(target=self._commit, args=(note,), name=_THREAD)
            self._thread.start()
        return None if (wait or self._failure) and not self.wait() else self.shelf.path(step)

    def wait(self) -> bool:
        """Whether the last save has succeeded. If not, it warns, and training goes on."""
        if self._thread is not None:
            self._thread.join()
        failure, self._failure, self._thread = self._failure, None, None
        if failure is not None:
            self._saved = None
            self._best.seen = self._best.seen if self._best.is_due else self._best.on_shelf
            self._checkpoints.forget()
            if self.writer is not None:
                self.shelf.sweep()
            if not self._warned:
                self._warned = True
                warn(
                    f"A checkpoint could not be saved in {self.shelf.path('')}: {failure!s:.300}. "
                    "Training goes on, and the earlier checkpoints are kept."
                )
        return failure is None

    def _commit(self, note: dict[str, Any]) -> None:
        try:
            self._checkpoints.wait()
            if self.writer is None:
                return
            self.writer.flush()  # a checkpoint must never be ahead of the history
            if note["frozen"] and self.shelf.draft(note["frozen"]).exists():
                self.shelf.commit(note["frozen"])
            self.shelf.commit(note["step"], note)
            self._best.on_shelf = note["best"]
            self.writer.manifest.progress.checkpoint = note["step"]
            best = [note["best"]["step"]] if note["best"] else []
            self.shelf.keep_only(lambda steps: steps[-(self._policy.keep or 0) :] + best)
            self.writer.touch()
        except Exception as error:  # Orbax and TensorStore raise many kinds
            self._failure = error

    def _mark(self) -> Any:
        return self._engine.state.version, self._engine.counts


def wait_for_saves() -> None:
    """Wait for this process's saves, so that what is on a shelf stands still."""
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()
