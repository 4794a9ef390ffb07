"""What a cell shows: a live dashboard, and the lasting HTML that stands for it."""

import threading
import time
from typing import Any

from nbtrain.tracking.manage.source import RunSource
from nbtrain.views.hosts import environment
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import page, plain, text

_INTERIM_BYTES = 200_000
_FIRST_REFRESH, _LAST_REFRESH = 3.0, 60.0
_shown: tuple[str | None, set[tuple[str, bool]]] = (None, set())


def mark_shown(source: RunSource, *, compared: bool = False) -> None:
    global _shown
    if _shown[0] != environment.cell_id():
        _shown = environment.cell_id(), set()
    _shown[1].add((source.folder.location, compared))


def show(sources: list[RunSource], *, compare: bool, display: str = "auto") -> None:
    """Display runs as a cell's value."""
    cell, locations = _shown
    own = ((source.folder.location, compare) for source in sources)
    same_cell = cell and cell == environment.cell_id()
    if same_cell and sources and locations.issuperset(own):
        return
    mode = environment.display_mode(display)
    if mode == "widget" and any(source.manifest().status == "running" for source in sources):
        from nbtrain.views.hosts import widget

        LiveOutput(widget.following(sources, compare=compare))
    else:
        show_once(ViewModel(sources, compare=compare), mode)


def show_once(view_model: ViewModel, mode: str) -> None:
    """Show the runs as they are now: as lasting HTML, or as text."""
    view_model.update()
    if mode in ("widget", "static") and view_model.followers:
        from IPython.display import display

        display(page.lasting(view_model), raw=True)
    else:
        plain.write((text.full if mode == "text" else text.stable)(view_model.snapshot()))


class LiveOutput:
    """A widget's output, which becomes HTML at its end.

    A widget's view does not outlast a reload. JupyterLab runs a widget that has no view, so there
    the output is HTML from the start, and the widget only carries the frames to it.
    """

    def __init__(self, widget: Any) -> None:
        from IPython.display import display

        self._widget, self._stands_alone = widget, environment.is_jupyterlab()
        self._pause, self._refreshed = _FIRST_REFRESH, time.monotonic()
        if self._stands_alone:
            data, metadata = widget._as_html(_INTERIM_BYTES), {}
        else:
            data, metadata = widget._repr_mimebundle_()  # anywidget's carries Colab's metadata
        self._handle: Any = display(data, metadata=metadata, raw=True, display_id=True)

    def keep_current(self) -> None:
        """Renew the HTML now and then, so that a notebook saved in mid-fit has a recent state."""
        if self._stands_alone and time.monotonic() > self._refreshed + self._pause:
            self._handle.update(self._widget._as_html(_INTERIM_BYTES), raw=True)
            self._pause, self._refreshed = min(3 * self._pause, _LAST_REFRESH), time.monotonic()

    def finish(self) -> None:
        self._widget._refresh()  # for a page whose output the update cannot reach
        self._handle.update(self._widget._as_html(page.MAX_OUTPUT_BYTES), raw=True)
        if self._stands_alone or threading.current_thread() is threading.main_thread():
            self._widget.close()  # else it stays for Colab, which drops another thread's update
