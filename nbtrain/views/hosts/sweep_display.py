"""Shows a sweep's members as one comparison, while one after another trains."""

import time
from collections.abc import Callable
from typing import Any

from nbtrain._checks import warn
from nbtrain.tracking.manage.source import RunSource
from nbtrain.views.hosts import notebook
from nbtrain.views.model.snapshot import SweepView
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import plain, text

_FRAME_PERIOD = 0.5
_TIME_SHARE = 0.03


class SweepDisplay:
    """Draws for a small share of the time, and never fails the sweep."""

    def __init__(self, mode: str, count: int, sources: Callable[[], list[RunSource]]) -> None:
        self._mode, self._count, self._sources = mode, count, sources
        self._view_model = ViewModel([], compare=True)
        self._over: set[str] = set()
        self._moved: set[str] = set()
        self._widget: Any = None
        self._next = time.monotonic() + (mode == "text")

    def show(self, moved: RunSource, *, is_over: bool = False) -> None:
        self._moved.add(location := moved.folder.location)
        (self._over.add if is_over else self._over.discard)(location)
        if self._mode not in ("widget", "text") or (began := time.monotonic()) < self._next:
            return
        if self._mode == "text":
            self._next = began + text.LINE_PERIOD
            return plain.write(f"sweep: {len(self._over):,} of {self._count:,} members have ended")
        try:
            self._draw(self._sources())
        except Exception as error:
            self._mode = "none"
            warn(f"The live display has failed, and the sweep goes on without it: {error!r}")
        self._next = began + max(_FRAME_PERIOD, min(5, (time.monotonic() - began) / _TIME_SHARE))

    def close(self) -> None:
        if self._mode == "none" or not (sources := self._sources()):
            return
        view_model = self._view_model
        view_model.follow(sources)
        view_model.sweep, view_model.moving = None, None
        if self._widget is not None:
            self._widget._finish()
        else:
            notebook.show_once(view_model, self._mode)
        for source in sources:
            notebook.mark_shown(source, compared=True)

    def _draw(self, sources: list[RunSource]) -> None:
        from nbtrain.views.hosts.widget import Dashboard

        view_model = self._view_model
        view_model.follow(sources)
        view_model.moving, self._moved = self._moved, set()
        view_model.sweep = SweepView(len(self._over), self._count)
        if self._widget is None:
            self._widget = Dashboard(view_model, blocking=True)
            self._widget._show()
        else:
            self._widget._refresh()
