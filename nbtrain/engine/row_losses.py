"""Each row's loss over its visits, as `watch="examples"` keeps it: in room for the rows alone."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_POINTS, _FEWEST_POINTS, _CURVE_VALUES = 16, 4, 2**24  # of a row's curve, and of all rows'
_LEAST_WAITING = 2**16


class Visits(NamedTuple):
    """The rows of the steps `first` to `last`. Those lie in one pass, so no row comes twice."""

    first: int
    last: int
    rows: np.ndarray
    losses: np.ndarray


class Totals(NamedTuple):
    """By row. `curve[i]` is the loss at visit `i * stride`, counted from 0."""

    total: np.ndarray
    visits: np.ndarray
    last: np.ndarray
    curve: np.ndarray
    stride: int = 1

    @classmethod
    def empty(cls, rows: int) -> Totals:
        points = 2 * (max(_FEWEST_POINTS, min(_POINTS, _CURVE_VALUES // rows)) // 2)
        curve = np.full((points, rows), np.nan, np.float32)
        return cls(np.zeros(rows), np.zeros(rows, np.int32), curve[0].copy(), curve)

    @np.errstate(all="ignore")
    def after(self, later: tuple[Visits, ...]) -> Totals:
        total, visits, last, curve = (array.copy() for array in self[:4])
        stride, half = self.stride, len(curve) // 2
        for *_, rows, losses in later:
            before = visits[rows]
            if before.max(initial=0) >= len(curve) * stride:
                curve[:half], stride = curve[::2].copy(), 2 * stride
                curve[half:] = np.nan
            due = before % stride == 0
            curve[before[due] // stride, rows[due]] = losses[due]
            total[rows] += losses
            visits[rows], last[rows] = before + 1, losses
        return Totals(total, visits, last, curve, stride)


@dataclass(frozen=True, eq=False)
class RowLosses:
    """The visits of so many `steps`, from `first` to `last`, to the `Arrays` of digest `data`.

    It is a value, like the state that holds it. New visits wait until there are as many as rows,
    so that the copy of the totals costs no more than they do.
    """

    data: str
    earlier: Totals
    first: int = 0
    last: int = 0
    steps: int = 0
    waiting: tuple[Visits, ...] = ()
    waiting_rows: int = 0

    @functools.cached_property
    def totals(self) -> Totals:
        return self.earlier.after(self.waiting) if self.waiting else self.earlier

    def after(self, later: list[Visits]) -> RowLosses:
        if not later:
            return self
        own = self
        if "totals" in vars(self) or self.waiting_rows > max(
            _LEAST_WAITING, len(self.earlier.last)
        ):
            own = replace(self, earlier=self.totals, waiting=(), waiting_rows=0)
        return replace(
            own,
            first=self.first or later[0].first,
            last=later[-1].last,
            steps=self.steps + sum(one.last - one.first + 1 for one in later),
            waiting=(*own.waiting, *later),
            waiting_rows=own.waiting_rows + sum(len(one.rows) for one in later),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """As it is stored. docs/reference/run-format.md specifies the names."""
        by_row = self.totals._asdict()
        span = np.array([self.first, self.last, self.steps, by_row.pop("stride")], np.int64)
        return by_row | {"span": span, "data": np.frombuffer(self.data.encode(), np.uint8)}

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> RowLosses:
        first, last, steps, stride = arrays["span"].tolist()
        totals = Totals(arrays["total"], arrays["visits"], arrays["last"], arrays["curve"], stride)
        return cls(arrays["data"].tobytes().decode(), totals, first, last, steps)
