"""Where a folder is now, after somebody has renamed or moved it."""

import contextlib
import os
import sys
import weakref
from pathlib import Path


class Anchor:
    """Holds a folder open, so that Linux or macOS can tell its path. Windows cannot."""

    def __init__(self, path: Path) -> None:
        self._descriptor, self._path = -1, ""
        with contextlib.suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._path = self._look()

    def new_place(self) -> str | None:
        """The folder's path, if that has changed since the last call and it is not deleted."""
        with contextlib.suppress(OSError):
            now = self._look() if self._path else ""
            if now != self._path and os.path.samestat(os.stat(now), os.fstat(self._descriptor)):
                self._path = now
                return now
        return None

    def _look(self) -> str:
        if sys.platform == "darwin":
            import fcntl

            found = fcntl.fcntl(self._descriptor, fcntl.F_GETPATH, bytes(1024))
            return os.fsdecode(found.rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{self._descriptor}")
