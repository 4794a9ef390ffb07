"""A fit on a thread of its own, and what stops it when the process ends."""

import concurrent.futures.thread  # noqa: F401 (its hook for the exit must come before ours)
import contextlib
import contextvars
import math
import numbers
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbtrain._checks import notice
from nbtrain.engine import thread_settings
from nbtrain.fit.commands import Stop
from nbtrain.session.resume import RunSpec
from nbtrain.session.runners.driver import FitDriver
from nbtrain.session.runners.side_thread import SideThread
from nbtrain.session.runners.signals import Interrupted
from nbtrain.views.hosts import cell_output, environment

THREAD = "nbtrain-fit"
_PATIENCE = 60.0  # after SIGTERM, for a callback that hangs
_running: list["BackgroundFit"] = []
_hooked: set[int] = set()  # process ids


class BackgroundFit:
    """`events` have been read up to where the run is held and shown."""

    def __init__(self, driver: FitDriver, events: Iterator[Any], model: Any) -> None:
        self.driver, self.model, self.pid = driver, model, os.getpid()
        self.error: BaseException | None = None
        self.done = threading.Event()
        contexts = cell_output.of_this_cell(), thread_settings.captured()
        work = contextvars.copy_context().run
        thread = threading.Thread(
            target=work, args=(self._run, events, contexts), name=THREAD, daemon=True
        )
        driver.turns.hand_over(0)
        _running.append(self)
        _hook()
        thread.start()

    def stop(self) -> None:
        self.driver.post(Stop())

    def line_to_stop(self) -> str:
        """It needs no variable, since the Trainer's may have been given to another."""
        folder = self.driver.handle.open().folder.local
        words = [sys.executable, "-m", "nbtrain", "control", str(folder), "stop"]
        return "!" * (environment.shell() is not None) + shlex.join(words)

    def _run(self, events: Iterator[Any], contexts: Any) -> None:
        self.driver.turns.hand_over(threading.get_ident())
        try:
            with out_of_interrupts_way(True), contextlib.ExitStack() as stack:
                try:
                    for context in (*contexts, SideThread(self.driver, contexts).reading):
                        stack.enter_context(context())
                    for _ in events:
                        pass
                except BaseException as error:
                    self.error = error
                    text = f"{type(error).__name__}: {error!s:.300}"
                    fate = "failed" if isinstance(error, Exception) else "ended"
                    print(
                        f"nbtrain: the fit has {fate}. trainer.wait() raises {text}",
                        file=sys.stderr,
                        flush=True,
                    )
        finally:
            _running.remove(self)
            self.done.set()
            self.driver.turns.wake()


@contextlib.contextmanager
def out_of_interrupts_way(active: bool) -> Iterator[None]:
    """Interrupt and Ctrl-C go to a whole process group. A loader's workers inherit this thread's
    mask, and so outlive them. Another thread takes the signal for this process."""
    if not (active and hasattr(signal, "pthread_sigmask")):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def models_on_the_move() -> list[Any]:
    """Those whose arrays a fit may give up or overwrite before this thread is done with them."""
    fits = (fit for fit in _own() if fit.driver.turns.is_beside_a_fit)
    return [fit.model for fit in fits if not fit.driver.status.paused]


def wait_for_fit(
    fit: BackgroundFit | None, driver: FitDriver | None, name: str, timeout: Any
) -> None:
    """Also for a blocking one on another thread, which raises its errors there."""
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r:.60}.")
    if driver is None:
        return
    if driver.turns.is_fits_thread:
        raise RuntimeError("A fit cannot wait for itself. Call wait outside its callbacks.")

    def is_over() -> bool:
        return not driver.active if fit is None else fit.done.is_set()

    if driver.status.paused and timeout is None and not (is_over() or driver.is_stopping):
        notice(f"the fit is paused, so this waits until it goes on. See {name}.unpause().")
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    still = f"The fit is still running. To end it, run: {name}.stop()"
    try:
        driver.turns.wait_for(lambda: is_over() or time.monotonic() > deadline)
    except KeyboardInterrupt:
        raise Interrupted(f"Only the waiting was interrupted. {still}") from None
    if not is_over():
        raise TimeoutError(still)
    if fit is not None and fit.error is not None:
        raise fit.error


def check_beside(model: Any, spec: RunSpec, *, resumes: bool) -> None:
    """A cell that is run again makes a new Trainer, while its earlier fit still runs."""
    for fit in _own():
        own, name = fit.driver.handle.spec, fit.driver.handle.open().known.name
        is_namesake = (own.root.location, own.name) == (spec.root.location, spec.name)
        is_shared = fit.model is model
        way = f"To stop it, call its Trainer's stop(), or run:\n  {fit.line_to_stop()}"
        if is_shared or (is_namesake and resumes):
            what = "this very model" if is_shared else "this run"
            raise RuntimeError(
                f"The fit of {name!r} is still training {what} in the background. {way}"
            )
        if is_namesake:
            notice(f"the earlier fit of {name!r} is still running in the background. {way}")


def _own() -> list[BackgroundFit]:
    """A forked child has none of its parent's threads."""
    return [fit for fit in list(_running) if fit.pid == os.getpid()]


def _stop_all(patience: float | None = None) -> None:
    fits, began = _own(), time.monotonic()
    for fit in fits:
        fit.stop()
    for fit in fits:
        fit.done.wait(patience and max(0, began + patience - time.monotonic()))


def _hook() -> None:
    if os.getpid() not in _hooked:
        _hooked.add(os.getpid())
        # At `atexit` it would be too late to save: Python then starts no more threads.
        threading._register_atexit(_stop_all)  # type: ignore[attr-defined]
    previous = signal.getsignal(signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and not isinstance(previous, _Terminator) and previous is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, _Terminator(previous))


class _Terminator:
    """It holds SIGTERM back until the fits are saved. The main thread may hold what they need, so
    another waits for them. That is no daemon, so the process cannot end as if nothing had come."""

    def __init__(self, previous: Any) -> None:
        self._previous, self._has_waited = previous, False

    def __call__(self, number: int, frame: object) -> None:
        if _own() and not self._has_waited:
            threading.Thread(target=self._wait, name="nbtrain-grace", daemon=False).start()
        else:
            signal.signal(number, self._previous or signal.SIG_DFL)
            signal.raise_signal(number)

    def _wait(self) -> None:
        _stop_all(_PATIENCE)
        self._has_waited = True
        os.kill(os.getpid(), signal.SIGTERM)
