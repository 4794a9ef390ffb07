"""A widget in its cell, in each kind of notebook."""

import base64
import threading
import time
import zlib
from typing import Any

from nbtrain.views.hosts import environment
from nbtrain.views.model import wire
from nbtrain.views.render import page

_INTERIM_BYTES = 200_000
_FIRST_REFRESH, _LAST_REFRESH = 3.0, 60.0
_CARRIED_BYTES, _CARRY_PERIOD = 60_000, 1.0
_NOTHING = {"text/html": "", "text/plain": ""}


class Output:
    """A widget in its cell. As it is, it suits marimo, where a widget lasts as its cell does."""

    def __init__(self, widget: Any) -> None:
        self._widget = widget
        self._open()

    @staticmethod
    def of(widget: Any) -> "Output":
        if environment.marimo() is not None:
            return Output(widget)
        return (_HtmlOutput if environment.is_jupyterlab() else _WidgetOutput)(widget)

    def keep_current(self, version: object) -> None:
        """The widget has been refreshed. `version` differs if the run has changed."""

    def finish(self) -> None:
        self._widget._blocking = False

    def _open(self) -> None:
        environment.marimo().output.append(self._widget)


class _WidgetOutput(Output):
    """The widget's own view, which does not outlast a reload, and so becomes HTML at its end."""

    def finish(self) -> None:
        self._handle.update(self._widget._as_html(page.MAX_OUTPUT_BYTES), raw=True)
        if self._may_close():
            self._widget.close()

    def _open(self) -> None:
        data, metadata = self._widget._repr_mimebundle_()  # anywidget's carries Colab's metadata
        if self._widget._follows:  # it has no end, and this is what a saved notebook shows
            data = self._widget._as_html(page.MAX_OUTPUT_BYTES) | data
        self._handle = _display(data, metadata)

    def _may_close(self) -> bool:
        """Colab drops another thread's update, so then the widget must stay."""
        return threading.current_thread() is threading.main_thread()


class _HtmlOutput(_WidgetOutput):
    """JupyterLab runs a widget that has no view. So there the output is HTML from the start, and
    the widget only carries the frames to it. If the page may lack anywidget, as on Kaggle, a second
    output carries them too, in a script."""

    def __init__(self, widget: Any) -> None:
        self._widget = widget
        self._pause, self._renewed, self._carried_at = _FIRST_REFRESH, time.monotonic(), 0.0
        self._saved = self._carried = widget._shown
        self._handle = _display(self._html())
        self._carrier = None if environment.has_widgets() else _display(_NOTHING)

    def keep_current(self, version: object) -> None:
        """It renews the HTML now and then, so that a notebook that is saved has a recent state."""
        now = time.monotonic()
        if version != self._saved and now > self._renewed + self._pause:
            self._handle.update(self._html(), raw=True)
            self._pause, self._renewed = min(3 * self._pause, _LAST_REFRESH), time.monotonic()
            self._saved = version
        is_due = now > self._carried_at + _CARRY_PERIOD
        if self._carrier and is_due and (version != self._carried or self._widget._is_running()):
            self._carrier.update(self._frame(is_new=version != self._carried), raw=True)
            self._carried, self._carried_at = version, time.monotonic()

    def finish(self) -> None:
        if self._carrier:
            self._carrier.update(_NOTHING, raw=True)
        super().finish()

    def _may_close(self) -> bool:
        return True

    def _html(self) -> Any:
        limit = _INTERIM_BYTES if self._widget._is_running() else page.MAX_OUTPUT_BYTES
        return self._widget._as_html(limit)

    def _frame(self, *, is_new: bool) -> dict[str, str]:
        """Without a frame, the script tells the page that the kernel is alive."""
        frame = b""
        if is_new:
            snapshot = self._widget._view_model.snapshot(_CARRIED_BYTES, paths=False)
            frame = base64.b64encode(zlib.compress(wire.encode(snapshot), 1))
        event = (
            f'new CustomEvent("nbtrain-{self._widget._channel}", {{detail: "{frame.decode()}"}})'
        )
        return _NOTHING | {"text/html": f"<script>dispatchEvent({event})</script>"}


def _display(data: dict[str, Any], metadata: Any = None) -> Any:
    from IPython.display import display

    return display(data, metadata=metadata or {}, raw=True, display_id=True)
