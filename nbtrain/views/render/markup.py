"""The pieces of still HTML that several views share. Each takes plain text."""

from collections.abc import Sequence
from html import escape
from typing import Any

from nbtrain.views.render.plain import number

_LONG_CELL = 24

MUTED = "color:#808690"
CODE = "margin:4px 0;padding:6px 8px;background:#8881;white-space:pre-wrap;overflow-wrap:anywhere"


def note(text: str) -> str:
    return f'<p style="margin:4px 0;{MUTED}">{escape(text)}</p>' if text else ""


def code(lines: Sequence[str]) -> str:
    return f'<pre style="{CODE}">{escape(chr(10).join(lines))}</pre>' if lines else ""


def cell(value: Any) -> str:
    """A table's cell: a text, a number, None, or a picture as `table_pictures.cell` gives it."""
    if isinstance(value, dict):
        style = "height:40px;margin:0;image-rendering:pixelated;display:block;max-width:none"
        source, title = escape(value["image"]), escape(value.get("title", ""))
        image = f'<img src="{source}" alt="{title}" title="{title}" style="{style}">'
        return image + escape(value.get("caption", ""))
    return (
        "–" if value is None else number(value) if isinstance(value, float) else escape(str(value))
    )


def table(rows: Sequence[Sequence[Any]], labels: int) -> str:
    """A head and its rows. The first `labels` columns stand to the left, as do long texts."""

    def row(tag: str, cells: Sequence[Any]) -> str:
        styles = (
            f"padding:2px 8px;text-align:{'left' if i < labels or i in long else 'right'}"
            for i in range(len(cells))
        )
        inner = (
            f'<{tag} style="{s}">{cell(x)}</{tag}>' for s, x in zip(styles, cells, strict=True)
        )
        return f"<tr>{''.join(inner)}</tr>"

    if not rows:
        return ""
    long = {i for cells in rows for i, x in enumerate(cells) if len(str(x)) > _LONG_CELL}
    body = "".join(row("td", cells) for cells in rows[1:])
    return (
        '<div style="overflow-x:auto;max-width:100%"><table style="margin:6px 0">'
        f"<thead>{row('th', rows[0])}</thead><tbody>{body}</tbody></table></div>"
    )
