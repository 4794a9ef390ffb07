"""A writer's manifest in memory, which several threads read and change."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from nbtrain.tracking.format import records
from nbtrain.tracking.format.manifest import Manifest, Progress
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.read.record_reader import RecordReader
from nbtrain.tracking.storage.folder import Folder

_RECEIPTS = 16


class LiveManifest:
    """Holds the manifest as a value that only `change` replaces, and that nobody edits in place.

    So reading `now` takes no lock. The lock for changes is never held across a wait for a disk or
    a device, and no other is taken inside it.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.now = manifest
        self.last_steps: dict[str, int] = {}  # of each metric in the summary
        self._before: tuple[str, int | None, int | None] | None = None  # until the run goes on
        self._lock = threading.RLock()

    def change(self, **fields: Any) -> None:
        with self._lock:
            self.now = Manifest(**vars(self.now) | fields)

    def copy(self) -> Manifest:
        """The manifest, for a caller that may edit it."""
        now = self.now
        status = now.status if now.status == "running" else now.current_status()
        return replace(
            now, progress=replace(now.progress), summary=dict(now.summary), status=status
        )

    def report(self, **figures: Any) -> None:
        """Set the run's `step`, or fields of its `Progress`."""
        with self._lock:
            step = figures.pop("step", self.now.step)
            self.change(step=step, progress=Progress(**vars(self.now.progress) | figures))

    def begin(self, *, takes_orders: bool) -> None:
        with self._lock:
            progress = self.now.progress
            self._before = self.now.status, progress.total_steps, progress.total_epochs
            self.report(fit=os.urandom(4).hex() if takes_orders else "", receipts=[], error="")
            self.change(status="running")

    def go_on(self) -> None:
        self._before = None

    def end(self, status: str) -> None:
        """Set the final status. A run that has failed before it could go on stays what it was."""
        with self._lock:
            before, self._before = self._before, None
            if status == "failed" and before is not None and before[0] != "created":
                status, steps, epochs = before
                self.report(total_steps=steps, total_epochs=epochs)
            self.change(status=status)
            self.report(phase="", fit="", controls=[])

    def add_receipt(self, receipt: dict[str, Any]) -> None:
        with self._lock:
            self.report(receipts=[*self.now.progress.receipts, receipt][-_RECEIPTS:])

    def expect_changes(self) -> None:
        """Tell readers that the records may hold changes, which they otherwise do not look for."""
        with self._lock:
            self.change(latest_changes=self.now.latest_changes or {})

    def change_config(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        with self._lock:
            now = self.now
            first = now.config if now.first_config is None else now.first_config
            self.change(config=change(now.config), first_config=first)

    def summarize(self, batch: Iterable[Record], *, inherited: bool = False) -> None:
        """Bring the step and the summary up to date with new records."""
        reached, newest, first_steps = 0, {}, []
        # A note says nothing of the run's step: it may explain one that a rewind hides.
        for record in (one for one in batch if one.kind != records.NOTE):
            last = len(record.steps) - 1 - int(record.steps[::-1].argmax())
            reached = max(reached, step := int(record.steps[last]))
            if record.kind == records.SCALAR:
                first_steps.append((record.key, record.steps[0]))
                if step >= self.last_steps.get(record.key, step):
                    self.last_steps[record.key] = step
                    newest[record.key] = record.values[last : last + 1].tolist()[0]
        with self._lock:
            self.change(step=max(self.now.step, reached), summary=self.now.summary | newest)
            if (parent := self.now.parent) is not None and not inherited:
                # A fork's own value may lie at a step that it has inherited: a first evaluation's.
                early = (key for key, step in first_steps if step <= parent["step"])
                own = list(dict.fromkeys([*parent.get("own", ()), *early]))
                self.change(parent=parent | {"own": own})
                self.drop_inherited()

    def drop_inherited(self) -> None:
        with self._lock:
            self.change(summary=self.now.own_summary(self.last_steps))

    def recount(self, folder: Folder) -> None:
        """Take the step and the summary from the records, which a crash can leave ahead."""
        reader = RecordReader(folder)
        reader.refresh()
        step, summary, self.last_steps = reader.summary()
        with self._lock:
            self.change(step=step, summary=summary, needs_recount=False)
            self.drop_inherited()
