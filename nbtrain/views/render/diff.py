"""Two runs' difference as text and as still HTML. See labextension/src/comparison/diff.ts."""

from html import escape

from nbtrain.views.model.snapshot import DiffView
from nbtrain.views.render import markup
from nbtrain.views.render.plain import align, printable

_SHADES = {"+": "#009e7330", "-": "#d5402b30"}


def text(view: DiffView) -> str:
    parts = ["\n".join(map(printable, [view.sentence, *view.notes]))]
    parts += [align(view.settings, 3)] if view.settings[1:] else []
    parts += ["\n".join(map(printable, view.code.splitlines()))] if view.code else []
    return "\n\n".join(parts)


def html(view: DiffView) -> str:
    parts = [f'<p style="margin:8px 0 4px"><b>{escape(view.sentence)}</b></p>']
    parts += map(markup.note, view.notes)
    parts += [markup.table(view.settings, 3)] if view.settings[1:] else []
    if view.code:
        lines = (
            f'<span style="background:{_SHADES.get(line[:1], "none")}">{escape(line)}</span>'
            for line in view.code.splitlines()
        )
        parts.append(f'<pre style="{markup.CODE}">{chr(10).join(lines)}</pre>')
    return f'<div class="nbtrain-diff">{"".join(parts)}</div>'
