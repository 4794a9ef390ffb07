"""An explanation as text and as still HTML. See labextension/src/dashboard/explanations.ts."""

from html import escape

from nbtrain.tracking.format.explanations import Summary
from nbtrain.views.render.markup import code, note, table
from nbtrain.views.render.plain import align, printable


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
    parts += map(note, summary.notes)
    firsts = ["", *({"image": x} for x in summary.pictures)] if summary.pictures else []
    rows = [[first, *row] for first, row in zip(firsts, summary.examples, strict=False)]
    tables = table(rows or summary.examples, 0), table(summary.layers, 1)
    parts.append(
        f'<div style="display:flex;flex-wrap:wrap;column-gap:28px">{"".join(tables)}</div>'
    )
    if summary.code:
        parts += [note(summary.place), code([summary.code])]
    parts += [note(summary.advice), code(summary.lines)]
    return f'<div class="nbtrain-explanation">{"".join(parts)}</div>'
