"""The rows that a run has never learned, as a table with a small chart in each line."""

import base64
import json
from typing import Any

import numpy as np

from nbtrain.tracking.format.examples import Unlearned
from nbtrain.tracking.format.images import Image
from nbtrain.views.model import row_columns, table_pictures
from nbtrain.views.model.snapshot import Picture, TensorView

KEY = "examples never learned"
_WIDTH, _HEIGHT, _MARGIN = 120, 36, 3
_MAX_COLUMNS, _MAX_CHARACTERS = 4, 200


def view(step: int, text: str, data: tuple[str | None, dict[str, Any]] | None) -> list[TensorView]:
    """The card for a note. It has the rows themselves if `data` is what they are rows of."""
    if (found := Unlearned.loads(text)) is None or not found.visited:
        return []
    columns = data[1] if data is not None and data[0] == found.data and found.rows else {}
    columns = {name: values[found.rows] for name, values in columns.items()}
    pictures = row_columns.pictures(columns)
    values = [x for _, curve in found.curves for x in curve if np.isfinite(x)] + [found.level, 0]
    span = float(np.nanmin(values)), float(np.nanmax(values))
    table = row_columns.joined(
        ("row", np.array(found.rows)),
        *([(pictures[0], Image._each(pictures[1]))] if pictures else []),
        *row_columns.single(columns)[:_MAX_COLUMNS],
        ("mean loss", np.array(found.losses)),
        ("last", np.array([curve[-1] for _, curve in found.curves if curve])),
    )
    lines: list[list[Any]] = [[*table, "loss over the passes"]]
    for (visits, losses), *cells in zip(found.curves, *table.values(), strict=False):
        own = [table_pictures.cell(value, _MAX_CHARACTERS) for value in cells]
        lines.append([*own, _chart(visits, losses, span, found.level)])
    level = f"the mean of all rows now, {found.level:.3g}"
    caption = (
        f"{found.count:,} of {found.visited:,} rows never had a loss as low as {level} (dashed). "
        "run.examples() has all rows."
    )
    shape, text = (len(found.rows), len(lines[0])), "\n".join(map(json.dumps, lines))
    picture = Picture(step, "table", shape, text=text, caption=caption)
    if not found.rows:
        picture = Picture(step, "text", text=f"None: each has had a loss as low as {level}.")
    return [TensorView(KEY, 1, np.array([step]), [picture])]


def _chart(
    visits: list[int], losses: list[float], span: tuple[float, float], level: float
) -> dict[str, str]:
    """A row's losses as a picture. All rows share the scale, and a cross marks NaN."""

    def y(value: float) -> float:
        share = (value - span[0]) / ((span[1] - span[0]) or 1)
        return _HEIGHT - _MARGIN - share * (_HEIGHT - 2 * _MARGIN)

    step = (_WIDTH - 2 * _MARGIN) / max(1, max(visits, default=1) - 1)
    points = [(_MARGIN + (at - 1) * step, x) for at, x in zip(visits, losses, strict=False)]
    line = " ".join(f"{x:.0f} {y(value):.1f}" for x, value in points if np.isfinite(value))
    crosses = "".join(f"M{x - 2:.0f} 1l4 4m0-4l-4 4" for x, v in points if not np.isfinite(v))
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" fill="none">'
        f'<path d="M0 {y(level):.1f}H{_WIDTH}" stroke="#808690" stroke-dasharray="2"/>'
        f'<path d="M{line}h0" stroke="#2b83c6" stroke-width="{1.6 if points[1:] else 5}" '
        f'stroke-linecap="round"/><path d="{crosses}" stroke="#d5402b"/></svg>'
    )
    pairs = zip(visits, losses, strict=False)
    return {
        "image": "data:image/svg+xml;base64," + base64.b64encode(image.encode()).decode(),
        "title": ", ".join(f"pass {at}: {loss:.3g}" for at, loss in pairs),
    }
