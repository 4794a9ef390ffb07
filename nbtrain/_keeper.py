"""A Trainer's hold on its run: making it on first use, resuming it, and going back in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbtrain._checks import step_number
from nbtrain._runs import Run
from nbtrain._saving import Saver
from nbtrain.engine import hosts
from nbtrain.engine.core import Engine
from nbtrain.tracking import catalog, ownership
from nbtrain.tracking import folder as folders
from nbtrain.tracking import writer as writers
from nbtrain.tracking.folder import Folder, RemoteFolder
from nbtrain.tracking.manifest import Manifest
from nbtrain.tracking.shelf import Shelf
from nbtrain.tracking.store import Store
from nbtrain.views import environment


@dataclass(frozen=True)
class Identity:
    root: Folder
    name: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Resumable:
    folder: Folder
    step: int | None  # of the checkpoint


def find_resumable(identity: Identity, *, check_config: bool) -> Resumable | None:
    """The run to go on with, if there is one. It raises if that cannot be, and writes nothing."""

    def find() -> tuple[str, int | None] | None:
        folder = catalog.newest(identity.root, identity.name, "trainer")
        if folder is None:
            return None
        for writer in writers.writers_of(folder.location):
            writer.settle()
        manifest = ownership.check_free(folder)
        if check_config:
            ownership.check_config(manifest, identity.config)
        steps = list(Shelf(folder).notes())
        if (limit := writers.open_rewind(folder)) is not None:  # left by `restore`
            steps = [step for step in steps if step <= limit]
        return folder.location, max(steps, default=None)

    found = hosts.from_first(find)
    return None if found is None else Resumable(folders.at(found[0]), found[1])


class Keeper:
    """Among several processes, only the first has the writer; the others read the same folder."""

    def __init__(self, engine: Engine, identity: Identity, resumable: Resumable | None) -> None:
        self._engine, self._identity = engine, identity
        self._opened: tuple[Run, Saver] | None = None
        self._failed_early = False
        if hosts.several() and isinstance(identity.root, RemoteFolder):
            raise ValueError(
                f"Several processes need a dir that all have mounted, and {identity.root.location} "
                "is written through a local copy. Mount it, for example with gcsfuse."
            )
        if resumable is not None:
            self._resume(resumable)
        elif hosts.several():  # later, a single process could ask for the run, and wait for ever
            self._open()

    @property
    def run(self) -> Run:
        return self._open()[0]

    @property
    def saver(self) -> Saver:
        return self._open()[1]

    @property
    def writer(self) -> writers.Writer | None:
        return self.saver.writer

    def check_owner(self) -> None:
        writer = None if self._opened is None else self.writer
        if writer is not None and not writer.held:
            ownership.check_owner(writer.folder, writer.manifest)

    def ended_badly(self) -> bool:
        return self._opened is not None and bool(
            hosts.from_first(lambda: self.run.status in ("failed", "crashed"))
        )

    def mark_failed(self) -> None:
        """A fit failed before its first update. That alone makes no folder."""
        self._failed_early = True
        if self._opened is not None and self.writer is not None:
            self.writer.release("failed")

    def restore(self, which: object) -> None:
        if self._opened is None:
            raise FileNotFoundError("There is no checkpoint yet: this Trainer has not trained.")
        hosts.from_first(self.check_owner)
        step = hosts.from_first(lambda: self.saver.shelf.choose(which))
        self._engine.state.pull()
        self._rewind(self.saver.restore(step))

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        if (writer := self.writer) is not None:
            step = self._engine.counts.step if step is None else step_number(step)
            if not writer.held:
                self.check_owner()
                if writer.rewound_to is not None and step > writer.rewound_to:
                    raise ValueError(
                        f"The run was restored to step {writer.rewound_to}, so it has no step "
                        f"{step} to log at. Leave step out, or train on first."
                    )
            writer.log(values, step)

    def finish(self, status: str) -> None:
        """Each fit ends the run for itself, so this only waits for what was logged since."""
        if self.writer is not None:
            self.writer.settle()

    def _open(self) -> tuple[Run, Saver]:
        if self._opened is None:
            made: list[writers.Writer] = []

            def create() -> str:
                root, name, config = vars(self._identity).values()
                environment.notice_if_ephemeral(root.location)
                kinds = [device.device_kind for device in self._engine.layout.mesh.devices.flat]
                made.append(
                    writers.Writer(*ownership.new_run(root, name, "trainer", config, kinds))
                )
                if self._failed_early:
                    made[0].release("failed")
                return made[0].folder.location

            location = hosts.from_first(create)
            folder = made[0].folder if made else folders.at(location)
            self._adopt(Saver(self._engine, folder), folder, made[0] if made else None)
        assert self._opened is not None
        return self._opened

    def _resume(self, resumable: Resumable) -> None:
        folder, saver = resumable.folder, Saver(self._engine, resumable.folder)
        note = None if resumable.step is None else saver.restore(resumable.step)
        made: list[writers.Writer] = []
        config = self._identity.config or None  # none given: the stored one stays
        hosts.from_first(lambda: made.append(writers.take_over(folder, "trainer", config)))
        self._adopt(saver, folder, made[0] if made else None)
        self._rewind(note)

    def _adopt(self, saver: Saver, folder: Folder, writer: writers.Writer | None) -> None:
        saver.writer = writer
        manifest = writer.manifest if writer else catalog.read(folder) or Manifest(folder.name)
        self._opened = Run._of(Store(folder, manifest, writer), self), saver

    def _rewind(self, note: dict[str, Any] | None) -> None:
        if (writer := self.writer) is not None:
            progress = writer.manifest.progress
            progress.epoch = self._engine.counts.epoch
            progress.examples = 0 if note is None else note["examples"]
            progress.checkpoint = None if note is None else note["step"]
            writer.rewind(self._engine.counts.step)
        hosts.wait_for_all()  # the others may read the history next
