"""Runs a fit on a thread of its own, and stops it when the process ends."""

import contextlib
import contextvars
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from nbtrain._checks import notice
from nbtrain.engine import thread_settings
from nbtrain.engine.interrupts import held_back
from nbtrain.fit.loop import Events
from nbtrain.session.resume import RunSpec
from nbtrain.session.runners import exiting
from nbtrain.session.runners.runner import Runner
from nbtrain.session.runners.side_thread import Context, SideThread
from nbtrain.session.variables import name_of
from nbtrain.views.hosts import cell_output, environment

THREAD = "nbtrain-fit"


class BackgroundRunner(Runner):
    """Begins the fit on the caller's thread, so that most errors come there."""

    _error: BaseException | None = None
    _has_a_thread = False

    def run(self, trainer: Any, course: Events) -> Events:
        with held_back(unless_allowed=True), _out_of_interrupts_way():
            self.begin(trainer)
            self._name = name_of(trainer)
            with self.status:
                self.hooks.draw()
            contexts = cell_output.of_this_cell(), thread_settings.captured()
            work = contextvars.copy_context().run
            self.mailbox.fits_thread, self._has_a_thread = 0, True
            exiting.register(self)
            # SIGTERM is held back until the thread has said its last word.
            arguments = self._work, course, contexts, self._catching.pop_all()
            threading.Thread(target=work, args=arguments, name=THREAD, daemon=True).start()
        return course

    def wait(self, name: str, timeout: Any) -> None:
        super().wait(name, timeout)
        if self._error is not None:
            raise self._error

    def give_way(self, action: str) -> None:
        if not self.mailbox.is_fits_thread:
            if self.is_active and not self.status.stop:
                raise RuntimeError(
                    f"Cannot {action}: the earlier fit is still running in the background, at step "
                    f"{self.live.value.counts.step:,}. To end it, run: "
                    f"{name_of(self._trainer) or 'trainer'}.stop()"
                )
            self.mailbox.wait_for(self.is_over)
        super().give_way(action)

    def line_to_stop(self) -> str:
        """A command that needs no variable, since the Trainer's may have been given to another."""
        folder = self.hooks.handle.open().folder.local
        words = [sys.executable, "-m", "nbtrain", "control", str(folder), "stop"]
        return "!" * (environment.shell() is not None) + shlex.join(words)

    def is_over(self) -> bool:
        return not self._has_a_thread

    def _work(
        self, course: Events, contexts: Sequence[Context], stack: contextlib.ExitStack
    ) -> None:
        self.mailbox.fits_thread = threading.get_ident()
        try:
            with stack:
                try:
                    for context in (*contexts, SideThread(self, contexts).reading):
                        stack.enter_context(context())
                    for _ in course:
                        pass
                except BaseException as error:
                    self._error = error
                    text = f"{type(error).__name__}: {error!s:.300}"
                    fate = "failed" if isinstance(error, Exception) else "ended"
                    wait = f"{self._name}.wait()" if self._name else "Its Trainer's wait()"
                    message = f"nbtrain: the fit has {fate}. {wait} raises {text}"
                    print(message, file=sys.stderr, flush=True)
        finally:
            self._has_a_thread = False
            self.mailbox.wake()


@contextlib.contextmanager
def _out_of_interrupts_way() -> Iterator[None]:
    """Interrupt and Ctrl-C go to a whole process group. A loader's workers inherit this thread's
    mask, and so outlive them. Another thread takes the signal for this process."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def models_on_the_move() -> list[Any]:
    """The models whose arrays a fit may give up or overwrite while this thread uses them."""
    moving = (fit for fit in _own() if fit.mailbox.is_beside_a_fit and not fit.is_paused)
    return [fit.live.adapter.model for fit in moving]


def check_beside(model: Any, spec: RunSpec, *, resumes: bool) -> None:
    """A cell that is run again makes a new Trainer, while its earlier fit still runs."""
    for fit in _own():
        own, name = fit.hooks.handle.spec, fit.hooks.handle.open().known.name
        is_namesake = (own.root.location, own.name) == (spec.root.location, spec.name)
        is_shared = fit.live.adapter.model is model
        way = f"To stop it, call its Trainer's stop(), or run:\n  {fit.line_to_stop()}"
        if is_shared or (is_namesake and resumes):
            what = "this very model" if is_shared else "this run"
            raise RuntimeError(
                f"The fit of {name!r} is still training {what} in the background. {way}"
            )
        if is_namesake:
            notice(f"the earlier fit of {name!r} is still running in the background. {way}")


def _own() -> list[BackgroundRunner]:
    return [runner for runner in exiting.under_way() if isinstance(runner, BackgroundRunner)]
