"""The training loop: plan, feed, run, emit."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from nbtrain import events
from nbtrain._checks import warn
from nbtrain.engine import evaluation, hosts, watch
from nbtrain.engine.control import Control, breakable
from nbtrain.engine.core import Engine, explained
from nbtrain.engine.feeds import Feed
from nbtrain.engine.host_feed import HostFeed
from nbtrain.engine.plan import CHUNK_SECONDS, Counts, Plan
from nbtrain.engine.readout import read
from nbtrain.engine.runner import Launch

T = TypeVar("T")
Events = Iterator[events.Event]
_QUICK_EVALUATION = 0.02


@dataclass(frozen=True)
class Job:
    plan: Plan
    feed: Feed
    eval_feeds: dict[str, Feed]
    eval_batches: int | None
    steps_per_chunk: int | None
    stop_on_nan: bool
    lockstep: bool  # someone needs the model at each event, so nothing is dispatched ahead


class Owner(Protocol):
    """What the loop asks of whoever runs it."""

    def while_busy(self) -> None: ...
    def phase(self, name: str) -> None: ...
    def wants_save(self, *, ending: bool) -> bool: ...
    def save(self) -> Path | None: ...
    def way_back(self) -> str: ...


@dataclass
class _Flight:
    """A chunk between its dispatch and its event."""

    began: float
    launches: list[Launch] = field(default_factory=list)
    steps: int = 0
    waited: float = 0.0


class Loop:
    """One fit. An event is first queued as a function that waits for its values."""

    def __init__(self, engine: Engine, job: Job, control: Control, owner: Owner) -> None:
        self._engine, self._job, self._control, self._owner = engine, job, control, owner
        self._queue: deque[Callable[[], events.Event]] = deque()
        self._carry: dict[str, Any] = dict(engine.tally.tensors)
        self._read_until = 0.0
        self._evaluated_at = self._stored_at = -1
        self._evaluations_are_quick = False
        self._complete = self.device_failed = False
        self._diverged_at: Counts | None = None
        self._divergence = ""
        self.flops_per_example = 0.0
        if isinstance(job.feed, HostFeed):  # a loader may read the model, as in self-play
            job.feed.before_reading = engine.state.push

    def total_steps(self) -> int | None:
        feed = self._job.feed
        return self._job.plan.total_steps(self._engine.counts, feed.length, feed.index)

    def run(self) -> Events:
        """It always ends with `End`: what went wrong is left in the control."""
        engine, control = self._engine, self._control
        at, replicas = engine.counts, engine.layout.num_replicas
        yield events.Start(**_stamp(at), total_steps=self.total_steps(), num_replicas=replicas)
        for stage in (self._train, self._drain, self._wrap_up):
            try:
                yield from stage()
            except GeneratorExit:
                raise
            except BaseException as error:
                self._fail(error)
        self._report_divergence()
        if control.signal and isinstance(self._job.feed, HostFeed):
            self._job.feed.recover()
        at = self._diverged_at or engine.counts
        yield events.End(**_stamp(at), status=control.status(self._complete))

    def _train(self) -> Events:
        engine, job = self._engine, self._job
        while not self._complete and (wanted := self._agree_on_length()):
            flight = self._launch(job.plan.chunk_length(engine.counts, wanted))
            yield from self._drain()  # the previous chunk's events, if this one went ahead
            if self._control.diverged or self.device_failed:
                return
            pass_ended, epoch_ended = self._count(flight)
            staged = self._prefetch(wanted, pass_ended)
            self._owner.while_busy()
            at = engine.counts
            if flight.steps:
                yield from self._emit(functools.partial(self._read_chunk, flight, at))
            yield from self._boundary(at, flight.steps > 0, epoch_ended)
            if not (staged and self._may_go_ahead(flight, wanted)):
                yield from self._drain()
            if flight.steps and self._agree(
                job.plan.saves(at) or self._owner.wants_save(ending=False)
            ):
                yield from self._save()

    def _launch(self, length: int) -> _Flight:
        engine, feed, runner = self._engine, self._job.feed, self._engine.runner
        flight = _Flight(runner.clock())
        deadline = flight.began + 2 * CHUNK_SECONDS if self._job.steps_per_chunk is None else np.inf

        def give_up() -> bool:
            alone = not engine.layout.several_hosts
            return alone and (self._control.stop or runner.clock() > deadline)

        try:
            while flight.steps < length and not (flight.steps and give_up()):
                block = self._waiting(flight, feed.peek, length - flight.steps, give_up)
                if block is None:
                    if feed.one_shot or self._job.plan.steps_per_epoch is None:
                        break
                    feed.seek(feed.passes + 1, 0)
                    continue
                launch = runner.launch(engine.train, block, engine.counts.step, 0, self._carry)
                feed.advance(launch.count)
                engine.counts = engine.counts.after(launch.count)
                flight.launches.append(launch)
                flight.steps += launch.count
        except BaseException as error:  # the steps before it still count
            self._fail(error)
        return flight

    def _count(self, flight: _Flight) -> tuple[bool, bool]:
        """Whether the pass and the epoch end with this chunk. That takes a look at the next batch,
        except from an iterator whose budget is met: the user may go on reading it."""
        engine, plan, feed = self._engine, self._job.plan, self._job.feed
        at = engine.counts
        last = plan.is_met(at.next_epoch() if plan.ends_epoch(at, False) else at)
        look = not last if feed.one_shot else plan.steps_per_epoch is None
        if self._control.error is not None and not engine.layout.several_hosts:
            look = False
        pass_ended = look and self._waiting(flight, feed.at_end)
        if epoch_ended := plan.ends_epoch(at, pass_ended):
            engine.counts = at.next_epoch()
        self._complete = plan.is_met(engine.counts)
        if pass_ended and not feed.one_shot:
            feed.seek(feed.passes + 1, 0)
        elif pass_ended and not self._complete:
            total = self.total_steps()
            goal = f"epoch {plan.last_epoch}" if total is None else f"step {total}"
            warn(
                f"The data ran dry at step {at.step}, and the fit was to end at {goal}. To read it "
                "again, pass a list, or a function that returns a new iterator."
            )
            self._complete = True
        return pass_ended, epoch_ended

    def _prefetch(self, wanted: int, pass_ended: bool) -> bool:
        """Stage the next chunk while the device works. A callback may want to change the next
        pass, so that one is not opened early."""
        if self._complete or self._control.stop or (pass_ended and self._job.lockstep):
            return False
        length = self._job.plan.chunk_length(self._engine.counts, wanted)
        return self._job.feed.prefetch(length, self._engine.runner.is_idle)

    def _boundary(self, at: Counts, moved: bool, epoch_ended: bool) -> Events:
        job = self._job
        due = (
            bool(job.eval_feeds) and (moved or epoch_ended) and job.plan.evaluates(at, epoch_ended)
        )
        if (due or self._complete) and self._evaluated_at != at.step:
            yield from self._evaluate(at, scheduled=due)
        if due or epoch_ended:
            self._carry = {}
            yield from self._store(at, reset=True)
        if epoch_ended:
            end_epoch = self._engine.tally.end_epoch
            yield from self._emit(lambda: events.EpochEnd(**_stamp(at), metrics=end_epoch()))

    def _evaluate(self, at: Counts, *, scheduled: bool) -> Events:
        engine, job, runner = self._engine, self._job, self._engine.runner
        slow, self._evaluated_at = not self._evaluations_are_quick, at.step
        if slow and job.eval_feeds:
            yield from self._drain()  # the chunk's values must not wait for a long pass
            self._owner.phase("evaluating")
        began = runner.clock()
        for name, feed in job.eval_feeds.items():
            if self._control.diverged or self.device_failed:
                break
            try:
                arguments = runner, engine.eval, feed, at.step, job.eval_batches
                launches = breakable(evaluation.launch_pass, *arguments)
            except BaseException as error:
                self._fail(error)
                break
            reading = launches, name, at, engine.summarize, scheduled
            yield from self._emit(functools.partial(evaluation.read_evaluation, *reading))
        if slow and job.eval_feeds:
            yield from self._drain()
            self._owner.phase("training")
        self._evaluations_are_quick = runner.clock() - began < _QUICK_EVALUATION

    def _store(self, at: Counts, *, reset: bool) -> Events:
        engine, self._stored_at = self._engine, at.step
        histograms = watch.launch_histograms(engine.state) if engine.watch_weights else dict

        def summaries() -> events.Event:
            tensors = engine.tally.reduced_tensors()
            if reset:
                engine.tally.reset_tensors()
            return events._Summaries(**_stamp(at), tensors=tensors, histograms=histograms())

        yield from self._emit(summaries)

    def _wrap_up(self) -> Events:
        at = self._engine.counts
        if self.device_failed or self._control.diverged:
            return
        if self._stored_at != at.step and at.step:
            yield from self._store(at, reset=False)
        if self._agree(self._owner.wants_save(ending=True)):
            yield from self._save()
        yield from self._drain()

    def _save(self) -> Events:
        yield from self._drain()
        at = self._engine.counts
        if self._control.diverged or self.device_failed:
            return
        if self._job.stop_on_nan and (names := watch.non_finite_weights(self._engine.state)):
            self._diverge(at, f"{', '.join(names[:3])} is no longer finite")
        elif (path := self._owner.save()) is not None:
            yield events.Checkpoint(**_stamp(at), path=path)
        self._read_until = self._engine.runner.clock()

    @np.errstate(all="ignore")
    def _read_chunk(self, flight: _Flight, at: Counts) -> events.Chunk:
        engine = self._engine
        readout = read(flight.launches)
        seconds = max(engine.runner.clock() - max(flight.began, self._read_until), 1e-9)
        engine.pace.observe(flight.steps, seconds)
        if self._job.stop_on_nan and (found := readout.first_divergence()):
            index, name, replicas = found
            if unseen := flight.steps - index - 1:
                at = Counts(at.step - unseen, at.epoch - (at.epoch_step == 0))
            readout = readout.head(index + 1)
            place = f" on replica {', '.join(map(str, replicas[:16]))}" if replicas else ""
            self._diverge(at, f"{name} is {readout.per_step()[name][-1]}{place}")
        engine.tally.add_means(readout)
        engine.tally.add_tensors(flight.launches)
        program = flight.launches[0].program
        self.flops_per_example = program.flops / program.form.rows
        return events.Chunk(
            **_stamp(at),
            num_steps=len(readout.rows),
            num_examples=int(readout.rows.sum()),
            seconds=seconds,
            data_seconds=min(flight.waited, seconds),
            metrics=readout.per_step(),
            replicas=readout.per_step_and_replica(),
            tensors=engine.tally.reduced_tensors() | readout.each,
            per_step=frozenset(readout.each),
        )

    def _emit(self, event: Callable[[], events.Event]) -> Events:
        if not (self._control.diverged or self.device_failed):
            self._queue.append(event)
        if self._job.lockstep:
            yield from self._drain()

    def _drain(self) -> Events:
        while self._queue:
            try:
                event = self._queue.popleft()()
            except BaseException as error:  # of the device, or of the user's `summarize`
                self._fail(error)
                continue
            self._read_until = self._engine.runner.clock()
            yield event

    def _may_go_ahead(self, flight: _Flight, wanted: int) -> bool:
        """Only with short chunks, whose gaps matter, and for which a stop can wait."""
        if not flight.steps or flight.launches[-1].program.stepwise:
            return False
        return self._engine.pace.duration(wanted) <= 2 * CHUNK_SECONDS

    def _waiting(self, flight: _Flight, function: Callable[..., T], *args: Any) -> T:
        """Call the feed, and count the time as a wait for data if the device ran out of work."""
        runner = self._engine.runner
        if not isinstance(self._job.feed, HostFeed):
            return function(*args)
        began = runner.clock()
        result = function(*args)
        flight.waited += runner.clock() - began if runner.is_idle() else 0.0
        return result

    def _agree(self, wish: bool) -> bool:
        several = self._engine.layout.several_hosts and not self.device_failed
        return bool(hosts.exchange([wish]).any()) if several else wish

    def _agree_on_length(self) -> int:
        """The next chunk's length, or 0 if any process wants to stop."""
        control = self._control
        wanted = 0 if control.stop else self._job.steps_per_chunk or self._engine.pace.length()
        if not self._engine.layout.several_hosts or self.device_failed:
            return wanted
        mine = [min(wanted, 2**31 - 1), control.signal, control.error is not None]
        lengths, signals, failed = hosts.exchange(mine).T
        if failed.any():
            control.fail(
                RuntimeError(f"The fit failed on process {failed.argmax()}. See its error.")
            )
        control.signal = int(signals.max())
        return int(lengths.min())

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, jax.errors.JaxRuntimeError) and not self._state_is_intact():
            self.device_failed = True
            self._queue.clear()
        self._control.fail(explained(error))

    def _state_is_intact(self) -> bool:
        if self._engine.layout.several_hosts:
            return False  # a process may be gone, and a save would wait for it
        try:
            jax.block_until_ready(self._engine.state.leaves)
        except RuntimeError:
            return False
        return True

    def _diverge(self, at: Counts, what: str) -> None:
        self._control.diverged = self._control.stop = True
        self._diverged_at, self._divergence = at, what
        self._queue.clear()

    def _report_divergence(self) -> None:
        engine, at = self._engine, self._diverged_at
        if at is None or self.device_failed:
            return
        message = f"Training diverged at step {at.step}: {self._divergence}. Nothing was saved. "
        if watch.non_finite_weights(engine.state):
            engine.counts = at
        else:  # they hold every update that was made, and the step says so
            message += (
                f"The weights, of step {engine.counts.step}, are still finite: to train through "
                "such steps, pass stop_on_nan=False. "
            )
        warn(message + self._owner.way_back())


def _stamp(at: Counts) -> dict[str, Any]:
    return {"step": at.step, "epoch": at.epoch}
