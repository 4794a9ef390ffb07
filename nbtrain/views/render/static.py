"""A snapshot as tables and images, for paper and for pages whose scripts do not run.

An untrusted notebook drops scripts and style sheets, and keeps tables, images and inline styles.
"""

import re
from dataclasses import replace
from html import escape
from typing import Any

from nbtrain.views.model import compared, table_pictures
from nbtrain.views.model.snapshot import LayersView, RunView, Series, Snapshot, TensorView
from nbtrain.views.render import diff, explanation, markup, svg, svg_tensors, tables
from nbtrain.views.render.plain import number

_MUTED = 'style="color:#808690"'
_FIGURE = (
    'class="nbtrain-figure" '
    'style="display:inline-block;vertical-align:top;max-width:100%;width:400px"'
)
_WIDE = 'class="nbtrain-wide"'
_BY_EPOCH = " (by epoch)"  # labextension/src/charts/charts.ts has it too
_COLUMNS_IN_TEXT = re.compile(r"\t|\S {2}|\|")
_LINE, _CELL = 180, 200  # characters. Half a line fills a page's width
_NAMED_LINES = 4
_TABLE_ROWS = 12
_COLUMNS = 7  # as many fit on a page
TRUST = (
    "These are still pictures. For the interactive dashboard, trust this notebook: in JupyterLab, "
    "choose Trust Notebook in the command palette."
)


def html(snapshot: Snapshot, figures: int, *, report: bool) -> str:
    """The snapshot as HTML, with at most `figures` charts, and half as many tensors."""
    runs, parts = snapshot.runs, list(map(_note, snapshot.notes))
    if snapshot.compare:
        whole = tables.comparison(snapshot, limit=figures * 3)
        shown = replace(whole, rows=whole.rows[: figures * 12])
        parts += [f"<p><b>{len(runs)} runs</b></p>", _table(shown, coloured=True)]
        parts.append(_more(len(whole.rows) - len(shown.rows), "rows"))
        parts += [diff.html(snapshot.diff)] if snapshot.diff else []
        parts.append(compared_charts(snapshot, figures))
    else:
        (run,) = runs
        state = "was running when this was saved" if run.status == "running" else run.status
        facts = escape(" · ".join([state, *tables.facts(run)]))
        parts.append(f"<p><b>{escape(run.name)}</b> <span {_MUTED}>{facts}</span></p>")
        parts += [_note(", ".join(run.tags)), _note(run.notes)]
        parts += [_note(run.progress.error), _charts(run, figures)]
        parts += [_note(tables.spikes(run)), *map(explanation.html, run.explanations)]
        if run.more_explanations:
            parts.append(_note(f"{run.more_explanations:,} earlier explanations are left out."))
        if (table := tables.replicas(run, limit=figures * 3)) is not None:
            parts.append(_table(table))
        if run.series and (table is None or report or len(run.series) > len(run.replicas)):
            parts.append(_table(tables.latest(run)))
        parts.append(_tensors(run, figures // 2))
    if (table := tables.changes(runs, compare=snapshot.compare)) is not None:
        is_marked = snapshot.group_by is None  # the mean of several runs has no marks
        lead = "Dashed upright lines mark these changes:" if is_marked else "The runs' changes:"
        parts += [_note(lead), _table(table)]
    if any(series.means is not None for run in runs for series in run.series):
        parts.append(_note("Long curves are thinned, and keep every extreme."))
    if snapshot.left_out:
        parts.append(_note(f"{snapshot.left_out:,} more are left out for their size."))
    if report:
        settings = tables.shared_settings(runs) if snapshot.compare else tables.settings(runs[0])
        for title, values in settings.items():
            parts.append(_table(tables.Table([title, ""], list(map(list, values.items())), 2)))
        for code, name in {run.code: run.name for run in runs if run.code}.items():
            parts += [_note(f"Code of {name}" * snapshot.compare), markup.code(code.splitlines())]
    return "".join(parts) + ("" if report else _note(TRUST))


def _charts(run: RunView, limit: int) -> str:
    charts: dict[str, list[tuple[str, svg.Curve]]] = {}
    labels: dict[str, int] = {"train": 0}
    for series in run.series:
        colour = labels.setdefault(series.label, len(labels))
        curve = svg.Curve(colour, series.steps, series.values)
        charts.setdefault(series.chart, []).append((series.label, curve))
    return _figures(charts, [(one.step, None) for one in run.changes], limit)


def compared_charts(snapshot: Snapshot, limit: int) -> str:
    """A chart for each metric, with each group's mean and each run that has diverged."""
    charts: dict[str, list[tuple[str, svg.Curve]]] = {
        metric.title + suffix: [] for metric in snapshot.metrics for suffix in ("", _BY_EPOCH)
    }
    entries, changed = list(tables.grouped(snapshot).items())[: limit * 12], []
    for colour, (name, runs) in enumerate(entries):
        changed += [(one.step, colour) for one in runs[0].changes if len(runs) == 1]
        for title, curves in charts.items():
            own = [(run.diverged, x) for run in runs for x in run.series if _title(x) == title]
            sound = [series for diverged, series in own if not diverged]
            curves += [(name, svg.Curve(colour, *compared.mean(sound)))] if sound else []
            members = sound if len(sound) > 1 else ()
            curves += [("", svg.Curve(colour, x.steps, x.values, is_member=True)) for x in members]
            label = f"{name} (diverged)" if len(own) == 1 else ""
            broken = (series for diverged, series in own if diverged)
            curves += [(label, svg.Curve(colour, x.steps, x.values, diverged=True)) for x in broken]
    return _figures({title: own for title, own in charts.items() if own}, changed, limit)


def _title(series: Series) -> str:
    return series.chart + _BY_EPOCH * series.by_epoch


def _figures(charts: dict[str, list[tuple[str, svg.Curve]]], changed: Any, limit: int) -> str:
    figures = []
    for title, lines in list(charts.items())[:limit]:
        own = [line for line in lines if not line[1].is_member]
        is_named = 1 < len(own) <= _NAMED_LINES or title.endswith(_BY_EPOCH)
        named = [line for line in own[:_NAMED_LINES] if line[0] and is_named]
        legend = "".join(f" {_swatch(curve.colour)}{escape(label)}" for label, curve in named)
        image = svg.chart([curve for _, curve in lines], changed)
        size = f'width="{svg.WIDTH}" height="{svg.HEIGHT}"'
        figures.append(_figure(title, legend, f'<img src="{image}" alt="{escape(title)}" {size}>'))
    return f"<div>{' '.join(figures)}</div>" + _more(len(charts) - len(figures), "charts")


def _tensors(run: RunView, limit: int) -> str:
    figures = list(map(_tensor, run.tensors[:limit]))
    more = _more(len(run.tensors) - len(figures), "tensors")
    if run.layers is not None:
        figures.insert(0, _layers(run.layers))
    return f"<div>{' '.join(figures)}</div>{more}"


def _layers(layers: LayersView) -> str:
    body = f'<img src="{svg_tensors.layers(layers)}" alt="layers" style="min-width:200px">'
    if (shown := len(layers.steps)) < layers.count:
        body += _note(f"{shown:,} of {layers.count:,} steps, each the largest of those around it")
    return _figure("layers", f" {escape(layers.kinds[0])} norms, on a log scale", body)


def _tensor(tensor: TensorView) -> str:
    shown, note, is_wide = tensor.pictures[-1], "", False
    if shown.form == "text":
        body, is_wide = _text(shown.text)
    elif shown.form == "table":
        body, is_wide = _logged_table(table_pictures.rows(shown)), True
    else:
        source, is_wide = shown.text, shown.form == "image" and _is_a_figure(shown.shape)
        if shown.form != "image":
            source, note = svg_tensors.picture(shown, tensor.labels)
        body = f'<img src="{source}" alt="{escape(tensor.key)}" style="min-width:200px">'
        body += _legend(shown.classes)
    kind = f"{shown.dtype}{list(shown.shape)}, " if shown.dtype else ""
    earlier = f", the last of {tensor.count:,}" if tensor.count > 1 else ""
    stats = [f"{name} {number(value, 3)}" for name, value in shown.stats.items()]
    below = " · ".join(filter(None, [shown.caption, *stats, shown.note, note]))
    beside = f" {kind}step {shown.step:,}{earlier}"
    return _figure(tensor.key, beside, body + _note(below), is_wide=is_wide)


def _is_a_figure(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[1] > 1.5 * svg.WIDTH


def _legend(classes: dict[str, str]) -> str:
    style = "border:1px solid #888;padding:0 5px;background"
    own = (f'<span style="{style}:{x}"></span>&nbsp;{escape(k)}' for k, x in classes.items())
    return f"<p>{' '.join(own)}</p>" if classes else ""


def _text(text: str) -> tuple[str, bool]:
    """A logged text, and whether it needs the page's width. One with columns keeps its lines."""
    if not _COLUMNS_IN_TEXT.search(text):
        return (
            f'<pre style="white-space:pre-wrap;overflow-wrap:anywhere">{escape(text)}</pre>',
            False,
        )
    lines = [_cut(line, _LINE) for line in text.expandtabs().splitlines()]
    size = min(12, 12 * _LINE / 2 / max(map(len, lines)))
    style = f"white-space:pre;overflow-x:auto;font-size:{size:.1f}px"
    return f'<pre style="{style}">{escape(chr(10).join(lines))}</pre>', True


def _logged_table(lines: list[list[Any]]) -> str:
    """A table's first rows. A wide one goes on below, with its first column again."""
    shown = [
        [_cut(x, _CELL) if isinstance(x, str) else x for x in row]
        for row in lines[: 1 + _TABLE_ROWS]
    ]
    blocks = ([[row[i] for i in own] for row in shown] for own in _blocks(len(lines[0])))
    body = "".join(markup.table(block, 0) for block in blocks) if lines[0] else ""
    return body + _more(len(lines) - len(shown), "rows")


def _blocks(width: int) -> list[list[int]]:
    starts = range(1, max(2, width), _COLUMNS - 1)
    return [[0, *range(start, min(width, start + _COLUMNS - 1))] for start in starts]


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _figure(title: str, beside: str, body: str, *, is_wide: bool = False) -> str:
    caption = f"<b>{escape(title)}</b><span {_MUTED}>{beside}</span>"
    head = f'<p style="margin:8px 0 0;word-break:break-word">{caption}</p>'
    return f"<div {_WIDE if is_wide else _FIGURE}>{head}{body}</div>"


def _table(table: tables.Table, *, coloured: bool = False) -> str:
    """A table as HTML. A wide one goes on below, with its first column again."""

    def row(tag: str, cells: list[str], columns: list[int], swatch: str = "") -> str:
        left = ' style="text-align:left"'
        inner = (
            f"<{tag}{left * (i < table.labels)}>{swatch * (i == 0)}{escape(cells[i])}</{tag}>"
            for i in columns
        )
        return f"<tr>{''.join(inner)}</tr>"

    parts = []
    for columns in _blocks(len(table.head)):
        rows = (row("td", x, columns, _swatch(i) * coloured) for i, x in enumerate(table.rows))
        parts.append(
            f'<table style="margin-left:0"><thead>{row("th", table.head, columns)}</thead>'
            f"<tbody>{''.join(rows)}</tbody></table>"
        )
    return f'<div style="overflow-x:auto">{"".join(parts)}</div>{_note(table.caption)}'


def _swatch(colour: int) -> str:
    return f'<span style="color:{svg.colour_of(colour)}">■</span>&nbsp;'


def _more(count: int, what: str) -> str:
    return _note(f"{count:,} more {what} are only in the interactive dashboard.") if count else ""


def _note(text: str) -> str:
    return f"<p {_MUTED}>{escape(text)}</p>" if text else ""
