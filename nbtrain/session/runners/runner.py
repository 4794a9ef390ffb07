"""Runs a fit on the caller's thread: its events go to the run and the callbacks."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, Self

from nbtrain import events
from nbtrain._checks import notice
from nbtrain.engine import errors, hosts
from nbtrain.engine.execute.clock import PAUSED
from nbtrain.engine.interrupts import interruptible
from nbtrain.fit.callbacks import Builtin, Callback
from nbtrain.fit.loop import Events, Fit
from nbtrain.session.run_hooks import RunHooks
from nbtrain.session.runners.mailbox import Mailbox
from nbtrain.session.runners.signals import Interrupted, SignalCatcher
from nbtrain.session.variables import name_of
from nbtrain.tracking.format.orders import EVALUATE, PAUSE, STOP, UNPAUSE, Order


class Runner:
    """The blocking runner, and the base of the other two. A fit takes this course:

    runner.begin(trainer)
    with runner:
        yield from runner.train()
        yield runner.end()
    """

    def __init__(
        self, fit: Fit, hooks: RunHooks, mailbox: Mailbox, callbacks: tuple[Callback, ...]
    ) -> None:
        self.fit, self.hooks, self.mailbox, self.callbacks = fit, hooks, mailbox, callbacks
        self.options, self.status, self.live = fit.options, fit.status, fit.executor.live
        self.is_paused = self.stopped_from_outside = False
        self.has_raised_interrupt = False  # in the loop that reads the events
        self.outcome: str | None = None  # the run's status, once it has ended
        self._clock = fit.executor.clock
        self._catcher = SignalCatcher(self.status.stop_for, background=self.options.background)
        self._trainer: Any = None  # for the callbacks, and only while the fit runs: no cycle
        self._unanswered: set[str] = set()
        self._whole, self._catching = contextlib.ExitStack(), contextlib.ExitStack()

    @property
    def is_active(self) -> bool:
        return self._trainer is not None

    def run(self, trainer: Any, course: Events) -> Events:
        """Take the fit's course. Returns the events that are left for the user to read."""
        self.begin(trainer)
        for _ in course:
            pass
        return course

    def begin(self, trainer: Any) -> None:
        """Check all that can be checked, and take the mailbox, the signals and the run."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.mailbox.open_for_a_fit())
            self._trainer = trainer
            stack.callback(setattr, self, "_trainer", None)
            stack.callback(self.hooks.close_display)
            self.hooks.preflight(self.callbacks, name_of(trainer))
            stack.enter_context(self._catching).enter_context(self._catcher.catching())
            stack.callback(lambda: self.hooks.end("failed", self.status))  # unless it has ended
            self.hooks.begin(trainer, self._receive)
            self._whole = stack.pop_all()

    def train(self) -> Events:
        """The fit's events, each after the run and the callbacks have had it."""
        for event in self._train():
            with self.status:
                self.hooks.record(event)
            self._call_back(event)
            yield event

    def end(self) -> events.End:
        self.outcome = self.fit.outcome()
        event = events.End(**self.live.value.counts.stamp(), status=self.outcome)
        with self.status:
            self.hooks.record(event)
        self.hooks.end(self.outcome, self.status)
        self._catcher.saved.set()
        self._call_back(event)
        if not self.status.device_failed:
            hosts.wait_for_all()  # none goes on, or dies of a signal, before the run is whole
        self._catching.close()
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._whole.close()

    def stop(self) -> None:
        self.status.stop_for(0)
        self.mailbox.wake()

    def order(self, action: str) -> None:
        """Give an order. Another thread waits until it is applied, or the fit is over."""
        self._unanswered.add((order := Order.new(action)).id)
        self.mailbox.post(order)
        if self.mailbox.is_beside_a_fit:
            self.mailbox.wait_for(lambda: order.id not in self._unanswered or not self.is_active)

    def wait(self, name: str, timeout: Any) -> None:
        """Wait for the fit's end, from another thread. `name` is the Trainer's variable."""
        if self.mailbox.is_fits_thread:
            raise RuntimeError(
                "A fit cannot wait for itself. Call wait outside its callbacks, or read its events."
            )
        if self.is_paused and timeout is None and not (self.is_over() or self.status.stop):
            notice(f"the fit is paused, so this waits until it goes on. See {name}.unpause().")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        still = f"The fit is still running. To end it, run: {name}.stop()"
        try:
            self.mailbox.wait_for(lambda: self.is_over() or time.monotonic() > deadline)
        except KeyboardInterrupt:
            raise Interrupted(f"Only the waiting was interrupted. {still}") from None
        if not self.is_over():
            raise TimeoutError(still)

    def give_way(self, action: str) -> None:
        """Make sure that this fit is over, before an action that cannot go beside one."""
        if self.is_active:
            raise RuntimeError(
                f"Cannot {action} while a fit is running. Do it after fit has returned."
            )

    def is_over(self) -> bool:
        return not self.is_active

    def _train(self) -> Events:
        yield from self.fit.start()
        yield from self._serve_mailbox()
        while self.fit.goes_on:
            yield from self.fit.advance()
            yield from self._serve_mailbox()
        yield from self.fit.finish()

    def _serve_mailbox(self) -> Events:
        """Serve what waits now, and plan the next chunk. A paused fit stays here."""
        fit, mailbox = self.fit, self.mailbox
        orders = fit.plan(mailbox.take_orders())
        has_callers = mailbox.has_callers and not self.status.stop
        while orders or has_callers or self._is_held():
            yield from fit.settle()
            if self.is_paused:  # the user may have changed the model during a save
                with self.status:
                    self.live.pull()
            for order in orders:
                yield from self._obey(order)
            self._rest()
            orders, has_callers = fit.plan(mailbox.take_orders() if self.is_paused else []), False

    def _is_held(self) -> bool:
        return self.is_paused and self.fit.is_chunk_next

    def _rest(self) -> None:
        """Serve the callers. A paused fit's model is the user's, to read and to change."""
        mailbox, status = self.mailbox, self.status
        if not self.is_paused:
            return mailbox.serve_callers(lambda: status.stop)
        self.live.push()
        with self._clock.spending(PAUSED):
            mailbox.serve_callers(lambda: status.stop)
            while self._is_held() and not (status.stop or status.save or mailbox.has_orders):
                mailbox.serve_callers(lambda: status.stop, patient=True)
                if hosts.several() or self.options.deadline:  # only the next plan has their news
                    break
        with status:
            self.live.pull()

    def _obey(self, order: Order) -> Events:
        error = ""
        if self.status.broken or self.status.error is not None:
            error = "the fit has ended badly."
        elif order.action in (PAUSE, UNPAUSE):
            self.is_paused = order.action == PAUSE
        elif order.action == EVALUATE:
            yield from self.fit.evaluate()
        with self.status, self.mailbox.at_an_event():
            self.live.push()
            self.hooks.answer(order, error or self.hooks.apply(order), is_paused=self.is_paused)
        self._unanswered.discard(order.id)
        self.mailbox.wake()

    def _receive(self, order: Order) -> None:
        if order.action == STOP:
            self.stopped_from_outside = True
            self.stop()
        elif order.action in self.hooks.controls:
            self.mailbox.post(order)

    def _call_back(self, event: events.Event) -> None:
        wanting = [c for c in self.callbacks if not isinstance(c, Builtin) or c._wants(event)]
        if not wanting or (self.status.error and not isinstance(event, events.End)):
            return
        with self.status, errors.arising_in(errors.CALLBACK), self._users_turn():
            for callback in wanting:
                self.live.push()
                interruptible(callback, self._trainer, event)
        with self.status:
            self.live.pull()

    @contextlib.contextmanager
    def _users_turn(self) -> Iterator[None]:
        with self.mailbox.at_an_event(), self._clock.spending("callbacks"):
            yield
