"""The recorded rows that a view holds: all of them while they fit, and then a choice."""

from dataclasses import dataclass

import numpy as np

from nbtrain.tracking.format import records
from nbtrain.tracking.format.records import Record

RECENT_ROWS = 64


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
        """Those of the steps that are held."""
        return self.all.where(self._indices(steps))

    def keep(self, steps: np.ndarray, after: int) -> None:
        """These ascending steps, all after a step, and the most recent ones."""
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


@dataclass(frozen=True)
class Stray:
    """A replica that stands out, and why: "high", "low" or "not finite"."""

    replica: int
    reason: str


def strays(rows: np.ndarray, overall: float, *, is_training: bool) -> list[Stray]:
    """A replica strays if its recent mean is far from the others', beyond noise and chance. In an
    evaluation it gets the same rows each time, so there a difference means nothing."""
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
