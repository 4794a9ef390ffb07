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
from nbtrain.session.runners.driver import FitDriver

Context = Callable[[], contextlib.AbstractContextManager[None]]


class SideThread:
    """It holds the baton, except in the user's code. Whoever takes it then ends its work there."""

    def __init__(self, driver: FitDriver, contexts: Sequence[Context]) -> None:
        self._driver, self._contexts = driver, contexts
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._baton: Any = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        interrupts.allowed.aside = self._call
        try:
            yield
        finally:
            self._jobs.put(None)

    def _call(self, function: Callable[..., None], *args: Any) -> None:
        if self._baton is None:
            self._baton, self._jobs = threading.Lock(), queue.SimpleQueue()
            self._baton.acquire()
            own = self._work, self._baton, self._jobs
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=own, name="nbtrain-loader", daemon=True).start()
        done, calm = futures.Future[None](), time.monotonic()
        self._jobs.put((done, function, args))
        try:
            while not futures.wait([done], 0.1).done:
                calm = calm if self._driver.is_stopping else time.monotonic()
                if time.monotonic() - calm > signals.GRACE_SECONDS and self._baton.acquire(False):
                    self._baton = None
                    raise interrupts.StalledError
            done.result()
        finally:
            self._driver.turns.hand_over(threading.get_ident())

    def _work(self, baton: Any, jobs: queue.SimpleQueue[Any]) -> None:
        interrupts.allowed.baton = baton
        with contextlib.ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context())
            for done, function, args in iter(jobs.get, None):
                self._driver.turns.hand_over(threading.get_ident())
                try:
                    done.set_result(function(*args))
                except BaseException as error:
                    done.set_exception(error)
