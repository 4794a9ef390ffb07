"""Writing a file so that nobody ever sees half of it, and telling whether it is still the same."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, which then takes the place of `path`. An error leaves no draft."""
    draft = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}")
    try:
        yield draft
        rename(draft, path)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
            del error.filename2
        draft.unlink(missing_ok=True)
        raise


def rename(source: Path, target: Path) -> None:
    """Windows refuses this while a reader has the file open, so it is tried for two seconds."""
    for attempt in range(10):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.002 * 2**attempt)
    os.replace(source, target)


def sync(path: Path) -> None:
    """Write a file, or a folder's entries, through to the disk. Some systems cannot do so."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def checksum(file: BinaryIO) -> str:
    """The CRC-32C of the rest of a file, as eight hexadecimal digits."""
    crc = 0
    while block := file.read(2**22):
        crc = google_crc32c.extend(crc, block)
    return f"{crc:08x}"
