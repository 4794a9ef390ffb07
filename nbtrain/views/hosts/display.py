"""Shows a run while this process writes it."""

import threading
import time

from nbtrain._checks import warn
from nbtrain.tracking.manage.source import RunSource
from nbtrain.views.hosts import environment, notebook
from nbtrain.views.model.follower import Listener
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import plain, text

_FRAME_PERIOD = 0.25
_TIME_SHARE = 0.01
_IDLE_PERIOD = 1.0


class Display:
    """Shows nothing. The writing thread calls `tick` often, at best while the device is busy."""

    def tick(self, *, urgent: bool = False) -> None:
        pass

    def say(self, text: str) -> None:
        """Show a line above the run, in the place of the last one."""

    def close(self) -> None:
        pass


def open_display(mode: str, source: RunSource, background: bool = False) -> Display:
    """The display for a mode. Where nobody watches, a fit in the background shows nothing, since
    its output would land in any cell."""
    if mode == "widget":
        return _Widget(source, background)
    if mode == "text":
        return _Bar(source) if environment.is_a_terminal() else _Lines(source)
    return Display() if mode == "none" or background else _AtTheEnd(source, mode)


class _AtTheEnd(Display):
    def __init__(self, source: RunSource, mode: str) -> None:
        self._source, self._mode = source, mode

    def close(self) -> None:
        notebook.show_once(ViewModel([self._source], compare=False), self._mode)
        notebook.mark_shown(self._source)


class _Live(Display):
    """Draws at a pace that takes a hundredth of the time at most, and never fails a fit.

    Frames come from the writing thread, because Colab drops those of others. A second thread fills
    in when that one is held up, so that the last state before a pause is seen too.
    """

    def __init__(self, source: RunSource) -> None:
        self._source, self._thread = source, threading.current_thread()
        self._listener = source.view = source.view or Listener(source)
        self._listener.start()
        self._view_model = ViewModel([], compare=False)
        self._view_model.followers.append(self._listener)
        self._next, self._drawn = time.monotonic() + _FRAME_PERIOD, 0.0
        self._closed = threading.Event()
        self._open()
        notebook.mark_shown(self._source)
        threading.Thread(target=self._fill_in, name="nbtrain-display", daemon=True).start()

    def tick(self, *, urgent: bool = False) -> None:
        if (now := time.monotonic()) >= self._next or urgent:
            cost = self._draw_safely()
            self._next = now + min(max(_FRAME_PERIOD, cost / _TIME_SHARE), 2 * _IDLE_PERIOD)

    def say(self, text: str) -> None:
        self._view_model.notes = [text] if text else []

    def close(self) -> None:
        self._closed.set()
        with self._view_model.lock:
            try:
                self._listener.stop()
                self._finish()
            except Exception as error:
                warn(f"The run is whole, but its display has failed: {error!r}")
        if threading.current_thread() is self._thread:
            notebook.mark_shown(self._source)

    def _fill_in(self) -> None:
        while not self._closed.wait(_IDLE_PERIOD / 2):
            if time.monotonic() > max(self._next, self._drawn + _FRAME_PERIOD) + _IDLE_PERIOD / 2:
                self._draw_safely()

    def _draw_safely(self) -> float:
        began = time.thread_time()
        with self._view_model.lock:
            try:
                if not self._closed.is_set():
                    self._draw()
            except Exception as error:
                self._closed.set()
                self._listener.give_up()
                warn(f"The live display has failed, and training goes on without it: {error!r}")
        self._drawn = time.monotonic()
        return time.thread_time() - began

    def _open(self) -> None:
        pass

    def _draw(self) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        self._print_texts()
        plain.write(text.full(self._view_model.snapshot(text.BYTES)))

    def _print_texts(self) -> None:
        while self._listener.texts:
            plain.write(text.logged(self._listener.texts.popleft()))


class _Widget(_Live):
    def __init__(self, source: RunSource, background: bool) -> None:
        self._blocking = source.known.source == "trainer" and not background
        super().__init__(source)

    def _open(self) -> None:
        from nbtrain.views.hosts.widget import Dashboard

        self._widget = Dashboard(self._view_model, blocking=self._blocking)
        self._widget._show()

    def _draw(self) -> None:
        self._widget._refresh(again=threading.current_thread() is threading.main_thread())

    def _finish(self) -> None:
        self._widget._finish()


class _Lines(_Live):
    """Prints a plain line now and then, for a file or a pipe."""

    def _open(self) -> None:
        self._next_line = time.monotonic() + _IDLE_PERIOD
        self._printed: object = None

    def _draw(self) -> None:
        version = self._view_model.update()
        self._print_texts()
        if time.monotonic() > self._next_line and version != self._printed:
            self._next_line, self._printed = time.monotonic() + text.LINE_PERIOD, version
            plain.write(text.progress_line(self._view_model.snapshot(text.BYTES).runs[0]))


class _Bar(_Live):
    def _open(self) -> None:
        from nbtrain.views.hosts import terminal

        self._screen = terminal.Screen()

    def _draw(self) -> None:
        self._view_model.update()
        if self._listener.texts:  # they go above the bar
            self._screen.close()
            self._print_texts()
            self._open()
        self._screen.show(self._view_model.snapshot(text.BYTES))

    def _finish(self) -> None:
        self._screen.close()
        super()._finish()
