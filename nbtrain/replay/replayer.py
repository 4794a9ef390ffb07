"""Computing steps again with the programs that made them, and checking them against the record."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nbtrain import events
from nbtrain.checkpoints import contents
from nbtrain.checkpoints.contents import MismatchError
from nbtrain.checkpoints.parking import Held
from nbtrain.engine import digests
from nbtrain.engine.data.spec import BatchSlice
from nbtrain.engine.errors import UnreachableError
from nbtrain.engine.execute import results
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.program_set import EDITED
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import fetched
from nbtrain.engine.state import Counts, TrainState
from nbtrain.engine.step.metrics import Rows
from nbtrain.engine.step.steps import Step, Steps, TrainStep
from nbtrain.fit.loop import Fit
from nbtrain.fit.options import FitOptions
from nbtrain.fit.schedule import ChunkSizer, Schedule, Sizers
from nbtrain.replay.past import Past, Start
from nbtrain.replay.rereading import HostBatch, Rereader
from nbtrain.session.journal import Setup, Stretch
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.read import ways

T = TypeVar("T")
_OF_CODE = ("optimizer", "trainable", "loss_fn", EDITED[0])
_OF_THE_STATE = ("ema", "master_weights")
_SAME_BITS = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"
UNCONFIRMED = (
    "The code or the start is not what it was, and the run has no later state within reach by "
    "which to tell whether that matters."
)


class Attempt(NamedTuple):
    """A step that was computed, and not taken. `held` is the state before it."""

    step: int
    held: Held
    train: Step
    batches: BatchSlice
    batch: HostBatch
    rows: Rows
    is_finite: bool
    bad_weights: list[str]  # that were not finite before

    @property
    def state(self) -> TrainState:
        """That state without its large arrays."""
        return self.held.outline

    @property
    def has_data(self) -> bool:
        return self.batches.spec.rows > 0

    def leaves(self) -> list[Any]:
        """That state's arrays, in the devices' own memory."""
        return fetched(self.held.state().leaves)


class Replay:
    """Makes a run's steps again on a state of its own. It changes neither Trainer nor run.

    `guess` stands in for the functions of the stretches that another process has made.
    """

    def __init__(self, past: Past, data: Rereader, guess: Setup) -> None:
        self.past, self.data, self._history, self._guess = past, data, past.history, guess
        self._executor: Executor | None = None
        self._made_for: Any = None  # what the executor is for
        self._entered: Stretch | None = None
        self._sizers = Sizers(ChunkSizer)
        self._first, self._parted = 0, list[int]()
        self._doubts: dict[str, None] = {}
        self._other_state: int | None = None  # the first step whose digest differs
        # Since a digest last agreed, it has made steps that are not known to be the run's own.
        self._is_unconfirmed = self._is_unrecorded = False
        self._may_be_rounding = True  # the run's own programs and data, and losses close to its own
        self._is_parked = False

    @property
    def state(self) -> TrainState:
        """The current state. While that is parked, it lacks its large arrays."""
        return self._live.value

    @property
    def is_exact(self) -> bool:
        """Whether the steps so far agree with the record. Only after `confirm` is that final."""
        return not (self._parted or self._doubts) and self._other_state is None

    @property
    def is_equal_to_rounding(self) -> bool:
        return self._may_be_rounding and not (self.is_exact or self._doubts)

    @property
    def is_faithful(self) -> bool:
        """Whether what happens in it has happened in the run."""
        return self.is_exact or self.is_equal_to_rounding

    def caveat(self) -> str:
        """Why it is not exact, in sentences."""
        if self.is_equal_to_rounding:
            return (
                "The replay equals the run to rounding, and not to the bit. On a GPU, the same "
                f'bits need XLA_FLAGS="{_SAME_BITS}", for the run and for its replay.'
            )
        reasons = list(self._doubts)
        for one in self._history.changes:
            if one.name in _OF_THE_STATE and one.step > self._first and not self.is_exact:
                return (
                    f"The run changed {one.name} at step {one.step:,}. Earlier steps need a "
                    "Trainer with the earlier setting."
                )
        if self._other_state is not None and not self._parted:
            reasons.append(
                f"Its metrics agree, but its state after step {self._other_state:,} is not the "
                "run's: the code or the data are not what they were."
            )
        if not self._parted:
            return " ".join(reasons)
        later = [x for x in self._history.changes if x.step > self._first and x.name in _OF_CODE]
        if later and not reasons:
            reasons.append(
                f"The run changed {later[0].name} at step {later[0].step:,}. Earlier steps need "
                "the process that made them, or a Trainer with the earlier functions."
            )
        reasons = reasons or [
            "The data, the code, its random numbers or the optimizer's are not what they were in "
            f"{self._history.manifest.name!r}."
        ]
        return " ".join(
            [f"Its values part from the recorded ones at step {min(self._parted):,}.", *reasons]
        )

    def park(self) -> Held:
        """The current state, for the caller to keep. A bulky one leaves the devices meanwhile."""
        if not self._is_parked:
            self._go_back_to(Held(self.state))
        return self._held

    def seconds_to(self, step: int) -> float:
        """About how long `go_to` would take."""
        starts = [one.step for one in self.past.starts if one.step <= step]
        own = [self.state.counts.step] if self._executor and self.state.counts.step <= step else []
        return (step - max([0, *starts, *own])) * self._history.seconds_per_step

    def go_to(self, step: int, *, from_here: bool = False) -> None:
        """Go to the state that the next step saw, with the changes made after this one.

        It starts from the nearest state, unless it is to go on `from_here`.
        """
        if not from_here:
            self._start(step)
        self._unpark()
        self._enter()
        while (at := self.state.counts.step) < step:
            self._say(at, step, expected=(step - at) * self._history.seconds_per_step)
            for chunk in self.run(int(min(step, self._history.next_stop(at)))):
                self._say(chunk.step, step)
                self._check(chunk.step, chunk.metrics, chunk.replicas)
            self._check_the_state(at + 1)
            self._enter()

    def confirm(self, step: int) -> None:
        """Settle whether the steps up to this one are the run's. It may move the replay.

        Metrics do not show all of a state. Equal programs on equal data need no more proof. Else
        the replay goes on to the next digest, or by one step if only the data or the record of the
        programs is in doubt.
        """
        history = self._history
        if not self.is_exact or not (self._is_unconfirmed or self._is_unrecorded):
            return
        with contextlib.suppress(UnreachableError):
            if self._is_unconfirmed:
                if self.data.can_be_read_again and (digested := history.next_digest(step)):
                    self.go_to(digested, from_here=True)
            elif step < history.last and history.stretch_after(step) is history.stretch_after(
                max(0, step - 1)
            ):
                self.go_to(step, from_here=True)
                self.attempt()
        if self.is_exact and self._is_unconfirmed:
            self._doubt(UNCONFIRMED)

    def attempt(self) -> Attempt:
        """The next step."""
        assert self._executor is not None
        self._unpark()
        live, batches = self._live, self.data.next_slice(self.state)
        self._doubts |= self.data.doubts
        program = self._executor.prepare(self.train, batches.spec)
        step, bad_weights = self.state.counts.step + 1, non_finite_weights(self.state)
        held = Held(self.state)
        live.lend()
        readout = results.read([self._executor.dispatch(program, batches, 0, {}, False)])
        failed = readout.first_divergence(self.train.is_loss) or readout.skipped.any()
        is_finite = not failed and not non_finite_weights(live.value)
        if self._history.skips.get(step) != changes.LISTED:
            self._check_the_state(step)
        self._go_back_to(held)
        with np.errstate(all="ignore"):
            self._check(step, readout.per_step(), readout.per_step_and_replica())
        batch = self.data.host_batch(program.rows.total)
        return Attempt(step, held, self.train, batches, batch, program.rows, is_finite, bad_weights)

    def run(self, last: int) -> Iterator[events.Chunk]:
        """The training loop, within one stretch, with no evaluation and no record."""
        assert self._executor is not None
        fit = Fit(self._executor, self._options_to(last), self._sizers)
        return (event for event in self._events_of(fit) if isinstance(event, events.Chunk))

    def trial(self, lr_scale: float, last: int) -> list[events.Chunk]:
        """The steps up to `last` at another rate. Afterwards the replay is where it was."""
        held, doubts = self.park(), dict(self._doubts)
        self.past.progress.say(f"trying lr_scale={lr_scale:.3g} up to step {last:,}", expected=0)
        self._unpark()
        self._live.update(lr_scale=lr_scale)
        try:
            return list(self.run(last))
        finally:
            self._go_back_to(held)
            self._doubts = doubts

    def _options_to(self, last: int) -> FitOptions:
        stretch, skips = self._entered, self._history.skips
        schedule = Schedule(
            last,
            steps_per_epoch=stretch.steps_per_epoch if stretch else None,
            eval_every=stretch.eval_every if stretch else None,
            skipped=tuple(k for k, why in skips.items() if why == changes.LISTED),
            ends_a_fit=False,
        )
        steps, feed = Steps(self.train, self.setup.eval), self.data.at(self.state)
        self._doubts |= self.data.doubts
        return FitOptions(steps, schedule=schedule, feed=feed, stop_on_nan=False)

    def _events_of(self, fit: Fit) -> Iterator[events.Event]:
        yield from fit.run()
        if fit.status.error is not None or fit.status.signal:
            raise fit.status.error or KeyboardInterrupt
        if not fit.options.schedule.is_met(self.state.counts):
            raise self.data.ran_dry(self.state)

    def _go_back_to(self, held: Held) -> None:
        self._held, self._is_parked = held, True
        held.give_to(self._live)

    def _unpark(self) -> None:
        self._is_parked = False
        self._live.take_back()

    def _say(self, step: int, last: int, expected: float | None = None) -> None:
        self.past.progress.say(f"replaying: step {step:,} of {last:,}", expected=expected)

    def _start(self, step: int, *, afresh: bool = False) -> None:
        is_on_the_way = not afresh and self._executor and self.state.counts.step <= step
        at, misfit = self.state.counts.step if is_on_the_way else -1, False
        damage: Exception | None = None
        for start in (one for one in self.past.starts if at < one.step <= step):
            try:
                return self._start_from(start, self._history.stretch_after(start.step))
            except (MismatchError, OSError) as error:
                misfit |= isinstance(error, MismatchError)
                damage = error
        if at < 0 and damage is not None and not misfit:
            raise UnreachableError(f"{self._lacks_a_state(step)} One could not be read: {damage}")
        if at < 0:
            raise self._lacks_functions(step) if misfit else self._lacks_a_state(step)

    def _start_from(self, start: Start, stretch: Stretch | None) -> None:
        graph = self._setup_of(stretch).graph
        if self._executor is not None:
            self.park()
        state = start.read(TrainState(graph, list(graph.structs), None))
        self._first, self._parted, self._doubts, self._other_state = start.step, [], {}, None
        self._is_unconfirmed = self._is_unrecorded = False
        self._may_be_rounding = True
        self._take(state, stretch)
        self._entered = stretch if start.has_begun else None

    def _enter(self) -> None:
        """Make the changes that the run made after the current step, as far as they are known."""
        step = self.state.counts.step
        stretch = self._history.stretch_after(step)
        if stretch is not None and stretch is not self._entered:
            if stretch.edited and not (stretch.saved and step == self._first):
                self._doubt(
                    f"The model or the optimizer was changed after step {step:,}, and that state "
                    "was not kept. A trainer.save() after such a change keeps it."
                )
            counts = Counts(step, stretch.epoch, stretch.epoch_step)
            position = contents.position_of(stretch.position)
            self._take(self.state._replace(counts=counts, position=position), stretch)
            if stretch.digest is not None:
                self._is_unconfirmed = digests.of_arrays(self.state.arrays()) != stretch.digest
                self._may_be_rounding &= not (self._is_unconfirmed and step == self._first)
        self._entered = stretch
        self._live.update(lr_scale=self._history.lr_scale_after(step))

    def _take(self, state: TrainState, stretch: Stretch | None) -> None:
        """Go on from this state, with the stretch's functions."""
        setup, mesh = self._setup_of(stretch), self.past.live.mesh
        made = stretch or setup.settings
        wanted = setup, made.seed, made.accumulate, stretch is not None and stretch.guard
        if stretch is not None and stretch.devices != mesh.describe():
            self._doubt(f"It was trained on {stretch.devices}, and this is {mesh.describe()}.")
        if wanted != self._made_for:
            shapes = [
                {k: x.shape for k, x in zip(g.names, g.structs, strict=True)}
                for g in (setup.graph, state.graph)
            ]
            if shapes[0] != shapes[1]:
                raise self._lacks_a_state(state.counts.step, changed=True)
            arrays = state.arrays()
            leaves = [arrays[name] for name in setup.graph.names]
            self._live = LiveState.of(TrainState(setup.graph, leaves, None), mesh, made.seed)
            self._made_for = wanted
            self._executor = Executor(self._live, guard=wanted[-1])
            self.setup, self.train, self.seed = setup, setup.train, made.seed
            if isinstance(setup.train, TrainStep):
                self.train = replace(setup.train, microbatches=made.accumulate)
        own = self._live.value
        state = state._replace(graph=own.graph, leaves=own.leaves, key=own.key).with_arrays(
            state.arrays()
        )
        self._live.assign(state._replace(written=own.written, columns=self.past.live.value.columns))
        self._is_parked = False

    def _setup_of(self, stretch: Stretch | None) -> Setup:
        return self.past.journal.setups.get(stretch.id if stretch else "", self._guess)

    def _check(self, last: int, metrics: Any, replicas: Any) -> None:
        if (step := self._history.first_difference(last, metrics, replicas)) is not None:
            self._parted.append(step)
            self._may_be_rounding &= self._history.are_close(last, metrics)
        if not metrics.keys() & set(self._history.reader.keys(records.SCALAR)):
            self._is_unconfirmed = True

    def _check_the_state(self, first: int) -> None:
        """The steps from `first` on have just been made."""
        assert self._executor is not None
        step, history = self.state.counts.step, self._history
        programs = (program.digest for program in self._executor.trained)
        is_same = history.has_trained_with(programs, first, step)
        self._is_unrecorded |= is_same is None or self.data.may_have_changed
        self._is_unconfirmed |= is_same is False
        # Only where the same bits are not to be had do close losses vouch for unchecked data.
        is_vouched_for = self.data.is_checked or self.past.live.mesh.platform == "gpu"
        self._may_be_rounding &= is_same is True and is_vouched_for
        if step in history.digests:
            if digests.of_arrays(self.state.arrays()) == history.digests[step]:
                self._is_unconfirmed = self._is_unrecorded = False
            elif self._other_state is None:
                self._other_state = step

    def _doubt(self, reason: str) -> None:
        if len(self._doubts) < 3:
            self._doubts[reason] = None

    def _lacks_functions(self, step: int) -> UnreachableError:
        made = [x for x in self._history.changes if x.step >= step and x.name in _OF_CODE[:2]]
        cause = (
            f"the run changed {made[0].name} at step {made[0].step:,}"
            if made
            else "it had other arrays"
        )
        return UnreachableError(
            f"The state after step {step:,} cannot be reached, because {cause}, and functions are "
            "not stored. Use the process that made it, or first give this Trainer the earlier "
            "optimizer and trainable with trainer.update."
        )

    def _lacks_a_state(self, step: int, *, changed: bool = False) -> UnreachableError:
        later = [one.step for one in self.past.starts if one.step > step]
        cause = (
            "the arrays were changed there, and no state of it" if changed else "no earlier state"
        )
        way = (
            f"For the first steps, build the model as it was at the start, and a Trainer with "
            f"{ways.resuming(self._history.manifest)}. "
        )
        return UnreachableError(
            f"The state after step {step:,} cannot be reached: {cause} was kept. "
            + (f"The next one is after step {min(later):,}. " if later else "")
            + way * (not changed)
            + "Next time, fit with save_every= and keep=None."
        )


def most_exact(past: Past, data: Rereader, work: Callable[[Replay], T]) -> tuple[Replay, T]:
    """The work's outcome under the first guess that is faithful, or else under the first."""
    outcomes, errors = [], []
    for guess in past.guesses():
        try:
            outcomes.append((replay := Replay(past, data, guess), work(replay)))
        except UnreachableError as error:
            errors.append(error)
            continue
        if replay.is_faithful or not data.can_be_read_again:
            return outcomes[-1]
        replay.park()
    if not outcomes:
        raise errors[0]
    return outcomes[0]
