"""What a cell shows: a live dashboard, and the lasting HTML that stands for it."""

from typing import Any

from nbtrain.tracking.manage.source import RunSource
from nbtrain.views.hosts import environment
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import page, plain, text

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

        widget.following(sources, compare=compare)._show()
    else:
        show_once(ViewModel(sources, compare=compare), mode)


def for_marimo(sources: list[RunSource], *, compare: bool) -> Any:
    """What marimo is to show of runs that are a cell's value. It runs no script in HTML."""
    from nbtrain.views.hosts import widget

    if any(source.manifest().status == "running" for source in sources):
        return widget.following(sources, compare=compare)
    return widget.Dashboard(ViewModel(sources, compare=compare), blocking=False)


def show_once(view_model: ViewModel, mode: str) -> None:
    """Show the runs as they are now: as lasting HTML, or as text."""
    view_model.update()
    if mode == "widget" and view_model.followers and (marimo := environment.marimo()):
        from nbtrain.views.hosts.widget import Dashboard

        marimo.output.append(Dashboard(view_model, blocking=False))
    elif mode in ("widget", "static") and view_model.followers:
        from IPython.display import display

        display(page.lasting(view_model), raw=True)
    else:
        plain.write((text.full if mode == "text" else text.stable)(view_model.snapshot()))
