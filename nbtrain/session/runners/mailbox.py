"""Orders from outside and calls from other threads, which a fit serves between two chunks."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from nbtrain.engine import hosts
from nbtrain.tracking.format.orders import Order

T = TypeVar("T")
_LOOK = 0.05  # seconds between two looks of a thread that waits; an Interrupt lands only then


class Mailbox:
    """Gives a session's state to one thread at a time. A caller waits in line, and then works on
    its own stack, with its own output, while the fit stands still."""

    def __init__(self) -> None:
        self.in_a_fit = self.in_a_backfill = False
        self.fits_thread = 0  # the one that runs the fit, or reads its loader
        self._changed = threading.Condition()
        self._orders: deque[Order] = deque()
        self._callers: deque[object] = deque()  # a ticket for each, the oldest first
        self._admitted: object = None  # the ticket that the fit stands still for
        self._holder = 0  # the thread of the caller whose turn it is
        self._at_an_event = False

    @property
    def is_fits_thread(self) -> bool:
        return self.in_a_fit and self.fits_thread == threading.get_ident()

    @property
    def is_beside_a_fit(self) -> bool:
        """Whether the state may move on while this thread looks at it."""
        return self.in_a_fit and threading.get_ident() not in (self.fits_thread, self._holder)

    @property
    def has_callers(self) -> bool:
        return bool(self._callers)

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    def call(self, action: str, function: Callable[[], T]) -> T:
        """Call `function` while the state stands still at a whole step."""
        self.check_may(action)
        own, ticket = threading.get_ident(), object()
        if own == self._holder or (self.is_fits_thread and self._at_an_event):
            return function()
        if self.is_fits_thread or (self.in_a_fit and hosts.several()):
            raise RuntimeError(
                f"Cannot {action} from here while a fit is running. Do it in a callback."
            )

        def has_the_turn() -> bool:
            return self._admitted is ticket if self.in_a_fit else self._callers[0] is ticket

        try:
            with self._changed:
                self._callers.append(ticket)
                self._changed.notify_all()
                self.wait_for(has_the_turn)
                self._holder = own
            return function()
        finally:
            with self._changed, contextlib.suppress(ValueError):
                self._holder = 0 if self._holder == own else self._holder
                self._callers.remove(ticket)
                self._changed.notify_all()

    def check_may(self, action: str) -> None:
        if self.in_a_backfill:
            raise RuntimeError(
                f"Cannot {action} during a backfill, whose callbacks only read. To change the run "
                "from some step on, fork it there."
            )

    def post(self, order: Order) -> None:
        self._orders.append(order)
        self.wake()

    def take_orders(self) -> list[Order]:
        return [self._orders.popleft() for _ in range(len(self._orders))]

    def serve_callers(self, is_stopping: Callable[[], bool], *, patient: bool = False) -> None:
        """Give those who wait now their turns. Later ones wait for the next time, so that training
        goes on. If `patient` and nobody waits, it waits a moment for news."""
        with self._changed:
            if patient and not self._callers:
                self._changed.wait(_LOOK)
            for ticket in list(self._callers):
                if is_stopping():
                    break
                self._admitted = ticket
                self._changed.notify_all()
                self.wait_for(lambda: self._admitted not in self._callers)
            self._admitted = None

    @contextlib.contextmanager
    def open_for_a_fit(self) -> Iterator[None]:
        with self._changed:
            self.wait_for(lambda: not self._callers)
            if self.in_a_fit:
                raise RuntimeError("Cannot fit while a fit is running. Do it after that has ended.")
            self._orders.clear()
            self.in_a_fit, self.fits_thread = True, threading.get_ident()
        try:
            yield
        finally:
            self.in_a_fit = False
            self.wake()

    @contextlib.contextmanager
    def at_an_event(self) -> Iterator[None]:
        """Gives the turn to a callback, or to the reader of the events."""
        self.fits_thread, self._at_an_event = threading.get_ident(), True
        try:
            yield
        finally:
            self._at_an_event = False

    def wait_for(self, condition: Callable[[], object]) -> None:
        with self._changed:
            while not condition():
                self._changed.wait(_LOOK)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
