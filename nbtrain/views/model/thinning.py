"""Series of any length in bounded memory. Each bucket keeps its extremes, so no spike is lost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


def _width(first: int, last: int, limit: int) -> int:
    """A power of two, so that buckets only ever merge whole."""
    return 1 << ((last - first) // max(1, limit - 1)).bit_length()


def _starts(steps: np.ndarray, width: int) -> np.ndarray:
    """Of ascending steps, the first in each bucket."""
    if len(steps) and (count := steps[-1] // width - steps[0] // width + 1) < len(steps) // 8:
        found = np.searchsorted(steps, (steps[0] // width + np.arange(count)) * width)
        return union([found])
    ids = steps >> (width.bit_length() - 1)
    return np.flatnonzero(_is_new(ids))


def _is_new(ascending: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], ascending[1:] != ascending[:-1]])[: len(ascending)]


def union(steps: Iterable[Any]) -> np.ndarray:
    """Ascending. np.unique hashes, which takes ten times as long."""
    joined = np.sort(np.concatenate([np.zeros(0, np.int64), *steps]))
    return joined[_is_new(joined)]


def evenly(count: int, limit: int) -> np.ndarray:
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
        return cls(steps, low, steps, high, low, np.broadcast_to(1.0, len(steps)))

    def by_width(self, width: int) -> Buckets:
        return self.merged(_starts(self.low_step, width))

    def merged(self, starts: np.ndarray) -> Buckets:
        if len(starts) == len(self.low):
            return self
        sizes = np.diff(starts, append=len(self.low))

        is_even = len(sizes) > 2 and (sizes[1:-1] == sizes[1]).all()

        def extreme(pick: Any, steps: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
            if is_even:  # as nearly always, and several times as fast
                find = np.argmin if pick is np.minimum else np.argmax
                head, body, tail = np.split(values, starts[[1, -1]])
                found = starts + np.r_[find(head), find(body.reshape(-1, sizes[1]), 1), find(tail)]
                return [steps[found], values[found]]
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
        starts = evenly(len(self.buckets.low), min(limit, self._limit // 2 - 1))
        return self.buckets.merged(starts), self._marks_by(self._width_for(limit))

    def extremes(self, limit: int) -> np.ndarray:
        """The steps of those buckets' extremes and marks, and the first and the last."""
        buckets, marks = self.thinned(limit)
        ends = [self.first, self.last]
        return union([buckets.low_step, buckets.high_step, marks[:, 0], ends])

    def spikes(self, count: int) -> np.ndarray:
        """The steps that stand out most from the buckets beside them: so many upwards, so many
        downwards, and the first that are not finite."""
        found, buckets = [self.marks[:count, 0]], self.buckets
        for steps, values in (buckets.high_step, buckets.high), (buckets.low_step, -buckets.low):
            if len(values):
                padded = np.concatenate([values[:1], values, values[-1:]]).clip(-1e300, 1e300)
                rise = padded[1:-1] - np.maximum(padded[:-2], padded[2:])
                found.append(steps[np.argsort(-rise)[:count]])
        return np.concatenate(found)

    def _marks_by(self, width: int) -> np.ndarray:
        if not len(self.marks) or width == 1:
            return self.marks
        _, firsts = np.unique(self.marks[:, 0] // width * 3 + self.marks[:, 1], return_index=True)
        return self.marks[np.sort(firsts)]

    def _width_for(self, limit: int) -> int:
        return 1 if self.count <= limit else _width(self.first, self.last, limit)
