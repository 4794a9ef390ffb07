"""A folder on a local disk, with the few operations that a run needs."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from nbtrain._files import rename, replacing, sync
from nbtrain.tracking.storage.anchor import Anchor


class Folder:
    """A local folder. Files are named by relative paths with forward slashes.

    Its methods are all that a caller may want of any kind of storage. Those that concern a local
    copy do nothing here.
    """

    is_shared = True  # other processes see at once what is written under `local`
    moves_on_rename = True  # so a folder's name tells which names its run may have

    _anchor: Anchor | None = None

    def __init__(self, location: str) -> None:
        self.location = location

    @property
    def name(self) -> str:
        return os.path.basename(self.location)

    @functools.cached_property
    def local(self) -> Path:
        """Where this process reads and writes the files."""
        return Path(self.location)

    def child(self, name: str) -> Folder:
        return type(self)(str(self.path(name)))

    def path(self, name: str = "") -> Path | str:
        """A file or subfolder as users know it: a `Path`, or a URL as a string."""
        return Path(self.location, name)

    def mounted_path(self) -> Path:
        """The folder itself, for a program that needs a file system. It raises for a URL."""
        return Path(self.location)

    def afresh(self) -> Folder:
        """The same folder, without a local copy that would hide what others have published."""
        return self

    def keep_track(self) -> None:
        """From now on, `follow` finds the folder if somebody renames or moves it."""
        self._anchor = Anchor(self.local)

    def follow(self) -> None:
        if (anchor := self._anchor) is not None and (moved := anchor.new_place()) is not None:
            self.location, self.local = moved, Path(moved)

    def lose_track(self) -> None:
        self._anchor = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_anchor": None}

    def is_there(self, has_own_files: Callable[[], bool]) -> bool:
        """Whether its writer can go on. A deleted run may leave other people's files behind."""
        return self.local.exists() and has_own_files()

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keeps two processes on one machine from passing a check of the owner at the same time."""
        if sys.platform == "win32" or not self.local.exists():
            yield
            return
        import fcntl

        descriptor = os.open(self.local, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):  # closing would not unlock it in a forked child
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def listing(self, under: str = "") -> dict[str, int | None]:
        """Each file's size, and None for each subfolder. Empty if there is no such folder."""
        found: dict[str, int | None] = {}
        try:
            entries = list(os.scandir(self.local / under))
        except (FileNotFoundError, NotADirectoryError):
            return found
        for entry in entries:
            try:
                if entry.is_dir() or entry.is_file():
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
            except OSError:  # removed since the scan
                continue
        return found

    def read(self, name: str) -> bytes | None:
        try:
            return (self.local / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_published(self, name: str) -> bytes | None:
        """The file as other processes see it."""
        return self.read(name)

    def write(self, name: str, data: bytes) -> None:
        """Replace a file atomically."""
        with replacing(self.local / name) as draft:
            draft.write_bytes(data)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A local draft, which then becomes the published file, all at once."""
        with replacing(target := self.local / name) as draft:
            yield draft
            if target.exists():  # else a power cut could leave neither
                sync(draft)

    def publish(self, name: str, source: Path) -> None:
        """Make a local file the one that others see under `name`. It may be moved for that."""
        if source != (target := self.local / name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)

    def create(self, name: str, data: bytes) -> None:
        """Make this folder with its first file. Only one of many who try gets no error."""
        os.mkdir(self.location)
        self.write(name, data)

    def check_reachable(self) -> None:
        """Raise if what is written here would not arrive where the user expects it."""

    def prepare(self) -> None:
        os.makedirs(self.location, exist_ok=True)

    def fetch(self, name: str, size: int | None = None) -> Path:
        """The local path of a file or subfolder."""
        return self.local / name

    def drop_copy(self, name: str) -> None:
        """Free the room of a file that `fetch` has brought."""

    def forget(self, name: str) -> None:
        """Drop the local copy of what another process writes, and may replace."""

    def forget_all(self) -> None:
        """Drop the whole local copy, after the run is deleted."""

    def remove(self, name: str) -> None:
        path = self.local / name
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        else:  # a folder is never seen half removed
            gone = path.with_name(f".{path.name}.{os.urandom(4).hex()}.gone")
            rename(path, gone)
            shutil.rmtree(gone, ignore_errors=True)

    def spared(self, steps: list[int], mark: str) -> list[int]:
        """Of the checkpoints at these steps, in order, those that a save must not remove yet,
        whatever its `keep`. The file `mark` is the last of each to be published."""
        return []

    def erase(self, name: str) -> None:
        """Remove a file or subfolder at once for all who look, where `remove` may take a while."""
        self.remove(name)

    def erase_if_empty(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path(name))

    def relocate(self, target: Folder, twins: list[Folder]) -> None:
        """Move the folder of a renamed run. `twins` are other objects for it, which follow."""
        os.rename(self.local, target.local)
        for folder in (self, *twins):
            folder.location, folder.local = target.location, target.local

    def replace(self, draft: Path, name: str) -> None:
        """Make a finished draft the subfolder `name`. Until then, an earlier one is `.name.old`."""
        target = self.local / name
        old = target.with_name(f".{target.name}.old")
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)
            rename(target, old)
        rename(draft, target)
        shutil.rmtree(old, ignore_errors=True)

    def move(self, name: str, new_name: str) -> None:
        rename(self.local / name, self.local / new_name)

    def line_to_move(self, name: str, new_name: str) -> str:
        """A line of Python with which a user can do what `move` does."""
        return f"import os; os.rename({str(self.path(name))!r}, {str(self.path(new_name))!r})"

    def move_to(self, other: Folder, name: str) -> None:
        """Give a subfolder to another run on the same disk or store."""
        (other.local / name).parent.mkdir(exist_ok=True)
        rename(self.local / name, other.local / name)

    def copy_to(self, other: Folder, name: str) -> None:
        """Give another run a subfolder that this one still needs, and whose files never change."""
        target = other.local / name
        shutil.rmtree(draft := target.with_name(f".{target.name}.new"), ignore_errors=True)
        shutil.copytree(self.local / name, draft, copy_function=_link)
        other.replace(draft, name)

    def sync(self, name: str) -> None:
        """Wait until a subfolder, with all in it and its own name, would outlast a power cut."""
        top = self.local / name
        for path in (*top.rglob("*"), top, top.parent):
            sync(path)


def _link(source: str, target: str) -> None:
    """A frozen base can take gigabytes. Mounted buckets have no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
