"""An opened run, whoever wrote it and whether or not it is still being written."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbtrain.tracking.format import changes, orders
from nbtrain.tracking.format.data_files import open_rewind
from nbtrain.tracking.format.manifest import EXAMPLES_FILE, Manifest
from nbtrain.tracking.manage import tags
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import registry

if TYPE_CHECKING:
    from nbtrain.tracking.read.reader import Reader
    from nbtrain.tracking.write.folder_writer import FolderWriter

_LACKS = {
    **dict.fromkeys([orders.PAUSE, orders.UNPAUSE], "A member of a sweep cannot be paused."),
    orders.EVALUATE: "This fit has no eval_data.",
    orders.LR_SCALE: "Under from_step the optimizer is the user's own, and has no lr_scale.",
}


class RunSource:
    """An opened run. It loads a reader, and numpy, only for records: listing stays quick."""

    def __init__(
        self, folder: Folder, manifest: Manifest, writer: FolderWriter | None = None
    ) -> None:
        self.folder = folder
        self.known = manifest  # as last read
        self.writer = writer
        self.view: Any = None  # what a live display keeps from one fit to the next
        # The digest and the columns of the `Arrays` whose rows a Trainer of this process watches.
        self.data: tuple[str | None, dict[str, Any]] | None = None
        self.is_gone = False  # when last read
        self._id = manifest.id
        self._name: str | None = None
        self._reader: Reader | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process reads the same folder afresh."""
        return RunSource, (self.folder, self.known), {"_name": self._name}

    @classmethod
    def open(cls, folder: Folder) -> RunSource:
        manifest = catalog.read(folder) or catalog.foreign(folder, folder.name)
        if manifest is None:
            inside = [found.name for _, found in catalog.Search(1).runs(folder)][:5]
            hint = f" It holds runs, such as {inside}: see nbtrain.runs()." if inside else ""
            raise FileNotFoundError(
                f"There is no run in {folder.location}: looked for run.json and for TensorBoard "
                f"files.{hint}"
            )
        return cls(folder, manifest)

    @classmethod
    def with_id(cls, root: Folder, run_id: str) -> RunSource:
        """The run under `root`. It goes before its copies."""
        found = [pair for pair in catalog.Search().runs(root) if pair[1].id == run_id]
        if not found:
            raise FileNotFoundError(
                f"No run in {root.location} has the id {run_id}. If it lies elsewhere, pass that "
                "folder as dir."
            )
        return cls(*max(found, key=lambda pair: catalog.rank(pair[0].name, pair[1])))

    @property
    def name(self) -> str:
        """The run's name, which is new at once after a rename in this process."""
        return self._name or (self.writer.manifest() if self.writer else self.known).name

    def rename(self, name: str | None) -> None:
        """Show the run under another name, or under its own. Nothing on the disk changes."""
        self._name = name
        if name is None:
            self._reread()
        else:
            self.known.name = name

    def check_there(self) -> None:
        if self.is_gone:
            raise FileNotFoundError(
                f"The run in {self.folder.location} was moved, renamed or deleted. "
                "nbtrain.runs() has those that there are now."
            )

    def check_same(self) -> Manifest:
        """The manifest, if this is still the run that was opened."""
        manifest = self.manifest(recount=False)
        self.check_there()
        if self._id not in ("", manifest.id):
            raise FileNotFoundError(
                f"Another run lies in {self.folder.location} now. Get it from nbtrain.runs()."
            )
        return manifest

    def check_idle(self, what: str) -> Manifest:
        """The manifest, if this is still the run that was opened, and nbtrain may change it now."""
        if self.known.source == "tensorboard":
            raise ValueError(f"{self.known.name!r} is another tool's, so it cannot be {what} here.")
        if (manifest := self.check_same()).status == "running":
            raise RuntimeError(
                f"{manifest.name!r} is being written, so it cannot be {what} from here. Stop it "
                "first, or wait until it has ended."
            )
        return manifest

    def manifest(self, *, recount: bool = True) -> Manifest:
        """The run as it stands now. Without `recount`, no record is read: after a crash, the step
        and the summary may then be a moment behind."""
        self._reread()
        if self.writer is not None and (own := self.writer.manifest()).writer == self.known.writer:
            return own
        manifest = replace(self.known, status=self.known.current_status())
        is_behind = manifest.status == "crashed" or manifest.needs_recount
        is_behind |= manifest.parent is not None and "own" not in manifest.parent
        if (recount and is_behind) or manifest.source == "tensorboard":
            reader = self.reader(after_manifest=True)
            manifest.step, manifest.summary, last_steps = reader.summary()
            manifest.summary = manifest.own_summary(last_steps)
            manifest.config = getattr(reader, "config", manifest.config)
            manifest.status = "running" if reader.is_growing() else manifest.current_status()
        return manifest

    def reader(self, *, after_manifest: bool = False) -> Reader:
        """A reader that has seen all that is written, and all that this process has logged.

        `after_manifest` spares a second look at run.json, straight after `manifest`.
        """
        if self._reader is None:
            from nbtrain.tracking.interop.foreign import ForeignReader
            from nbtrain.tracking.read.record_reader import RecordReader

            foreign = self.known.source == "tensorboard"
            self._reader = (ForeignReader if foreign else RecordReader)(self.folder)
        if not after_manifest:
            self._reread()
        self._reader.refresh()
        self._reader.check_sizes(self.known.sizes)
        return self._reader

    def whole_reader(self) -> Reader:
        """A reader that also has the steps that a rewind drops once training goes on."""
        from nbtrain.tracking.read.record_reader import RecordReader

        reader = self.reader()
        if open_rewind(self.folder, ()) is not None:
            reader = RecordReader(self.folder, whole=True)
            reader.refresh()
        return reader

    def is_abandoned(self) -> bool:
        """Whether this is an attempt that was set aside, and still has that tag."""
        return self.known.parent is not None and tags.ABANDONED in tags.read(self.folder).tags

    def changes(self) -> list[changes.Change]:
        if (manifest := self.manifest(recount=False)).id and manifest.latest_changes is None:
            return []
        from nbtrain.tracking.format import records

        reader = self.reader(after_manifest=True)
        made = changes.listed(changes.by_step(reader.notes(records.CHANGES), manifest))
        for key in reader.keys(records.NOTE):
            made += changes.backfill(reader.notes(key)) if key.startswith(records.BACKFILL) else []
        return sorted(changes.skips(reader.notes(records.SKIPS)) + made, key=lambda one: one.step)

    def examples(self) -> dict[str, Any] | None:
        """The stored losses of the training rows, if the run has any for its present history."""
        from nbtrain.tracking.format import examples, records

        tokens = self.reader().notes(records.EXAMPLES).values()
        return examples.loads(self.folder.read(EXAMPLES_FILE), tokens) if tokens else None

    def send(self, order: orders.Order) -> None:
        """Give an order to the fit that writes this run. It raises if that cannot be."""
        manifest = self.manifest()
        name, progress = manifest.name, manifest.progress
        if manifest.status != "running":
            raise ValueError(f"{name!r} is not running: its status is {manifest.status}.")
        if manifest.source != "trainer":
            raise ValueError(f"{name!r} is a loop of your own, and can be stopped only there.")
        if order.action != orders.STOP and order.action not in progress.controls:
            raise ValueError(_LACKS.get(order.action, "This fit takes no order but stop."))
        if any(writer.send(order) for writer in registry.writers_of(self.folder)):
            return
        if not self.folder.is_shared:
            raise ValueError(f"{name!r} is written through a local copy, which no order reaches.")
        orders.leave(self.folder.local, progress.fit, order)

    def is_within_reach(self) -> bool:
        return self.folder.is_shared or bool(registry.writers_of(self.folder))

    def _reread(self) -> None:
        if self.known.source == "tensorboard":
            return
        for writer in registry.writers_of(self.folder):
            writer.flush()
        found = catalog.read(self.folder)
        self.is_gone, found = found is None, found or self.known
        if found.id != self.known.id and self._reader is not None:  # a new run in the same place
            self._reader.forget()
        self.known = replace(found, name=self._name or found.name)
