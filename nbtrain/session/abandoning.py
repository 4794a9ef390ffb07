"""Setting an attempt aside as a run of its own, before training goes on from an earlier step.

Each part can be done twice, and the run itself gives up nothing but the checkpoints that have
arrived. So after a kill, the next Trainer that changes the run simply does it all again.
"""

import os
from dataclasses import replace
from typing import Any

from nbtrain._checks import notice
from nbtrain.checkpoints.directory import CheckpointDirectory, Stored
from nbtrain.checkpoints.kept_states import KeptStates
from nbtrain.tracking.format import manifest, records
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.manage import tags
from nbtrain.tracking.read import catalog
from nbtrain.tracking.read.reader import Cursor
from nbtrain.tracking.read.record_reader import RecordReader
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import folder_writer
from nbtrain.tracking.write.folder_writer import FolderWriter

_REMEMBERED = ("status", "step", "config", "first_config", "latest_changes", "last_fit")


def remember(writer: FolderWriter) -> None:
    """Note how the attempt has ended, before the Trainer that goes back changes the manifest."""
    if (run := writer.manifest()).attempt is None:
        fields = {name: manifest.escape(getattr(run, name)) for name in _REMEMBERED}
        writer.set_fields(attempt=fields | {"progress": vars(run.progress)})


def remembered(run: Manifest) -> Manifest:
    """The manifest as the attempt has left it."""
    fields: dict[str, Any] = run.attempt or {}
    own = {name: manifest.unescape(fields[name]) for name in _REMEMBERED if name in fields}
    progress = replace(run.progress, **fields.get("progress", {}))
    return replace(run, **own, progress=progress, attempt=None)


def is_under_way(run: Manifest) -> bool:
    return "into" in (run.attempt or {})


def go_on(writer: FolderWriter) -> None:
    """Make an open rewind final. What it hides is set aside, unless a crash has left that."""
    if (step := writer.rewound_to) is not None:
        writer.settle()
        directory = CheckpointDirectory(writer.folder)
        reader = RecordReader(writer.folder, whole=True)
        reader.refresh()
        later, run = directory.later_than(step), writer.manifest()
        # A killed writer's upload may hold steps, and not yet the status that goes with them.
        has_ended = remembered(run).status not in ("crashed", "created")
        has_ended_later = has_ended and reader.summary()[0] > step
        has_ended_later |= max(reader.notes(records.ENDED), default=0) > step  # before a crash
        if later or has_ended_later or is_under_way(run):
            aside = _copy(writer, reader, step, later)
            directory.hand_over(later, aside.folder)
            notice(
                f"training goes on from step {step:,}. The attempt that went to step "
                f"{aside.last_step():,} is kept as the run {aside.manifest().name!r}."
            )
    writer.go_on()


def _copy(
    writer: FolderWriter, reader: RecordReader, step: int, later: list[Stored]
) -> FolderWriter:
    """A run with the whole history, which is on the disk or uploaded when this returns."""
    if not (was_begun := is_under_way(run := writer.manifest())):
        newest = later[-1].metadata.step if later else None
        into = {"id": os.urandom(8).hex(), "checkpoint": newest}
        writer.set_fields(attempt=(run.attempt or {}) | {"into": into})
        writer.publish()
    run = writer.manifest()
    aside = _open(locations.parent(writer.folder), run, (run.attempt or {})["into"], was_begun)
    marks = tags.read(writer.folder)
    tags.change(aside.folder, lambda _: marks._replace(tags=(tags.ABANDONED,)))
    with reader.pinned():
        parent = {"name": run.name, "id": run.id, "step": step, "own": reader.keys(records.SCALAR)}
        aside.inherit(parent, reader.since(Cursor(), records.OF_A_HISTORY))
    if (examples := writer.folder.read(manifest.EXAMPLES_FILE)) is not None:
        aside.folder.write(manifest.EXAMPLES_FILE, examples)
    aside.release(aside.status)
    aside.publish()
    aside.folder.sync("data")
    KeptStates(aside.folder).inherit(KeptStates(writer.folder), aside.last_step() + 1, lasting=True)
    return aside


def _open(root: Folder, run: Manifest, into: dict[str, Any], was_begun: bool) -> FolderWriter:
    name = f"{run.name[:900]}-{tags.ABANDONED}"
    for folder, found in catalog.Search(1).runs(root) if was_begun else ():
        if found.id == into["id"]:
            return folder_writer.resume(folder, run.source)
    attempt = remembered(run)
    new = replace(
        attempt,
        name=name,
        base_name=name,
        id=into["id"],
        created=run.created - 0.001,  # so that the run that goes on stays the newest
        progress=replace(attempt.progress, checkpoint=into["checkpoint"], variable=""),
        summary={},
        sizes={},
        parent=None,
        writer=manifest.this_writer(),
    )
    return FolderWriter(*catalog.create(root, new))
