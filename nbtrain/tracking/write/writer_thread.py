"""The thread that writes a run while the user's code goes on."""

import threading
import time
from collections.abc import Callable

from nbtrain.tracking.storage import shutdown
from nbtrain.tracking.write.forecast import disk_warning
from nbtrain.tracking.write.live_manifest import LiveManifest
from nbtrain.tracking.write.run_files import RunFiles

_TICK = 0.1
_FLUSH_PERIOD = 0.4
_HEARTBEAT_PERIOD = 2.0
_DISK_FORECAST_AFTER = 10.0


class WriterThread:
    """Flushes a run's files and keeps up its heartbeat. It ends when there is no work left."""

    def __init__(
        self,
        files: RunFiles,
        manifest: LiveManifest,
        on_tick: Callable[[], None],
        say: Callable[..., None],
    ) -> None:
        self._files, self._manifest, self._on_tick, self._say = files, manifest, on_tick, say
        self._thread: threading.Thread | None = None
        self._starting = threading.RLock()  # guards `_thread`; no other lock is taken inside it

    def wake(self) -> None:
        if self._thread is not None:
            return
        with self._starting:
            if self._thread is None and self._files.has_work() and not shutdown.exiting.is_set():
                self._thread = threading.Thread(target=self._work, name="nbtrain", daemon=True)
                self._thread.start()

    def join(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def _work(self) -> None:
        segments = self._files.segments
        flushed, measured, written = 0.0, time.monotonic(), segments.written
        while True:
            time.sleep(_TICK)
            if shutdown.exiting.is_set():
                return
            self._on_tick()
            if (now := time.monotonic()) - flushed < _FLUSH_PERIOD:
                continue
            flushed = now
            try:
                self._flush()
                if now - measured > _DISK_FORECAST_AFTER:
                    self._forecast((segments.written - written) / (now - measured))
                    measured, written = now, segments.written
            except Exception as error:  # the thread must live on, or all later values are lost
                self._say(f"Some values could not be recorded: {error!r}")
            with self._starting:
                self._thread = None  # first, so that a value logged just now starts another
                if not self._files.has_work():
                    return
                self._thread = threading.current_thread()

    def _flush(self) -> None:
        with self._files.lock:
            self._files.flush()
            run = self._manifest.now
            is_quiet = time.time() - run.heartbeat > _HEARTBEAT_PERIOD
            if self._files.is_unsaved or (run.status == "running" and is_quiet):
                self._files.write()

    def _forecast(self, bytes_per_second: float) -> None:
        warning = disk_warning(self._manifest.now, self._files.folder.local, bytes_per_second)
        if warning is not None and not self._files.is_unsaved:
            self._say(warning, topic="forecast")
