"""A snapshot as plain text."""

from dataclasses import replace

from nbtrain.tracking.format.records import Record
from nbtrain.views.model.snapshot import RunView, Snapshot
from nbtrain.views.render import diff, tables
from nbtrain.views.render.plain import align, number, printable

BYTES = 80_000  # of a snapshot that is enough for text
LINE_PERIOD = 10.0
_STABLE_DIGITS = 3
_TEXT_CHARACTERS = 2000


def progress_line(run: RunView) -> str:
    values = [f"{series.key} {number(series.last)}" for series in run.series[:4]]
    return _headline(run, [*tables.facts(run)[:4], *values])


def logged(record: Record) -> str:
    """Some logged texts, each after its key and its step. Further lines are indented."""
    lines = []
    for step, value in zip(record.steps.tolist(), record.values, strict=True):
        value = value if len(value) <= _TEXT_CHARACTERS else f"{value[:_TEXT_CHARACTERS]}…"
        own = f"{record.key} at step {step:,}: {value}".splitlines()
        lines.append("\n  ".join(map(printable, own)))
    return "\n".join(lines)


def full(snapshot: Snapshot) -> str:
    if snapshot.compare:
        return _comparison(snapshot) + (f"\n\n{diff.text(snapshot.diff)}" if snapshot.diff else "")
    (run,) = snapshot.runs
    parts = [_headline(run, tables.facts(run))]
    if run.tags:
        parts.append(printable(f"tags: {', '.join(run.tags)}"))
    parts += ["\n".join(map(printable, x.splitlines())) for x in (run.notes, *snapshot.notes) if x]
    if run.series:
        parts.append(_table(tables.latest(run)))
    if len(run.progress.devices) > 1 and run.series:
        table = tables.replicas(run)
        parts.append(tables.SCALAR_HINT if table is None else _table(table))
    if (table := tables.changes([run])) is not None:
        parts.append(_table(table))
    if snapshot.left_out:
        parts.append(f"{snapshot.left_out:,} more keys are left out. See run.summary.")
    return "\n\n".join(parts)


def stable(snapshot: Snapshot) -> str:
    """The same text whenever the results are the same: rounded, and with no time, id or suffix."""
    if snapshot.compare:
        runs = [replace(run, name=run.base_name) for run in snapshot.runs]
        return _comparison(replace(snapshot, runs=runs), _STABLE_DIGITS)
    (run,) = snapshot.runs
    epoch = f", epoch {run.progress.epoch}" if run.progress.epoch else ""
    head = printable(f"{run.base_name}: {run.status} at step {run.step:,}{epoch}")
    return head + (f"\n{_table(tables.latest(run, _STABLE_DIGITS))}" if run.series else "")


def _headline(run: RunView, facts: list[str]) -> str:
    return printable(" | ".join([f"{run.name}: {tables.state(run)}", *facts]))


def _comparison(snapshot: Snapshot, digits: int = 4) -> str:
    return _table(tables.comparison(snapshot, digits)) if snapshot.runs else "No runs."


def _table(table: tables.Table) -> str:
    caption = f"\n({printable(table.caption)})" if table.caption else ""
    return align([table.head, *table.rows], table.labels) + caption
