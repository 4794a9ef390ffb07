"""Deleting a run. Only the files that docs/reference/run-format.md names are removed."""

import os
import re
from collections.abc import Iterator

from nbtrain.tracking.format import data_files, metadata
from nbtrain.tracking.format.manifest import FILE, PARTS, PROFILES, TAGS_FILE
from nbtrain.tracking.manage import replay_cache
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read.record_reader import is_ours
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import ownership, registry

_FILES = {
    "": r"events\.out\.tfevents\.\d+\.nbtrain\.\d+|stop|order_[0-9a-f]{8}_[0-9a-f]{20}_.*"
    r"|\.(run\.json|nbtrain-tags\.json|nbtrain-examples\.npz)\.[0-9a-f]{8}|nbtrain-examples\.npz",
    "data": r"\.compacting-[0-9a-f]{8}",
}
_TRACE = r".*\.(xplane\.pb|trace\.json\.gz)"
_UNLISTED_STATE = re.compile(r"frozen-[-\d]+|\.(probe|\d+|frozen-[-\d]+)\.(old|new.*|\w+\.gone)")


def delete(source: RunSource) -> list[str]:
    """Delete a run, and return what stays. run.json goes last, so that it can be tried again."""
    folder = source.folder
    with folder.exclusively():
        source.check_idle("deleted")
        writers = registry.writers_of(folder)
        for writer in writers:
            writer.settle()
        written = ownership.check_free(folder.afresh()).sizes
        profiles = [f"{PROFILES}/{name}" for name in _entries(folder, PROFILES)]
        profiles = profiles if "profile" in _entries(folder, "plugins") else []
        parts = [f"{PARTS}/{x}" for x in _entries(folder, PARTS) if re.fullmatch("[0-9a-f]{8}", x)]
        own = [*_checkpoints(folder), *_records(folder, written), *_files(folder, profiles), *parts]
        own += [
            f"replay/{x}" for x in _entries(folder, "replay") if replay_cache.ENTRY.fullmatch(x)
        ]
        for name in [*own, TAGS_FILE, FILE]:
            folder.erase(name)
        states = [f"state/{name}" for name in _entries(folder, "state")]
        for name in (*states, *profiles, PROFILES, "plugins", PARTS, "state", "data", "replay", ""):
            folder.erase_if_empty(name)
        for one in (folder, *(writer.folder for writer in writers)):
            one.forget_all()
    return sorted(folder.listing())


def _files(folder: Folder, profiles: list[str]) -> Iterator[str]:
    for under, pattern in (_FILES | dict.fromkeys(profiles, _TRACE)).items():
        for name, size in _entries(folder, under).items():
            if size is not None and re.fullmatch(pattern, name):
                yield f"{under}/{name}".lstrip("/")


def _records(folder: Folder, written: dict[str, int]) -> Iterator[str]:
    """The files in data/ that run.json lists, or whose contents show that they are a run's."""
    entries = _entries(folder, "data")
    for file in data_files.listed(folder):
        name = file.name.removeprefix("data/")
        if name in entries and (name in written or not file.size or is_ours(folder, file)):
            yield file.name


def _checkpoints(folder: Folder) -> Iterator[str]:
    """The checkpoints' files. A step's folder without nbtrain.json may be another program's."""
    for name in _entries(folder, "state"):
        inside = _entries(folder, f"state/{name}")
        if _UNLISTED_STATE.fullmatch(name) or (name.isdecimal() and metadata.FILE in inside):
            own = [*filter(metadata.ORBAX_FILES.fullmatch, inside), metadata.FILE]
            yield from (f"state/{name}/{file}" for file in own if file in inside)


def _entries(folder: Folder, under: str) -> dict[str, int | None]:
    """A listing without links. A link is somebody else's, and so is all behind it."""
    if under and os.path.islink(folder.path(under)):
        return {}
    found = folder.listing(under).items()
    return {k: v for k, v in found if not os.path.islink(f"{folder.path(under)}/{k}")}
