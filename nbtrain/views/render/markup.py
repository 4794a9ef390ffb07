"""The pieces of still HTML that several views share. Each takes plain text."""

from collections.abc import Sequence
from html import escape

MUTED = "color:#808690"
CODE = "margin:4px 0;padding:6px 8px;background:#8881;white-space:pre-wrap;overflow-wrap:anywhere"


def note(text: str) -> str:
    return f'<p style="margin:4px 0;{MUTED}">{escape(text)}</p>' if text else ""


def code(lines: Sequence[str]) -> str:
    return f'<pre style="{CODE}">{escape(chr(10).join(lines))}</pre>' if lines else ""


def table(rows: list[list[str]], labels: int, pictures: Sequence[str] = ()) -> str:
    """A head and its rows, each after its picture. The first `labels` columns are text."""

    def row(tag: str, cells: list[str], first: str) -> str:
        styles = (
            f"padding:2px 8px;text-align:{'left' if i < labels or len(x) > 24 else 'right'}"
            for i, x in enumerate(cells)
        )
        inner = (
            f'<{tag} style="{s}">{escape(x)}</{tag}>' for s, x in zip(styles, cells, strict=True)
        )
        return f"<tr>{f'<{tag}>{first}</{tag}>' * bool(pictures)}{''.join(inner)}</tr>"

    if not rows:
        return ""
    style = "height:40px;margin:0;image-rendering:pixelated;display:block"
    shown = {i: f'<img src="{escape(x)}" alt="" style="{style}">' for i, x in enumerate(pictures)}
    body = "".join(row("td", cells, shown.get(i, "")) for i, cells in enumerate(rows[1:]))
    return (
        '<div style="overflow-x:auto;max-width:100%"><table style="margin:6px 0">'
        f"<thead>{row('th', rows[0], '')}</thead><tbody>{body}</tbody></table></div>"
    )
