"""Several runs' curves within one budget of bytes, and their names and charts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from nbtrain._metric_names import lower_is_better
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.views.model.downsampled import DownsampledRun
from nbtrain.views.model.snapshot import Metric, Points, Series

_SERIES_BYTES, _POINT_BYTES = 150, 6
_LEAST_POINTS = 24
_MAX_METRICS = 24
_FILLERS = ("train", "training", "epoch", "step", "batch")
_EVALUATIONS = ("eval", "val", "valid", "validation")


def metrics(runs: Sequence[DownsampledRun]) -> list[Metric]:
    """The runs' metrics, the likeliest result first: one that most runs have, that is known to be
    better high or low, and that comes from an evaluation. Keys such as `loss` and `train_loss` are
    one metric, unless some run has both."""
    keys = list(dict.fromkeys(key for run in runs for key in run.lines))
    meanings = {key: _meaning(key) for key in keys}
    uses = (Counter(map(meanings.__getitem__, run.lines)) for run in runs)
    doubtful = {meaning for own in uses for meaning, count in own.items() if count > 1}
    joined: dict[object, list[str]] = {}
    for key, meaning in meanings.items():
        joined.setdefault(key if meaning in doubtful else meaning, []).append(key)
    found = [Metric(" · ".join(own), own, _is_lower_better(own, runs)) for own in joined.values()]
    having = {x.title: sum(any(k in run.lines for k in x.keys) for run in runs) for x in found}
    most = max(having.values(), default=0)

    def rank(metric: Metric) -> tuple[bool, ...]:
        key = metric.keys[0]
        is_evaluated = bool({"eval", "test"} & set(meanings[key]))
        return 2 * having[metric.title] <= most, lower_is_better(key) is None, not is_evaluated

    return sorted(found, key=rank)


def with_epochs_apart(curves: list[list[Series]], are_foreign: list[bool]) -> list[list[Series]]:
    """Keras counts epochs under keys such as `epoch_loss`. Beside steps they would be a dot."""

    def counts_epochs(series: Series, is_foreign: bool) -> bool:
        return is_foreign and series.key.rpartition("/")[2].startswith("epoch_")

    pairs = list(zip(curves, are_foreign, strict=True))
    if all(counts_epochs(x, flag) or "_vs_iterations" in x.key for own, flag in pairs for x in own):
        return curves
    return [[replace(x, by_epoch=counts_epochs(x, flag)) for x in own] for own, flag in pairs]


def curves(
    runs: Sequence[DownsampledRun], wanted: list[Metric], budget: int
) -> tuple[list[list[Series]], int]:
    """Each run's curves, and for how many of the metrics there is room. No run goes without."""
    least = len(runs) * (_SERIES_BYTES + _LEAST_POINTS * _POINT_BYTES)
    shown = wanted[: int(np.clip(budget // max(1, least), 1, _MAX_METRICS))]
    found: list[list[Series]] = [[] for _ in runs]
    own = {
        one.title: [(i, k) for i, run in enumerate(runs) for k in one.keys if k in run.lines]
        for one in shown
    }
    longest = {title: max(runs[i].lines[k].count for i, k in pairs) for title, pairs in own.items()}
    for done, title in enumerate(sorted(own, key=longest.__getitem__)):  # short ones leave room
        each = budget // (len(own) - done) // len(own[title]) - _SERIES_BYTES
        points = max(_LEAST_POINTS, each // _POINT_BYTES)
        share = min(runs[i].samples[key].share for i, key in own[title])
        share = share if longest[title] <= points else min(share, points / 3 / longest[title])
        for i, key in own[title]:
            found[i].append(_series(runs[i], key, title, share, points))
        budget -= len(own[title]) * (_SERIES_BYTES + _POINT_BYTES * min(points, longest[title]))
    return found, len(shown)


def extremes(
    run: DownsampledRun, manifest: Manifest, shown: list[Metric]
) -> dict[str, list[float]]:
    """For each metric its lowest value with its step, and then its highest. For a fork these are
    among its own steps."""
    found = {}
    for title, key in ((one.title, key) for one in shown for key in one.keys if key in run.lines):
        buckets, parent = run.lines[key].buckets, manifest.parent
        if len(buckets.low) and (parent is None or key in manifest.summary):
            first = min(parent["step"] + 1, run.lines[key].last) if parent else 0
            low = np.where(buckets.low_step >= first, buckets.low, np.inf).argmin()
            high = np.where(buckets.high_step >= first, buckets.high, -np.inf).argmax()
            lowest = buckets.low[low], buckets.low_step[low]
            highest = buckets.high[high], buckets.high_step[high]
            found[title] = list(map(float, lowest + highest))
    return found


@np.errstate(all="ignore")
def mean(members: list[Series]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Steps, means and standard deviations, each over the members that have that step.
    labextension/src/comparison/groups.ts does the same."""
    if len(members) == 1:
        return members[0].steps, members[0].values, None
    own = [series.sample or series for series in members]
    steps, values = (
        np.concatenate([getattr(x, name) for x in own]) for name in ("steps", "values")
    )
    steps, places, counts = np.unique(
        steps[known := ~np.isnan(values)], return_inverse=True, return_counts=True
    )
    means = np.bincount(places, values[known], len(steps)) / counts
    squares = np.bincount(places, (values[known] - means[places]) ** 2, len(steps))
    return steps, means, np.sqrt(squares / (counts - 1))


def distinct(names: list[str], locations: list[str]) -> list[str]:
    """The names, each namesake with as many of the folders above it as tell it apart."""
    found, parts = list(names), [PurePath(one).parent.parts for one in locations]
    for depth in range(1, 1 + max(map(len, parts), default=0)):
        uses = Counter(dict(zip(locations, found, strict=True)).values())
        for i in (i for i, name in enumerate(found) if uses[name] > 1):
            found[i] = "/".join([*parts[i][-depth:], names[i]])
    return found


def _series(run: DownsampledRun, key: str, title: str, share: float, points: int) -> Series:
    line, sample = run.lines[key], Points(*run.samples[key].at(share))
    if share == 1:
        return Series(key, title, "", line.last_value, sample.steps, sample.values)
    buckets, marks = line.thinned(max(4, points // 6))
    steps = np.concatenate([buckets.low_step, buckets.high_step, marks[:, 0], [line.last]])
    broken = np.array([-np.inf, np.nan, np.inf])[marks[:, 1] + 1]
    values = np.concatenate([buckets.low, buckets.high, broken, [line.last_value]])
    steps, firsts = np.unique(steps, return_index=True)
    middles, means = buckets.means()
    smooth = Points(middles, means.astype(np.float32)) if len(steps) < line.count else None
    return Series(key, title, "", line.last_value, steps, values[firsts], smooth, sample=sample)


def _meaning(key: str) -> tuple[str, ...]:
    words = ["eval" if x in _EVALUATIONS else x for x in re.split(r"[/_ .-]+", key.lower())]
    kept = sorted({"acc": "accuracy"}.get(word, word) for word in words if word not in _FILLERS)
    return tuple(kept or words)


def _is_lower_better(keys: list[str], runs: Sequence[DownsampledRun]) -> bool:
    """Whether lower is better, by the metric's name or else by where most runs have taken it."""
    if (known := lower_is_better(keys[0])) is not None:
        return known
    lines = [run.lines[key] for run in runs for key in keys if key in run.lines]
    fallen = [line.last_value < line.buckets.low[0] for line in lines if len(line.buckets.low)]
    return bool(2 * sum(fallen) > len(fallen))
