"""The one writer of a run: what each of its operations does to the queue, manifest and files."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbtrain._checks import warn
from nbtrain.tracking.format import changes, orders, records
from nbtrain.tracking.format import manifest as manifests
from nbtrain.tracking.format.config import merged
from nbtrain.tracking.format.manifest import STOP_FILE, Manifest, Progress
from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import ownership, registry
from nbtrain.tracking.write.live_manifest import LiveManifest
from nbtrain.tracking.write.log_queue import LogQueue
from nbtrain.tracking.write.uploader import files_for
from nbtrain.tracking.write.writer import RunWriter
from nbtrain.tracking.write.writer_thread import WriterThread


class FolderWriter(RunWriter):
    """Writes one run. `RunWriter` says what the inherited methods mean.

    The user's thread appends values to a `LogQueue`, and changes a `LiveManifest`. `RunFiles` takes
    both to the disk, when a `WriterThread` or a caller that must wait tells it to.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.pid = folder, os.getpid()
        self.rewinds = 0
        self._on_order: Callable[[Order], None] | None = None
        self._said: set[str] = set()
        self._manifest = LiveManifest(manifest)
        self._queue = LogQueue(set(manifest.summary))
        # Through `_say`, a thread that still has work keeps this writer in the weak registry.
        self._files = files_for(folder, self._manifest, self._queue, self._say)
        self._thread = WriterThread(self._files, self._manifest, self._take_orders, self._say)
        registry.add(self)

    # What the run is now

    @property
    def status(self) -> str:  # type: ignore[override]
        return self._manifest.now.status

    @property
    def rewound_to(self) -> int | None:  # type: ignore[override]
        return self._files.segments.rewound_to

    def manifest(self) -> Manifest:
        """A copy, as of the last `collect`. It is ahead of the file if the disk is full."""
        return self._manifest.copy()

    def progress(self) -> Progress:
        return replace(self._manifest.now.progress)

    def last_step(self, key: str | None = None) -> int:
        """The last step of one metric, or of the whole run."""
        return self._manifest.now.step if key is None else self._manifest.last_steps.get(key, -1)

    # Beginning, going back and ending

    def hold(self, on_order: Callable[[Order], None] | None = None) -> None:
        with self.folder.exclusively(), self._files.lock:
            ownership.check_owner(self.folder, self._manifest.now)
            (self.folder.local / STOP_FILE).unlink(missing_ok=True)
            self._manifest.begin(takes_orders=on_order is not None)
            self._on_order = on_order
            self.folder.keep_track()
            self._files.write()
        self._thread.wake()

    def go_on(self) -> None:
        self._manifest.go_on()
        if self.rewound_to is not None or self._manifest.now.attempt is not None:
            with self._files.lock:
                self._files.flush()
                self._files.segments.go_on()
                self._manifest.change(attempt=None)
                self._files.write()

    def rewind(self, step: int) -> None:
        with self._files.lock:
            self._files.flush()
            ownership.check_owner(self.folder, self._manifest.now)
            self._files.announce_records()
            self._files.segments.rewind(step)
            self._recount_after_a_rewind()
            self._manifest.change(step=step)
            self._files.write()
        if self.status != "running":
            self.settle()

    def undo_rewind(self) -> None:
        with self._files.lock:
            self._files.flush()
            self._files.segments.undo_rewind((self._manifest.now.attempt or {}).get("step", 0))
            self._recount_after_a_rewind()
            self._files.write()

    def inherit(self, parent: dict[str, Any], history: Iterable[Record]) -> None:
        with self._files.lock:
            self._manifest.expect_changes()
            self._manifest.change(parent={"own": []} | parent)
            self._files.write_inherited(history)

    def release(self, status: str) -> None:
        self._on_order = None
        self.folder.follow()
        try:
            self._files.close()  # now, while the status keeps other writers out
        finally:
            with self._files.lock:
                self._files.flush()
                self._files.segments.complete_board()
                self._manifest.end(status)
                self._files.write()
                self.folder.lose_track()
            self.settle()

    def shut_down(self) -> None:
        """Write what is left as Python exits. A thread still inside JAX would abort the process."""
        self._thread.join()
        self._files.compactor.wait()
        self.catch_up()

    def catch_up(self) -> None:
        if self._files.is_behind():
            self.settle()

    # Values, which go into the queue

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if os.getpid() != self.pid:
            raise RuntimeError(
                "A run is written by the process that started it, and this is a forked one. "
                "Send the values back, or start a run here with nbtrain.track."
            )
        refusal = None
        for key, value in () if self._queue.log_numbers(values, step) else values.items():
            try:
                self._queue.log(key, value, step)
            except ValueError as error:  # past a limit: the other values are still recorded
                refusal = refusal or error
        self.keep_up()
        if refusal is not None:
            raise refusal

    def add(self, kind: str, key: str, steps: int | range, values: Any) -> None:
        self._queue.add(kind, key, steps, values)

    def add_records(self, added: Iterable[Record]) -> None:
        """Queue a backfill's records."""
        self._manifest.expect_changes()
        for record in added:
            self._queue.add_record(record)

    def label(self, key: str, labels: Any, step: int) -> None:
        self._queue.label(key, labels, step)

    def add_changes(self, step: int, made: Sequence[tuple[str, Any]]) -> None:
        self._manifest.expect_changes()
        self.add(records.NOTE, records.CHANGES, step + 1, changes.dumps(made))

    def add_skips(self, steps: Mapping[int, str]) -> None:
        for step, why in steps.items():
            self._manifest.expect_changes()
            self.add(records.NOTE, records.SKIPS, step, why)

    def keep_up(self) -> None:
        self._thread.wake()
        if self._queue.is_full():
            self.flush()
        while self._queue.problems:
            warn(self._queue.problems.popleft())

    # The manifest

    def report(self, **figures: Any) -> None:
        self._manifest.report(**figures)

    def amend(self, **figures: Any) -> None:
        self.report(**figures)
        if self.folder.is_shared and (self.folder.local / manifests.FILE).exists():
            self._note_news()

    def set_fields(self, **fields: Any) -> None:
        if any(getattr(self._manifest.now, name) != value for name, value in fields.items()):
            self._manifest.change(**fields)
            self._note_news()

    def merge_config(self, config: dict[str, Any]) -> None:
        self._manifest.change_config(lambda old: merged(old, config))
        self._note_news()

    def set_config(self, config: dict[str, Any]) -> None:
        self._manifest.change_config(lambda old: config)
        self._note_news()

    def note_changes(self, step: int, made: Sequence[tuple[str, Any]]) -> None:
        if made or self._manifest.now.latest_changes:
            latest = {"step": step, "made": changes.dumps(made)} if made else {}
            self.set_fields(latest_changes=latest)

    def note_checkpoint(self, step: int) -> None:
        self._manifest.report(checkpoint=step)
        self._files.write()

    def revise(self) -> str:
        """Give the run a new revision, which the next write publishes."""
        self._manifest.change(revision=(revision := os.urandom(4).hex()))
        return revision

    # Orders

    def send(self, order: Order) -> bool:
        """Pass an order to the fit that holds the run. False if there is none."""
        if (receive := self._on_order) is not None:
            receive(order)
        return receive is not None

    def acknowledge(self, receipt: dict[str, Any]) -> None:
        with self._files.lock:
            self._files.flush()
            self._manifest.add_receipt(receipt)
            self._files.write()

    # Live views

    @property
    def collected(self) -> int:
        return self._files.collected

    def listen(self, listener: deque[Record] | None) -> None:
        """From now on, a live view gets a copy of each record."""
        self._files.listener = listener

    def collect(self, *, wait: bool = True) -> None:
        """Give the listener what is queued. Without `wait`, no device or disk is waited for."""
        self._files.collect(wait=wait)

    # Waiting for the disk and the store

    def flush(self) -> None:
        self._files.flush()

    def settle(self) -> None:
        self._files.settle()
        self.keep_up()

    def publish(self) -> None:
        """Write the manifest now, and raise if that or any record does not arrive."""
        self._files.write()
        self.settle()
        if self._files.is_failing():
            raise OSError(
                f"Cannot write to {self.folder.location}. Try again once it has room and is in "
                "reach."
            )

    def _note_news(self) -> None:
        """Write a changed manifest: during a fit soon, by the thread, and otherwise now."""
        self._files.is_unsaved = True
        if self.status != "running":
            self._files.write()
            self.settle()

    def _recount_after_a_rewind(self) -> None:
        self._queue.forget_labels()
        self.rewinds += 1
        self._manifest.recount(self.folder)

    def _take_orders(self) -> None:
        self.folder.follow()
        if self._on_order is not None:
            for order in orders.collect(self.folder.local, self._manifest.now.progress.fit):
                self.send(order)
            if os.path.exists(self.folder.local / STOP_FILE):
                self.send(Order.new(orders.STOP))

    def _say(self, message: str, topic: str | None = None) -> None:
        """Queue a warning for the user's thread, once for each topic."""
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self._queue.problems.append(message)


def resume(folder: Folder, source: str) -> FolderWriter:
    """Become the writer of a run that exists."""
    settle_all(folder)
    with folder.exclusively():
        writer = FolderWriter(folder, ownership.take_over(folder, source))
    writer._manifest.recount(folder)
    return writer


def reopen(folder: Folder, source: str) -> FolderWriter:
    """A writer for an amendment. Call it `exclusively`."""
    writer = FolderWriter(folder, ownership.take_over(folder, source))
    writer._manifest.recount(folder)
    writer.release(writer.status)
    return writer


def settle_all(folder: Folder) -> None:
    for writer in registry.writers_of(folder):
        writer.settle()
