"""The way from a writer's queue to the files in its run's folder."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nbtrain.tracking.format import manifest as manifests
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.storage import shutdown
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import ownership
from nbtrain.tracking.write.compaction import Compactor
from nbtrain.tracking.write.live_manifest import LiveManifest
from nbtrain.tracking.write.log_queue import LogQueue
from nbtrain.tracking.write.segments import Segments


class RunFiles:
    """Writes the queued values and run.json, on whichever thread calls it.

    `lock` guards the files, `segments`, and taking values from the queue. A fault of the disk is
    never raised: it goes to `say`, and what could not be written waits for the next write.
    """

    def __init__(
        self, folder: Folder, manifest: LiveManifest, queue: LogQueue, say: Callable[..., None]
    ) -> None:
        self.folder, self._manifest, self._queue, self._say = folder, manifest, queue, say
        self.lock = threading.RLock()
        self.segments = Segments(folder, manifest)
        self.compactor = Compactor(folder, self.segments, self.lock, self._is_taken)
        self.listener: deque[Record] | None = None  # a live view's, which gets each record
        self.collected = 0  # records so far
        self.is_unsaved = False  # run.json lacks news, or the last write has failed
        self._unwritten: list[Record] = []

    def has_work(self) -> bool:
        self.folder.follow()
        waiting = len(self._queue) or self._unwritten or self.is_unsaved
        return bool(self._is_running() or waiting) and self.folder.local.exists()

    def is_behind(self) -> bool:
        """Whether `settle` has anything to do."""
        return self.has_work()

    def is_failing(self) -> bool:
        with self.lock:
            return self.is_unsaved

    def collect(self, *, wait: bool = True) -> None:
        """Turn the queue into records, which the manifest and the listener then reflect."""
        if not self.lock.acquire(blocking=wait):
            return
        try:
            batch, count = self._queue.peek(wait=wait)
            if batch:
                self._manifest.summarize(batch)
            self._unwritten += batch
            self._queue.discard(count)  # only now, so that an Interrupt loses nothing
            self.collected += len(batch)
            if (listener := self.listener) is not None:
                listener.extend(batch)
        finally:
            self.lock.release()

    def flush(self) -> None:
        with self.lock:
            self.collect()
            batch = self._unwritten[:]
            if batch or self.segments.backlog:
                try:
                    self.write(batch)
                except Exception as error:  # trying them again would block all later values
                    self._say(f"Some values could not be recorded: {error!r}")
                del self._unwritten[: len(batch)]

    def settle(self) -> None:
        """Write all there is, TensorBoard's newest values included, to where others read it."""
        with self.lock:
            self.flush()
            self.segments.complete_board()
            self.flush()

    def write(self, batch: Sequence[Record] = ()) -> None:
        """Append these records, and then replace run.json."""
        self.folder.follow()
        where = self.folder.local
        with self.lock:
            if self._is_taken():
                self.segments.abandon()
                self.is_unsaved = False
                if batch:
                    self._say(
                        f"{where} belongs to another writer now, so these values are dropped."
                    )
                return
            if not self.segments.add(batch):
                self._say(f"Values are being dropped, because {where} still cannot be written.")
            try:
                if self.segments.backlog:
                    self.announce_records()
                self._append(len(batch))
                self.is_unsaved = False  # first, so that news from another thread is not missed
                self._manifest.change(heartbeat=time.time())
                self.folder.write(manifests.FILE, self._manifest.now.dumps())
            except OSError as error:
                self.is_unsaved = True
                self._say(
                    f"Cannot write to {where}: {error.strerror}. Training goes on. New values wait "
                    "in memory, and are written as soon as that works again.",
                    topic="write",
                )

    def write_inherited(self, history: Iterable[Record]) -> None:
        """Append a parent's records one by one, so that they need not fit into memory."""
        with self.lock:
            self.announce_records()
            for record in history:
                self._manifest.summarize([record], inherited=True)
                self.segments.add([record])
                self._append(1)
            self._manifest.drop_inherited()
            self.write()

    def announce_records(self) -> None:
        """Call before records change outside of a fit, where no `crashed` would tell of a kill."""
        if not self._is_running():
            announced = replace(self._manifest.now, needs_recount=True)
            self.folder.write(manifests.FILE, announced.dumps())

    def close(self) -> None:
        """End the file of records, and merge it with the earlier ones."""
        with self.lock:
            self.flush()
            self.segments.close()
        self._compact(wait=True)

    def _append(self, batch_size: int) -> None:
        self.segments.write()
        if self.segments.is_full(batch_size):
            self.segments.close()
            if self._is_running() and not shutdown.exiting.is_set():
                self._compact(wait=False)

    def _compact(self, *, wait: bool) -> None:
        if wait:
            self.compactor.run()
        else:
            self.compactor.start()

    def _is_taken(self) -> bool:
        return ownership.is_taken(self.folder, self._manifest.now)

    def _is_running(self) -> bool:
        return self._manifest.now.status == "running"
