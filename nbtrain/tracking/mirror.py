"""Publishes the local copy of a run to Drive or an object store, in closed files."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from nbtrain.tracking import manifest
from nbtrain.tracking.folder import RemoteFolder
from nbtrain.tracking.shelf import NOTE

PERIOD = 15.0
_PATIENCE = 30.0


class Mirror:
    """Uploads on threads of its own, so a slow or broken network holds up nothing.

    Metrics and checkpoints each have a thread, so that a large checkpoint delays no metric.
    `seal` ends the writer's current files, and returns the names of those that are whole.
    """

    def __init__(
        self, folder: RemoteFolder, seal: Callable[[], list[str]], report: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._seal = seal
        self._report = report
        self._lanes = [_Lane(self._metrics, self._failed), _Lane(self._state, self._failed)]
        self._metrics_lock = threading.Lock()
        self._last_upload = time.monotonic()
        self._warned = False

    def nudge(self) -> None:
        """There is something new: publish it within the period."""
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
        with self._metrics_lock:
            for name in self._seal():
                self._publish(name)
            self._unpublish(lambda name: name.startswith("data/"))
            self._publish(manifest.FILE)

    def _state(self) -> None:
        local = self._folder.local
        files = [
            os.path.relpath(os.path.join(folder, name), local).replace(os.sep, "/")
            for folder, _, names in os.walk(local / "state")
            for name in names
        ]
        files = [name for name in files if "/." not in name and name not in self._folder.published]
        if files:
            self._metrics()  # a checkpoint must never be ahead of the history
        # A checkpoint that was replaced goes first; one that was pruned, after its successor is up.
        self._unpublish(lambda name: name.startswith("state/") and (local / name).exists())
        # The note marks a checkpoint as whole, so it goes last.
        for name in sorted(files, key=lambda name: (name.endswith(NOTE), name)):
            with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
                self._publish(name)
        if not any(name not in self._folder.published for name in files):
            self._unpublish(lambda name: name.startswith("state/"))

    def _publish(self, name: str) -> None:
        self._folder.publish(name)
        self._last_upload = time.monotonic()

    def _unpublish(self, chosen: Callable[[str], bool]) -> None:
        for name in sorted(filter(chosen, list(self._folder.removed))):
            if name.startswith("state/"):
                self._folder.unpublish(f"{name}/{NOTE}")
            self._folder.unpublish(name)
            self._folder.removed.discard(name)

    def _failed(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._report(
                f"Cannot reach {self._folder.location}: {error}. Training goes on, and the run is "
                "kept locally until the upload works again."
            )


class _Lane:
    """Runs a job on a thread when it is due, and again until it succeeds."""

    def __init__(self, job: Callable[[], None], failed: Callable[[Exception], None]) -> None:
        self._job = job
        self._failed = failed
        self._due: float | None = None
        self._changed = threading.Condition()
        self.failing = False
        self._working = False
        self._waiters: list[threading.Event] = []

    def ask(self, within: float) -> None:
        with self._changed:
            self._due = min(self._due or float("inf"), time.monotonic() + within)
            self._changed.notify()
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name="nbtrain-upload", daemon=True).start()

    def ask_now(self) -> threading.Event:
        """The event is set once a job that starts after this call has succeeded."""
        with self._changed:
            self._waiters.append(threading.Event())
            self.ask(0)
            return self._waiters[-1]

    def _work(self) -> None:
        while True:
            with self._changed:
                while self._due is not None and self._due > time.monotonic():
                    self._changed.wait(self._due - time.monotonic())
                if self._due is None:
                    self._working = False
                    return
                self._due, served = None, self._waiters[:]
            try:
                self._job()
                self.failing = False
                for done in served:
                    self._waiters.remove(done)
                    done.set()
            except Exception as error:  # each store has errors of its own
                self.failing = True
                self._failed(error)
                self.ask(min(PERIOD, 2.0))
