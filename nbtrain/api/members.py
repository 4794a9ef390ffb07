"""The loop of a sweep: each member in turn is made, trained and let go."""

import dataclasses
import functools
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax

from nbtrain._checks import warn
from nbtrain.api import fitting
from nbtrain.api.trainer import Trainer
from nbtrain.engine.live import LiveState
from nbtrain.fit.args import FitArgs
from nbtrain.fit.schedule import ChunkSizer, Sizers
from nbtrain.session.recipe.book import OtherObjectiveError
from nbtrain.session.resume import RunSpec, find_resumable
from nbtrain.session.run_hooks import trained
from nbtrain.session.runners import ending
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


class RefusalError(ValueError):
    """A mistake in the sweep itself, which ends it. Other errors end only their member."""


class _Ticker(Display):
    def __init__(self, on_tick: Callable[[], None]) -> None:
        self._on_tick = on_tick

    def tick(self, *, urgent: bool = False) -> None:
        self._on_tick()


class SweepLoop:
    """Trains as `for config in configs: make(**config).fit(...)` does, once for each round."""

    def __init__(self, make: Callable[..., Any], args: FitArgs, rounds: Rounds, mode: str) -> None:
        self._make, self._args, self._rounds = make, args, rounds
        self._display = SweepDisplay(mode, len(rounds.members), rounds.sources)
        self._sizers = Sizers(ChunkSizer)  # the members learn their chunks' length together
        # By a variable's id, the array that a member's training has left in it.
        self._written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_trained = any(source.known.step for source in rounds.sources())
        self._is_stopping = False
        self._signal = 0

    def run(self) -> list[RunSource]:
        rounds = self._rounds
        try:
            with provenance.collected_once():
                for halt in rounds.halts():
                    waiting = (member for member in rounds.alive() if not self._is_stopping)
                    halted = [member for member in waiting if self._take_turn(member, halt)]
                    if self._is_stopping:
                        break
                    if halt:
                        rounds.prune(halted)
        except KeyboardInterrupt:  # between two fits
            self._is_stopping, self._signal = True, ending.INTERRUPT
        finally:
            rounds.end()
            self._display.close()
        self._tell()
        return rounds.sources()

    def _take_turn(self, member: Member, halt: float | None) -> bool:
        """Train a member for one round, and return whether it has halted and can go on."""
        try:
            has_halted = self._train(member, halt)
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
        return has_halted

    def _train(self, member: Member, halt: float | None) -> bool:
        trainer, args = self._made(member)
        if (session := self._session_of(member, trainer._session, args)) is None:
            return False
        trainer._session = session
        display = _Ticker(functools.partial(self._tick, member, weakref.ref(session)))
        if (runner := session.prepare_fit(args, halt=halt, display=display)) is None:
            return False
        try:
            runner.run(trainer, fitting.course(session, runner, trainer, tells=False))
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

    def _made(self, member: Member) -> tuple[Trainer, FitArgs]:
        made = self._make(**member.config)
        trainer, own = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
        if not isinstance(trainer, Trainer) or not isinstance(own, Mapping):
            raise TypeError(
                f"make must return a Trainer, or one and a dict for its fit, not {made!r:.80}."
            )
        self._check(trainer._session)
        args = FitArgs.of(**own).over(self._args)
        args = dataclasses.replace(args, display="none", background=False)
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
        """Between a member's chunks: draw, and take an order to stop the whole sweep."""
        session = reference()  # weak, or a cycle would keep its arrays past its turn
        assert session is not None and session.runner is not None
        self._display.show(self._rounds.enrol(member, session.handle.open().folder))
        if self._rounds.folder.take_stop():
            self._is_stopping = True
            session.runner.stop()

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


def _is_finished(source: RunSource, args: FitArgs) -> bool:
    """Whether a run has met its budget. Without a checkpoint, a resume would train it again."""
    run = source.manifest()
    if args.max_steps is not None:
        return run.status == "finished" and run.step >= args.max_steps
    return run.status == "finished" and run.progress.epoch >= (args.epochs or 0)
