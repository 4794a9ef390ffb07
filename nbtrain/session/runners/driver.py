"""One fit from start to end: the loop's events go to the run, the view and the callbacks."""

import signal
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from nbtrain import events
from nbtrain._checks import notice, warn
from nbtrain.engine import errors, hosts
from nbtrain.engine.execute.clock import PAUSED, WAITING
from nbtrain.engine.execute.executor import Executor, Phase
from nbtrain.engine.interrupts import interruptible
from nbtrain.fit.callbacks import Builtin, Callback
from nbtrain.fit.commands import Command, CommandQueue, Divergence, Fail, Rest, Save, SetBest, Stop
from nbtrain.fit.loop import Loop
from nbtrain.fit.options import FitOptions
from nbtrain.fit.profiler import Profiler
from nbtrain.fit.recorder import Recorder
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
)
from nbtrain.fit.schedule import Sizers
from nbtrain.session.advice import Advice
from nbtrain.session.journal import Journal
from nbtrain.session.preflight import preflight
from nbtrain.session.runners import steering
from nbtrain.session.runners.signals import Interrupted, SignalCatcher
from nbtrain.session.runners.turns import Turns
from nbtrain.tracking.format.orders import STOP, Order
from nbtrain.views.hosts import environment
from nbtrain.views.hosts.display import Display, open_display

trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # models, by id


class FitDriver:
    """It hands out what the loop yields, and answers only by posting commands."""

    def __init__(
        self,
        executor: Executor,
        sizers: Sizers,
        journal: Journal,
        options: FitOptions,
        callbacks: tuple[Callback, ...],
        turns: Turns,
    ) -> None:
        self.options, self._callbacks, self.turns = options, callbacks, turns
        self._executor, self._live, self.handle = executor, executor.live, journal.handle
        self._journal = journal
        self._commands = CommandQueue()
        self._signals = SignalCatcher(self._commands.append)
        self._loop = Loop(executor, options, self._commands, sizers)
        self.status = self._loop.status
        self._trainer: Any = None  # for the callbacks, and only while the fit runs: no cycle
        self._display: Display | None = None
        self._has_reader, self._phase = options.has_reader, "training"
        self._turn_began, self.stopped_from_outside = executor.clock(), False
        self._unanswered: set[str] = set()
        self._recorded = self._live.value.counts.step  # the last step of the history
        self._was_lost = False  # the state, with an error of the device
        self.is_stopping = False
        self.has_ended = False  # but for its last save
        self.outcome: str | None = None  # the run's status, once it has ended

    @property
    def active(self) -> bool:
        return self._trainer is not None

    @property
    def is_suspended(self) -> bool:
        """Whether the reader of `Trainer.events` has the turn."""
        return self._signals.in_readers_hands

    def post(self, command: Command) -> None:
        self.is_stopping |= isinstance(command, Stop)
        self._commands.append(command)
        self.turns.wake()

    def order(self, action: str) -> None:
        """From another thread, it returns once the order is applied or the fit is over."""
        self._unanswered.add((order := Order.new(action)).id)
        self.post(order)
        if self.turns.is_beside_a_fit:
            self.turns.wait_for(lambda: order.id not in self._unanswered or not self.active)

    def run(
        self, trainer: Any, diagnose: Callable[[], str], recover: Callable[[int, bool], bool]
    ) -> Generator[Any, None, None]:
        """Yields the events if there is a reader. Closing it ends the fit as a stop does. In the
        background it yields once, where the thread of the fit takes over, and in a sweep at the
        end of each turn.

        After a divergence, `diagnose` gives its cause and the way on. After an error of the
        device, `recover` brings back the state of a step, or in a hurry an earlier one, if it can.
        """
        self.turns.begin_fit(lambda: self.post(Rest()))
        self._trainer, delivered, clock = trainer, 0, self._executor.clock
        try:
            self._preflight()
            with self._signals.catching(active=not (self.options.background or self.options.turn)):
                for event in self._events(recover):
                    if event is None:
                        yield None
                    elif self._has_reader and not isinstance(event, events.End):
                        self._live.push()
                        self._signals.in_readers_hands = True
                        try:
                            with self.turns.at_an_event(), clock.spending("callbacks"):
                                yield event
                        except GeneratorExit:
                            self._has_reader, delivered = False, self.status.poll().signal
                            self.post(Stop())
                        self._signals.in_readers_hands = False
                        self._take_assignments()
            if self.status.divergence and not (self.status.device_failed or self.options.turn):
                self._warn_of(self.status.divergence, diagnose)
        finally:
            self._trainer = None
            self.turns.end_fit()
            if self._display is not None:
                self._display.close()
        assert event is not None
        self._tell_what_ended_it(trainer, event.step, delivered)
        if self._has_reader:
            yield event

    def _preflight(self) -> None:
        try:
            preflight(self._executor, self.handle, self.options, self._callbacks)
        except Exception as error:
            advice = Advice(self._trainer, self.options, self.handle.spec.name)
            for note in advice.before_training(error, self._live.value):
                environment.add_note(error, note)
            raise

    def _events(self, recover: Callable[[int, bool], bool]) -> Iterator[events.Event | None]:
        """The public events, each after the run and the callbacks have had it."""
        handle, status, outcome = self.handle, self.status, "failed"
        handle.prepare()
        recorder = Recorder(handle.writer, self._executor, self.options)
        profiler = Profiler(self.options.schedule.profiled, self._executor, handle.open().folder)
        handle.writer.report(
            controls=steering.controls(self.options), lr_scale=self._live.value.lr_scale
        )
        hosts.from_first(lambda: handle.writer.hold(on_order=self._receive))
        try:
            handle.begin(self.options.saving)
            self._journal.begin_fit(self.options)
            if not (adapter := self._live.adapter).is_immutable:
                trained[id(adapter.model)] = adapter.model
            if self.options.background:
                self._draw()
                yield None
            for report in self._loop.run():
                event = None
                try:
                    if isinstance(report, Lost):
                        self._recover(recover)
                    event = self._handle_report(report, recorder)
                    profiler.record(report)
                except Exception as error:
                    self.post(Fail(errors.explained(error)))
                if isinstance(report, events.End):
                    outcome = status.name(report.status == "finished")
                    self.has_ended = True
                    end = events.End(step=report.step, epoch=report.epoch, status=outcome)
                elif event is not None:
                    self._call_back(event)
                    yield event
                if self.options.turn:
                    yield from self._take_turns(report, self.options.turn)
        finally:
            self._live.assign(self._live.value)  # from now on the user may keep any array
            try:
                profiler.close(outcome)
                with self._executor.clock.spending("saving"):
                    handle.checkpoints.wait(together=not status.device_failed)
                recorder.note_times()
                if self._was_lost:
                    handle.writer.report(step=self._recorded)
            finally:
                self.outcome = outcome
                if (failure := status.poll().error) is not None:
                    handle.writer.report(error=f"{type(failure).__name__}: {failure!s:.500}")
                handle.end(outcome)
            self._signals.saved.set()
        self._call_back(end)
        if not status.device_failed:
            hosts.wait_for_all()  # none goes on, or dies of a signal, before the run is whole
        yield end

    def _take_turns(self, report: Report, seconds: float) -> Iterator[None]:
        """A turn ends at a rest, so that no member's chunk is timed with another's. The last save
        goes on during the next member's turn."""
        clock = self._executor.clock
        is_over = clock() - self._turn_began > seconds
        if isinstance(report, Next) and is_over:
            self.post(Rest())
        elif (isinstance(report, AtRest) and is_over) or isinstance(report, events.End):
            self.handle.writer.report(phase=WAITING)
            with clock.spending(WAITING):
                yield None
            self.handle.writer.report(phase=self._phase)
            self._turn_began = clock()

    def _handle_report(self, report: Report, recorder: Recorder) -> events.Event | None:
        """Returns the public event that it is, or that it has led to."""
        if isinstance(report, events.Chunk):
            self._recorded = report.step
            self._journal.after_chunk(report, self._executor.trained)
        recorder.record(report)
        match report:
            case Next(settled):
                if self._journal.before_chunk(settled=settled):
                    self.post(Rest())
            case FirstStep():
                with self._executor.clock.spending("saving"):
                    hosts.from_first(self.handle.go_on)
            case Busy():
                self._draw()
            case Boundary(last):
                if last:
                    self._journal.note_digest()
                if self.handle.checkpoints.is_due(self._live.value, last=last):
                    self.post(Save())
            case ReadyToSave():
                return self._save()
            case AtRest(is_held):
                self._rest(is_held)
            case Ordered(order):
                self._apply(order)
            case Phase(name):
                self._phase = self._phase if name in (None, "compiling") else name
                self._show_phase(name or self._phase)
            case events.Chunk() if report.step == report.num_steps:  # the run's first point
                self._draw(urgent=True)
        return report if isinstance(report, events.Event) else None

    def _recover(self, recover: Callable[[int, bool], bool]) -> None:
        self._was_lost = True
        self._journal.write_stretches(self._recorded + 1)
        self._show_phase("recovering")
        if recover(self._recorded, bool(self.status.signal)):
            self.status.device_failed = False
            if self.options.saving.at_end and self.status.may_save:
                self._save()

    def _rest(self, is_held: bool) -> None:
        """A paused fit's model is the user's, to read and to change."""
        if not self.status.paused:
            self.turns.rest(idle=False)
            return
        self._live.push()
        self._show_phase(PAUSED)
        with self._executor.clock.spending(PAUSED):
            self.turns.rest(idle=is_held and not self.status.has_news)
            while is_held and not (self.status.has_news or hosts.several()):  # they keep agreeing
                self.turns.rest(idle=True)
        self._take_assignments()

    def _apply(self, order: Order) -> None:
        self._live.push()
        self._phase = PAUSED if self.status.paused else "training"
        with self.turns.at_an_event():
            error = steering.apply(order, self._trainer, self.status)
        self.handle.writer.report(phase=self._phase)
        self.handle.writer.acknowledge(order.receipt(self._live.value.counts.step, error))
        self._unanswered.discard(order.id)
        self.turns.wake()
        self._draw(urgent=True)

    def _save(self) -> events.Checkpoint | None:
        """Whoever gets the `Checkpoint` event may open its path, so for them it waits."""
        checkpoints, state = self.handle.checkpoints, self._live.value
        watched = self._has_reader or not all(isinstance(c, Builtin) for c in self._callbacks)
        self._show_phase("saving")
        self._journal.note_digest()
        with self._executor.clock.spending("saving"):
            path = checkpoints.save(state, wait=watched)
        if (best := checkpoints.kept_best(state)) != state.best:
            self.post(SetBest(best))
        self._show_phase("training")
        return None if path is None else events.Checkpoint(**state.counts.stamp(), path=path)

    def _call_back(self, event: events.Event) -> None:
        wanting = [c for c in self._callbacks if not isinstance(c, Builtin) or c._wants(event)]
        if not wanting or (self.status.poll().error and not isinstance(event, events.End)):
            return
        try:
            with self.turns.at_an_event(), self._executor.clock.spending("callbacks"):
                for callback in wanting:
                    self._live.push()
                    interruptible(callback, self._trainer, event)
        except BaseException as error:
            self.post(Fail(error))
        self._take_assignments()

    def _take_assignments(self) -> None:
        try:
            self._live.pull()
        except Exception as error:
            self.post(Fail(error))

    def _show_phase(self, name: str) -> None:
        self.handle.writer.report(phase=name)
        if name != "training":
            self._draw(urgent=name == "compiling")

    def _draw(self, *, urgent: bool = False) -> None:
        if self._display is None:  # only now, so that opening it overlaps with the device's work
            mode = self.options.display if hosts.is_first() else "none"
            self._display = open_display(mode, self.handle.open(), self.options.background)
        self._display.tick(urgent=urgent)

    def _warn_of(self, divergence: Divergence, diagnose: Callable[[], str]) -> None:
        message = f"Training diverged at step {divergence.at.step}: {divergence.cause}. "
        message += "Nothing was saved."
        if not divergence.is_fatal:
            message += (
                f" The weights, of step {self._live.value.counts.step}, are still finite: to train "
                "through such steps, pass stop_on_nan=False."
            )
        if self._display is not None:
            self._display.tick(urgent=True)
        warn(f"{message}\n{diagnose()}")

    def _receive(self, order: Order) -> None:
        self.stopped_from_outside |= order.action == STOP
        if order.action in steering.controls(self.options):
            self.post(Stop() if order.action == STOP else order)

    def _tell_what_ended_it(self, trainer: Any, step: int, delivered: int) -> None:
        """A reader that has left through an Interrupt has had its `KeyboardInterrupt` already."""
        status, handle = self.status.poll(), self.handle
        interrupted = status.signal == signal.SIGINT != delivered
        if not (status.signal or status.error or self.stopped_from_outside):
            return
        if self.options.turn:  # the sweep tells
            return
        advice = Advice(trainer, self.options, handle.open().known.name)
        saved = self.options.saving.at_end and status.may_save and not handle.save_is_overdue()
        stopped = f"at step {step:,}{', and saved' * saved}."
        stopped += f" To go on, {advice.go_on()}" * (self.outcome == "stopped")
        if interrupted and status.error is None and environment.kernel() is not None:
            raise Interrupted(f"Interrupted {stopped}")
        if self.outcome == "stopped" and hosts.is_first():
            notice(f"stopped {stopped}")
        if status.signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        if (error := status.error) is not None:
            if status.device_failed:
                checkpoint = handle.writer.progress().checkpoint
                environment.add_note(error, advice.after_lost_state(checkpoint))
            elif self._was_lost:
                environment.add_note(
                    error, advice.after_recovery(self._recorded, step, saved=saved)
                )
            elif self.outcome == "failed" and (step or advice.trainer):
                state, callbacks = self._live.value, self._callbacks
                environment.add_note(
                    error, advice.after_failure(error, state, callbacks, saved=saved)
                )
            elif self.outcome != "failed":
                environment.add_note(
                    error, f"nbtrain: this came after the fit, which is {self.outcome} {stopped}"
                )
            raise error
        if interrupted:
            raise KeyboardInterrupt
