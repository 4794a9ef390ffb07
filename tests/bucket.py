"""`bucket://`: a store that processes can share. As in a real one, there are only whole objects:
no folder, no rename and no append. They lie in ./bucket, each under its quoted key."""

import io
import os
import urllib.parse
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec


class Bucket(fsspec.AbstractFileSystem):
    protocol = "bucket"
    cachable = False
    refuses = staticmethod(lambda key: False)

    def _file(self, path):
        return Path("bucket", urllib.parse.quote(self._strip_protocol(path), safe="")).resolve()

    def keys(self):
        names = (path.name for path in Path("bucket").iterdir())
        return sorted(urllib.parse.unquote(name) for name in names if name[0] != ".")

    def ls(self, path, detail=True, **options):
        path, found = self._strip_protocol(path), {}
        for key in self.keys():
            if key == path or key.startswith(f"{path}/"):
                name = "/".join(key.split("/")[: path.count("/") + 2])
                try:
                    size = self._file(key).stat().st_size
                except FileNotFoundError:
                    continue
                kind = "file" if name == key else "directory"
                found[name] = {"name": name, "type": kind, "size": size * (name == key)}
        if not found and "/" in path:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def info(self, path, **options):
        path = self._strip_protocol(path)
        own = [entry for entry in self.ls(path) if entry["name"] == path]
        return own[0] if own else {"name": path, "type": "directory", "size": 0}

    def _open(self, path, mode="rb", **options):
        assert mode == "rb", "an object is written in one piece"
        return io.BytesIO(self._file(path).read_bytes())

    def cat_file(self, path, **options):
        return self._file(path).read_bytes()

    def pipe_file(self, path, value, mode="overwrite", **options):
        if self.refuses(path):
            raise ConnectionError(f"the store refuses {path}")
        if mode == "create" and self._file(path).exists():
            raise FileExistsError(path)
        (draft := Path("bucket", f".{os.urandom(8).hex()}")).write_bytes(value)
        draft.rename(self._file(path))

    def put_file(self, lpath, rpath, **options):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def get_file(self, rpath, lpath, **options):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def cp_file(self, source, target, **options):
        self.pipe_file(target, self.cat_file(source))

    def rm_file(self, path):
        self._file(path).unlink(missing_ok=True)

    def mv(self, *arguments, **options):
        raise NotImplementedError("a bucket cannot rename")


class Marked(Bucket):
    """As gcsfs shows a bucket that gcsfuse has written, with an empty object `folder/` for each
    folder. `ls` has that as the folder itself, and `find` as a file."""

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://")

    def ls(self, path, detail=True, **options):
        entries = super().ls(path.rstrip("/"), detail=True)
        for entry in entries:
            if entry["name"].endswith("/"):
                entry.update(name=entry["name"][:-1], type="directory")
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path, **options):
        path, keys = self._strip_protocol(path), self.keys()
        return [key for key in keys if key == path or key.startswith(f"{path}/")]

    def copy_in(self, folder, url):
        for path in (folder, *folder.rglob("*")):
            key = "/".join((url, *path.relative_to(folder).parts))
            self.pipe_file(f"{key}/", b"") if path.is_dir() else self.put_file(path, key)


class Connected(Bucket):
    """As gcsfs, it closes its session in a finalizer. As aiohttp, it connects in a thread pool."""

    has_session = is_closed = is_connected = False

    def pipe_file(self, path, value, **options):
        if not Connected.has_session:
            Connected.has_session = True
            weakref.finalize(Connected, setattr, Connected, "is_closed", True)
        if Connected.is_closed:
            raise RuntimeError("Session is closed")
        if not Connected.is_connected:
            with ThreadPoolExecutor(1) as pool:
                Connected.is_connected = pool.submit(lambda: True).result()
        super().pipe_file(path, value, **options)


def mount(kind=Bucket):
    Path("bucket").mkdir(exist_ok=True)
    fsspec.register_implementation("bucket", kind, clobber=True)
    return kind()
