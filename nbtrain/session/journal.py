"""What a replay needs beside the history: how each stretch of steps was made, and some states.

A stretch begins with each fit, and wherever the arrays or the functions were changed from outside.
Its entry is a note at its first step, so a rewind drops it with that step. Functions are not
stored: those of this process stay here.
"""

import copy
import json
import os
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from nbtrain import events
from nbtrain._checks import notice
from nbtrain.checkpoints import contents, kept_states
from nbtrain.checkpoints.kept_states import Kept, KeptStates
from nbtrain.checkpoints.settings import Settings
from nbtrain.engine import digests, hosts
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.state import TrainState
from nbtrain.engine.step.steps import Step, Steps
from nbtrain.fit.options import FitOptions
from nbtrain.session.run_handle import RunHandle
from nbtrain.tracking.format import records
from nbtrain.tracking.manage import replay_cache

PERIOD = 2.0  # seconds of training between two states, at least
# Keeping a state is charged by its size and not by a clock, so that all processes agree.
_CREDIT, _SHARE = 0.25, 0.005  # seconds from the start, and of each second of training
_SECONDS_PER_ARRAY, _BYTES_PER_SECOND = 1e-4, 4e8
# Of the functions that the Trainer no longer has, a replay can use the last, and as many before it
# as hold no more than this.
_OLD_FUNCTIONS, _OLD_FUNCTIONS_BYTES = 64, 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """The steps after `step`, up to the next stretch. See docs/reference/run-format.md."""

    id: str
    step: int
    epoch: int
    epoch_step: int
    position: dict[str, Any] | None
    steps_per_epoch: int | None
    eval_every: int | None
    guard: bool
    seed: int
    accumulate: int
    devices: str
    edited: bool
    saved: bool
    digest: str | None = None  # of the arrays before its first step
    data: str | None = None  # the digest of an `Arrays`

    @classmethod
    def loads(cls, text: str) -> "Stretch | None":
        try:
            fields = json.loads(text)
            return cls(
                **{name: fields[name] for name in cls.__dataclass_fields__ if name in fields}
            )
        except (ValueError, KeyError, TypeError):
            return None


class Setup(NamedTuple):
    """All of a Trainer that is neither an array nor stored."""

    train: Step
    eval: Step
    graph: ModelGraph
    settings: Settings


class Journal:
    """Notes how each chunk is made. It hears of one before the dispatch and at the event."""

    def __init__(self, live: LiveState, handle: RunHandle, steps: Steps) -> None:
        self._live, self.handle, self._steps = live, handle, steps
        self.setups: dict[str, Setup] = {}  # by their stretches' ids
        self.built_with = self._now = self._used = self._new_setup()
        self.data: Any = None  # the last fit's
        self.lasting = True  # whether that fit has saved anything
        self.share = 1.0  # of the budgets, which a sweep's members have in common
        self._held: dict[Step, int] = {}  # the bytes that each closes over, the oldest first
        self._states: KeptStates | None = None
        self._stretch: Stretch | None = None
        self._unwritten: deque[Stretch] = deque()
        self._seen: Any = None  # the state at which the newest stretch began
        self._is_new_fit = self._has_moved = False
        self._noted_programs = self._digested = 0
        self._credit, self._since, self._period = _CREDIT, 0.0, PERIOD

    @property
    def states(self) -> KeptStates:
        if self._states is None:
            self._states = KeptStates(self.handle.open().folder, self.share)
        return self._states

    def setup(self) -> Setup:
        """The Trainer's as it is now: the same object, for as long as nothing changes."""
        if self._now[:3] != (self._steps.train, self._steps.eval, self._live.value.graph):
            self._now = self._new_setup()
        return self._now

    def begin_fit(self, options: FitOptions) -> None:
        position, self._options = self._live.value.position, options
        self._has_moved = options.feed.data is not self.data or not position or position.restored
        self._has_moved |= bool(self._unwritten)  # the last fit has made no step from there
        self._has_moved |= self._stretch is not None and self._stretch.data != options.feed.digest
        self._is_new_fit, self._seen = True, None
        self._noted_programs, self._digested = 0, self._live.value.counts.step
        self.data, self.lasting = options.feed.data, options.saving.at_end
        self._unwritten.clear()

    def before_chunk(self, *, settled: bool) -> bool:
        """Returns whether a state is due, which can be kept only once all events are out."""
        state, setup = self._live.value, self.setup()
        is_other, self._used = state.edited or setup is not self._used, setup
        if (self._is_new_fit or is_other) and self._seen != (seen := (state.revision, setup)):
            is_elsewhere = self._is_new_fit and (is_other or self._has_moved)
            digest = digests.of_arrays(state.arrays()) if is_elsewhere else None
            self._seen, self._stretch = seen, self._begin_stretch(state, setup, digest)
            if settled and (is_other or self._has_moved):
                self._keep(state, first=True)
            self._is_new_fit = self._has_moved = False
        if self._since < self._period or hosts.several():
            return False
        if settled:
            self._keep(state, first=False)
            self.note_digest()
        return not settled

    def after_chunk(self, chunk: events.Chunk, trained: dict[ChunkProgram, int]) -> None:
        """`trained` has the first step of each program that this fit has run."""
        self._since += chunk.seconds
        self._credit += 0 if hosts.several() else _SHARE * chunk.seconds
        self.write_stretches(chunk.step)
        if len(trained) > self._noted_programs:
            for program, step in list(trained.items())[self._noted_programs :]:
                if step <= chunk.step:
                    self.handle.writer.add(
                        records.NOTE, records.PROGRAMS, step, " ".join(program.digest)
                    )
                    self._noted_programs += 1
                    self._forget_old_functions(program)

    def note_digest(self) -> None:
        """Record the state's digest, if the state is as a step of this fit has left it."""
        state = self._live.value
        if state.counts.step > self._digested and not state.edited:
            self._digested, digest = state.counts.step, digests.of_arrays(state.arrays())
            self.handle.writer.add(records.NOTE, records.DIGEST, state.counts.step, digest)

    def note_a_callbacks_edit(self) -> None:
        """Record what this step's evaluation would see, if that is not what the step has left.
        No digest can stand for other functions, or for other plain attributes."""
        state, now, used = self._live.value, self.setup(), self._used
        if state.edited or now is not used:
            has_new_arrays = any(name in ("optimizer", "trainable") for name, _ in state.changes)
            is_alike = now.eval is used.eval and (now.graph is used.graph or has_new_arrays)
            is_known = is_alike and not hosts.several()
            digest = digests.of_arrays(state.seen_by_evaluation()) if is_known else ""
            self.handle.writer.add(records.NOTE, records.EDITED, state.counts.step, digest)

    def write_stretches(self, last_step: int) -> None:
        """Record the stretches that begin with this step or an earlier one."""
        while self._unwritten and self._unwritten[0].step < last_step:
            stretch = self._unwritten.popleft()
            text = json.dumps(asdict(stretch))
            self.handle.writer.add(records.NOTE, records.JOURNAL, stretch.step + 1, text)
            known = {stretch.id, *(one.id for one in self._unwritten)}
            self.handle.checkpoints.retired.drop_after(stretch.step)
            for kept in list(self.states):  # of the steps that a rewind has dropped
                if kept.step >= stretch.step and kept.stretch not in known:
                    self.states.remove(kept)

    def _begin_stretch(self, state: TrainState, setup: Setup, digest: str | None) -> Stretch:
        schedule = self._options.schedule
        stretch = Stretch(
            id=hosts.from_first(lambda: os.urandom(4).hex()),
            **state.counts._asdict(),
            position=contents.position_fields(state.position),
            steps_per_epoch=schedule.steps_per_epoch,
            eval_every=schedule.eval_every,
            guard=self._options.guard,
            seed=setup.settings.seed,
            accumulate=setup.settings.accumulate,
            devices=self._live.mesh.describe(),
            edited=state.edited and state.counts.step > 0,
            saved=self.handle.checkpoints.holds(state),
            digest=digest,
            data=self._options.feed.digest,
        )
        if self._unwritten and self._unwritten[-1].step == stretch.step:
            self._unwritten.pop()
        self._unwritten.append(stretch)
        self.setups[stretch.id] = setup
        return stretch

    def _keep(self, state: TrainState, *, first: bool) -> None:
        assert self._stretch is not None
        cost = _SECONDS_PER_ARRAY * (10 + len(state.leaves))
        cost += kept_states.size(state) / _BYTES_PER_SECOND
        self._since, self._period = 0.0, max(PERIOD, 1.25 * cost / _SHARE)
        kept = Kept(state.counts.step, self._stretch.id, first)
        if self.lasting and not kept.step:
            is_kept = self.states.add(kept, state, lasting=True)
            if not (is_kept or non_finite_weights(state)) and hosts.is_first():
                notice(
                    "there is no room to keep this run's start, so explain and fork reach its "
                    "first steps only from a Trainer with the same first weights and resume=True. "
                    f"${replay_cache.VARIABLE} sets that room."
                )
        elif cost <= self._credit:
            self._credit -= cost
            self.states.add(kept, state, lasting=self.lasting)

    def _forget_old_functions(self, newest: ChunkProgram) -> None:
        self._held.pop(self._used.train, None)
        self._held[self._used.train] = sum(x.nbytes for x in newest.constants)
        while len(self._held) > 2 and (
            len(self._held) > _OLD_FUNCTIONS + 1
            or sum(list(self._held.values())[:-1]) > _OLD_FUNCTIONS_BYTES
        ):
            del self._held[oldest := next(iter(self._held))]
            self.setups = {k: one for k, one in self.setups.items() if one.train is not oldest}

    def _new_setup(self) -> Setup:
        steps, graph = self._steps, self._live.value.graph
        return Setup(steps.train, steps.eval, graph, copy.copy(self.handle.settings))
