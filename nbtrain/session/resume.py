"""Finding the run and the checkpoint that a new Trainer goes on from. It writes nothing."""

from typing import Any, NamedTuple

from nbtrain.checkpoints.directory import CheckpointDirectory
from nbtrain.engine import hosts
from nbtrain.tracking.format import changes
from nbtrain.tracking.format.config import changed
from nbtrain.tracking.format.data_files import open_rewind
from nbtrain.tracking.format.metadata import Metadata
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog
from nbtrain.tracking.read.record_reader import warn_of_lost_records
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import folder_writer, ownership


class RunSpec(NamedTuple):
    root: Folder
    name: str
    config: dict[str, Any]


class Resumable(NamedTuple):
    folder: Folder
    checkpoint: str | None  # its folder's name
    revision: list[str]  # the run's id, and its revision when the checkpoint was chosen
    new_in_config: dict[str, Any]  # the values that differ from the stored config's
    reminder: str  # of the functions that `Trainer.update` has replaced, which are not stored
    open_fit: dict[str, Any] | None  # the arguments of the last fit, unless that has finished
    is_forced: bool
    has_masters: bool | None  # as the checkpoint says


def find_resumable(spec: RunSpec, chosen: RunSource | None, *, is_forced: bool) -> Resumable | None:
    """The run to go on with, if there is one. It raises if that cannot be."""

    def find() -> tuple[Any, ...] | None:
        if chosen and chosen.known.source != "trainer":
            raise ValueError(f"No Trainer has made {chosen.known.name!r}, so none can resume it.")
        folder = chosen.folder if chosen else catalog.newest(spec.root, spec.name, "trainer")
        if folder is None:
            return None
        folder_writer.settle_all(folder)
        manifest = ownership.check_free(folder)
        if not is_forced and (spec.config or not chosen):  # a sweep has given its member's config
            ownership.check_config(manifest, spec.config)
        limit = open_rewind(folder, manifest.sizes)
        stored = CheckpointDirectory(folder).to_resume(manifest, limit)
        warn_of_lost_records(folder, manifest)
        same = not spec.config or ownership.is_known(manifest, spec.config)
        new = {} if same else changed(manifest.config, spec.config)
        made = RunSource(folder, manifest).changes()
        reminder = _reminder(made, stored and stored.metadata)
        revision = [manifest.id, manifest.revision]
        open_fit = None if manifest.status == "finished" else manifest.last_fit
        masters = stored and stored.metadata.settings.get("master_weights", False)
        name = stored and stored.name
        return folder.location, name, revision, new, reminder, open_fit, is_forced, masters

    found = hosts.from_first(find)
    return None if found is None else Resumable(locations.at(found[0]), *found[1:])


def _reminder(made: list[changes.Change], checkpoint: Metadata | None) -> str:
    step, own = (
        (checkpoint.step, dict(changes.loads(checkpoint.changes))) if checkpoint else (0, {})
    )
    held, later = dict[str, str](), dict[str, str]()
    for one in made:
        is_held = one.step < step or (one.step == step and one.name in own)
        if one.name in changes.FUNCTIONS:
            (held if is_held else later)[one.name] = f"{one.name} at step {one.step:,}"
        elif one.name == "lr_scale":
            later[one.name] = f"lr_scale to {one.value} at step {one.step:,}"
            if one.value == (checkpoint.lr_scale if checkpoint else 1):
                del later[one.name]
    sentences = []
    if held:
        sentences.append(
            f"This run has changed {' and '.join(held.values())}. Functions are not stored, so "
            "the Trainer must be built with the latest."
        )
    if later:
        sentences.append(
            f"No checkpoint holds the change of {' and '.join(later.values())}. To make it again, "
            "build the Trainer with the earlier settings, and call update."
        )
    return " ".join(sentences)
