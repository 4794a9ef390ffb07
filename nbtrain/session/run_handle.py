"""A Trainer's hold on its run: making it on first use, resuming it, and going back in it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbtrain._checks import notice, step_number
from nbtrain.checkpoints.contents import MismatchError
from nbtrain.checkpoints.directory import CheckpointDirectory
from nbtrain.checkpoints.kept_states import KeptStates
from nbtrain.checkpoints.manager import CheckpointManager, SavePolicy
from nbtrain.checkpoints.parking import Held
from nbtrain.checkpoints.settings import Settings
from nbtrain.engine import hosts
from nbtrain.engine.data.position import TrainingFeeds
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.row_losses import RowLosses
from nbtrain.events import Evaluation
from nbtrain.fit.recorder import Store
from nbtrain.session import abandoning
from nbtrain.session.resume import Resumable, RunSpec
from nbtrain.session.row_book import RowBook
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.format import manifest as manifests
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog, ways
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import folder_writer, ownership
from nbtrain.tracking.write.folder_writer import FolderWriter
from nbtrain.tracking.write.writer import RunWriter
from nbtrain.views.hosts import environment


class RunHandle:
    """A resume only reads. The handle becomes the run's writer when it first has to write.

    Several Trainers may stand at one run. Once one of them changes it, the run has a new
    `revision`, and the others are refused. In all processes but the first, `writer` does nothing.
    """

    checkpoints: CheckpointManager  # once it is open
    rows: RowBook

    def __init__(
        self, live: LiveState, spec: RunSpec, settings: Settings, resumable: Resumable | None
    ) -> None:
        self._live, self.spec, self.settings = live, spec, settings
        self._source: RunSource | None = None
        self.writer = RunWriter()
        self._revisions: list[list[str]] = []  # the last two, since the newest may be unwritten
        self._forced_config: dict[str, Any] | None = None  # until the run takes it
        self._failed_early = self._is_tidy = False
        self._has_hidden_steps = False  # for this fit, which has made no step yet
        self._has_trained = False  # in this fit
        # The state that the Trainer was built with, from a resume until the next fit. A replay of
        # the first steps may have no other.
        self.given: Held | None = None
        self.feeds = TrainingFeeds(live)
        if resumable is not None:
            self._resume(resumable)
        elif hosts.several():  # later, a single process could ask for the run, and wait for ever
            self.open()

    def open(self) -> RunSource:
        """The run, which is made on first use."""
        if self._source is None:
            folder = locations.at(hosts.from_first(self._create))
            self._adopt(self._source or _source_at(folder))
        assert self._source is not None
        return self._source

    @property
    def is_open(self) -> bool:
        return self._source is not None

    def config(self) -> dict[str, Any]:
        if self._source is None:
            return self.spec.config
        return self._forced_config or self._source.manifest(recount=False).config

    def ended_badly(self) -> bool:
        status = self._source and hosts.from_first(lambda: self.open().manifest().status)
        return status in ("failed", "crashed")

    def save_is_overdue(self) -> bool:
        return self._source is not None and self.checkpoints.failure is not None

    def check(self) -> None:
        """Raise if another Trainer has changed the run since. All processes call it."""
        if self._source is not None:
            hosts.from_first(self._holds_the_run)

    def claim(self) -> None:
        """Become the run's writer, as for adding a value. One process may call it alone."""
        source = self.open()
        if hosts.is_first() and not self._holds_the_run():
            self._write_through(folder_writer.resume(source.folder, "trainer"))

    def take_up(self) -> None:
        """Call before changing the run's steps, checkpoints or config, in all processes."""
        self.open()
        hosts.from_first(self._take_up)
        self._forced_config = None

    @contextlib.contextmanager
    def failing_early(self) -> Iterator[None]:
        """An error before the first update makes no folder, and undoes no earlier end."""
        try:
            yield
        except Exception:
            self._failed_early = True
            if self.writer.status == "created":
                self.writer.release("failed")
            raise

    def prepare(self) -> None:
        """A fit is about to begin. The run's steps after the Trainer's are hidden meanwhile."""
        self.take_up()
        self._has_hidden_steps = hosts.from_first(self._is_behind)
        if self._has_hidden_steps:
            self._rewind(lasting=(changes.CONFIG,))

    def begin(self, policy: SavePolicy) -> None:
        self.given, keep = None, policy.keep
        if isinstance(writer := self.writer, FolderWriter):
            keep = writer.manifest().keep if keep is None else keep
            keep = self.checkpoints.usual_keep() if keep is None else keep
            writer.set_fields(keep=keep, columns=self._live.value.columns)
        self._live.update(best=self.checkpoints.begin(self._live.value, policy._replace(keep=keep)))

    def go_on(self) -> None:
        """A step is about to be made, so all that came after the Trainer's step is given up."""
        if isinstance(self.writer, FolderWriter):
            abandoning.go_on(self.writer)
        self._has_hidden_steps, self._has_trained = False, self.writer.status == "running"

    def end(self, status: str) -> None:
        """A fit that has made no step leaves a run that was ahead of it as that was."""
        writer = self.writer
        if (
            self._has_hidden_steps
            and isinstance(writer, FolderWriter)
            and writer.rewound_to is not None
        ):
            before = abandoning.remembered(writer.manifest())
            writer.undo_rewind()
            writer.report(**vars(before.progress))
            status = before.status
        elif self._has_trained and not self.checkpoints.holds(self._live.value):
            writer.add(records.NOTE, records.ENDED, self._live.value.counts.step, True)
        self._has_trained = False
        self.note_changes()
        writer.release(status)

    def note_changes(self) -> None:
        self.writer.report(lr_scale=self._live.value.lr_scale)
        self.writer.note_changes(self._live.value.counts.step, self._live.value.changes)

    def save(self, *, in_a_fit: bool, only_if_finite: bool) -> Path | str:
        self._live.pull()
        if only_if_finite:
            self.check_finite("they are not saved")
        self.take_up()
        self.publish_rows()
        return self.checkpoints.save_now(self._live.value, in_a_fit=in_a_fit)

    def check_finite(self, consequence: str) -> None:
        self._live.pull()
        if names := non_finite_weights(self._live.value):
            trainer = self.writer.progress().variable or "trainer"
            message = (
                f"The weights are not finite ({', '.join(names[:3])}), so {consequence}. {trainer}"
                f".fork() goes back to the last good step, and {trainer}.explain() tells why."
            )
            for stored in self.checkpoints.stored()[-1:]:
                step = stored.metadata.step
                message += f" {trainer}.restore() goes back to the checkpoint at step {step}."
            raise FloatingPointError(message)

    def restore(self, which: object) -> None:
        if self._source is None:
            raise FileNotFoundError("There is no checkpoint yet: this Trainer has not trained.")
        self.take_up()
        self._live.pull()
        self.checkpoints.restore(self._live, which)
        if isinstance(self.writer, FolderWriter):
            abandoning.remember(self.writer)
        self._rewind(lasting=(changes.CONFIG, *changes.FUNCTIONS))
        self.publish_rows()

    def publish_rows(self) -> None:
        if self._live.value.row_losses is not None:
            self.rows.publish(self.writer, self.row_losses())

    def row_losses(self) -> RowLosses | None:
        return self.rows.fullest(self._live.value.row_losses, self._live.value.counts.step)

    def examples(self) -> dict[str, Any] | None:
        """What `Run.examples` shows: during a fit, more than the run's file has yet."""
        own, source = self._live.value.row_losses, self.open()
        return own.arrays() if own and self.writer.status == "running" else source.examples()

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        step = self._live.value.counts.step if step is None else step_number(step)
        self.claim()
        writer = self.writer
        if writer.rewound_to is not None and step > writer.rewound_to:
            if writer.status != "running":
                raise ValueError(
                    f"The run was restored to step {writer.rewound_to}, so it has no step "
                    f"{step} to log at. Leave step out, or train on first."
                )
            self.go_on()
        writer.log(values, step)

    def rewind(self, step: int) -> None:
        raise RuntimeError("rewind is for a loop under track. Call trainer.restore(step).")

    def record(self, evaluation: Evaluation, executor: Executor) -> None:
        self.open()
        hosts.from_first(self.claim)
        Store(self.writer, executor).evaluation(evaluation)
        self.writer.settle()

    def finish(self, status: str) -> None:
        """Each fit ends the run for itself, so this only waits for what was logged since."""
        self.writer.settle()

    rest = finish

    def merge_config(self, config: dict[str, Any]) -> None:
        self.claim()
        self.writer.merge_config(config)

    def set_config(self, config: dict[str, Any]) -> None:
        self.claim()
        self._forced_config = None
        self.writer.set_config(config)

    def _holds_the_run(self) -> bool:
        """Whether the writer is still this handle's. It raises if the run has moved on."""
        source, writer = self.open(), self.writer
        if writer.status == "running":
            return True
        if isinstance(writer, FolderWriter):
            ownership.check_there(source.folder)
            if not ownership.is_taken(source.folder, writer.manifest()):
                return True
            source.folder.forget(manifests.FILE)  # a local copy would hide the news
        run = ownership.check_free(source.folder)
        if [run.id, run.revision] not in self._revisions:
            raise ownership.taken_over(run.name)
        return False

    def _take_up(self) -> None:
        if self.writer.status == "running":
            return
        self.claim()
        writer = self.writer
        assert isinstance(writer, FolderWriter)
        self._revisions = [*self._revisions[-1:], [writer.manifest().id, writer.revise()]]
        if not self._is_tidy:
            self._is_tidy = True
            CheckpointDirectory(writer.folder).tidy()
            self._name_the_checkpoint()
            if abandoning.is_under_way(writer.manifest()):
                self.go_on()
        if writer.rewound_to is not None or self._forced_config or self._is_behind():
            abandoning.remember(writer)
        if self._forced_config:
            writer.set_fields(config=self._forced_config, first_config=None)

    def _name_the_checkpoint(self) -> None:
        """The manifest names the one that the Trainer stands on."""
        if isinstance(self.writer, FolderWriter):
            saved = CheckpointDirectory(self.writer.folder).survey()[0]
            own = [step for step in saved if step <= self._live.value.counts.step]
            self.writer.report(checkpoint=max(own, default=None))

    def _is_behind(self) -> bool:
        """Whether the run has trained further than the Trainer. A user's value may lie anywhere."""
        run, step = self.open().manifest(), self._live.value.counts.step
        if run.step <= step or run.status == "crashed":
            return run.step > step
        return max(self.open().reader().notes(records.CLOCK), default=0) > step

    def _create(self) -> str:
        environment.notice_if_ephemeral(self.spec.root)
        kinds = [device.device_kind for device in self._live.mesh.jax_mesh.devices.flat]
        folder, manifest = ownership.new_run(*self.spec, "trainer", kinds)
        self._adopt(RunSource(folder, copy.deepcopy(manifest)))
        self._write_through(FolderWriter(folder, manifest))
        if manifest.name != self.spec.name:
            self._tell_of_an_unfinished_run(folder, manifest)
        if self._failed_early:
            self.writer.release("failed")
        return folder.location

    def _tell_of_an_unfinished_run(self, folder: Folder, own: Manifest) -> None:
        """Say how to resume a namesake, whose cell may have been run again to go on with it."""
        other, last = self.spec.root.child(catalog.previous(folder)), None
        with contextlib.suppress(OSError, ValueError):
            last = manifests.loads(other.read(manifests.FILE) or b"", other.location)
        if last is None or last.config != own.config or not (step := last.progress.checkpoint):
            return
        if (status := last.current_status()) in ("stopped", "failed", "crashed"):
            notice(
                f"this is a new run, {own.name!r}, from step 0. {last.name!r} has {status}, with a "
                f"checkpoint at step {step:,}. To go on with that, give the Trainer "
                f"{ways.resuming(last)}."
            )

    def _resume(self, resumable: Resumable) -> None:
        folder, name, revision, new_in_config, reminder, *_ = resumable
        source, live = _source_at(folder), self._live
        self._adopt(source)
        self._revisions = [revision]
        live.update(columns=source.known.columns)
        if name is not None:
            try:
                given = self.checkpoints.resume(live, name)
            except MismatchError as error:
                raise ValueError(f"{error} {reminder}".strip()) from None
            self.given = None if any(not kept.step for kept in KeptStates(folder)) else given
        unsaved = hosts.from_first(lambda: _config_changes(source, live.value.counts.step))
        new = {changes.CONFIG + key: value for key, value in new_in_config.items() if name}
        for key, value in (unsaved | new).items():
            live.note(key, value)
        if new_in_config:
            self._forced_config = self.spec.config
        if reminder:
            notice(reminder[0].lower() + reminder[1:])

    def _adopt(self, source: RunSource) -> None:
        if self._source is None:
            self._source, self._revisions = source, [[source.known.id, source.known.revision]]
            self.checkpoints = CheckpointManager(source.folder, self.settings)
            self.rows = RowBook(source)

    def _write_through(self, writer: FolderWriter) -> None:
        source = self.open()
        self.writer, source.writer, source.view = writer, writer, None
        self.checkpoints.write_through(writer)
        self._revisions.append([writer.manifest().id, writer.manifest().revision])
        self._is_tidy = False

    def _rewind(self, *, lasting: tuple[str, ...]) -> None:
        """The changes whose names begin with one of `lasting` are not undone. If the rewind drops
        their records, they count as made now."""

        def latest() -> dict[str, Any]:
            made = self.open().changes()
            return {one.name: one.value for one in made if one.name.startswith(lasting)}

        before, own = hosts.from_first(latest), dict(self._live.value.changes)
        (step, epoch, _), examples = self._live.value.counts, self._live.value.examples
        self.writer.report(epoch=epoch, examples=examples)
        self._name_the_checkpoint()
        self.writer.rewind(step)
        self.note_changes()
        after = hosts.from_first(latest)
        for name, value in before.items():
            if repr(value) != repr(after.get(name, ...)) and name not in own:
                self._live.note(name, value)
        self.note_changes()
        hosts.wait_for_all()  # the others may read the history next


def _source_at(folder: Folder) -> RunSource:
    return RunSource(folder, catalog.read(folder) or Manifest(folder.name))


def _config_changes(source: RunSource, since: int) -> dict[str, Any]:
    """The config's changes from a step on. They last, though no checkpoint may hold them."""
    made = (one for one in source.changes() if one.step >= since)
    return {one.name: one.value for one in made if one.name.startswith(changes.CONFIG)}
