"""The ways to hold a series of any length in bounded memory, each for its own purpose.

- `Line` keeps the extremes of each bucket of steps, so that no spike is lost.
- `KeptRows` holds the recorded values, at the steps that the lines have chosen.
- `SharedSample` keeps the same steps in every run, so that a mean over runs is exact.
- `EveryNth` keeps evenly spaced items that have no order of size, such as images and changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nbtrain.tracking.format import records
from nbtrain.tracking.format.records import Record

RECENT_ROWS = 64
Item = TypeVar("Item")


def bucket_width(first: int, last: int, limit: int) -> int:
    """The steps in a bucket: a power of two, so that buckets only ever merge whole."""
    return 1 << ((last - first) // max(1, limit - 1)).bit_length()


def _starts(steps: np.ndarray, width: int) -> np.ndarray:
    """The index at which each bucket begins, among ascending steps."""
    if len(steps) and (count := steps[-1] // width - steps[0] // width + 1) < len(steps) // 8:
        found = np.searchsorted(steps, (steps[0] // width + np.arange(count)) * width)
        return union([found])
    ids = steps >> (width.bit_length() - 1)
    return np.flatnonzero(_is_new(ids))


def _is_new(ascending: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], ascending[1:] != ascending[:-1]])[: len(ascending)]


def union(steps: Iterable[Any]) -> np.ndarray:
    """All the steps, ascending and each once. np.unique hashes, which takes ten times as long."""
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

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Each bucket's mean, at a step between those of its extremes."""
        middles = (self.low_step + self.high_step) // 2
        return middles, (self.total / self.size).clip(self.low, self.high)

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
        """Add values at later steps than all before. For a plain series `low` is `high`."""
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
        """At most `limit` buckets, and their marks. Every long series gives the same number, so a
        frame's size stays the same."""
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
        return 1 if self.count <= limit else bucket_width(self.first, self.last, limit)


class KeptRows:
    """One key's values, or its replicas', each exactly as it was recorded."""

    def __init__(self) -> None:
        self.count = self.nbytes = 0  # of all that were added; and of those that are held
        self._parts: list[Record] = []

    def add(self, record: Record) -> None:
        self._parts.append(record)
        self.count += len(record.steps)
        self.nbytes += record.steps.nbytes + record.values.nbytes

    @property
    def first(self) -> int:
        return int(self._parts[0].steps[0])

    @property
    def all(self) -> Record:
        if len(self._parts) > 1:
            self._parts = [records.join(self._parts)]
        return self._parts[0]

    @property
    def is_whole(self) -> bool:
        return len(self.all.steps) == self.count

    def at(self, steps: np.ndarray) -> Record:
        """The rows at those of the steps that are held."""
        return self.all.where(self._indices(steps))

    def keep(self, steps: np.ndarray, after: int) -> None:
        """Keep only these ascending steps, all steps after `after`, and the most recent ones."""
        held = self.all
        count = len(held.steps)
        tail = min(int(np.searchsorted(held.steps, after, "right")), max(0, count - RECENT_ROWS))
        chosen = np.concatenate([(own := self._indices(steps))[own < tail], np.arange(tail, count)])
        self._parts = [held := held.where(chosen)]
        self.nbytes = held.steps.nbytes + held.values.nbytes

    def _indices(self, steps: np.ndarray) -> np.ndarray:
        own = self.all.steps
        found = np.searchsorted(own, steps).clip(max=len(own) - 1)
        return found[own[found] == steps]


class SharedSample:
    """A series at the steps whose draw lies under `share`. The draw depends on the step alone."""

    def __init__(self, limit: int) -> None:
        self.share, self._limit = 1.0, limit
        self._steps, self._values = np.zeros(0, np.int64), np.zeros(0)

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        self._steps = np.concatenate([self._steps, steps])
        self._values = np.concatenate([self._values, values])
        self._steps, self._values = self.at(self.share)
        while len(self._steps) > self._limit:
            self.share /= 2
            self._steps, self._values = self.at(self.share)

    def at(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The steps and values of a sample with this share, which is at most its own."""
        kept = _draw(self._steps) < share if share < 1 else slice(None)
        return self._steps[kept], self._values[kept]


def _draw(steps: np.ndarray) -> np.ndarray:
    """A draw from 0 to 1 for each step, in no pattern that evaluations could meet."""
    mixed = steps.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.where(steps <= 1, 0, (mixed >> np.uint64(40)) / 2**24)  # the first steps always stay


class EveryNth(Generic[Item]):
    """Every n-th item from the first on, and the newest. n doubles as the items come."""

    def __init__(self) -> None:
        self.count = 0  # of all that were added
        self._kept: dict[int, Item] = {}  # by their ordinals

    def __iter__(self) -> Iterator[Item]:
        return iter(self._kept.values())

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, count: int, make: Callable[[int], Item], limit: int) -> None:
        """Add `make(i) for i in range(count)`. Only the items that stay are made."""
        first, self.count = self.count, self.count + count
        stride = 1 << ((self.count - 1) // limit).bit_length()
        new = {*range(first + -first % stride, self.count, stride), self.count - 1}
        old = {number: item for number, item in self._kept.items() if number % stride == 0}
        self._kept = old | {number: make(number - first) for number in sorted(new)}
