"""Writes one run, from a thread of its own."""

from __future__ import annotations

import copy
import os
import threading
import time
import weakref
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
from nbtrain.tracking.read.record_reader import RecordReader
from nbtrain.tracking.storage import shutdown
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.storage.remote import RemoteFolder
from nbtrain.tracking.write import ownership
from nbtrain.tracking.write.compaction import Compactor
from nbtrain.tracking.write.forecast import disk_warning
from nbtrain.tracking.write.log_queue import LogQueue
from nbtrain.tracking.write.segments import Segments
from nbtrain.tracking.write.uploader import Sealed, Uploader, seal
from nbtrain.tracking.write.writer import RunWriter

_TICK = 0.1
_FLUSH_PERIOD = 0.4
_HEARTBEAT_PERIOD = 2.0
_DISK_FORECAST_AFTER = 10.0
_RECEIPTS = 16

_writers: weakref.WeakSet[FolderWriter] = weakref.WeakSet()
_exiting = threading.Event()


class FolderWriter(RunWriter):
    """The one writer of a run, and of its manifest. The user's thread only appends to a queue."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self._manifest = manifest
        self._queue = LogQueue(set(manifest.summary))
        self._on_order: Callable[[Order], None] | None = None
        self._listener: deque[Record] | None = None
        self._segments = Segments(folder, manifest)
        self._collected: list[Record] = []
        self._last_steps: dict[str, int] = {}
        self._said: set[str] = set()
        self._unsaved = False
        self._before: tuple[str, int | None, int | None] | None = None  # until the run goes on
        self.rewinds = self.collected = 0
        self._collecting, self._writing, self._starting = (threading.RLock() for _ in range(3))
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._uploader: Uploader | None = None
        if isinstance(folder, RemoteFolder):
            self._uploader = Uploader(folder, self._seal, self._say, self.manifest())
        self._compactor = Compactor(folder, self._segments, self._writing, self._may_compact)
        _writers.add(self)
        shutdown.register(_flush_all, order=2)

    @property
    def status(self) -> str:  # type: ignore[override]
        return self._manifest.status

    @property
    def rewound_to(self) -> int | None:  # type: ignore[override]
        return self._segments.rewound_to

    def manifest(self) -> Manifest:
        """A copy, as of the last `collect`. It is ahead of the file if the disk is full."""
        own = self._manifest
        copies = {k: copy.copy(getattr(own, k)) for k in ("progress", "summary", "sizes")}
        return replace(own, **copies)

    def progress(self) -> Progress:
        return replace(self._manifest.progress)

    def report(self, **figures: Any) -> None:
        self._manifest.step = figures.pop("step", self._manifest.step)
        vars(self._manifest.progress).update(figures)

    def send(self, order: Order) -> bool:
        """Whether a fit holds the run, and has got the order."""
        if (receive := self._on_order) is not None:
            receive(order)
        return receive is not None

    def acknowledge(self, receipt: dict[str, Any]) -> None:
        with self._writing:
            self.report(receipts=[*self._manifest.progress.receipts, receipt][-_RECEIPTS:])
            self._unsaved = True
            self.flush()
            if self._unsaved:
                self._write([])

    def listen(self, listener: deque[Record] | None) -> None:
        """From now on, a live view gets a copy of each record."""
        self._listener = listener

    def hold(self, on_order: Callable[[Order], None] | None = None) -> None:
        with ownership.exclusively(self.folder), self._writing:
            ownership.check_owner(self.folder, self._manifest)
            (self.folder.local / STOP_FILE).unlink(missing_ok=True)
            progress = self._manifest.progress
            self._before = self._manifest.status, progress.total_steps, progress.total_epochs
            self._manifest.status, self._on_order = "running", on_order
            self.report(fit=os.urandom(4).hex() if on_order else "", receipts=[], error="")
            self._write([])
        self._wake()

    def go_on(self) -> None:
        self._before = None
        if self.rewound_to is not None or self._manifest.attempt is not None:
            with self._writing:
                self.flush()
                self._segments.go_on()
                self._manifest.attempt = None
                self._write([])

    def release(self, status: str) -> None:
        self._on_order = None
        try:
            with self._writing:
                self.flush()
                self._segments.close()
            if self._uploader is None:  # now, while the status keeps other writers out
                self._compactor.run()
        finally:
            self._end(status)

    def _end(self, status: str) -> None:
        with self._writing:
            self.flush()
            self._segments.complete_board()
            progress = self._manifest.progress
            if status == "failed" and self._before is not None and self._before[0] != "created":
                status, progress.total_steps, progress.total_epochs = self._before
            self._manifest.status, progress.phase, self._before = status, "", None
            self.report(fit="", controls=[])
            self._write([])
        self.settle()

    def note_checkpoint(self, step: int) -> None:
        with self._writing:
            self._manifest.progress.checkpoint = step
            self._write([])

    def note_changes(self, step: int, made: Sequence[tuple[str, Any]]) -> None:
        latest = {"step": step, "made": changes.dumps(made)} if made else {}
        if latest != (self._manifest.latest_changes or {}):
            self._manifest.latest_changes = latest
            self._note_news()

    def add_changes(self, step: int, made: Sequence[tuple[str, Any]]) -> None:
        self._manifest.latest_changes = self._manifest.latest_changes or {}
        self.add(records.NOTE, records.CHANGES, step + 1, changes.dumps(made))

    def add_skips(self, steps: Mapping[int, str]) -> None:
        for step, why in steps.items():
            self._manifest.latest_changes = self._manifest.latest_changes or {}
            self.add(records.NOTE, records.SKIPS, step, why)

    def revise(self) -> str:
        """Give the run a new revision, which the next write publishes."""
        self._manifest.revision = os.urandom(4).hex()
        return self._manifest.revision

    def publish(self) -> None:
        """Write the manifest now, and raise if that or any record does not arrive."""
        with self._writing:
            self._write([])
        self.settle()
        if self._unsaved or (self._uploader is not None and self._uploader.is_failing):
            raise OSError(
                f"Cannot write to {self.folder.location}. Try again once it has room and is in "
                "reach."
            )

    def set_fields(self, **fields: Any) -> None:
        if any(getattr(self._manifest, name) != value for name, value in fields.items()):
            vars(self._manifest).update(fields)
            self._note_news()

    def inherit(self, parent: dict[str, Any], history: Iterable[Record]) -> None:
        manifest = self._manifest
        manifest.latest_changes = manifest.latest_changes or {}
        with self._writing:
            manifest.parent = {"own": []} | parent
            self._announce_records()
            for record in history:
                self._summarize(record)
                self._segments.add([record])
                self._segments.write()
                self._close_if_full(1)
            manifest.summary = manifest.own_summary(self._last_steps)
            self._write([])

    def merge_config(self, config: dict[str, Any]) -> None:
        manifest = self._manifest
        manifest.config, before = merged(manifest.config, config), manifest.config
        manifest.first_config = before if manifest.first_config is None else manifest.first_config
        self._note_news()

    def rename(self, name: str) -> None:
        self._manifest.name = self._manifest.base_name = name
        self._note_news()

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if os.getpid() != self._pid:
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

    def label(self, key: str, labels: Any, step: int) -> None:
        self._queue.label(key, labels, step)

    def keep_up(self) -> None:
        if self._thread is None:
            self._wake()
        if self._queue.is_full():
            self.flush()
        while self._queue.problems:
            warn(self._queue.problems.popleft())

    def collect(self, *, wait: bool = True) -> None:
        """Turn the queue into records, which the manifest and the listener then reflect."""
        if not self._collecting.acquire(blocking=wait):
            return
        try:
            batch, count = self._queue.peek(wait=wait)
            for record in batch:
                self._summarize(record)
            if batch and self._manifest.parent is not None:
                self._tell_from_the_parents(batch)
            self._collected += batch
            self._queue.discard(count)  # only now, so that an Interrupt loses nothing
            self.collected += len(batch)
            if (listener := self._listener) is not None:
                listener.extend(batch)
        finally:
            self._collecting.release()

    def flush(self) -> None:
        with self._writing:
            self.collect()
            batch = self._collected[:]
            if batch or self._segments.backlog:
                try:
                    self._write(batch)
                except Exception as error:  # trying them again would block all later values
                    self._say(f"Some values could not be recorded: {error!r}")
                del self._collected[: len(batch)]

    def settle(self) -> None:
        with self._writing:
            self.flush()
            self._segments.complete_board()
            self.flush()
        if self._uploader is not None:
            self._uploader.settle()
        self.keep_up()

    def rewind(self, step: int) -> None:
        with self._writing:
            self.flush()
            ownership.check_owner(self.folder, self._manifest)
            self._announce_records()
            self._segments.rewind(step)
            self._recount_after_a_rewind()
            self._manifest.step = step
            self._write([])
        if self.status != "running":
            self.settle()

    def undo_rewind(self) -> None:
        with self._writing:
            self.flush()
            self._segments.undo_rewind((self._manifest.attempt or {}).get("step", 0))
            self._recount_after_a_rewind()
            self._write([])

    def last_step(self, key: str | None = None) -> int:
        """That of one metric, or of the whole run."""
        return self._manifest.step if key is None else self._last_steps.get(key, -1)

    def _note_news(self) -> None:
        """The manifest has changed. During a fit, the thread writes it soon."""
        self._unsaved = True
        if self.status != "running":
            with self._writing:
                self._write([])
            self.settle()

    def _announce_records(self) -> None:
        """Before they change outside of a fit, where no `crashed` status would tell of a kill."""
        if self.status != "running":
            self.folder.write(manifests.FILE, replace(self._manifest, needs_recount=True).dumps())

    def _recount_after_a_rewind(self) -> None:
        self._queue.forget_labels()
        self.rewinds += 1
        self._recount()

    def _tell_from_the_parents(self, batch: list[Record]) -> None:
        """A fork's own value may lie at a step that it has inherited, as a first evaluation's."""
        manifest, parent = self._manifest, self._manifest.parent or {}
        numbers = (one for one in batch if one.kind == records.SCALAR)
        early = [one.key for one in numbers if one.steps[0] <= parent["step"]]
        manifest.parent = parent | {"own": list(dict.fromkeys([*parent.get("own", ()), *early]))}
        manifest.summary = manifest.own_summary(self._last_steps)

    def _recount(self) -> None:
        """Take the step and the summary from the records, which a crash can leave ahead."""
        reader = RecordReader(self.folder)
        reader.refresh()
        manifest = self._manifest
        manifest.step, manifest.summary, self._last_steps = reader.summary()
        manifest.summary, manifest.needs_recount = manifest.own_summary(self._last_steps), False

    def _summarize(self, record: Record) -> None:
        if record.kind == records.NOTE:  # such as the explanation of a step that a rewind hides
            return
        last = len(record.steps) - 1 - int(record.steps[::-1].argmax())
        step = int(record.steps[last])
        self._manifest.step = max(self._manifest.step, step)
        if record.kind == records.SCALAR and step >= self._last_steps.get(record.key, step):
            self._last_steps[record.key] = step
            self._manifest.summary[record.key] = record.values[last : last + 1].tolist()[0]

    def _write(self, batch: list[Record]) -> None:
        where = self.folder.local
        if self._uploader is None and ownership.is_taken(self.folder, self._manifest):
            self._segments.abandon()
            self._unsaved = False
            if batch:
                self._say(f"{where} belongs to another writer now, so these values are dropped.")
            return
        if not self._segments.add(batch):
            self._say(f"Values are being dropped, because {where} still cannot be written.")
        try:
            if self._segments.backlog:
                self._announce_records()
            self._segments.write()
            self._close_if_full(len(batch))
            self._manifest.heartbeat = time.time()
            self.folder.write(manifests.FILE, self._manifest.dumps())
            self._unsaved = False
        except OSError as error:
            self._unsaved = True
            self._say(
                f"Cannot write to {where}: {error.strerror}. Training goes on. New values wait in "
                "memory, and are written as soon as that works again.",
                topic="write",
            )
        if self._uploader is not None:
            self._uploader.nudge()

    def _close_if_full(self, batch: int) -> None:
        if self._segments.is_full(batch):
            self._segments.close()
            if self._uploader is None and self.status == "running" and not _exiting.is_set():
                self._compactor.start()

    def _may_compact(self) -> bool:
        return self._uploader is not None or not ownership.is_taken(self.folder, self._manifest)

    def _say(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self._queue.problems.append(message)

    def _seal(self) -> Sealed:
        assert isinstance(self.folder, RemoteFolder)
        with self._writing:
            self._segments.close()
        self._compactor.run()
        with self._writing:
            return seal(self.folder, self._segments, self.manifest())

    def _wake(self) -> None:
        with self._starting:
            if self._thread is None and self._has_work() and not _exiting.is_set():
                self._thread = threading.Thread(target=self._work, name="nbtrain", daemon=True)
                self._thread.start()

    def _has_work(self) -> bool:
        waiting = self.status == "running" or len(self._queue) or self._collected or self._unsaved
        return bool(waiting) and self.folder.local.exists()

    def _work(self) -> None:
        started, written = time.monotonic(), self._segments.written
        flushed = 0.0
        while True:
            time.sleep(_TICK)
            if _exiting.is_set():
                return
            if self._on_order is not None:
                self._take_orders()
            if (now := time.monotonic()) - flushed < _FLUSH_PERIOD:
                continue
            flushed = now
            try:
                with self._writing:
                    self.flush()
                    quiet = time.time() - self._manifest.heartbeat > _HEARTBEAT_PERIOD
                    if self._unsaved or (self.status == "running" and quiet):
                        self._write([])
                if now - started > _DISK_FORECAST_AFTER:
                    self._forecast((self._segments.written - written) / (now - started))
                    started, written = now, self._segments.written
            except Exception as error:  # the thread must live on, or all later values are lost
                self._say(f"Some values could not be recorded: {error!r}")
            with self._starting:
                self._thread = None  # first, so that a value logged just now starts another
                if not self._has_work():
                    return
                self._thread = threading.current_thread()

    def _take_orders(self) -> None:
        for order in orders.collect(self.folder.local, self._manifest.progress.fit):
            self.send(order)
        if os.path.exists(self.folder.local / STOP_FILE):
            self.send(Order.new(orders.STOP))

    def _forecast(self, bytes_per_second: float) -> None:
        warning = disk_warning(self._manifest, self.folder.local, bytes_per_second)
        if warning is not None and not self._unsaved:
            self._say(warning, topic="forecast")


def resume(folder: Folder, source: str) -> FolderWriter:
    """Become the writer of a run that exists."""
    settle_all(folder)
    with ownership.exclusively(folder):
        writer = FolderWriter(folder, ownership.take_over(folder, source))
    writer._recount()
    return writer


def reopen(folder: Folder, source: str) -> FolderWriter:
    """A writer for an amendment. Call it `exclusively`."""
    writer = FolderWriter(folder, ownership.take_over(folder, source))
    writer._recount()
    writer.release(writer.status)
    return writer


def settle_all(folder: Folder) -> None:
    for writer in writers_of(folder.location):
        writer.settle()


def writers_of(location: str) -> list[FolderWriter]:
    """This process's writers of a run, so that a reader here sees values at once."""
    return [w for w in list(_writers) if w.folder.location == location and w._pid == os.getpid()]


def _flush_all() -> None:
    """The threads end first: one that is inside JAX when Python shuts down aborts the process."""
    _exiting.set()
    for writer in [one for one in list(_writers) if one._pid == os.getpid()]:
        if (thread := writer._thread) is not None:
            thread.join()
        writer._compactor.wait()
        if writer._has_work() or (writer._uploader is not None and writer._uploader.is_behind):
            writer.settle()
