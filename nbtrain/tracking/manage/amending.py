"""Adding to a run that nobody is writing, and giving it another name."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from nbtrain._checks import step_number
from nbtrain.tracking.format import records
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import folder_writer, ownership, registry
from nbtrain.tracking.write.folder_writer import FolderWriter


class Amendment:
    """Changes a run that has ended, which keeps its status. Each change holds the folder's lock, so
    processes take turns."""

    def __init__(self, source: RunSource) -> None:
        self._source = source

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        step = None if step is None else step_number(step)
        with self._writing("added to") as writer:
            if step is not None and writer.rewound_to is not None and step > writer.rewound_to:
                raise ValueError(
                    f"The run was restored to step {writer.rewound_to}, so it has no step {step} "
                    "to log at. Leave step out."
                )
            if step is None:
                self._check_no_curve_ends(values, writer)
            writer.log(values, step := writer.last_step() if step is None else step)
            if (writer.status, self._source.known.source) == ("crashed", "trainer"):
                writer.add(records.NOTE, records.ENDED, step, True)  # no resume would log it again

    def rewind(self, step: int) -> None:
        known = self._source.known
        way = f"Call it on nbtrain.track({known.base_name!r}, resume=True)."
        if known.source != "track":
            way = "A Trainer goes back with trainer.restore(step)."
        raise RuntimeError(f"rewind is for a loop that is writing its run under track. {way}")

    def merge_config(self, config: dict[str, Any]) -> None:
        with self._writing("added to") as writer:
            writer.merge_config(config)

    def set_config(self, config: dict[str, Any]) -> None:
        with self._writing("changed") as writer:
            writer.set_config(config)

    def finish(self, status: str) -> None:
        folder_writer.settle_all(self._source.folder)

    rest = finish

    def rename(self, name: str) -> None:
        source, folder = self._source, self._source.folder
        if name is None:
            raise ValueError("name must be a string, not None.")
        source.check_idle("renamed")
        target = _free_place(folder, catalog.check_name(name))
        with self._writing("renamed") as writer:
            writer.settle()
            folder.relocate(target, [one.folder for one in registry.writers_of(folder)])
            writer.set_fields(name=name, base_name=name)
        source.rename(None)

    def _check_no_curve_ends(self, values: Mapping[str, Any], writer: FolderWriter) -> None:
        """Refuse to overwrite a curve's last step, as a loop's cell would if it were run again."""
        last, name = writer.last_step(), self._source.known.base_name
        for key in (key for key in values if writer.last_step(key) == last):
            series = self._source.reader().series(records.SCALAR, key, keep=False)
            if series is not None and len(series.steps) > 1:
                raise RuntimeError(
                    f"This run has ended, with a value of {key!r} at its last step. To replace "
                    f"that, pass step={last}. To go on, resume {name!r} with resume=True."
                )

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[FolderWriter]:
        source, folder = self._source, self._source.folder
        with folder.exclusively():
            manifest = source.check_idle(what)
            own = (x for x in registry.writers_of(folder) if isinstance(x, FolderWriter))
            writer = next((x for x in own if x.manifest().writer == manifest.writer), None)
            if writer is None or ownership.is_taken(writer.folder, manifest):
                writer = source.writer = folder_writer.reopen(folder.afresh(), manifest.source)
            try:
                yield writer
            finally:
                writer.flush()
        if writer.folder is folder:
            writer.keep_up()
        else:
            writer.settle()


def _free_place(folder: Folder, name: str) -> Folder:
    parent = locations.parent(folder)
    target = parent.child(catalog.slug(name))
    taken = [child for child in parent.listing() if child.lower() == target.name.lower()]
    for child in catalog.namesakes(parent, name) if folder.moves_on_rename else parent.listing():
        other = catalog.read(parent.child(child))
        taken += [child] * bool(other and name in (other.name, other.base_name))
    if others := [child for child in taken if child != folder.name]:
        raise FileExistsError(
            f"The name {name!r} is taken, by {parent.path(others[0])}. Pick another."
        )
    return target
