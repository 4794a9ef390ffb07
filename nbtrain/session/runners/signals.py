"""Holds Interrupt, Ctrl-C and SIGTERM back until a fit has stopped and is saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbtrain.engine import interrupts

GRACE_SECONDS = 5.0  # after a stop, for a loader or a callback to return by itself
_PATIENCE = 60.0  # after SIGTERM, for a fit in the background, which nothing can break into


class Interrupted(KeyboardInterrupt):
    """Cancels a notebook's queued cells, with one line in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class SignalCatcher:
    """One fit's signal handler. The first signal stops the fit, and a second breaks into the user's
    code. Once the fit is over, a signal goes on to the handler before this one.

    A fit in the background takes only SIGTERM.
    """

    def __init__(self, stop: Callable[[int], None], *, background: bool) -> None:
        self.in_readers_hands = False  # `Trainer.events` is suspended, and the user's code runs
        self.saved = threading.Event()  # from then on, nothing needs breaking into
        self._stop: Callable[[int], None] | None = stop
        self._background, self._pid = background, os.getpid()
        self._previous: dict[int, Any] = {}
        self._seen: set[int] = set()

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        numbers = [signal.SIGTERM] if self._background else [signal.SIGINT, signal.SIGTERM]
        for number in numbers if _is_main_thread() else ():
            if (previous := _in_force(number, signal.getsignal(number))) is not signal.SIG_IGN:
                self._previous[number] = previous
                signal.signal(number, self)
        try:
            yield
        finally:
            self._stop = None
            self.saved.set()
            for taken, previous in self._previous.items() if _is_main_thread() else ():
                if signal.getsignal(taken) is self:
                    signal.signal(taken, _in_force(taken, previous))

    def __call__(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a forked worker, which `terminate` must be able to end
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)
            return signal.raise_signal(number)
        if self._stop is None:
            signal.signal(number, _in_force(number, self))
            return signal.raise_signal(number)
        again, is_new = bool(self._seen), number not in self._seen
        self._seen.add(number)
        self._stop(number)
        if number == signal.SIGTERM and is_new:
            if isinstance(earlier := _in_force(number, self._previous[number]), SignalCatcher):
                earlier._stop_meanwhile()
            # No daemon, so that the process cannot end as if nothing had come.
            threading.Thread(target=self._insist, name="nbtrain-grace", daemon=False).start()
        if self.in_readers_hands and (again or number == signal.SIGINT):
            raise KeyboardInterrupt
        if again and interrupts.allowed.is_set and not self._background:
            raise KeyboardInterrupt

    def _stop_meanwhile(self) -> None:
        """Stop this fit and the earlier ones now, so that all save at once."""
        catcher: Any = self
        while isinstance(catcher, SignalCatcher):
            if (stop := catcher._stop) is not None:
                stop(0)
            catcher = catcher._previous.get(signal.SIGTERM)

    def _insist(self) -> None:
        """A scheduler sends one SIGTERM, so the further ones come from here: to break into a hang
        on the main thread, or to end the process once a fit in the background is over."""
        if self._background:
            deadline = time.monotonic() + _PATIENCE
            while self._stop is not None and time.monotonic() < deadline:
                time.sleep(0.01)
            self._stop = None
            os.kill(self._pid, signal.SIGTERM)
        else:
            while hasattr(signal, "pthread_kill") and not self.saved.wait(GRACE_SECONDS):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _in_force(number: int, handler: Any) -> Any:
    """The handler, or the one before it if its fit is over. Only the main thread can remove one."""
    while isinstance(handler, SignalCatcher) and handler._stop is None:
        handler = handler._previous[number]
    return signal.SIG_DFL if handler is None else handler


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
