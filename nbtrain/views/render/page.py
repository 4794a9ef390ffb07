"""A snapshot as self-contained HTML: still pictures, which a script upgrades to the dashboard."""

import base64
import functools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from nbtrain.views.model import wire
from nbtrain.views.model.snapshot import Snapshot
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import static, text

FORMAT = 3  # of a snapshot's bytes; labextension/src/snapshot.ts has it too
MAX_OUTPUT_BYTES = 480_000  # a notebook file adds escapes, and it should stay under 500 KB
_STATIC_BYTES = 600_000  # of a snapshot that is enough for still pictures
_MAX_GROWTH = 8  # of a snapshot that packs well. The page must hold it unpacked


class Channel(NamedTuple):
    """Outputs with one `name` are the same dashboard at different times. One that `follows` its
    runs takes frames after they have ended too."""

    name: str = ""
    follows: bool = False


_ALONE = Channel()


class Page(NamedTuple):
    html: str
    snapshot: Snapshot


@functools.cache
def bundle() -> str:
    """The dashboard's code, built from labextension/src."""
    return (Path(__file__).parents[1] / "dashboard.js").read_text(encoding="utf-8")


def within(view_model: ViewModel, limit: int, *, report: bool, channel: Channel = _ALONE) -> Page:
    """The most detailed HTML under `limit` bytes. Shared files get no path of this machine."""
    # The first try counts on compression, so that a run stays whole wherever it can.
    budget, figures, may_grow = limit * 3 // 2, 200 if report else 8, True
    while True:
        snapshot = coarse = view_model.snapshot(budget, paths=False)
        if report and snapshot.left_out + sum(len(run.series) for run in snapshot.runs) > 500:
            coarse = view_model.snapshot(min(budget, _STATIC_BYTES), paths=False)
        data = base64.b64encode(zlib.compress(wire.encode(snapshot), 4)).decode()
        html = (
            f'<div class="nbtrain-output" data-format="{FORMAT}" data-channel="{channel.name}"'
            f"{' data-report' * report}{' data-follows' * channel.follows}>"
            f'<div class="nbtrain-static">{static.html(coarse, figures, report=report)}</div>'
            f'<script type="text/x-nbtrain">{data}</script></div>'
            f'<script type="module">{bundle()}</script>'
        )
        html = html.encode("ascii", "xmlcharrefreplace").decode()
        room = (limit - len(html) + len(data)) * 0.8
        if may_grow and 1.5 * len(data) < room and _lacks_pictures(snapshot):  # they pack well
            budget, may_grow = int(budget * min(_MAX_GROWTH, room / len(data))), False
            continue
        may_grow = False
        if len(html) < limit or budget < 2000:
            return Page(html, snapshot)
        if len(html) - len(data) - len(bundle()) > limit // 3:
            figures = max(1, figures * 2 // 3)
        budget = int(budget * min(0.8, 0.9 * limit / len(html)))


def lasting(
    view_model: ViewModel, channel: Channel = _ALONE, limit: int = MAX_OUTPUT_BYTES
) -> dict[str, Any]:
    """A MIME bundle with no widget in it: beside one, the HTML would go blank on reopening."""
    found = within(view_model, limit, report=False, channel=channel)
    return {"text/html": found.html, "text/plain": text.full(found.snapshot)[:4000]}


def _lacks_pictures(snapshot: Snapshot) -> bool:
    tensors = (tensor for run in snapshot.runs for tensor in run.tensors)
    return any(len(x.pictures) < x.count or x.pictures[0].window is not None for x in tensors)
