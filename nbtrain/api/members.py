"""The loop of a sweep: each member in turn is made, trained and let go."""

import contextlib
import dataclasses
import functools
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from nbtrain._checks import warn
from nbtrain.api import fitting
from nbtrain.api.callbacks import EarlyStopping
from nbtrain.api.trainer import Trainer
from nbtrain.engine import interrupts
from nbtrain.engine.data.position import lies_on_the_devices
from nbtrain.engine.live import LiveState
from nbtrain.fit.args import FitArgs
from nbtrain.fit.callbacks import check_callbacks
from nbtrain.fit.schedule import ChunkSizer, Sizers
from nbtrain.session.recipe.book import OtherObjectiveError
from nbtrain.session.resume import RunSpec, find_resumable
from nbtrain.session.run_hooks import trained
from nbtrain.session.runners import ending
from nbtrain.session.runners.runner import Runner
from nbtrain.session.session import Session
from nbtrain.sweeps.rounds import Member, Rounds
from nbtrain.tracking.format import changes
from nbtrain.tracking.format.config import merged, plain_config
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.storage import locations
from nbtrain.tracking.write import ownership, provenance
from nbtrain.views.hosts import environment
from nbtrain.views.hosts.display import Display
from nbtrain.views.hosts.sweep_display import SweepDisplay

_WAY_OUT = "Give the sweep another name."
_POLL_SECONDS = 0.005


class RefusalError(ValueError):
    """A mistake in the sweep itself, which ends it. Other errors end only their member."""


class _Ticker(Display):
    def __init__(self, on_tick: Callable[[], None]) -> None:
        self._on_tick = on_tick

    def tick(self, *, urgent: bool = False) -> None:
        self._on_tick()


class _Beside(NamedTuple):
    """A member that trains in the background, and the rest of its turn."""

    member: Member
    runner: Runner
    turn: Iterator[Runner]


class SweepLoop:
    """Trains as `for config in configs: make(**config).fit(...)` does, once for each round. With
    several `meshes`, the next member is made while the earlier ones still train."""

    def __init__(
        self,
        make: Callable[..., Any],
        args: FitArgs,
        rounds: Rounds,
        mode: str,
        meshes: list[Mesh | None],
    ) -> None:
        self._make, self._args, self._rounds, self._meshes = make, args, rounds, meshes
        self._beside: dict[Mesh | None, _Beside] = {}
        self._halted: set[Member] = set()  # in this round
        self._display = SweepDisplay(mode, len(rounds.members), rounds.sources)
        self._sizers = Sizers(ChunkSizer)  # the members learn their chunks' length together
        # By a variable's id, the array that a member's training has left in it.
        self._written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_trained = any(source.known.step for source in rounds.sources())
        self._is_stopping = self._is_making = False
        self._signal = 0

    def run(self) -> list[RunSource]:
        with interrupts.handled_by(self._on_interrupt):
            self._play_all()
        self._tell()
        return self._rounds.sources()

    def _on_interrupt(self) -> None:
        """Outside of a blocking fit. It breaks only into the user's code, where it leaves no run
        half begun."""
        self._is_stopping, self._signal = True, ending.INTERRUPT
        if self._is_making or interrupts.allowed.is_set:
            raise KeyboardInterrupt

    def _play_all(self) -> None:
        rounds = self._rounds
        try:
            with provenance.collected_once():
                for halt in rounds.halts():
                    self._play(halt)
                    if self._is_stopping:
                        break
                    if halt:
                        rounds.prune([one for one in rounds.members if one in self._halted])
        except KeyboardInterrupt:  # between two fits
            self._is_stopping, self._signal = True, ending.INTERRUPT
        except BaseException:
            self._is_stopping = True
            raise
        finally:
            self._wait_until_at_most(0)
            rounds.end()
            self._display.close()

    def _play(self, halt: float | None) -> None:
        """One round."""
        self._halted.clear()
        for member in self._rounds.alive():
            self._wait_until_at_most(len(self._meshes) - 1)
            if self._is_stopping:
                break
            mesh = next(one for one in self._meshes if one not in self._beside)
            turn = self._take_turn(member, halt, mesh)
            if (runner := next(turn, None)) is not None:
                self._beside[mesh] = _Beside(member, runner, turn)
        self._wait_until_at_most(0)

    def _wait_until_at_most(self, count: int) -> None:
        """Look after the members in the background, until only so many are left."""
        while True:
            for mesh, one in list(self._beside.items()):
                if one.runner.is_over():
                    next(self._beside.pop(mesh).turn, None)
                else:
                    self._watch(one.member, one.runner)
            if len(self._beside) <= count:
                return
            time.sleep(_POLL_SECONDS)

    def _take_turn(self, member: Member, halt: float | None, mesh: Mesh | None) -> Iterator[Runner]:
        """Train a member for one round. If it goes to the background, this yields its runner, and
        goes on when that is over."""
        try:
            has_halted = yield from self._train(member, halt, mesh)
        except OtherObjectiveError as error:
            raise RefusalError(f"{error.difference}\n{_WAY_OUT}") from None
        except Exception as error:
            if isinstance(error, RefusalError):
                raise
            if not self._has_trained:  # what the first fails of before its first step, all would
                note = f"nbtrain: this came from {member.name}, before any member had trained."
                environment.add_note(error, note)
                raise
            traceback.clear_frames(error.__traceback__)  # they hold its arrays
            self._rounds.fail(member, error)
            has_halted = False
        if member.source is not None:
            self._display.show(member.source, is_over=not has_halted)
        if not has_halted and member.status in ("finished", "diverged"):
            self._rounds.retire(member)
        if has_halted:
            self._halted.add(member)

    def _train(
        self, member: Member, halt: float | None, mesh: Mesh | None
    ) -> Generator[Runner, None, bool]:
        trainer, args = self._made(member, mesh)
        if (session := self._session_of(member, trainer._session, args)) is None:
            return False
        trainer._session = session
        tick = functools.partial(self._tick, member, weakref.ref(session))
        display = Display() if args.background else _Ticker(tick)
        if (runner := session.prepare_fit(args, halt=halt, display=display)) is None:
            return False
        try:
            runner.run(trainer, fitting.course(session, runner, trainer, tells=False))
            if args.background:
                self._has_trained = True
                yield runner
                runner.wait(member.name, None)  # for its error
        finally:
            self._has_trained |= trainer.step > 0
            self._note_written(session.live)
            if session.handle.is_open:
                self._rounds.enrol(member, session.handle.open().folder)
        status = runner.status
        if status.signal:
            self._is_stopping, self._signal = True, status.signal
        if status.error is not None:
            raise status.error
        if runner.stopped_from_outside:
            self._rounds.drop([member])
        at_the_halt = runner.options.schedule.halts(session.live.value.counts)
        has_halted = at_the_halt and runner.outcome == "stopped" and not status.stop
        if has_halted and any(x.name in changes.FUNCTIONS for x in session.handle.open().changes()):
            member.updated = session.updater.functions()
        is_interrupted = self._is_stopping and self._rounds.goal and runner.outcome == "stopped"
        if (has_halted or is_interrupted) and args.save_every is False:
            if trainer.step not in [x.metadata.step for x in session.handle.checkpoints.stored()]:
                self._rounds.note_temporary(member, trainer.step)
            session.save()
        return has_halted

    def _made(self, member: Member, mesh: Mesh | None) -> tuple[Trainer, FitArgs]:
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            try:
                self._is_making = True
                made = self._make(**member.config)
            finally:
                self._is_making = False
        trainer, own = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
        if not isinstance(trainer, Trainer) or not isinstance(own, Mapping):
            raise TypeError(
                f"make must return a Trainer, or one and a dict for its fit, not {made!r:.80}."
            )
        self._check(trainer._session)
        self._check_devices(trainer._session.live, mesh)
        args = FitArgs.of(**own).over(self._args)
        is_beside = len(self._meshes) > 1 and _needs_no_more_python(args, trainer._session)
        args = dataclasses.replace(args, display="none", background=is_beside)
        if args.budgets == ["steps"]:  # so that a resume ends at the same step
            args = dataclasses.replace(args, max_steps=args.steps, steps=None)
        return trainer, args

    def _check(self, made: Session) -> None:
        adapter, root = made.live.adapter, made.handle.spec.root.location
        if made.handle.is_open or trained.get(id(adapter.model)) is adapter.model:
            raise RefusalError(
                "make must build a new model and a new Trainer at each call, without resume=, and "
                "must not use its run: the sweep gives it one."
            )
        for name, variable in adapter.variables().items():
            if any(x is self._written.get(id(variable)) for x in jax.tree.leaves(variable)):
                raise RefusalError(
                    f"The members share {name}, which one of them has trained already. Build or "
                    "load that part anew, and have make take a copy of it with nnx.clone."
                )
        if root not in (locations.root(None).location, self._rounds.root.location):
            raise RefusalError(
                f"make gives its Trainer dir={root!r}, but a member's run lies in the sweep's "
                "folder. Pass that dir to sweep."
            )

    def _check_devices(self, live: LiveState, mesh: Mesh | None) -> None:
        if mesh is not None and set(live.mesh.jax_mesh.devices.flat) != set(mesh.devices.flat):
            raise RefusalError("With devices=, the sweep chooses them. Give the Trainer no mesh=.")
        others = (one.runner.live.adapter.variables().values() for one in self._beside.values())
        taken = {id(variable) for variables in others for variable in variables}
        for name in (k for k, x in live.adapter.variables().items() if id(x) in taken):
            raise RefusalError(
                f"The members share {name}, and with devices= each needs its own. Have make take a "
                "copy with nnx.clone."
            )

    def _note_written(self, live: LiveState) -> None:
        names = {live.value.graph.names[i] for i in live.value.written}
        for name, variable in live.adapter.variables().items():
            if name in names:
                self._written[id(variable)] = jax.tree.leaves(variable)[0]

    def _session_of(self, member: Member, made: Session, args: FitArgs) -> Session | None:
        """The made Trainer's state, with the member's run. None if that has met its budget."""
        config = merged(made.handle.spec.config, plain_config(member.config))
        spec, resumable = RunSpec(self._rounds.folder.folder, member.name, config), None
        if member.source is not None:
            source = RunSource.open(member.source.folder)
            if source.known.step:  # else it has failed early, with the sweep's part of its config
                try:
                    ownership.check_config(source.known, config, _WAY_OUT)
                except ValueError as error:
                    raise RefusalError(str(error)) from None
            if _is_finished(source, args):
                return None
            resumable = find_resumable(spec, source, is_forced=True)
            resumable = resumable and resumable._replace(is_forced=member.updated is not None)
        if resumable is not None and member.updated is not None:
            made.updater.adopt(member.updated)
            resumable = resumable._replace(reminder="")
        session = Session(made.live, made.options, spec, made.handle.settings, resumable)
        session.sizers, session.journal.share = self._sizers, 1 / len(self._rounds.members)
        session.recipes.is_warm_start = made.recipes.is_warm_start
        return session

    def _tick(self, member: Member, reference: weakref.ref[Session]) -> None:
        """Between the chunks of a member that trains on this thread."""
        session = reference()  # weak, or a cycle would keep its arrays past its turn
        assert session is not None and session.runner is not None
        self._watch(member, session.runner)
        for one in self._beside.values():
            self._watch(one.member, one.runner)

    def _watch(self, member: Member, runner: Runner) -> None:
        """Draw, and take an order to stop the whole sweep."""
        self._display.show(self._rounds.enrol(member, runner.hooks.handle.open().folder))
        self._is_stopping |= self._rounds.folder.take_stop()
        if self._is_stopping:
            runner.stop()

    def _tell(self) -> None:
        members = self._rounds.members
        for status in "diverged", "failed":
            if own := [member for member in members if member.status == status]:
                runs = [one.source.manifest().name for one in own[:5] if one.source]
                names = ", ".join(runs) + (", ..." if len(own) > 5 else "")
                message = f"{len(own)} of {len(members)} members have {status}: {names}."
                if own[0].error:
                    message += (
                        f" The first with {own[0].error!r:.300}. resume=True tries them again."
                    )
                warn(message)
        if self._is_stopping:
            way_on = f"To go on, call sweep again with name={self._rounds.name!r}, resume=True."
            ending.tell_of_a_sweep(self._signal, way_on)


def _needs_no_more_python(args: FitArgs, made: Session) -> bool:
    """Whether none of the user's code runs once the fit has begun. The next `make` may set anything
    that such code would read."""
    sets = args.eval_data.values() if isinstance(args.eval_data, Mapping) else [args.eval_data]
    data = {id(one): one for one in (args.data, *sets) if one is not None}
    is_ours = all(type(one) is EarlyStopping for one in check_callbacks(args.callbacks))
    is_sent = lies_on_the_devices(data.values(), made.live.mesh)
    return is_sent and is_ours and made.options.summarize is None


def _is_finished(source: RunSource, args: FitArgs) -> bool:
    """Whether a run has met its budget. Without a checkpoint, a resume would train it again."""
    run = source.manifest()
    if args.max_steps is not None:
        return run.status == "finished" and run.step >= args.max_steps
    return run.status == "finished" and run.progress.epoch >= (args.epochs or 0)
