"""Whose turn it is to touch a Trainer's state: the loop's, a callback's, or another thread's."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from nbtrain.engine import hosts

T = TypeVar("T")
_LOOK = 0.05  # seconds between two looks of a thread that waits; an Interrupt lands only then


class Turns:
    """Another thread asks the fit to rest, and then works on its own stack, with its own output."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._ask_to_rest: Callable[[], None] | None = None  # while a fit runs
        self._thread = 0  # the one that runs the fit
        self._at_an_event = self._at_rest = False
        self._waiting: deque[int] = deque()  # other threads. The first has the turn, at a rest
        self._holder = self._served = 0

    @property
    def in_a_fit(self) -> bool:
        return self._ask_to_rest is not None

    @property
    def is_fits_thread(self) -> bool:
        return self.in_a_fit and self._thread == threading.get_ident()

    @property
    def is_beside_a_fit(self) -> bool:
        """Whether the state may move on while this thread looks at it."""
        return self.in_a_fit and threading.get_ident() not in (self._thread, self._holder)

    def call(self, action: str, function: Callable[[], T]) -> T:
        """Call `function` while the state stands still at a whole step."""
        own = threading.get_ident()
        if own == self._holder or (self.is_fits_thread and self._at_an_event):
            return function()
        if self.is_fits_thread or (self.in_a_fit and hosts.several()):
            raise RuntimeError(
                f"Cannot {action} from here while a fit is running. Do it in a callback."
            )
        try:
            with self._changed:
                self._waiting.append(own)
                if self._ask_to_rest is not None:
                    self._ask_to_rest()
                self.wait_for(
                    lambda: self._waiting[0] == own and (self._at_rest or not self.in_a_fit)
                )
                self._holder = own
            return function()
        finally:
            with self._changed:
                self._holder = 0 if self._holder == own else self._holder
                with contextlib.suppress(ValueError):
                    self._waiting.remove(own)
                    self._served += 1
                self._changed.notify_all()

    def wait_for(self, condition: Callable[[], object]) -> None:
        with self._changed:
            while not condition():
                self._changed.wait(_LOOK)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def begin_fit(self, ask_to_rest: Callable[[], None]) -> None:
        with self._changed:
            self.wait_for(lambda: not self._waiting)
            if self.in_a_fit:
                raise RuntimeError("Cannot fit while a fit is running. Do it after that has ended.")
            self._ask_to_rest, self._thread = ask_to_rest, threading.get_ident()

    def hand_over(self, thread: int) -> None:
        self._thread = thread

    def end_fit(self) -> None:
        with self._changed:
            self._ask_to_rest = None
            self._changed.notify_all()

    def rest(self, *, idle: bool) -> bool:
        """Let the threads that wait have their turns, and return whether there were any. If `idle`,
        wait a moment for news. Later ones wait for the next rest, so that the fit moves on."""
        with self._changed:
            if idle and not self._waiting:
                self._changed.wait(_LOOK)
            served = self._served + len(self._waiting)
            if served == self._served:
                return False
            self._at_rest = True
            self._changed.notify_all()
            self.wait_for(lambda: self._served >= served)
            self._at_rest = False
            self.wait_for(lambda: not self._holder)
            return True

    @contextlib.contextmanager
    def at_an_event(self) -> Iterator[None]:
        """A callback or the reader of the events has the turn."""
        self._thread, self._at_an_event = threading.get_ident(), True
        try:
            yield
        finally:
            self._at_an_event = False
