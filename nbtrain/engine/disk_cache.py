"""nbtrain's programs in JAX's persistent cache, so that a new process compiles none of them.

JAX has one switch for the whole process, and its own store neither checks an entry nor replaces a
damaged one. So this store serves only while a thread is inside `keeping`.
"""

import contextlib
import functools
import os
import platform
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs

from nbtrain.engine import jax_internals

MAX_BYTES, MAX_ENTRIES = 2**30, 4096
_WRITES_PER_TRIM = 64
_OFF = "0", "off", "false", "no"


class Store:
    """A folder of programs. The ones that were used longest ago give way. It raises nothing."""

    def __init__(self, path: Path, processor: str) -> None:
        self._path, self._processor = path, processor
        self._credit = 0  # the bytes that may be written before the next look at the folder

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            data = (file := self._file(key)).read_bytes()
            if data[:4] == _checksum(data[4:]) and data[4:]:
                with contextlib.suppress(OSError):
                    file.touch()
                return data[4:]
        return None

    def put(self, key: str, value: bytes) -> None:
        draft = self._path / f"{os.urandom(8).hex()}.draft"
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(_checksum(value) + value)
                draft.replace(self._file(key))
            finally:
                draft.unlink(missing_ok=True)
            self._credit -= max(len(value), MAX_BYTES // MAX_ENTRIES)
            if self._credit < 0:
                self._credit = _WRITES_PER_TRIM * MAX_BYTES // MAX_ENTRIES
                self._trim()

    def _file(self, key: str) -> Path:
        return self._path / f"{key[-64:]}-{self._processor}"

    def _trim(self) -> None:
        found = [(entry.stat(), entry.path) for entry in os.scandir(self._path)]
        size = 0
        for count, (stat, path) in enumerate(sorted(found, key=lambda one: -one[0].st_mtime), 1):
            size += stat.st_size
            if size > MAX_BYTES or count > MAX_ENTRIES:
                Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """A context whose compilations are ours. A cache that the user has set or turned off wins."""
    settings: Any = jax.config
    is_users = settings.jax_compilation_cache_dir or not settings.jax_enable_compilation_cache
    is_off = os.environ.get("NBTRAIN_CACHE", "").lower() in _OFF or jax.process_count() > 1
    with jax_internals.caching_in(None if is_users or is_off else _store()):
        yield


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, for a function of ours."""
    return keeping()(jax.jit(function, **options))


@functools.cache
def _store() -> Store | None:
    """None unless only this user can write there, as JAX runs what it finds."""
    try:
        path = platformdirs.user_cache_path("nbtrain") / "programs"
        path.mkdir(0o700, parents=True, exist_ok=True)
        found = path.stat()
    except OSError:
        return None
    is_private = os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)
    return Store(path, _processor()) if is_private else None


def _processor() -> str:
    """A digest of the instructions that it has, since several machines may share a home."""
    features = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        features += next((line for line in lines if re.match("flags|Features", line)), "")
    return _checksum(features.encode()).hex()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
