"""A folder on a local disk, on a mounted Drive, or behind an fsspec URL."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from nbtrain._files import replacing

# On these mounts an append uploads the whole file again, or stays invisible until it is closed.
_DRIVE_MOUNTS = ("/content/drive/", "/content/gdrive/")


def at(location: str | os.PathLike[str]) -> Folder:
    text = os.fspath(location).removeprefix("file://")
    if "://" in text:
        return RemoteFolder(text.rstrip("/") if not text.endswith("://") else text)
    text = os.path.abspath(os.path.expanduser(text))
    on_drive = (os.path.realpath(text) + "/").startswith(_DRIVE_MOUNTS)
    return RemoteFolder(text) if on_drive else Folder(text)


def root(dir: str | os.PathLike[str] | None) -> Folder:
    """The folder that holds runs: `dir`, else $NBTRAIN_DIR, else ./runs."""
    return at(dir if dir is not None else os.environ.get("NBTRAIN_DIR") or "runs")


class Folder:
    """A local folder. Files are named by relative paths with forward slashes."""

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
        return type(self)(f"{self.location}/{name}")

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

    def create(self, name: str, data: bytes) -> None:
        """Make this folder with its first file. Only one of many who try gets no error."""
        os.mkdir(self.location)
        self.write(name, data)

    def prepare(self) -> None:
        os.makedirs(self.location, exist_ok=True)

    def fetch(self, name: str, size: int | None = None) -> Path:
        """The local path of a file or subfolder."""
        return self.local / name

    def remove(self, name: str) -> None:
        path = self.local / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


class RemoteFolder(Folder):
    """Files are written in a local copy, and a `Mirror` publishes them. Reads see both."""

    def __init__(self, location: str) -> None:
        import fsspec

        super().__init__(location)
        self._fs, self._base = fsspec.core.url_to_fs(location)
        self.removed: set[str] = set()  # gone from the local copy, and not yet from the remote
        self.published: dict[str, int] = {}  # the files that both sides have, with their sizes
        self._seen: dict[str, dict[str, int | None]] = {}

    @functools.cached_property
    def local(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="nbtrain-"))
        self.cleanup = weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return path

    def listing(self, under: str = "") -> dict[str, int | None]:
        try:
            self._fs.invalidate_cache()
            entries: list[dict[str, Any]] = self._fs.ls(self._path(under), detail=True)
            self._seen[under] = {
                name: None if entry["type"] == "directory" else entry["size"]
                for entry in entries
                if (name := os.path.basename(entry["name"].rstrip("/")))
                and entry["name"].strip("/") != self._path(under).strip("/")
            }
        except (FileNotFoundError, NotADirectoryError):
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

    def create(self, name: str, data: bytes) -> None:
        if "://" not in self.location:
            os.mkdir(self.location)
        elif self._fs.exists(self._base):
            raise FileExistsError(self.location)
        self._fs.makedirs(self._base, exist_ok=True)
        self._fs.pipe_file(self._path(name), data, mode="create")
        self._seen |= {"": {}, "data": {}, "state": {}}

    def prepare(self) -> None:
        self._fs.makedirs(self._base, exist_ok=True)

    def fetch(self, name: str, size: int | None = None) -> Path:
        target = self.local / name
        if target.exists() and (size is None or target.stat().st_size >= size):
            return target
        draft = Path(tempfile.mkdtemp(prefix=".fetch-", dir=self.local))
        source = self._path(name)
        for file in self._fs.find(source):
            relative = name + file.lstrip("/").removeprefix(source.lstrip("/"))
            (draft / relative).parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(file, str(draft / relative))
            self.published[relative] = (draft / relative).stat().st_size
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft / name, target)
        shutil.rmtree(draft)
        return target

    def remove(self, name: str) -> None:
        self.removed.add(name)
        for known in list(self.published):
            if known == name or known.startswith(name + "/"):
                del self.published[known]
        super().remove(name)

    def publish(self, name: str) -> None:
        source, target = self.local / name, self._path(name)
        size = source.stat().st_size
        self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        if "://" in self.location:
            self._fs.put_file(str(source), target)
        else:  # unlike an upload to a store, a copy to a mount can be seen half done
            draft = os.path.join(self._base, ".upload")
            shutil.copyfile(source, draft)
            os.replace(draft, target)
        self.published[name] = size

    def unpublish(self, name: str) -> None:
        self._fs.invalidate_cache()
        if self._fs.exists(self._path(name)):
            self._fs.rm(self._path(name), recursive=True)

    def _path(self, name: str) -> str:
        return f"{self._base}/{name}".rstrip("/")
