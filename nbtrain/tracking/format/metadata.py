"""nbtrain.json: all that a checkpoint holds beside its arrays. See docs/reference/run-format.md."""

import dataclasses
import io
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain._files import checksum
from nbtrain.tracking.format.manifest import NewerFormatError

FILE = "nbtrain.json"
FORMAT = 1

# What Orbax writes beside it. tests/checkpoints/test_orbax_internals.py watches these names.
ORBAX_COMMIT_FILE = "commit_success.txt"  # tells Orbax's own readers that a checkpoint is whole
ORBAX_SHARED_FOLDER = "array_metadatas"  # each process waits until the first has made it
ORBAX_FILES = re.compile(
    rf"{re.escape(ORBAX_COMMIT_FILE)}|{ORBAX_SHARED_FOLDER}|_METADATA|_CHECKPOINT_METADATA"
    r"|_sharding|_strings\.json|d|manifest\.ocdbt|ocdbt\.process_\w+"
)


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """A checkpoint's metadata. The first release did not write the fields with a default."""

    step: int
    epoch: int
    epoch_step: int
    examples: int
    position: dict[str, Any] | None
    means: dict[str, list[str]]
    tensor_rows: dict[str, int]
    best: dict[str, Any] | None
    arrays: dict[str, dict[str, Any]]
    frozen: str | None
    evaluated: dict[str, dict[str, Any]] = field(default_factory=dict)
    unevaluated: list[str] = field(default_factory=list)
    lr_scale: float = 1.0
    changes: str = "[]"
    edited: bool = False
    latecomers: list[dict[str, Any]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    frozen_checksums: dict[str, str] = field(default_factory=dict)

    def dumps(self) -> bytes:
        fields = json.loads(json.dumps({"format": FORMAT, **vars(self)}))
        return json.dumps(fields | {"checksum": _own_checksum(fields)}).encode()


def loads(data: bytes | None, where: object) -> Metadata | None:
    """The metadata in `data`, or None if it is missing or damaged."""
    try:
        fields = json.loads(data or b"")
        if fields["format"] <= FORMAT:
            stated = fields.pop("checksum", None)
            if (stated or "checksums" in fields) and stated != _own_checksum(fields):
                return None
            known = [one.name for one in dataclasses.fields(Metadata) if one.name in fields]
            found = Metadata(**{name: fields[name] for name in known})
            inside = found.frozen is None or os.path.basename(found.frozen) == found.frozen
            return found if inside else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    raise NewerFormatError(f"The checkpoint's {where}", fields["format"], FORMAT)


def checksums(folder: Path) -> dict[str, str]:
    """The checksum of each file under `folder`, by its relative path."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                found[path.relative_to(folder).as_posix()] = checksum(file)
    return found


def first_damaged(folder: Path, expected: dict[str, str]) -> str | None:
    """The first of the expected files that is missing or has other bytes."""
    found = checksums(folder) if expected else {}
    return next((name for name, crc in expected.items() if found.get(name) != crc), None)


def _own_checksum(fields: dict[str, Any]) -> str:
    return checksum(io.BytesIO(json.dumps(fields, sort_keys=True).encode()))
