"""Series of any length in bounded memory. Each bucket keeps its extremes, so no spike is lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbtrain.tracking import records
from nbtrain.tracking.records import Record

_RECENT_ROWS = 64
_SPIKE_ROWS = 24


def _width(first: int, last: int, limit: int) -> int:
    """A power of two, so that buckets only ever merge whole."""
    return 1 << ((last - first) // max(1, limit - 1)).bit_length()


def _starts(steps: np.ndarray, width: int) -> np.ndarray:
    ids = steps >> (width.bit_length() - 1)
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]])[: len(ids)])


def _evenly(count: int, limit: int) -> np.ndarray:
    return np.arange(min(count, limit)) * count // max(1, min(count, limit))


class Buckets(NamedTuple):
    low_step: np.ndarray
    low: np.ndarray
    high_step: np.ndarray
    high: np.ndarray
    total: np.ndarray
    size: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, low: np.ndarray, high: np.ndarray) -> Buckets:
        return cls(steps, low, steps, high, low, np.ones(len(steps)))

    def by_width(self, width: int) -> Buckets:
        return self.merged(_starts(self.low_step, width))

    def merged(self, starts: np.ndarray) -> Buckets:
        if len(starts) == len(self.low):
            return self
        sizes = np.diff(starts, append=len(self.low))

        def extreme(pick: np.ufunc, steps: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
            best = pick.reduceat(values, starts)
            hits = np.flatnonzero(values == np.repeat(best, sizes))
            return [steps[hits[np.searchsorted(hits, starts)]], best]

        with np.errstate(over="ignore", invalid="ignore"):
            sums = [np.add.reduceat(column, starts) for column in (self.total, self.size)]
        lows = extreme(np.minimum, self.low_step, self.low)
        return Buckets(*lows, *extreme(np.maximum, self.high_step, self.high), *sums)


class Line:
    """Finite values in buckets, and one mark for each kind of non-finite value in a bucket."""

    def __init__(self, limit: int) -> None:
        self.buckets = Buckets.of(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
        self.marks = np.zeros((0, 2), np.int64)  # step, and -1, 0 or 1 for -inf, NaN or inf
        self.count = 0
        self.first = self.last = 0
        self.last_value = np.nan
        self._limit = limit

    def add(self, steps: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """Values at later steps than all before. For a plain series `low` is `high`."""
        self.first = self.first if self.count else int(steps[0])
        self.count += len(steps)
        self.last, self.last_value = int(steps[-1]), float(high[-1])
        finite = np.isfinite(low) & np.isfinite(high)
        if not finite.all():
            kinds = np.sign(np.nan_to_num(high[~finite])).astype(np.int64)
            self.marks = np.concatenate([self.marks, np.stack([steps[~finite], kinds], axis=1)])
            steps, low, high = steps[finite], low[finite], high[finite]
        width = self._width_for(self._limit)
        new = Buckets.of(steps, low, high).by_width(width)
        both = Buckets(*map(np.concatenate, zip(self.buckets, new, strict=True)))
        self.buckets, self.marks = both.by_width(width), self._marks_by(width)

    def thinned(self, limit: int) -> tuple[Buckets, np.ndarray]:
        """Every long series gives the same number of buckets, so a frame's size stays the same."""
        if self.count <= min(limit, self._limit):
            return self.buckets, self.marks
        starts = _evenly(len(self.buckets.low), min(limit, self._limit // 2 - 1))
        return self.buckets.merged(starts), self._marks_by(self._width_for(limit))

    def _marks_by(self, width: int) -> np.ndarray:
        if not len(self.marks) or width == 1:
            return self.marks
        _, firsts = np.unique(self.marks[:, 0] // width * 3 + self.marks[:, 1], return_index=True)
        return self.marks[np.sort(firsts)]

    def _width_for(self, limit: int) -> int:
        return 1 if self.count <= limit else _width(self.first, self.last, limit)


@dataclass(frozen=True)
class Stray:
    """A replica that stands out, and why: "high", "low" or "not finite"."""

    replica: int
    reason: str


class ReplicaRows:
    """Whole rows, of the global value and then each replica's: evenly spaced ones, the worst
    spikes, and the latest."""

    def __init__(self, limit: int) -> None:
        self.band = Line(limit)
        self.width = 0
        self._limit = limit // 2
        self._kept: Record | None = None

    def add(self, record: Record, overall: Record | None) -> None:
        columns = np.full((record.values.shape[1] + 1, len(record.steps)), np.nan, np.float32)
        with np.errstate(over="ignore"):
            columns[1:] = record.values.T
            if overall is not None and np.array_equal(overall.steps, record.steps):
                columns[0] = overall.values
            elif overall is not None:
                _, here, there = np.intersect1d(record.steps, overall.steps, True, True)
                columns[0, here] = overall.values[there]
        self.band.add(record.steps, np.fmin.reduce(columns[1:]), np.fmax.reduce(columns[1:]))
        self.width = max(self.width, len(columns) - 1)
        new = self._choose(
            Record(record.kind, record.key, record.steps, columns.T), self._limit, _RECENT_ROWS
        )
        both = new if self._kept is None else records.join([self._kept, new])
        self._kept = self._choose(both, self._limit, _RECENT_ROWS)

    def thinned(self, limit: int) -> Record:
        assert self._kept is not None
        long = self.band.count > self._limit
        return self._choose(self._kept, min(limit, self._limit // 2 - 1) if long else limit, 1)

    def _choose(self, kept: Record, limit: int, recent: int) -> Record:
        if self.band.count <= limit:
            return kept
        # Keys that share their steps keep the same rows, so a table's row has all its columns.
        chosen = np.zeros(len(kept.steps), bool)
        spaced = _starts(kept.steps, _width(self.band.first, self.band.last, self._limit))
        chosen[spaced[_evenly(len(spaced), limit)]] = True
        chosen[-recent:] = True
        if len(highs := self.band.buckets.high):
            rise = highs - np.minimum(
                np.append(highs[1:], highs[-1]), np.append(highs[0], highs[:-1])
            )
            spikes = self.band.buckets.high_step[np.argsort(-rise)[: min(_SPIKE_ROWS, limit // 4)]]
            chosen[np.searchsorted(kept.steps, spikes).clip(max=len(chosen) - 1)] = True
        return kept.where(chosen)

    def strays(self) -> list[Stray]:
        """A replica strays if its recent mean is far from the others', beyond noise and chance."""
        assert self._kept is not None
        overall, rows = (
            self._kept.values[-1, 0],
            self._kept.values[-_RECENT_ROWS:, 1:].astype(float),
        )
        # A NaN is a replica without rows, unless it has reached the global value.
        broken = np.isinf(rows[-1]) | (np.isnan(rows[-1]) & np.isnan(overall))
        found = [Stray(int(r), "not finite") for r in np.flatnonzero(broken)]
        rows = rows[np.isfinite(rows).all(axis=1)]
        if len(rows) < 8 or rows.shape[1] < 3:
            return found
        offsets = rows - np.median(rows, axis=1, keepdims=True)
        means = offsets.mean(axis=0)
        away = means - np.median(means)
        noise = offsets.std(axis=0) / np.sqrt(len(rows))
        usual = 1.5 * np.median(np.abs(away))
        size = np.abs(np.median(rows.mean(axis=0)))
        far = np.abs(away) > np.maximum(6 * np.maximum(noise, usual), 0.1 * size)
        return found + [
            Stray(int(r), "high" if away[r] > 0 else "low") for r in np.flatnonzero(far)
        ]
