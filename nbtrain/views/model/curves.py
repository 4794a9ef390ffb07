"""A run's curves and replica rows within a budget of bytes. Each point is a recorded one."""

from typing import NamedTuple

import numpy as np

from nbtrain.tracking.format import records
from nbtrain.views.model.downsampled import LEADING_KEYS, DownsampledRun
from nbtrain.views.model.snapshot import Band, Points, ReplicaColumn, Series, Stray
from nbtrain.views.model.thinning import RECENT_ROWS, KeptRows, evenly

_LEAST_SERIES_BYTES = 900
_MAX_COLUMNS = 24
_BUCKET_BYTES = 14  # of a thinned curve's means and band
_LEAST_BUCKETS = 48  # below that, the replicas' rows are thinned further than the curves
_SPLITS = ("train", "eval", "val", "valid", "validation", "test")


class Curves(NamedTuple):
    series: list[Series]
    replicas: list[ReplicaColumn]
    nbytes: int


def within(run: DownsampledRun, keys: list[str], budget: int) -> Curves:
    """The curves of as many keys as fit. Short ones stay whole, and the long share the rest."""
    keys = keys[: max(1, budget // _LEAST_SERIES_BYTES)]
    values = {key: run.rows[records.SCALAR, key] for key in keys}
    replicas = {key: run.rows[records.REPLICAS, key] for key in keys if key in run.bands}
    replicas = _first_that_fit(replicas, budget // 3)
    own = {key: _row_bytes(rows) for key, rows in values.items()}
    cost = {key: own[key] + (_row_bytes(replicas[key]) if key in replicas else 0) for key in keys}

    long, left = list[str](), budget
    for i, key in enumerate(sorted(keys, key=lambda key: values[key].count * cost[key])):
        size = values[key].count * cost[key]
        if size <= left // (len(keys) - i) and values[key].is_whole and not long:
            left -= size
        else:
            long.append(key)
    long = [key for key in keys if key in long]

    buckets, row_limit = _buckets(long, cost, left), None
    if buckets < _LEAST_BUCKETS and replicas.keys() & long:
        buckets = _buckets(long, own, left // 2)
        row_limit = max(2, left // 2 // sum(cost[key] - own[key] for key in long))
    wanted = run.wanted_steps(long, buckets) if long else {}
    first = run.landmarks(row_limit // 2) if row_limit else None

    charts, series, columns = _charts(list(run.lines)), [], []
    for key in keys:
        series.append(_series(run, key, charts[key], wanted.get(key), buckets, key in replicas))
        if key in replicas:
            steps = series[-1].steps
            if key in wanted and row_limit and first is not None:
                steps = np.union1d(first, steps[evenly(len(steps), row_limit // 2)])
            columns.append(_column(series[-1], values[key], replicas[key], steps))
    return Curves(series, columns, budget if long else budget - left)


def _first_that_fit(replicas: dict[str, KeptRows], budget: int) -> dict[str, KeptRows]:
    sizes = np.cumsum([3 * _row_bytes(rows) for rows in replicas.values()])
    count = np.clip(np.searchsorted(sizes, budget), 1, _MAX_COLUMNS)
    return dict(list(replicas.items())[:count])


def _row_bytes(rows: KeptRows) -> int:
    """The bytes of one step's values, and about those of the step itself."""
    return max(4, rows.all.values[:1].nbytes) + 2


def _buckets(long: list[str], cost: dict[str, int], budget: int) -> int:
    """How many buckets fit. Each gives two points, in each of the keys that share their steps."""
    sharing = min(len(long), LEADING_KEYS)
    points = (2 * (sharing if i < sharing else 1) + 0.5 for i in range(len(long)))
    each = sum(n * cost[key] + _BUCKET_BYTES for key, n in zip(long, points, strict=True))
    return max(8, int(budget / max(1, each)))


def _series(
    run: DownsampledRun,
    key: str,
    chart: tuple[str, str],
    wanted: np.ndarray | None,
    limit: int,
    has_column: bool,
) -> Series:
    line, rows = run.lines[key], run.rows[records.SCALAR, key]
    kept = rows.all if wanted is None else rows.at(wanted)
    means = Points(*line.thinned(limit)[0].means()) if len(kept.steps) < line.count else None
    band = None
    several = key in run.bands and run.rows[records.REPLICAS, key].all.values.shape[1] > 1
    if several and not (has_column and wanted is None):  # else the page takes it from the rows
        spread = run.bands[key].thinned(max(8, limit // 2))[0]
        band = Band(spread.high_step, spread.low, spread.high)
    values = records.as_floats(kept.values)
    return Series(key, *chart, line.last_value, kept.steps, values, means, band)


def _column(series: Series, values: KeptRows, rows: KeptRows, steps: np.ndarray) -> ReplicaColumn:
    kept = rows.at(np.union1d(steps, rows.all.steps[-1:]))
    known, overall = values.at(kept.steps), np.full(len(kept.steps), np.nan)
    overall[np.searchsorted(kept.steps, known.steps)] = records.as_floats(known.values)
    found = _strays(rows.all.values, overall[-1], is_training=series.label == "train")
    return ReplicaColumn(series.key, series.label, kept.steps, kept.values, overall, found)


def _strays(rows: np.ndarray, overall: float, *, is_training: bool) -> list[Stray]:
    """The replicas whose recent mean is far from the others', beyond noise and chance. In an
    evaluation a replica gets the same rows each time, so there a difference means nothing."""
    rows = rows[-RECENT_ROWS:].astype(float)
    # A NaN is a replica without rows, unless it has reached the global value.
    broken = np.isinf(rows[-1]) | (np.isnan(rows[-1]) & np.isnan(overall))
    found = [Stray(int(r), "not finite") for r in np.flatnonzero(broken)]
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) < 8 or rows.shape[1] < 3 or not is_training:
        return found
    offsets = rows - np.median(rows, axis=1, keepdims=True)
    means = offsets.mean(axis=0)
    away = means - np.median(means)
    noise = offsets.std(axis=0) / np.sqrt(len(rows))
    usual = 1.5 * np.median(np.abs(away))
    size = np.abs(np.median(rows.mean(axis=0)))
    far = np.abs(away) > np.maximum(6 * np.maximum(noise, usual), 0.1 * size)
    return found + [Stray(int(r), "high" if away[r] > 0 else "low") for r in np.flatnonzero(far)]


def _charts(keys: list[str]) -> dict[str, tuple[str, str]]:
    """Each key's chart and its label there: `eval/loss` goes with `loss`."""
    parts = {key: key.partition("/") for key in keys}
    known = set(keys) | {tail for head, _, tail in parts.values() if head in _SPLITS}
    known -= {key for key in keys if f"train/{key}" in known}  # or two lines would have one label
    return {
        key: (tail, head) if tail and tail in known else (key, "train")
        for key, (head, _, tail) in parts.items()
    }
