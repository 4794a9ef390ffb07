"""Which rows are to blame for a step. Each suspicion is tested, by making the step without them.

A row's loss alone can mislead: the user's function may have moved the rows about, and under
BatchNorm an outlier raises every loss but its own.
"""

import functools
from typing import NamedTuple

import numpy as np

from nbtrain.explain.examples import Examples, Outlier
from nbtrain.explain.origin import Finding
from nbtrain.explain.probing import Prober, Readings
from nbtrain.replay.replayer import Attempt


class Blame(NamedTuple):
    """The guilty rows, by their places in the batch. If `searched`, no value pointed to them."""

    rows: np.ndarray
    outlier: Outlier | None = None
    searched: bool = False


class Blamer:
    def __init__(self, attempt: Attempt, prober: Prober, readings: Readings) -> None:
        self._attempt, self._prober, self._as_it_was = attempt, prober, readings
        self._all = np.arange(attempt.rows.total)

    def find(self, examples: Examples, finding: Finding | None, usual: float | None) -> Blame:
        """The guilty rows. `usual` is the earlier steps' loss, if this one's is far above it."""
        if finding is not None and finding.origin.column:
            return Blame(finding.rows)
        if not self._attempt.has_data:  # no row can be replaced, so the losses alone must tell
            failed = np.flatnonzero(~np.isfinite(examples.losses))
            rows = examples.dominant() if self._attempt.is_finite else failed
            return Blame(rows if len(rows) <= len(self._all) // 2 else rows[:0])
        if len(self._all) > 1:
            if (confirmed := self._confirmed(examples, finding)) is not None:
                return confirmed
            if not self._attempt.is_finite or usual is not None:
                rows = self._search(usual)
                return Blame(rows, searched=bool(len(rows)))
        return Blame(self._all[:0])

    def _confirmed(self, examples: Examples, finding: Finding | None) -> Blame | None:
        own, outliers = self._as_it_was, examples.outliers()
        if not self._attempt.is_finite:
            suspects = [finding.rows] if finding else []
            for rows in (*suspects, *(one.rows for one in outliers), examples.dominant()):
                if 0 < len(rows) <= len(self._all) // 2 and self._is_guilty(rows):
                    return Blame(rows)
            return None
        for outlier in outliers:
            other = self._without(outlier.rows, column=outlier.column)
            if other.loss < own.loss - abs(own.loss) / 4 or other.size < own.size / 2:
                return Blame(outlier.rows, outlier)
        rows = examples.dominant()
        share = examples.share(rows) or 0
        if len(rows) and self._without(rows).loss < own.loss * (1 - share / 3):
            return Blame(rows)
        return None

    def _is_guilty(self, rows: np.ndarray) -> bool:
        """Whether the step is finite without these rows. Further bad rows may hide behind them, and
        then a batch of these alone must fail."""
        if self._without(rows).is_finite:
            return True
        alone = functools.partial(self._without, self._all)
        others = np.setdiff1d(self._all, rows)
        return not alone(rows).is_finite and any(alone(others[[i]]).is_finite for i in (0, -1))

    def _search(self, usual: float | None) -> np.ndarray:
        """The one guilty row, found by halving for as long as a half holds all the trouble."""

        def is_cured(half: np.ndarray) -> bool:
            cleared = np.setdiff1d(self._all, suspects)
            other = self._without(half, cleared if len(cleared) else None)
            if usual is None or not self._attempt.is_finite:
                return other.is_finite
            return other.loss - usual < (self._as_it_was.loss - usual) / 4

        suspects = self._all
        while len(suspects) > 1:
            if (half := next(filter(is_cured, np.array_split(suspects, 2)), None)) is None:
                break
            suspects = half
        return suspects if len(suspects) == 1 else suspects[:0]

    def _without(
        self, rows: np.ndarray, donors: np.ndarray | None = None, column: str | None = None
    ) -> Readings:
        """The step's readings, with other rows of the batch in the place of these."""
        sources = self._all.copy()
        donors = np.setdiff1d(self._all, rows) if donors is None else donors
        sources[rows] = np.resize(donors, len(rows))
        return self._prober.read(self._attempt, sources, column)
