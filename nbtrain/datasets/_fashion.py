"""Finding, downloading and checking the Fashion-MNIST files."""

import gzip
import hashlib
import http.client
import io
import os
import urllib.request
import zlib
from pathlib import Path

import numpy as np
import platformdirs

from nbtrain.tracking.storage.folder import Folder

URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
# SHA-256 of the uncompressed files, as Debian compresses them differently from the publisher.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MAX_BYTES = 48_000_000


def read(dir: str | os.PathLike[str] | None, name: str) -> np.ndarray:
    if dir is not None:
        content = _from_folder(Path(dir).expanduser(), name)
    elif (DEBIAN / f"{name}.gz").exists():
        content = _from_folder(DEBIAN, name)
    else:
        content = _from_cache(name)
    rank = content[3]
    shape = np.frombuffer(content, ">u4", rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def _from_folder(folder: Path, name: str) -> bytes:
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has no {name}.gz and no {name}. Name the folder that holds the four "
            "Fashion-MNIST files, or name none, and they are downloaded."
        )
    with path.open("rb") as file:
        content = _checked(file.read(_MAX_BYTES), name)
    if content is None:
        raise ValueError(
            f"{path} has the wrong checksum. It is damaged, or of another data set, such as MNIST, "
            f"whose files have the same names. Get it again from {URL}{name}.gz"
        )
    return content


def _from_cache(name: str) -> bytes:
    cache = Folder(str(platformdirs.user_cache_path("nbtrain") / "fashion-mnist"))
    if (content := _checked(cache.read(f"{name}.gz") or b"", name)) is not None:
        return content
    url = f"{URL}{name}.gz"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data = response.read(_MAX_BYTES)
        if (content := _checked(data, name)) is None:
            raise OSError("what came has the wrong checksum")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"Cannot download {url}: {error}. Put the four files in a folder and pass it, or "
            "install Debian's dataset-fashion-mnist."
        ) from None
    cache.prepare()
    cache.write(f"{name}.gz", data)
    return content


def _checked(data: bytes, name: str) -> bytes | None:
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MAX_BYTES)
    except (OSError, EOFError, zlib.error):
        return None
    return data if hashlib.sha256(data).hexdigest() == CHECKSUMS[name] else None
