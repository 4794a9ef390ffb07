"""Folders behind an fsspec URL or on a mounted Drive, which are written through a local copy."""

import contextlib
import errno
import functools
import os
import posixpath
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbtrain._files import rename, replacing
from nbtrain.tracking.storage import shutdown
from nbtrain.tracking.storage.folder import Folder

# On these mounts an append uploads the whole file again, or stays invisible until it is closed.
DRIVE_MOUNTS = ("/content/drive", "/content/gdrive", "/gdrive")
# Drive's cache sends a file on later, and gives no sign when it has. It gets this many seconds.
DRIVE_GRACE = 120.0

_copies: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # and who made each


class RemoteFolder(Folder):
    """A folder in a store. Files are written in a local copy, and published. Reads see both."""

    is_shared = moves_on_rename = False

    def __init__(self, location: str) -> None:
        import fsspec

        super().__init__(location)
        self._fs, self._base = fsspec.core.url_to_fs(location)
        self.lock = threading.RLock()  # keeps the local copy in step with the next two
        self.removed: dict[str, object] = {}  # still on the remote side; a new value each time
        self.published: set[str] = set()  # the files that both sides have
        self.begun: set[str] = set()  # the checkpoints whose upload has begun, or is over
        self._seen: dict[str, dict[str, int | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    @functools.cached_property
    def local(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="nbtrain-"))
        self.cleanup = weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        self.cleanup.atexit = False  # that could come before the last upload
        _copies[self] = os.getpid()
        shutdown.register(_remove_copies, order=3)
        return path

    def path(self, name: str = "") -> Path | str:
        return posixpath.join(self.location, name) if name else self.location

    def mounted_path(self) -> Path:
        raise FileNotFoundError(
            f"{self.location} is not a folder on this machine. Pass a local or mounted one."
        )

    def afresh(self) -> Folder:
        return type(self)(self.location)

    def is_there(self, has_own_files: Callable[[], bool]) -> bool:
        return self.local.exists()  # a delete removes the whole copy

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        yield  # a store has no locks

    def listing(self, under: str = "") -> dict[str, int | None]:
        try:
            self._fs.invalidate_cache()
            entries: list[dict[str, Any]] = self._fs.ls(self._path(under), detail=True)
            self._seen[under] = {
                name: None if entry["type"] == "directory" else entry["size"]
                for entry in entries
                if (name := posixpath.basename(entry["name"].rstrip("/")))
                and entry["name"].strip("/") != self._path(under).strip("/")
            }
        except (FileNotFoundError, NotADirectoryError) as error:
            gone = str(error.filename)
            if os.path.dirname(gone) == self._path(under) and not os.path.lexists(gone):
                return self.listing(under)  # a file was removed since the scan
            self._seen[under] = {}
        except Exception:  # each store has errors of its own
            if under not in self._seen:
                raise
        prefix = f"{under}/" if under else ""
        found = {k: v for k, v in self._seen[under].items() if prefix + k not in self.removed}
        own = super().listing(under).items() if "local" in vars(self) else ()
        return found | {k: v for k, v in own if prefix + k not in self.published or k not in found}

    def read(self, name: str) -> bytes | None:
        own = super().read(name) if "local" in vars(self) else None
        return own if own is not None else self.read_published(name)

    def read_published(self, name: str) -> bytes | None:
        try:
            self._fs.invalidate_cache()
            return bytes(self._fs.cat_file(self._path(name)))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="nbtrain-") as scratch:
            yield Path(scratch, "draft")
            self.publish(name, Path(scratch, "draft"))

    def create(self, name: str, data: bytes) -> None:
        self._claim()
        self._fs.pipe_file(self._path(name), data, mode="create")
        self._seen |= {"": {}, "data": {}, "state": {}}

    def check_reachable(self) -> None:
        """Raise if the bucket is missing. S3 would make it, and so a typing error a new one."""
        top = self._base.lstrip("/").partition("/")[0]
        bucket = self._base[: self._base.index(top) + len(top)]
        made_on_demand = "memory://" in self.location
        if not (made_on_demand or self._fs.exists(self._base) or self._fs.exists(bucket)):
            raise FileNotFoundError(
                f"Cannot write to {self.location}: there is no bucket {top!r}, or you have no "
                "access to it. Check its spelling, or create it first."
            )

    def prepare(self) -> None:
        self.check_reachable()
        self._fs.makedirs(self._base, exist_ok=True)

    def fetch(self, name: str, size: int | None = None) -> Path:
        target = self.local / name
        if target.exists() and (size is None or target.stat().st_size >= size):
            return target
        with tempfile.TemporaryDirectory(prefix=".fetch-", dir=self.local) as draft:
            files = self._files(name)
            for file in files:
                Path(draft, file).parent.mkdir(parents=True, exist_ok=True)
                self._fs.get_file(self._path(file), os.path.join(draft, file))
            target.parent.mkdir(parents=True, exist_ok=True)
            with self.lock:
                if files:
                    rename(Path(draft, name), target)
                self.published.update(files)
        return target

    def drop_copy(self, name: str) -> None:
        with self.lock:
            if name in self.published:
                self.forget(name)

    def forget(self, name: str) -> None:
        with self.lock:
            self.published -= {one for one in self.published if f"{one}/".startswith(f"{name}/")}
            super().remove(name)

    def forget_all(self) -> None:
        shutil.rmtree(self.local, ignore_errors=True)

    def remove(self, name: str) -> None:
        with self.lock:
            self.removed[name] = object()
            self.forget(name)

    def erase(self, name: str) -> None:
        self.unpublish(name)
        self.forget(name)

    def erase_if_empty(self, name: str) -> None:
        self._fs.invalidate_cache()
        with contextlib.suppress(OSError):
            found = self._fs.find(self._path(name))
            if not found:
                self._fs.rmdir(self._path(name))
            elif [key.lstrip("/") for key in found] == [f"{self._path(name)}/".lstrip("/")]:
                self._fs.rm_file(found[0])  # the folder's marker

    def keep_track(self) -> None:
        """Nobody moves the local copy."""

    def relocate(self, target: Folder, twins: list[Folder]) -> None:
        """A store cannot move a folder at once, so it keeps its name."""

    def replace(self, draft: Path, name: str) -> None:
        with self.lock:
            self.remove(name)
            rename(draft, self.local / name)

    def move(self, name: str, new_name: str) -> None:
        self.copy_published(name, new_name)
        self.erase(name)

    def line_to_move(self, name: str, new_name: str) -> str:
        old, new = self.path(name), self.path(new_name)
        return f"import fsspec; fsspec.url_to_fs({old!r})[0].mv({old!r}, {new!r}, True)"

    def move_to(self, other: Folder, name: str) -> None:
        self.copy_to(other, name)
        self.erase(name)

    def copy_to(self, other: Folder, name: str) -> None:
        assert isinstance(other, RemoteFolder)
        own = (path for path in (self.local / name).rglob("*") if path.is_file())
        if not self.published.issuperset(x.relative_to(self.local).as_posix() for x in own):
            raise OSError(f"{self.path(name)} is not uploaded yet. Try again once it is.")
        self.copy_published(name, name, other)

    def sync(self, name: str) -> None:
        """Do nothing: the local copy does not outlast the process, and uploads keep the order."""

    def publish(self, name: str, source: Path) -> None:
        self._fs.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        self._fs.put_file(str(source), self._path(name))

    def publish_grown(self, name: str, data: bytes) -> None:
        """Publish a file of which a beginning may be there already."""
        self._fs.pipe_file(self._path(name), data)

    def unpublish(self, name: str) -> None:
        self._fs.invalidate_cache()
        if self._fs.exists(self._path(name)):
            self._fs.rm(self._path(name), recursive=True)

    def copy_published(self, name: str, new_name: str, into: "RemoteFolder | None" = None) -> None:
        """Copy within the store, file by file, since what a store makes of a folder's copy differs.
        JSON goes last, as a checkpoint's metadata must."""
        for file in sorted(self._files(name), key=lambda file: file.endswith(".json")):
            target = (into or self)._path(new_name + file.removeprefix(name))
            self._fs.makedirs(posixpath.dirname(target), exist_ok=True)
            self._fs.cp_file(self._path(file), target)

    def _claim(self) -> None:
        if self._fs.exists(self._base):
            raise FileExistsError(self.location)
        self._fs.makedirs(self._base, exist_ok=True)

    def _files(self, name: str) -> list[str]:
        """The files at or under `name`, without the objects `folder/` that gcsfuse leaves."""
        self._fs.invalidate_cache()
        source = self._path(name).lstrip("/")
        found = (key for key in self._fs.find(self._path(name)) if not key.endswith("/"))
        return [name + file.lstrip("/").removeprefix(source) for file in found]

    def _path(self, name: str) -> str:
        return f"{self._base}/{name}".rstrip("/")


class DriveFolder(RemoteFolder):
    """A folder on Google Drive, as Colab mounts it."""

    # Users know it by its path.
    path, mounted_path, line_to_move = Folder.path, Folder.mounted_path, Folder.line_to_move

    def check_reachable(self) -> None:
        """Raise if Drive is not mounted, as the files would then be lost with the machine."""
        mount, path = drive_mount(self.location), Path(self.location).resolve()
        assert mount is not None
        mounted = any(os.path.ismount(p) for p in (path, *path.parents) if p.is_relative_to(mount))
        # Elsewhere than in Colab, a program may keep a plain folder in step with Drive.
        if not (mounted or ("COLAB_RELEASE_TAG" not in os.environ and any(mount.glob("*")))):
            raise FileNotFoundError(
                errno.ENOENT,
                f"Drive is not mounted at {mount}, so {self.location} would be lost with this "
                f'machine. First run: from google.colab import drive; drive.mount("{mount}")',
            )

    def publish(self, name: str, source: Path) -> None:
        self.check_reachable()
        target = Path(self.location, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:  # unlike an upload to a store, a copy is seen half done
            shutil.copyfile(source, draft)

    def publish_grown(self, name: str, data: bytes) -> None:
        """Append to the file. TensorBoard keeps it open, and would not see one in its place."""
        self.check_reachable()
        with open(Path(self.location, name), "ab") as file:
            file.write(data[file.tell() :])

    def spared(self, steps: list[int], mark: str) -> list[int]:
        """The newest two, and each one on Drive until a later one has had the time to arrive."""
        spared = []
        for step in reversed(steps):
            try:
                age = time.time() - os.path.getmtime(self._path(f"state/{step}/{mark}"))
            except OSError:
                spared += [step] if f"state/{step}" in self.begun else []
            else:
                spared.append(step)
                if age >= DRIVE_GRACE:
                    break
        return spared + steps[-2:]

    def unpublish(self, name: str) -> None:
        """Empty the files and then delete them, since Drive's trash still takes up the quota."""
        for file in self._files(name):
            if not os.path.islink(self._path(file)):
                os.truncate(self._path(file), 0)
        super().unpublish(name)

    def _claim(self) -> None:
        os.mkdir(self.location)


def drive_mount(path: str) -> Path | None:
    real = Path(os.path.realpath(path))
    return next((Path(mount) for mount in DRIVE_MOUNTS if real.is_relative_to(mount)), None)


def _remove_copies() -> None:
    for folder, pid in list(_copies.items()):
        if pid == os.getpid() and folder.cleanup.detach():
            shutil.rmtree(folder.local, ignore_errors=True)
