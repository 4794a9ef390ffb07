"""The loop's events while their values may still be on the device, and the reading of them."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nbtrain import events
from nbtrain.engine.execute import evaluation, results, weight_stats
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.program import NOT_FINITE
from nbtrain.engine.execute.results import Dispatch
from nbtrain.engine.state import Best, Counts
from nbtrain.engine.step.probes import ROW_LOSSES
from nbtrain.fit.hooks import Hooks
from nbtrain.fit.options import FitOptions
from nbtrain.fit.schedule import ChunkSizer
from nbtrain.fit.status import FitStatus
from nbtrain.fit.visits import VisitCounter
from nbtrain.tracking.format import changes

Events = Generator[events.Event, None, None]
Reading = Callable[[], events.Event | None]

# The reading may lag by this much, so that the device has work while the host is held up.
_LAG_SECONDS = 0.01
SKIP_WINDOW = 100  # a fit has diverged once over half of so many steps were not finite


@dataclass
class PendingChunk:
    """A chunk between its dispatch and its event."""

    began: float
    sizer: ChunkSizer  # of its first batch's program
    dispatches: list[Dispatch] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)  # their passes and first batches
    steps: int = 0
    waited: float = 0.0  # for data, with an idle device

    def faults(self) -> np.ndarray:
        return np.concatenate([one.faults() for one in self.dispatches])

    def flops_per_example(self) -> float:
        """Or per step, where a step has no rows."""
        return next((one.program.flops / one.program.rows.weight for one in self.dispatches), 0.0)


class PendingEvents:
    """An event is queued as a function that waits for its values. In a `synchronous` fit, someone
    needs the model at each event, so none stays queued."""

    def __init__(
        self, executor: Executor, options: FitOptions, status: FitStatus, hooks: Hooks
    ) -> None:
        self._live, self._clock, self._hooks = executor.live, executor.clock, hooks
        self._options, self._status, self._sizer = options, status, ChunkSizer()
        self._queue: deque[tuple[int, float, Reading]] = deque()
        self._read_until = 0.0
        self._visits = None if options.feed.arrays is None else VisitCounter(options.feed.arrays)
        self._skipped = deque(options.skipped_before, SKIP_WINDOW // 2 + 1)

    @property
    def is_empty(self) -> bool:
        return not self._queue

    def chunk(self, at: Counts, chunk: PendingChunk) -> Events:
        self._sizer, step = chunk.sizer, at.step - chunk.steps
        for dispatch in chunk.dispatches:
            if dispatch.changes:
                self._enqueue(step, partial(self._hooks.changed, step, dispatch.changes))
            step += dispatch.count
        if chunk.dispatches[0].program.may_skip or chunk.dispatches[0].discarded:
            self._enqueue(at.step, lambda: self._hooks.skipped(_skipped(at, chunk)))
        return self._add(at, lambda: self._read_chunk(at, chunk))

    def evaluation(self, at: Counts, name: str, sent: list[Dispatch], scheduled: bool) -> Events:
        def read() -> events.Evaluation:
            with self._clock.spending("evaluating"):
                event = evaluation.read_pass(sent, name, at, self._options.summarize, scheduled)
            with self._status:
                self._keep_if_best(event)
            return event

        return self._add(at, read)

    def summaries(self, at: Counts, *, reset: bool) -> Events:
        live, watched = self._live, self._options.watch_weights
        histograms = weight_stats.dispatch_histograms(live.value) if watched else dict

        def read() -> None:
            sums = live.value.sums
            live.update(sums=sums._replace(tensors={}, rows={}) if reset else sums)
            self._hooks.summaries(at.step, sums.reduced_tensors(), histograms())

        return self._add(at, read)

    def epoch_end(self, at: Counts) -> Events:
        def read() -> events.EpochEnd:
            sums = self._live.value.sums
            self._live.update(sums=sums._replace(means={}))
            return events.EpochEnd(**at.stamp(), metrics=sums.epoch_means())

        return self._add(at, read)

    def drain(self, *, may_lag: bool = False) -> Events:
        """The host waits for the device here. `may_lag` leaves the events that are recent."""
        while self._queue and not self._status.broken and not (may_lag and self._is_recent()):
            with self._status:  # an error of the device, or of the user's `summarize`
                event = self._queue.popleft()[2]()
                self._read_until = self._clock()
                if event is not None:
                    yield event
            if self._status.device_failed:
                self._queue.clear()

    def salvage(self) -> Events:
        """After an error of the device, the events of the steps before it."""
        with contextlib.suppress(RuntimeError, ValueError):
            while self._queue:
                if (event := self._queue.popleft()[2]()) is not None:
                    yield event

    def _is_recent(self) -> bool:
        """Whether the oldest event is recent, both by the clock and by the work sent after it."""
        step, queued, _ = self._queue[0]
        behind = self._sizer.duration(self._live.value.counts.step - step)
        return max(behind, self._clock() - queued) < _LAG_SECONDS

    def _enqueue(self, step: int, read: Reading) -> None:
        self._queue.append((step, self._clock(), read))

    def _add(self, at: Counts, read: Reading) -> Events:
        self._enqueue(at.step, read)
        if self._options.synchronous:
            yield from self.drain()

    def _keep_if_best(self, event: events.Evaluation) -> None:
        goal, best = self._options.saving.best, self._live.value.best
        if goal is None or (value := goal.value(event)) is None:
            return
        if goal.improves(value, None if best is None else best.value):
            self._live.update(best=Best(goal.key, goal.mode, event.step, value), evaluated={})
            self._status.save = True

    @np.errstate(all="ignore")
    def _read_chunk(self, at: Counts, chunk: PendingChunk) -> events.Chunk:
        readout, options, state = results.read(chunk.dispatches), self._options, self._live.value
        seconds = max(self._clock() - max(chunk.began, self._read_until), 1e-9)
        first = chunk.dispatches[0].program  # its steps bear the time of the smaller ones too
        chunk.sizer.observe(sum(x.count for x in chunk.dispatches if x.program is first), seconds)
        watched = options.stop_on_nan and self._status.may_save
        if watched and (found := self._first_failure(at.step - chunk.steps, chunk, readout)):
            index, cause = found
            unseen = chunk.steps - index - 1
            failed = Counts(at.step - unseen, at.epoch - (at.epoch_step == 0)) if unseen else at
            self._status.diverge(failed, cause)
            if self._status.broken:
                at, readout = failed, readout.head(index + 1)
        if self._visits is not None and ROW_LOSSES in first.tensors:
            steps = range(at.step - len(readout.rows) + 1, at.step + 1)
            sent = zip(chunk.dispatches, chunk.places, strict=True)
            self._live.update(row_losses=self._visits.added(state.row_losses, sent, steps))
        sums = results.add_tensors(results.add_means(state.sums, readout), chunk.dispatches)
        examples = int(readout.rows.sum())
        self._live.update(sums=sums, examples=state.examples + examples)
        return events.Chunk(
            **at.stamp(),
            num_steps=len(readout.rows),
            num_examples=examples,
            seconds=seconds,
            data_seconds=min(chunk.waited, seconds),
            metrics=readout.per_step(),
            replicas=readout.per_step_and_replica(),
            tensors=sums.reduced_tensors() | readout.each,
            per_step=frozenset(readout.each),
            _weightless=readout.weightless(),
        )

    def _first_failure(
        self, before: int, chunk: PendingChunk, readout: results.Readout
    ) -> tuple[int, str] | None:
        """The index of the step at which the fit has diverged, and how."""
        if found := readout.first_divergence(self._options.steps.train.is_loss):
            index, name, replicas = found
            place = f" on replica {', '.join(map(str, replicas[:16]))}" if replicas else ""
            return index, f"{name} is {readout.per_step()[name][index]}{place}"
        is_guarded = self._options.guard and not chunk.dispatches[0].discarded
        for index in np.flatnonzero(chunk.faults() == NOT_FINITE).tolist() if is_guarded else ():
            self._skipped.append(before + index + 1)
            span = self._skipped[-1] - self._skipped[0] + 1
            if len(self._skipped) == self._skipped.maxlen and span <= SKIP_WINDOW:
                return index, f"{len(self._skipped)} of the last {span} steps were not finite"
        return None


def _skipped(at: Counts, chunk: PendingChunk) -> dict[int, str]:
    if chunk.dispatches[0].discarded:
        return {at.step: changes.LISTED}
    faults, first = chunk.faults(), at.step - chunk.steps + 1
    return {
        first + i: changes.NON_FINITE if faults[i] == NOT_FINITE else changes.OVERFLOW
        for i in np.flatnonzero(faults).tolist()
    }
