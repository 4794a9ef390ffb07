"""The training loop, which alone moves the state on."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from nbtrain import events
from nbtrain._checks import warn
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.clock import COMPILING
from nbtrain.engine.execute.evaluation import dispatch_pass
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.interrupts import interruptible
from nbtrain.engine.state import Counts
from nbtrain.engine.step.steps import Step
from nbtrain.fit.deadline import Deadline
from nbtrain.fit.hooks import Hooks
from nbtrain.fit.options import FitOptions
from nbtrain.fit.pending import Events as Events
from nbtrain.fit.pending import PendingChunk, PendingEvents
from nbtrain.fit.schedule import CHUNK_SECONDS, ChunkSizer, Sizers
from nbtrain.fit.status import FitStatus
from nbtrain.tracking.format.orders import Order

T = TypeVar("T")
_QUICK_EVALUATION = 0.02


class Fit:
    """One fit, which knows nothing of threads or of its run. `run` shows how it is called.

    No error leaves it: what went wrong is in `status`.
    """

    def __init__(
        self, executor: Executor, options: FitOptions, sizers: Sizers, hooks: Hooks | None = None
    ) -> None:
        self.executor, self.options, self.status = executor, options, FitStatus(executor.live)
        self._live, self._feed, self._schedule = executor.live, options.feed, options.schedule
        self._sizers, self._hooks = sizers, hooks or Hooks()
        self._pending = PendingEvents(executor, options, self.status, self._hooks)
        self._lead: BatchSpec | None = None  # the batches for which the next chunk is planned
        self._length, self._saves = 0, False  # as planned
        self._carry: dict[str, Any] = dict(self._live.value.sums.tensors)
        self._evaluated_at = self._stored_at = -1
        self._evaluations_are_quick = self._complete = False
        self._program: ChunkProgram | None = None  # of the last step

    @property
    def goes_on(self) -> bool:
        return self._saves or self._length > 0

    @property
    def is_chunk_next(self) -> bool:
        return not self._saves and self._length > 0

    def run(self) -> Events:
        """The whole fit, where nobody has a say between its chunks."""
        yield from self.start()
        self.plan()
        while self.goes_on:
            yield from self.advance()
            self.plan()
        yield from self.finish()

    def start(self) -> Events:
        replicas, self.executor.on_phase = self._live.mesh.num_replicas, self._hooks.phase
        yield events.Start(**self._at.stamp(), total_steps=self._total(), num_replicas=replicas)
        with self.status:
            with self.executor.clock.spending(COMPILING):
                self.executor.programs.begin_fit(self._upcoming())
            yield from self._make_up_evaluations()

    def plan(self, orders: Sequence[Order] = ()) -> Sequence[Order]:
        """Decide what `advance` does next. Returns the orders that all processes are to obey."""
        self._length, self._saves = 0, False
        with self.status:
            self.watch_the_time()
            length = self._next_length()
            self._length, self._saves, orders = self.status.agree(length, orders, self._feed)
        return orders

    def watch_the_time(self) -> None:
        if (deadline := self.options.deadline) is not None and not self._complete:
            deadline.look(self.executor.clock)
            if deadline.seconds_left() <= 0:
                self.status.stop = self.status.is_out_of_time = True

    def advance(self) -> Events:
        """Make the save that is due, or else the next chunk."""
        with self.status:
            yield from self._save() if self._saves else self._train(self._length)

    def finish(self) -> Events:
        status = self.status
        self.executor.programs.end_fit()
        with status:
            yield from self.settle()
            if status.may_save:
                yield from self._store_and_save()
        self.executor.on_phase = None
        self._feed.recover(signalled=bool(status.signal))
        if status.device_failed and not self._live.mesh.several_hosts:
            yield from self._pending.salvage()
        elif status.divergence and status.divergence.is_fatal:
            self._live.update(counts=status.divergence.at)

    def outcome(self) -> str:
        if isinstance(self.status.error, Exception):
            return "failed"
        if self.status.divergence:
            return "diverged"
        return "finished" if self._complete else "stopped"

    def settle(self) -> Events:
        """Wait for the chunks in flight. Afterwards the state is whole, and all events are out."""
        yield from self._pending.drain()
        with self.status:
            self._live.update(position=self._feed.position())

    def evaluate(self) -> Events:
        """Evaluate now, outside the schedule."""
        yield from self._evaluate(self._at, list(self.options.eval_feeds), scheduled=False)
        yield from self._pending.drain()

    def _train(self, length: int) -> Events:
        if self._hooks.before_chunk(settled=self._pending.is_empty):
            yield from self.settle()
            return

        # Feed and run. The device then works, and the host does all the rest meanwhile.
        chunk = self._dispatch(self._schedule.chunk_length(self._at, length))
        yield from self._pending.drain(may_lag=self._feed.never_waits)  # the earlier chunks
        if self.status.broken:
            return
        pass_ended, epoch_ended = self._count(chunk)
        staged = self._prefetch(length, pass_ended)
        with self.status:
            self._hooks.while_busy(self._total(), chunk.flops_per_example())

        # Emit. The events wait for the next dispatch, unless somebody needs them now.
        if chunk.steps:
            yield from self._pending.chunk(self._at, chunk)
            with self.status:
                self._hooks.before_evaluations()
        yield from self._emit_what_is_due(chunk.steps > 0, epoch_ended)
        if not (staged and self._may_go_ahead(chunk, length)):
            yield from self._pending.drain()
        self.status.save |= self._hooks.is_save_due(last=False)
        if (deadline := self.options.deadline) and deadline.is_untried and not self._complete:
            yield from self._try_the_ending(deadline)

    def _try_the_ending(self, deadline: Deadline) -> Events:
        yield from self.settle()
        began = time.monotonic()
        if self.options.saving.at_end:
            yield from self._save()
        self._hooks.settle()
        deadline.note_ending(time.monotonic() - began)

    def _save(self) -> Events:
        yield from self.settle()
        self.status.save = False
        if not self.status.may_save:
            return
        if self.options.stop_on_nan and (names := non_finite_weights(self._live.value)):
            self.status.diverge(self._at, f"{', '.join(names[:3])} is no longer finite")
        elif (path := self._hooks.save()) is not None:
            yield events.Checkpoint(**self._at.stamp(), path=path)

    def _store_and_save(self) -> Events:
        if self._stored_at != self._at.step > 0 and self._schedule.ends_a_fit:
            yield from self._pending.summaries(self._at, reset=False)
            yield from self._pending.drain()
        with self.status:
            self.status.save |= self._hooks.is_save_due(last=True)
        if self.status.agree(0, (), self._feed)[1]:
            yield from self._save()

    def _next_length(self) -> int:
        if self._complete or self._schedule.halts(self._at):
            return 0
        return self.options.steps_per_chunk or self._sizer().length()

    def _sizer(self) -> ChunkSizer:
        program = self._lead and self.executor.programs.find(self.options.steps.train, self._lead)
        return self._sizers[program.identity] if program else ChunkSizer()

    def _dispatch(self, length: int) -> PendingChunk:
        feed, clock, step = self._feed, self.executor.clock, self.options.steps.train
        chunk, skip = PendingChunk(clock(), ChunkSizer()), self._schedule.skips_next(self._at)
        patience = math.inf
        if self.options.steps_per_chunk is None:
            length, patience = min(length, feed.agreed() or length), 2 * CHUNK_SECONDS

        def give_up() -> bool:
            alone = not self._live.mesh.several_hosts
            return alone and (self.status.stop or clock() - chunk.began > patience)

        with self.status:  # the steps before an error still count
            while chunk.steps < length and not (chunk.steps and give_up()):
                if batches := self._read(chunk, feed.peek, length - chunk.steps, give_up):
                    if self._is_unplanned(batches.spec):
                        self._lead = batches.spec
                        break
                    self._announce(self.executor.prepare(step, batches.spec))
                    place = feed.passes, feed.index
                    dispatch = self.executor.run(step, feed, batches, self._carry, skip)
                    if not chunk.steps:
                        self._lead = batches.spec
                        chunk.sizer = self._sizers[dispatch.program.identity]
                    chunk.dispatches.append(dispatch)
                    chunk.places.append(place)
                    chunk.steps += dispatch.count
                elif feed.one_shot or self._schedule.steps_per_epoch is None:
                    break
                else:
                    feed.next_pass()
        return chunk

    def _announce(self, program: ChunkProgram) -> None:
        if self._program is None:  # up to here, a failure leaves the run as it was
            self._hooks.before_first_step()
        if program is not self._program:
            self._program = program
            self._hooks.before_program(program)

    def _is_unplanned(self, spec: BatchSpec) -> bool:
        """Whether such batches may take much longer than those that gave the chunk its length."""
        auto = self.options.steps_per_chunk is None
        return auto and not (self._lead and spec.is_within(self._lead))

    def _count(self, chunk: PendingChunk) -> tuple[bool, bool]:
        """Whether the pass and the epoch end with this chunk. That takes a look at the next batch,
        except from an iterator whose budget is met: the user may go on reading it."""
        schedule, feed, at = self._schedule, self._feed, self._at
        look = not schedule.is_last(at) if feed.one_shot else schedule.steps_per_epoch is None
        if self.status.error is not None and not self._live.mesh.several_hosts:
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
            goal = "its max_time" if total is schedule.last_epoch is None else goal
            warn(
                f"The data ran dry at step {at.step}, and the fit was to end at {goal}. To read it "
                "again, pass a list, or a function that returns a new iterator."
            )
            self._complete = True
        return pass_ended, epoch_ended

    def _prefetch(self, length: int, pass_ended: bool) -> bool:
        """Stage the next chunk while the device works. A callback may want to change the next
        pass, so that one is not opened early."""
        too_early = pass_ended and self.options.is_heard
        ends = self._complete or self.status.stop or too_early
        length = self._schedule.chunk_length(self._at, length)
        last = self._schedule.is_last(self._at.after(length))
        staged = not ends and self._feed.prefetch(length, self.executor.is_idle, last=last)
        self._live.update(position=self._feed.position())
        return staged

    def _may_go_ahead(self, chunk: PendingChunk, length: int) -> bool:
        """Whether to dispatch ahead: only short chunks, whose gaps matter and a stop can await."""
        if not chunk.steps or chunk.dispatches[-1].program.stepwise:
            return False
        return chunk.sizer.duration(length) <= 2 * CHUNK_SECONDS

    def _emit_what_is_due(self, moved: bool, epoch_ended: bool) -> Events:
        at, has_sets = self._at, bool(self.options.eval_feeds)
        due = (moved or epoch_ended) and self._schedule.evaluates(at, epoch_ended)
        ends = (self._complete and self._schedule.ends_a_fit) or self._schedule.halts(at)
        if has_sets and (due or ends) and self._evaluated_at != at.step:
            yield from self._evaluate(at, list(self.options.eval_feeds), scheduled=due)
        if due or epoch_ended:
            self._carry, self._stored_at = {}, at.step
            yield from self._pending.summaries(at, reset=True)
        if epoch_ended:
            yield from self._pending.epoch_end(at)
        self.status.save |= moved and self._schedule.saves(at)

    def _make_up_evaluations(self) -> Events:
        at, schedule = self._at, self._schedule
        names = [name for name in self._live.value.unevaluated if name in self.options.eval_feeds]
        due = schedule.evaluates(at, at.epoch_step == 0)
        if names and (due or schedule.is_met(at) or schedule.halts(at)):
            yield from self._evaluate(at, names, scheduled=due)

    def _evaluate(self, at: Counts, names: list[str], *, scheduled: bool) -> Events:
        options, clock = self.options, self.executor.clock
        slow, self._evaluated_at = not self._evaluations_are_quick, at.step
        if slow:
            yield from self._pending.drain()  # the chunk's values must not wait for a long pass
            self._hooks.phase("evaluating")
        began = clock()
        with self.status:
            while names and not self.status.broken:
                work = options.steps.eval, options.eval_feeds[names[0]], options.eval_batches
                with clock.spending("evaluating"):
                    sent = interruptible(dispatch_pass, self.executor, *work)
                yield from self._pending.evaluation(at, names.pop(0), sent, scheduled)
        self._live.update(unevaluated=tuple(names))
        if slow:
            yield from self._pending.drain()
            self._hooks.phase("training")
        self._evaluations_are_quick = clock() - began < _QUICK_EVALUATION

    def _read(self, chunk: PendingChunk, function: Callable[..., T], *args: Any) -> T:
        """Call the feed, and count the time as a wait for data if the device ran out of work."""
        began = self.executor.clock()
        result = function(*args)
        if not self._feed.never_waits and self.executor.is_idle():
            chunk.waited += self.executor.clock() - began
        return result

    def _upcoming(self) -> Iterator[tuple[Step, BatchSpec]]:
        """The programs that this fit is known to need. Several hosts must compile in step."""
        if not (self.status.stop or self._live.mesh.several_hosts):
            yield from self.options.known_programs(self._at)

    def _total(self) -> int | None:
        return self.options.total_steps(self._at)

    @property
    def _at(self) -> Counts:
        return self._live.value.counts
