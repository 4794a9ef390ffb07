"""The safetensors files that hold one model, as its publisher has cut it up."""

import json
import os
import re
from pathlib import Path

from nbtrain.checkpoints.safetensors_file import Reader
from nbtrain.tracking.storage.folder import Folder

INDEX = ".safetensors.index.json"
_NUMBERED = re.compile(r"(.+)-\d+-of-(\d+)\.safetensors")


def chosen_in(folder: Folder) -> list[str]:
    """The names in a folder that stand for its model: an index, one file, or numbered shards."""
    names = sorted(name for name in folder.listing() if not name.startswith("."))  # as macOS's
    indexes = [name for name in names if name.endswith(INDEX)]
    wholes = [name for name in names if f"{name}.index.json" in indexes]  # such as a later export
    files = indexes + wholes or [name for name in names if name.endswith(".safetensors")]
    sets = {match and match.groups() for match in map(_NUMBERED.fullmatch, files)}
    if len(files) > 1 and (len(sets) > 1 or None in sets):
        raise ValueError(f"{folder.location} holds several models: {files[:5]}. Name one file.")
    for _, count in filter(None, sets):
        if int(count) != len(files):
            raise FileNotFoundError(
                f"{folder.location} holds {len(files)} of {int(count)} shards. Get the others."
            )
    return files


def readers(folder: Folder, names: list[str]) -> dict[str, Reader]:
    """For each array, the file that holds it. An index stands for the files that it names."""
    places = _index(folder, names[0]) if names[0].endswith(".json") else None
    found: dict[str, Reader] = {}
    for name in names if places is None else sorted(set(places.values())):
        if not (path := folder.fetch(name)).is_file():
            raise FileNotFoundError(f"{folder.path(name)} is missing. Get that shard too.")
        reader = Reader(path, str(folder.path(name)))
        own = [key for key in reader.shapes if places is None or places.get(key) == name]
        for key in found.keys() & own:
            raise ValueError(f"Two shards in {folder.location} hold {key}. Name their index.")
        found |= dict.fromkeys(own, reader)
    for key in (places or {}).keys() - found.keys():
        raise ValueError(
            f"{folder.path(names[0])} lists {key}, which its shard lacks. Get it anew."
        )
    return found


def _index(folder: Folder, name: str) -> dict[str, str]:
    try:
        places = dict(json.loads(Path(folder.fetch(name)).read_bytes())["weight_map"])
        if all(os.path.basename(file) == file for file in places.values()):
            return places
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(
        f"{folder.path(name)} is no index of safetensors files: that has a weight_map, which names "
        "a file in its own folder for each array."
    )
