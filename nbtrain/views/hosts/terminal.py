"""A progress bar that redraws in place, below whatever the program prints."""

import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nbtrain.tracking.manage.source import RunSource
from nbtrain.views.hosts import environment
from nbtrain.views.model.snapshot import Snapshot
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import tables, text
from nbtrain.views.render.plain import number, printable, write


class Screen:
    def __init__(self) -> None:
        self._live = Live(console=Console(), auto_refresh=False, transient=True)
        self._live.start()

    def show(self, snapshot: Snapshot, *, with_tables: bool = False) -> None:
        (run,) = snapshot.runs
        head = Table.grid(padding=(0, 1))
        bar = ProgressBar(
            run.progress.total_steps or None, run.step, width=20, complete_style="blue"
        )
        head.add_row(_line(run.name, "bold"), bar, _line(" | ".join(tables.facts(run)[:2])))
        values = [f"{series.key} {number(series.last)}" for series in run.series[:6]]
        rest = [_line(" | ".join([tables.state(run), *tables.facts(run)[2:]]), "dim")]
        if with_tables:
            rest.append(Text("\n" + text.full(snapshot).partition("\n\n")[2], no_wrap=True))
        else:
            rest.append(_line("  ".join(values)))
        self._live.update(Group(head, *rest), refresh=True)

    def close(self) -> None:
        self._live.stop()


def watch(source: RunSource) -> str:
    """Follow a run that another process writes, until it ends. Returns its status."""
    view_model = ViewModel([source], compare=False)
    screen = Screen() if environment.is_a_terminal() else None
    printed = -text.LINE_PERIOD
    try:
        while True:
            view_model.update()
            snapshot = view_model.snapshot(text.BYTES)
            if not view_model.followers[0].manifest.may_go_on():
                break
            if screen is not None:
                screen.show(snapshot, with_tables=True)
            elif time.monotonic() - printed > text.LINE_PERIOD:
                printed = time.monotonic()
                write(text.progress_line(snapshot.runs[0]))
            time.sleep(0.5)
    finally:
        if screen is not None:
            screen.close()
    write(text.full(snapshot))
    return snapshot.runs[0].status


def _line(content: str, style: str = "") -> Text:
    return Text(printable(content), style, no_wrap=True, overflow="ellipsis")
