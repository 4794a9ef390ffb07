"""The thread on which a fit in the background reads its loader, so that it can stop without it."""

import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

from nbtrain.engine import interrupts
from nbtrain.session.runners import signals
from nbtrain.session.runners.runner import Runner

Context = Callable[[], contextlib.AbstractContextManager[None]]


class SideThread:
    """Reads for the fit, which waits meanwhile. If a loader hangs past a stop, the thread is left
    behind in it, and the next read gets a new one."""

    def __init__(self, runner: Runner, contexts: Sequence[Context]) -> None:
        self._runner, self._contexts = runner, contexts
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader: interrupts.SideReader | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        interrupts.allowed.aside = self._call
        try:
            yield
        finally:
            self._jobs.put(None)

    def _call(self, function: Callable[..., None], *args: Any) -> None:
        if (reader := self._reader) is None or reader.is_abandoned:
            self._jobs.put(None)
            reader = self._reader = interrupts.SideReader()
            self._jobs = queue.SimpleQueue()
            run, own = contextvars.copy_context().run, (self._work, reader, self._jobs)
            threading.Thread(target=run, args=own, name="nbtrain-loader", daemon=True).start()
        done, calm = futures.Future[None](), time.monotonic()
        self._jobs.put((done, function, args))
        try:
            while not futures.wait([done], 0.1).done:
                calm = calm if self._runner.status.stop else time.monotonic()
                if time.monotonic() - calm > signals.GRACE_SECONDS:
                    reader.is_abandoned = True  # first, so that it is seen on the way out
                    if reader.is_in_users_code:
                        raise interrupts.StalledError
            done.result()
        finally:
            self._runner.mailbox.fits_thread = threading.get_ident()

    def _work(self, reader: interrupts.SideReader, jobs: queue.SimpleQueue[Any]) -> None:
        interrupts.allowed.reader = reader
        with contextlib.ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context())
            for done, function, args in iter(jobs.get, None):
                self._runner.mailbox.fits_thread = threading.get_ident()
                try:
                    done.set_result(function(*args))
                except BaseException as error:
                    done.set_exception(error)
