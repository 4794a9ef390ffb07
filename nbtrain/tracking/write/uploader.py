"""Publishes the local copy of a run to Drive or an object store, in closed files."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbtrain.tracking.format import manifest as manifests
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.metadata import FILE as METADATA
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.storage.remote import RemoteFolder
from nbtrain.tracking.write import ownership
from nbtrain.tracking.write.live_manifest import LiveManifest
from nbtrain.tracking.write.log_queue import LogQueue
from nbtrain.tracking.write.run_files import RunFiles

PERIOD = 15.0
_PATIENCE = 30.0
_FULL_BOARD_BYTES = 16 * 2**20
_BOARD_BYTES_PER_SECOND = 2**16  # TensorBoard's file is sent whole each time


class Sealed(NamedTuple):
    """What the writer had at one moment."""

    files: list[str]  # closed, and not yet published
    removed: dict[str, object]  # of `RemoteFolder.removed`, the files that those replace
    growing: dict[str, int]  # TensorBoard's file, and its size
    manifest: Manifest


def files_for(
    folder: Folder, manifest: LiveManifest, queue: LogQueue, say: Callable[..., None]
) -> RunFiles:
    """The files of a new writer. Storage lies below this layer, so it cannot make them itself."""
    if isinstance(folder, RemoteFolder):
        return UploadedFiles(folder, manifest, queue, say)
    return RunFiles(folder, manifest, queue, say)


class UploadedFiles(RunFiles):
    """A run's files in a local copy, which an `Uploader` publishes."""

    folder: RemoteFolder

    def __init__(
        self,
        folder: RemoteFolder,
        manifest: LiveManifest,
        queue: LogQueue,
        say: Callable[..., None],
    ) -> None:
        super().__init__(folder, manifest, queue, say)
        self.uploader = Uploader(folder, self._seal, say, manifest.now)

    def is_behind(self) -> bool:
        return super().is_behind() or self.uploader.is_behind

    def is_failing(self) -> bool:
        return super().is_failing() or self.uploader.is_failing

    def write(self, batch: Sequence[Record] = ()) -> None:
        super().write(batch)
        self.uploader.nudge()

    def settle(self) -> None:
        super().settle()
        self.uploader.settle()

    def _compact(self, *, wait: bool) -> None:
        """`_seal` compacts, so that no file is removed during its upload."""

    def _is_taken(self) -> bool:
        return False  # the copy is this writer's alone, and a write never waits for the network

    def _seal(self) -> Sealed:
        """End the file of records, and list what is due for upload."""
        folder, segments = self.folder, self.segments
        with self.lock:
            segments.close()
        self.compactor.run()
        with self.lock:
            segments.close()
            local, unfinished, manifest = folder.local, segments.unfinished(), self._manifest.copy()
            boards = {x.name: x.stat().st_size for x in sorted(local.glob("events.out.*"))}
            if boards.get(segments.board or "", 0) > _FULL_BOARD_BYTES:
                segments.close_board()
            still_open = {segments.board, *segments.unfinished()}
            growing = {name: size for name, size in boards.items() if name in still_open}
            names = [f"data/{path.name}" for path in sorted(local.glob("data/[0-9]*"))] + [*boards]
            names = [x for x in names if x not in still_open and x not in folder.published]
            removed = {k: v for k, v in folder.removed.copy().items() if k.startswith("data/")}
        manifest.sizes = {k: v for k, v in manifest.sizes.items() if f"data/{k}" not in unfinished}
        return Sealed(names, removed, growing, manifest)


class Uploader:
    """Uploads on threads of its own, so a slow or broken network holds up nothing.

    Metrics and checkpoints each have a thread, so that a large checkpoint delays no metric.
    `seal` ends the writer's file of records.
    """

    def __init__(
        self,
        folder: RemoteFolder,
        seal: Callable[[], Sealed],
        report: Callable[[str], None],
        published: Manifest,
    ) -> None:
        self._folder = folder
        self._seal = seal
        self._report = report
        self._published = published
        self._checkpoint = published.progress.checkpoint  # the one that is whole on that side
        self._lanes = [_Lane(self._metrics, self._failed), _Lane(self._state, self._failed)]
        self._metrics_lock = threading.Lock()
        self._last_upload = time.monotonic()
        self._warned = False
        self._examples: object = None  # tells the file that was last sent from a later one
        self._boards: dict[str, tuple[int, float]] = {}  # the size last sent, and when

    @property
    def is_behind(self) -> bool:
        return any(lane.working and not lane.failing for lane in self._lanes)

    @property
    def is_failing(self) -> bool:
        return any(lane.failing for lane in self._lanes)

    def nudge(self) -> None:
        """Publish what is new, within the period."""
        for lane in self._lanes:
            lane.ask(PERIOD)

    def settle(self) -> None:
        """Publish everything now. Gives up waiting, but not trying, if nothing gets through."""
        self._last_upload = time.monotonic()
        for lane, done in [(lane, lane.ask_now()) for lane in self._lanes]:
            while not done.wait(0.05):
                if lane.failing and time.monotonic() - self._last_upload > _PATIENCE:
                    self._folder.cleanup.detach()
                    self._report(
                        f"The run has not fully reached {self._folder.location}. The upload goes "
                        f"on while this process lives. The files are kept in {self._folder.local}."
                    )
                    return

    def _metrics(self) -> None:
        folder = self._folder
        with self._metrics_lock:
            if self._published.status != "running" and ownership.is_taken(folder, self._published):
                return  # a late upload of this writer would undo what the next one has published
            is_urgent = bool(self._lanes[0].waiters)
            names, removed, growing, manifest = self._seal()
            if names and self._published.status != "running":  # a kill would go unnoticed
                announced = replace(self._published, needs_recount=True)
                self._publish_bytes(manifests.FILE, announced.dumps())
            for name in names:
                if "-after-" in name:  # empty, and may be gone by now
                    self._publish_bytes(name, b"")
                elif name in self._boards:
                    folder.publish_grown(name, (folder.local / name).read_bytes())
                else:
                    self._publish(name, folder.local / name)
                folder.published.add(name)
            self._unpublish(removed)
            for name, size in growing.items():
                self._publish_board(name, size, is_urgent)
            step = manifest.progress.checkpoint
            if step is None or f"state/{step}/{METADATA}" in folder.published:
                self._checkpoint = step
            manifest.progress.checkpoint = self._checkpoint
            self._publish_bytes(manifests.FILE, manifest.dumps())
            self._published = manifest

    def _publish_board(self, name: str, size: int, is_urgent: bool) -> None:
        sent, when = self._boards.get(name, (0, -math.inf))
        is_due = time.monotonic() - when > size / _BOARD_BYTES_PER_SECOND
        if size > sent and (is_due or is_urgent):
            with open(self._folder.local / name, "rb") as file:
                self._folder.publish_grown(name, file.read(size))
            self._boards[name] = size, time.monotonic()

    def _state(self) -> None:
        """Uploads from hard links, so that a save meanwhile can neither mix nor starve it."""
        folder = self._folder
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=folder.local) as links:
            with folder.lock:
                removed = {k: v for k, v in folder.removed.items() if k.startswith("state/")}
                waiting = [path for path in folder.local.glob("state/[!.]*") if self._is_new(path)]
                for path in waiting:
                    shutil.copytree(path, Path(links, path.name), copy_function=os.link)
                    folder.begun.add(f"state/{path.name}")
            if waiting:
                self._metrics()  # a checkpoint must never be ahead of the history
            for path in sorted(Path(links).iterdir(), key=_frozen_first):
                self._publish_checkpoint(path, removed)
        if waiting:
            self._metrics()  # run.json may name them now
        self._unpublish(removed)  # only now that their successors are up
        self._publish_examples()

    def _publish_examples(self) -> None:
        if (path := self._folder.local / manifests.EXAMPLES_FILE).exists():
            about = path.stat()
            if (version := (about.st_ino, about.st_mtime_ns)) != self._examples:
                self._metrics()  # its note goes first
                with tempfile.TemporaryDirectory(prefix=".upload-", dir=path.parent) as links:
                    os.link(path, link := Path(links, path.name))
                    self._publish(path.name, link)
                self._examples = version

    def _is_new(self, path: Path) -> bool:
        names = (f"state/{name}" for name in _files(path))
        return not self._folder.published.issuperset(names)

    def _publish_checkpoint(self, path: Path, removed: dict[str, object]) -> None:
        folder, name = self._folder, f"state/{path.name}"
        if name in removed:
            # An earlier checkpoint of this step stays at hand until the new one is whole.
            if folder.read_published(f"{name}/{METADATA}") is not None:
                backup = f"state/.{path.name}.old"
                folder.unpublish(backup)
                folder.copy_published(name, backup)
                removed[backup] = folder.removed[backup] = object()
            self._unpublish({name: removed.pop(name)})
        # The metadata marks a checkpoint as whole, so it goes last.
        for file in sorted(_files(path), key=lambda file: file.endswith(METADATA)):
            if f"state/{file}" not in folder.published:
                self._publish(f"state/{file}", path.parent / file)
                with folder.lock:
                    if name not in folder.removed:
                        folder.published.add(f"state/{file}")
        if path.name.isdecimal():
            self._checkpoint = int(path.name)

    def _publish(self, name: str, source: Path) -> None:
        self._folder.publish(name, source)
        self._last_upload = time.monotonic()

    def _publish_bytes(self, name: str, data: bytes) -> None:
        draft = self._folder.local / ".outgoing"
        draft.write_bytes(data)
        self._publish(name, draft)

    def _unpublish(self, removed: dict[str, object]) -> None:
        folder = self._folder
        for name, removal in removed.items():
            if name.startswith("state/"):
                folder.unpublish(f"{name}/{METADATA}")
            folder.unpublish(name)
            with folder.lock:
                if folder.removed.get(name) is removal:
                    del folder.removed[name]

    def _failed(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._report(
                f"Cannot reach {self._folder.location}: {error}. Training goes on, and the run is "
                "kept locally until the upload works again."
            )


def _frozen_first(path: Path) -> int:
    return int(path.name) if path.name.isdecimal() else -1


def _files(folder: Path) -> list[str]:
    """The paths of a folder's files, which start with its name."""
    return [p.relative_to(folder.parent).as_posix() for p in folder.rglob("*") if p.is_file()]


class _Lane:
    """Runs a job on a thread when it is due, and again until it succeeds."""

    def __init__(self, job: Callable[[], None], failed: Callable[[Exception], None]) -> None:
        self._job = job
        self._failed = failed
        self._due: float | None = None
        self._changed = threading.Condition()
        self.failing = False
        self.working = False
        self.waiters: list[threading.Event] = []

    def ask(self, within: float) -> None:
        with self._changed:
            self._due = min(self._due or float("inf"), time.monotonic() + within)
            self._changed.notify()
            if not self.working:
                thread = threading.Thread(target=self._work, name="nbtrain-upload", daemon=True)
                with contextlib.suppress(RuntimeError):  # Python 3.12 starts none while it exits
                    thread.start()
                    self.working = True

    def ask_now(self) -> threading.Event:
        """Run the job now. The event is set once a job that starts after this call succeeds."""
        with self._changed:
            self.waiters.append(done := threading.Event())
            self.ask(0)
            if not self.working:
                self._try([done])
            return done

    def _work(self) -> None:
        while True:
            with self._changed:
                while self._due is not None and self._due > time.monotonic():
                    self._changed.wait(self._due - time.monotonic())
                if self._due is None:
                    self.working = False
                    return
                self._due, served = None, self.waiters[:]
            self._try(served)

    def _try(self, served: list[threading.Event]) -> None:
        try:
            self._job()
            self.failing = False
            for done in served:
                self.waiters.remove(done)
                done.set()
        except Exception as error:  # each store has errors of its own
            self.failing = True
            self._failed(error)
            self.ask(min(PERIOD, 2.0))
