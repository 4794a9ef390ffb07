"""Where a second Interrupt may land: in the user's code, or in a compilation.

Everywhere else an exception could come between a donation and its result, and lose the state.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class StalledError(Exception):
    """A loader has not answered a stop, and was left behind."""


class SideReader:
    """A thread that reads a loader. Once it is abandoned, it never returns from the user's code."""

    is_in_users_code = is_abandoned = False


class _Thread(threading.local):
    is_set = False
    # No signal breaks into a thread other than the main one. See side_thread.py for these.
    aside: Callable[..., Any] | None = None
    reader: SideReader | None = None


allowed = _Thread()


def interruptible(function: Callable[..., T], *args: Any) -> T:
    before = allowed.is_set
    if reader := None if before else allowed.reader:
        reader.is_in_users_code = True
    try:
        allowed.is_set = True
        return function(*args)
    finally:
        allowed.is_set = before
        if reader:
            reader.is_in_users_code = False
            if reader.is_abandoned:
                raise StalledError


@contextlib.contextmanager
def handled_by(handler: Callable[[], None]) -> Iterator[None]:
    """Give Interrupts to this function meanwhile, if they can land on this thread."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def held_back(*, unless_allowed: bool = False) -> Iterator[None]:
    """An Interrupt lands after this block. Inside, it would leave a state half moved, or be lost in
    a finalizer. With `unless_allowed`, it also lands in what is `interruptible`."""
    is_heard = False

    def hear() -> None:
        nonlocal is_heard
        is_heard = True
        if unless_allowed and allowed.is_set:
            raise KeyboardInterrupt

    try:
        with handled_by(hear):
            yield
    finally:
        if is_heard:
            signal.raise_signal(signal.SIGINT)


def read_from_a_loader(read: Callable[..., None], *args: Any) -> None:
    """Call `read` on this thread, or on one that can be left behind while in the user's code."""
    if allowed.aside is None:
        read(*args)
    else:
        allowed.aside(read, *args)
