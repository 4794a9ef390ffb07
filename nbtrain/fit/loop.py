"""The training loop: commands in, events out. It alone moves the state on, and it calls nobody."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from nbtrain import events
from nbtrain._checks import warn
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.evaluation import dispatch_pass
from nbtrain.engine.execute.executor import Executor, Phase
from nbtrain.engine.execute.results import Dispatch
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.interrupts import interruptible
from nbtrain.engine.state import Counts
from nbtrain.engine.step.steps import Step
from nbtrain.fit.commands import CommandQueue, LoopStatus
from nbtrain.fit.options import FitOptions
from nbtrain.fit.pending import PendingChunk, PendingEvents
from nbtrain.fit.reports import (
    AtRest,
    Boundary,
    Busy,
    FirstStep,
    Lost,
    Next,
    Ordered,
    ReadyToSave,
    Report,
    Reports,
)
from nbtrain.fit.schedule import CHUNK_SECONDS, ChunkSizer, Sizers
from nbtrain.tracking.format.orders import EVALUATE, PAUSE, UNPAUSE, Order

T = TypeVar("T")
_QUICK_EVALUATION = 0.02


class Loop:
    def __init__(
        self, executor: Executor, options: FitOptions, commands: CommandQueue, sizers: Sizers
    ) -> None:
        self._executor, self._live, self._options = executor, executor.live, options
        self._feed, self._schedule, self._sizers = options.feed, options.schedule, sizers
        self._lead: BatchSpec | None = None  # the batches for which the next chunk is planned
        self.status = LoopStatus(commands, self._live)
        self._pending = PendingEvents(executor, options, self.status)
        self._carry: dict[str, Any] = dict(self._live.value.sums.tensors)
        self._evaluated_at = self._stored_at = -1
        self._evaluations_are_quick = self._complete = self._has_begun = False

    def run(self) -> Reports:
        """It always ends with `End`. What went wrong is then in `status`."""
        status, replicas = self.status, self._live.mesh.num_replicas
        yield events.Start(**self._at.stamp(), total_steps=self._total(), num_replicas=replicas)
        with status, self._executor.expecting(self._upcoming()):
            yield from self._make_up_evaluations()
            yield from self._train()
        with status:
            yield from self._wrap_up()
        self._feed.recover(signalled=bool(status.poll().signal))
        if status.device_failed and not self._live.mesh.several_hosts:
            yield from self._pending.salvage()
            yield Lost()
        elif status.divergence and status.divergence.is_fatal:
            self._live.update(counts=status.divergence.at)
        yield events.End(**self._at.stamp(), status=status.name(self._complete))

    def _train(self) -> Reports:
        while length := (yield from self._take_commands(self._next_length)):
            yield Next(self._pending.is_empty)

            # Plan, feed and run. The device then works, and the host does all the rest meanwhile.
            chunk = yield from self._dispatch(self._schedule.chunk_length(self._at, length))
            yield from self._pending.drain(may_lag=self._feed.never_waits)  # the earlier chunks
            if self.status.broken:
                return
            pass_ended, epoch_ended = self._count(chunk)
            staged = self._prefetch(length, pass_ended)
            yield Busy(self._total(), chunk.flops_per_example())

            # Emit. The events wait for the next dispatch, unless somebody needs them now.
            if chunk.steps:
                yield from self._pending.chunk(self._at, chunk)
            yield from self._emit_what_is_due(chunk.steps > 0, epoch_ended)
            if not (staged and self._may_go_ahead(chunk, length)):
                yield from self._pending.drain()
            yield Boundary()

    def _wrap_up(self) -> Reports:
        self._live.update(position=self._feed.position())
        yield from self._pending.drain()
        if self.status.may_save:
            if self._stored_at != self._at.step > 0:
                yield from self._pending.summaries(self._at, reset=False)
                yield from self._pending.drain()
            yield Boundary(last=True)
            yield from self._take_commands(lambda: 0)

    def _take_commands(self, wanted: Callable[[], int]) -> Generator[Report, None, int]:
        """Does what is asked for between two chunks. Returns the next one's length, or 0 to end."""
        status = self.status
        while True:
            length, save, orders = status.agree(wanted(), self._feed)
            rest, status.rest = status.rest or (status.paused and length > 0), False
            if not (save or rest or orders):
                return length
            yield from self._pending.drain()
            self._live.update(position=self._feed.position())
            for order in orders:
                yield from self._obey(order)
            if rest and not status.broken:
                yield AtRest(is_held=status.paused and length > 0 and not save)
            if not (save and status.may_save):
                continue
            if self._options.stop_on_nan and (names := non_finite_weights(self._live.value)):
                status.diverge(self._at, f"{', '.join(names[:3])} is no longer finite")
            else:
                yield ReadyToSave()

    def _obey(self, order: Order) -> Reports:
        if order.action in (PAUSE, UNPAUSE):
            self.status.paused = order.action == PAUSE
        elif order.action == EVALUATE:
            yield from self._evaluate(self._at, list(self._options.eval_feeds), scheduled=False)
            yield from self._pending.drain()
        yield Ordered(order)

    def _next_length(self) -> int:
        if self._complete or self._schedule.halts(self._at):
            return 0
        return self._options.steps_per_chunk or self._sizer().length()

    def _sizer(self) -> ChunkSizer:
        program = self._lead and self._executor.programs.find(self._options.steps.train, self._lead)
        return self._sizers[program.identity] if program else ChunkSizer()

    def _dispatch(self, length: int) -> Generator[Report, None, PendingChunk]:
        feed, clock, step = self._feed, self._executor.clock, self._options.steps.train
        chunk, skip = PendingChunk(clock(), ChunkSizer()), self._schedule.skips_next(self._at)
        patience = math.inf
        if self._options.steps_per_chunk is None:
            length, patience = min(length, feed.agreed() or length), 2 * CHUNK_SECONDS

        def give_up() -> bool:
            alone = not self._live.mesh.several_hosts
            return alone and (self.status.poll().stop or clock() - chunk.began > patience)

        with self.status:  # the steps before an error still count
            while chunk.steps < length and not (chunk.steps and give_up()):
                if batches := self._read(chunk, feed.peek, length - chunk.steps, give_up):
                    if self._is_unplanned(batches.spec):
                        self._lead = batches.spec
                        break
                    if not (self._has_begun or (yield from self._begin(batches.spec))):
                        break
                    dispatch = yield from self._executor.run(step, feed, batches, self._carry, skip)
                    if not chunk.steps:
                        self._lead = batches.spec
                        chunk.sizer = self._sizers[dispatch.program.identity]
                    chunk.dispatches.append(dispatch)
                    chunk.steps += dispatch.count
                elif feed.one_shot or self._schedule.steps_per_epoch is None:
                    break
                else:
                    feed.next_pass()
        return chunk

    def _begin(self, spec: BatchSpec) -> Generator[Report, None, bool]:
        """Whether the first step may be made. Up to here, a failure leaves the run as it was."""
        yield from self._executor.prepare(self._options.steps.train, spec)
        before = self.status.poll().error
        yield FirstStep()
        self._has_begun = self.status.poll().error is before
        return self._has_begun

    def _is_unplanned(self, spec: BatchSpec) -> bool:
        """Whether such batches may take much longer than those that gave the chunk its length."""
        auto = self._options.steps_per_chunk is None
        return auto and not (self._lead and spec.is_within(self._lead))

    def _count(self, chunk: PendingChunk) -> tuple[bool, bool]:
        """Whether the pass and the epoch end with this chunk. That takes a look at the next batch,
        except from an iterator whose budget is met: the user may go on reading it."""
        schedule, feed, at = self._schedule, self._feed, self._at
        look = not schedule.is_last(at) if feed.one_shot else schedule.steps_per_epoch is None
        if self.status.poll().error is not None and not self._live.mesh.several_hosts:
            look = False
        pass_ended = look and self._read(chunk, feed.at_end)
        if epoch_ended := schedule.ends_epoch(at, pass_ended):
            self._live.update(counts=at.next_epoch())
        self._complete = schedule.is_met(self._at)
        if pass_ended and not feed.one_shot:
            with self.status:  # the loader's `on_epoch_end` may fail, and the steps still count
                feed.next_pass()
        elif pass_ended and not self._complete:
            total = self._total()
            goal = f"epoch {schedule.last_epoch}" if total is None else f"step {total}"
            warn(
                f"The data ran dry at step {at.step}, and the fit was to end at {goal}. To read it "
                "again, pass a list, or a function that returns a new iterator."
            )
            self._complete = True
        return pass_ended, epoch_ended

    def _prefetch(self, length: int, pass_ended: bool) -> bool:
        """Stage the next chunk while the device works. A callback may want to change the next
        pass, so that one is not opened early."""
        too_early = pass_ended and self._options.is_heard
        ends = self._complete or self.status.poll().stop or too_early
        length = self._schedule.chunk_length(self._at, length)
        last = self._schedule.is_last(self._at.after(length))
        staged = not ends and self._feed.prefetch(length, self._executor.is_idle, last=last)
        self._live.update(position=self._feed.position())
        return staged

    def _may_go_ahead(self, chunk: PendingChunk, length: int) -> bool:
        """Only with short chunks, whose gaps matter, and for which a stop can wait."""
        if not chunk.steps or chunk.dispatches[-1].program.stepwise:
            return False
        return chunk.sizer.duration(length) <= 2 * CHUNK_SECONDS

    def _emit_what_is_due(self, moved: bool, epoch_ended: bool) -> Reports:
        at, has_sets = self._at, bool(self._options.eval_feeds)
        due = (moved or epoch_ended) and self._schedule.evaluates(at, epoch_ended)
        ends = self._complete or self._schedule.halts(at)
        if has_sets and (due or ends) and self._evaluated_at != at.step:
            yield from self._evaluate(at, list(self._options.eval_feeds), scheduled=due)
        if due or epoch_ended:
            self._carry, self._stored_at = {}, at.step
            yield from self._pending.summaries(at, reset=True)
        if epoch_ended:
            yield from self._pending.epoch_end(at)
        self.status.save |= moved and self._schedule.saves(at)

    def _make_up_evaluations(self) -> Reports:
        at, schedule = self._at, self._schedule
        names = [name for name in self._live.value.unevaluated if name in self._options.eval_feeds]
        due = schedule.evaluates(at, at.epoch_step == 0)
        if names and (due or schedule.is_met(at) or schedule.halts(at)):
            yield from self._evaluate(at, names, scheduled=due)

    def _evaluate(self, at: Counts, names: list[str], *, scheduled: bool) -> Reports:
        options, clock = self._options, self._executor.clock
        slow, self._evaluated_at = not self._evaluations_are_quick, at.step
        if slow:
            yield from self._pending.drain()  # the chunk's values must not wait for a long pass
            yield Phase("evaluating")
        began = clock()
        with self.status:
            while names and not self.status.broken:
                feed, sent = options.eval_feeds[names[0]], list[Dispatch]()
                work = dispatch_pass(
                    self._executor, options.steps.eval, feed, options.eval_batches, sent
                )
                with clock.spending("evaluating"):
                    while (phase := interruptible(next, work, None)) is not None:
                        yield phase
                yield from self._pending.evaluation(at, names.pop(0), sent, scheduled)
        self._live.update(unevaluated=tuple(names))
        if slow:
            yield from self._pending.drain()
            yield Phase("training")
        self._evaluations_are_quick = clock() - began < _QUICK_EVALUATION

    def _read(self, chunk: PendingChunk, function: Callable[..., T], *args: Any) -> T:
        """Call the feed, and count the time as a wait for data if the device ran out of work."""
        began = self._executor.clock()
        result = function(*args)
        if not self._feed.never_waits and self._executor.is_idle():
            chunk.waited += self._executor.clock() - began
        return result

    def _upcoming(self) -> Iterator[tuple[Step, BatchSpec]]:
        """The programs that this fit is known to need. Several hosts must compile in step."""
        if not (self.status.poll().stop or self._live.mesh.several_hosts):
            yield from self._options.known_programs(self._at)

    def _total(self) -> int | None:
        return self._options.total_steps(self._at)

    @property
    def _at(self) -> Counts:
        return self._live.value.counts
