"""Turns Interrupt, Ctrl-C and SIGTERM into a stop at the chunk's end."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from nbtrain.engine import interrupts
from nbtrain.fit.commands import Stop

GRACE_SECONDS = 5.0


class Interrupted(KeyboardInterrupt):
    """Cancels a notebook's queued cells, with one line in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class SignalCatcher:
    def __init__(self, post: Callable[[Stop], None]) -> None:
        self.in_readers_hands = False  # `Trainer.events` is suspended, and the user's code runs
        self.saved = threading.Event()  # from then on, nothing needs breaking into
        self._post, self._pid = post, os.getpid()
        self._seen: set[int] = set()

    @contextlib.contextmanager
    def catching(self, *, active: bool = True) -> Iterator[None]:
        main = active and threading.current_thread() is threading.main_thread()
        previous = {
            number: signal.signal(number, self._on_signal)
            for number in ((signal.SIGINT, signal.SIGTERM) if main else ())
            if signal.getsignal(number) is not signal.SIG_IGN
        }
        try:
            yield
        finally:
            self.saved.set()
            for number, handler in previous.items():
                with contextlib.suppress(ValueError):  # closed by the collector, in another thread
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a forked worker, which `terminate` must be able to end
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)
            return signal.raise_signal(number)
        if number == signal.SIGTERM and number not in self._seen:
            threading.Thread(target=self._insist, name="nbtrain-grace", daemon=True).start()
        again = bool(self._seen)
        self._seen.add(number)
        self._post(Stop(number))
        if self.in_readers_hands and (again or number == signal.SIGINT):
            raise KeyboardInterrupt
        if again and interrupts.allowed.is_set:
            raise KeyboardInterrupt

    def _insist(self) -> None:
        """A scheduler sends one SIGTERM, so the one that breaks into a hang comes from here."""
        while hasattr(signal, "pthread_kill") and not self.saved.wait(GRACE_SECONDS):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
