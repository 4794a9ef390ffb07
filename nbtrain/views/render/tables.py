"""A snapshot's figures as strings, for the terminal and for HTML without scripts."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from nbtrain.tracking.format.recipe import PREFIX
from nbtrain.tracking.read import groups
from nbtrain.views.model.snapshot import Metric, ReplicaColumn, RunView, Snapshot
from nbtrain.views.render.plain import number

_MAX_REPLICAS = 16
_MAX_COLUMNS = 8
_MAX_PROVENANCES = 24
MARKS = {"high": "▲", "low": "▼", "not finite": "!"}
SCALAR_HINT = "For values per replica, return one value per example from loss_fn, not the mean."


@dataclass(frozen=True)
class Table:
    """Cells under a head. The first `labels` columns are text, and the others numbers."""

    head: list[str]
    rows: list[list[str]]
    labels: int = 1
    caption: str = ""


def short(value: float) -> str:
    for power, suffix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(value) >= 0.9995 * 10**power:
            return f"{value / 10**power:.3g}{suffix}"
    return f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def state(run: RunView) -> str:
    return (run.status == "running" and run.progress.phase) or run.status


def facts(run: RunView) -> list[str]:
    """Where the run stands, the most important first."""
    progress, running = run.progress, run.status == "running"
    total = progress.total_steps
    found = [f"step {run.step:,}" + (f"/{total:,}" if total else "")]
    left = [] if progress.seconds_left is None else [progress.seconds_left]
    if total and progress.steps_per_second:
        left.append((total - run.step) / progress.steps_per_second)
    if running and left:
        found.append(f"{duration(max(0, min(left)))} left")
    if progress.epoch or progress.total_epochs:
        of_all = f"/{progress.total_epochs}" if progress.total_epochs else ""
        found.append(f"epoch {progress.epoch}{of_all}")
    if progress.examples_per_second:
        found.append(f"{short(progress.examples_per_second)} examples/s")
    elif progress.steps_per_second:
        found.append(f"{short(progress.steps_per_second)} steps/s")
    if progress.flops_per_second and progress.peak_flops:
        found.append(f"{progress.flops_per_second / progress.peak_flops:.1%} of peak FLOP/s")
    if progress.examples:
        found.append(f"{progress.examples:,} examples")
    if progress.seconds and not running:
        found.append(duration(progress.seconds))
    if run.parent:
        found.append(f"forked from {run.parent[0]} at step {run.parent[1]:,}")
    return found


def spikes(run: RunView) -> str:
    if run.spikes is None:
        return ""
    steps, values = run.spikes.largest.steps.tolist(), run.spikes.largest.values.tolist()
    listed = [f"{number(x)} at step {step:,}" for step, x in zip(steps, values, strict=True)]
    listed += [f"{run.spikes.count - len(steps):,} more"] * (run.spikes.count > len(steps))
    return f"Spikes of {run.spikes.key}: {'; '.join(listed)}."


def latest(run: RunView, digits: int = 4) -> Table:
    """The last value of each metric, with a column for training and for each evaluation set."""
    labels = list(dict.fromkeys(series.label for series in run.series))
    cells = {(series.chart, series.label): number(series.last, digits) for series in run.series}
    charts = dict.fromkeys(series.chart for series in run.series)
    rows = [[chart, *(cells.get((chart, label), "") for label in labels)] for chart in charts]
    last = "last step" if run.source == "trainer" else "last"
    return Table(["metric", *(last if label == "train" else label for label in labels)], rows)


def replicas(run: RunView, limit: int = _MAX_COLUMNS) -> Table | None:
    """Each replica's latest values. Of many replicas, the first few and those that stand out."""
    columns = run.replicas[:limit]
    if not any(column.values.shape[1] > 1 for column in columns):
        return None
    count = max(column.values.shape[1] for column in columns)
    strays = sorted({stray.replica for column in columns for stray in column.strays})
    shown = sorted(list(dict.fromkeys([*strays, *range(count)]))[:_MAX_REPLICAS])
    devices = dict(enumerate(run.progress.devices))
    rows = [[str(r), devices.get(r, ""), *(_cell(column, r) for column in columns)] for r in shown]
    rows.append(["all", "", *(number(float(column.overall[-1])) for column in columns)])
    steps = {column.group: int(column.steps[-1]) for column in columns}
    notes = [", ".join(f"{group} at step {step:,}" for group, step in steps.items())]
    notes += [f"{len(shown)} of {count} replicas"] * (count > len(shown))
    notes += [f"{len(columns)} of {len(run.replicas)} metrics"] * (len(run.replicas) > limit)
    notes += ["▲ ▼ stays above or below the others, ! is not finite"] * bool(strays)
    return Table(
        ["replica", "device", *(column.key for column in columns)], rows, 2, "; ".join(notes)
    )


def settings(run: RunView) -> dict[str, dict[str, str]]:
    config = {key: text for key, text in run.config.items() if not key.startswith(PREFIX)}
    found = {"config": config, "recipe": run.recipe, "provenance": run.provenance}
    return {title: values for title, values in found.items() if values}


def changes(runs: list[RunView], *, compare: bool = False) -> Table | None:
    rows = [[run.name, f"{x.step:,}", x.name, x.value] for run in runs for x in run.changes]
    head, more = ["run", "after step", "change", "value"], sum(run.more_changes for run in runs)
    head, *rows = (row[not compare :] for row in (head, *rows))
    caption = f"{more:,} more are left out. See run.changes()." if more else ""
    return Table(head, rows, len(head), caption) if rows else None


def grouped(snapshot: Snapshot) -> dict[str, list[RunView]]:
    """The runs by their groups' names, or each alone by its own. The best result comes first."""

    def result(runs: list[RunView]) -> float:
        sound = [run for run in runs if snapshot.group_by is None or not run.diverged]
        values = best_values(sound, metric := snapshot.metrics[0])
        return (
            float(np.mean(values)) * (1 if metric.lower_is_better else -1) if values else math.inf
        )

    found: dict[str, list[RunView]] = {}
    for place, run in enumerate(snapshot.runs, 1):
        name = ", ".join(f"{key}={run.config.get(key, '–')}" for key in snapshot.group_by or ())
        if snapshot.group_by is None:
            name = run.name if run.name not in found else f"{run.name} ({place})"
        elif run.abandoned:
            continue
        found.setdefault(name or "all", []).append(run)
    return dict(sorted(found.items(), key=lambda x: result(x[1]))) if snapshot.metrics else found


def best_values(runs: list[RunView], metric: Metric) -> list[float]:
    known = (run.extremes[metric.title] for run in runs if metric.title in run.extremes)
    return [extremes[0 if metric.lower_is_better else 2] for extremes in known]


def shared_settings(runs: list[RunView]) -> dict[str, dict[str, str]]:
    """The config and the provenance of compared runs: what all have once, and then the rest of the
    provenance. Their table has the settings that differ."""
    own = [settings(run) for run in runs]
    found = {}
    for title in ("config", "provenance"):
        first = own[0].get(title, {}).items()
        same = {k: x for k, x in first if all(one.get(title, {}).get(k) == x for one in own)}
        found[f"{title} of all"] = same
    shared = found["provenance of all"]
    for run in runs[-_MAX_PROVENANCES:]:
        found[f"{run.name}: provenance"] = {
            k: x for k, x in run.provenance.items() if k not in shared
        }
    return {title: values for title, values in found.items() if values}


@np.errstate(all="ignore")
def comparison(snapshot: Snapshot, digits: int = 4, limit: int = _MAX_COLUMNS) -> Table:
    """One row per run or group, with so many of the config values that differ, and of the metrics.
    The first metric has its best value beside its last."""
    runs, is_grouped = snapshot.runs, snapshot.group_by is not None
    differing = [] if is_grouped else groups.differing([run.config for run in runs])
    more = len(differing[limit:] + snapshot.metrics[limit:]) + snapshot.left_out
    differing, metrics = differing[:limit], snapshot.metrics[:limit]

    def cell(values: list[float]) -> str:
        spread = f" ± {number(float(np.std(values, ddof=1)), 2)}" if len(values) > 1 else ""
        return number(float(np.mean(values)), digits) + spread if values else ""

    rows = []
    for name, own in grouped(snapshot).items():
        sound = [run for run in own if not (is_grouped and run.diverged)]
        counts = Counter(run.status for run in own)
        status = ", ".join(f"{n} {k}" for k, n in counts.items()) if is_grouped else own[0].status
        if (kinds := len({run.kind for run in own} - {""})) > 1:
            status += f"; mixes {kinds} recipes"
        row = [name, status, *(own[0].config.get(key, "") for key in differing)]
        steps = sorted(run.step for run in sound or own)
        row.append("–".join(f"{step:,}" for step in sorted({steps[0], steps[-1]})))
        row += [cell(best_values(sound, metric)) for metric in metrics[:1]]
        series = [one for run in sound for one in run.series]
        row += [cell([x.last for x in series if x.chart == metric.title]) for metric in metrics]
        rows.append(row)
    head = ["group" if is_grouped else "run", "status", *differing, "step"]
    head += [f"best {one.title}" for one in metrics[:1]] + [one.title for one in metrics]
    notes = ["mean ± standard deviation, without the runs that have diverged"] * is_grouped
    if is_grouped and (abandoned := sum(run.abandoned for run in runs)):
        notes.append(f"{abandoned:,} abandoned, and in no group")
    notes += [f"{more:,} more columns are in runs.table()"] * bool(more)
    return Table(head, rows, 2 + len(differing), "; ".join(notes))


def _cell(column: ReplicaColumn, replica: int) -> str:
    value = float(column.values[-1, replica]) if replica < column.values.shape[1] else math.nan
    marks = [MARKS[stray.reason] for stray in column.strays if stray.replica == replica]
    return f"{marks[0]} {number(value)}" if marks else "–" if math.isnan(value) else number(value)
