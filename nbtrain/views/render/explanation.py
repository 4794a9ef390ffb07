"""An explanation as text and as still HTML. See labextension/src/dashboard/explanations.ts."""

from html import escape

from nbtrain.tracking.format.explanations import Summary
from nbtrain.views.render.plain import align, printable

_MUTED = "color:#808690"
_CODE = "margin:4px 0;padding:6px 8px;background:#8881;white-space:pre-wrap;overflow-wrap:anywhere"


def text(summary: Summary) -> str:
    parts = ["\n".join(map(printable, [summary.sentence, *summary.notes]))]
    parts += filter(None, [align(summary.examples, 0), align(summary.layers, 1)])
    if summary.code:
        parts.append(printable(summary.place) + f":\n  {printable(summary.code)}")
    if summary.advice:
        parts.append("\n  ".join(map(printable, [summary.advice, *summary.lines])))
    return "\n\n".join(parts)


def html(summary: Summary) -> str:
    alarm = "" if summary.exact else ";border-left:3px solid #d5402b;padding-left:8px"
    parts = [f'<p style="margin:8px 0 4px{alarm}"><b>{escape(summary.sentence)}</b></p>']
    parts += [_note(note) for note in summary.notes]
    tables = _table(summary.examples, summary.pictures, 0), _table(summary.layers, [], 1)
    parts.append(
        f'<div style="display:flex;flex-wrap:wrap;column-gap:28px">{"".join(tables)}</div>'
    )
    if summary.code:
        parts += [_note(summary.place), _code([summary.code])]
    parts += [_note(summary.advice), _code(summary.lines)]
    return f'<div class="nbtrain-explanation">{"".join(parts)}</div>'


def _table(rows: list[list[str]], pictures: list[str], labels: int) -> str:
    def row(tag: str, cells: list[str], first: str) -> str:
        styles = (
            f"text-align:{'left' if i < labels or len(x) > 24 else 'right'}"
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


def _note(note: str) -> str:
    return f'<p style="margin:4px 0;{_MUTED}">{escape(note)}</p>' if note else ""


def _code(lines: list[str]) -> str:
    return f'<pre style="{_CODE}">{escape(chr(10).join(lines))}</pre>' if lines else ""
