"""The files in a run's data/, and which of them count. See docs/reference/run-format.md."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from nbtrain.tracking.storage.folder import Folder

NAME = re.compile(r"(\d{6,12})(?:(?:-after-(-?\d{1,19}))?\.rec|-(\d{6,12})\.parquet)")


@dataclass(frozen=True)
class DataFile:
    """A file in data/. A file of records has one number, and a Parquet file replaces all from
    `first` to `last`.

    One with `after` is an empty marker: it drops the later steps of earlier files.
    """

    name: str
    first: int
    last: int
    after: int | None = None
    size: int = 0

    @property
    def is_parquet(self) -> bool:
        return self.name.endswith(".parquet")


def listed(folder: Folder, written: Iterable[str] = ()) -> list[DataFile]:
    """The files in data/, in order. Any of the `written` ones that is gone has a size of -1."""
    sizes = dict.fromkeys(written, -1) | folder.listing("data")
    found = [
        DataFile(f"data/{name}", int(m[1]), int(m[3] or m[1]), int(m[2]) if m[2] else None, size)
        for name, size in sizes.items()
        if size is not None and (m := NAME.fullmatch(name))
    ]
    return sorted(found, key=lambda file: (file.first, -file.last, not file.is_parquet))


def counting(files: Iterable[DataFile]) -> list[DataFile]:
    """The files without those that a compaction has replaced, and has yet to remove."""
    found, replaced = [], -1
    for file in files:
        if file.last > replaced:
            found.append(file)
            replaced = file.last if file.is_parquet and file.size >= 0 else replaced
    return found


def limits(files: list[DataFile]) -> dict[str, int]:
    """The last step that counts, in each file that comes before a marker."""
    found, limit = {}, None
    for file in reversed(files):
        if file.after is not None:
            limit = file.after if limit is None else min(limit, file.after)
        elif limit is not None:
            found[file.name] = limit
    return found


def open_rewind(folder: Folder, written: Iterable[str]) -> int | None:
    """The step that the run went back to, if no fit has written since."""
    return next((file.after for file in counting(listed(folder, written))[-1:]), None)


def is_cut(file: DataFile, sizes: dict[str, int]) -> bool:
    """Whether a file is gone, or shorter than its writer left it."""
    return file.size < sizes.get(file.name.removeprefix("data/"), 0)
