"""The runs' replay/ folders as one cache: all under one root share a budget on the disk."""

import contextlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from nbtrain.tracking.format import manifest as manifests

FOLDER = "replay"
VARIABLE = "NBTRAIN_REPLAY_GB"
ENTRY = re.compile(r"\.?(\d+-[0-9a-f]{8}(-first)?\.zip|\d+|frozen-[0-9a-f]{8})(\.[0-9a-f]{8})?")
_MOST_BYTES, _SHARE = 20 * 10**9, 0.1
_TRUSTED_SECONDS = 60.0  # for which a count of the other runs' bytes serves

_lock = threading.Lock()  # guards the counts; no other lock is taken inside it
_counts: dict[Path, tuple[float, dict[Path, int]]] = {}  # by root: when, and each folder's bytes


def given_budget() -> float | None:
    if not (text := os.environ.get(VARIABLE)):
        return None
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 10**9
    raise ValueError(f"${VARIABLE} must be a number of gigabytes, such as 20, not {text!r:.60}.")


def room_for(run: Path, wanted: int) -> float:
    """The bytes that a run's folder may hold. If that is under `wanted`, the oldest other runs give
    way first, but none that is being written or replayed."""
    own, root = run / FOLDER, _root_of(run)
    with _lock:
        when, sizes = _counts.get(root, (-_TRUSTED_SECONDS, {}))
        is_stale = time.monotonic() - when >= _TRUSTED_SECONDS
        if is_stale or _room(run, sizes) < wanted:
            sizes = {folder: size_of(folder) for folder in _folders(root)}
            _counts[root] = time.monotonic(), sizes
        if _room(run, sizes) < wanted <= _room(run, sizes) + sum(sizes.values()):
            for folder in _idle_ones([one for one in sizes if one != own and sizes[one]]):
                if _room(run, sizes) < wanted and _clear_if_unused(folder):
                    sizes[folder] = 0
        room = _room(run, sizes)
        sizes[own] = int(max(0, min(wanted, room)))
        return room


def give_way(run: Path, needed: float) -> None:
    """Clear folders until the disk has so many bytes free: idle runs' first, this one's last."""

    def is_short() -> bool:
        return shutil.disk_usage(run).free < needed

    with contextlib.suppress(OSError):
        if is_short():
            others = [one for one in _folders(_root_of(run)) if one != run / FOLDER]
            for folder in dict.fromkeys([*_idle_ones(others), *others, run / FOLDER]):
                if is_short():
                    clear(folder)


@contextlib.contextmanager
def using(run: Path) -> Iterator[None]:
    """Keep a run's folder from giving way to others, also to those of other processes."""
    with _locked(run / FOLDER, shared=True):
        yield


def size_of(path: Path) -> int:
    """A folder's bytes. A file with several names counts in equal parts for each, and not at all
    while a checkpoint of the same run needs it, as it does a frozen base."""
    files = list(_files(path))
    if any(one.st_nlink > 1 for one in files):
        needed = {one.st_ino for one in _files(path.parent / "state")}
        files = [one for one in files if one.st_ino not in needed]
    return sum(one.st_size // one.st_nlink for one in files)


def _files(path: Path) -> Iterator[os.stat_result]:
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):
                yield os.lstat(os.path.join(folder, name))


def clear(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path in [one for one in folder.iterdir() if ENTRY.fullmatch(one.name)]:
            remove(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _room(run: Path, sizes: dict[Path, int]) -> float:
    budget = given_budget()
    if budget is None:
        budget = min(_MOST_BYTES, _SHARE * (sum(sizes.values()) + shutil.disk_usage(run).free))
    return budget - sum(size for folder, size in sizes.items() if folder != run / FOLDER)


def _root_of(run: Path) -> Path:
    return run.parent.parent if (run.parent / manifests.SWEEP_FILE).exists() else run.parent


def _folders(root: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for child in list(root.iterdir()):
            if os.path.isfile(child / manifests.FILE):
                yield from [child / FOLDER] * (not os.path.islink(child / FOLDER))
            elif os.path.isfile(child / manifests.SWEEP_FILE):
                yield from _folders(child)


def _idle_ones(folders: list[Path]) -> list[Path]:
    """Those of the runs that nobody writes, the one that was written longest ago first."""
    found = []
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            run = manifests.loads((folder.parent / manifests.FILE).read_bytes(), str(folder.parent))
            if run is not None and run.current_status() != "running":
                found.append((run.heartbeat or run.created, folder))
    return [folder for _, folder in sorted(found)]


def _clear_if_unused(folder: Path) -> bool:
    with _locked(folder, shared=False) as is_free:
        if is_free:
            clear(folder)
        return is_free


@contextlib.contextmanager
def _locked(folder: Path, *, shared: bool) -> Iterator[bool]:
    """Gives False if somebody else has the lock. Where there are no locks, nobody has."""
    with contextlib.ExitStack() as stack:
        is_free = True
        if sys.platform != "win32":
            import fcntl

            try:
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                is_free = not isinstance(error, BlockingIOError)
        yield is_free
