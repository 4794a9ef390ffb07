"""A sample of a series that is taken at the same steps in every run, so that means are exact."""

import numpy as np


class Sample:
    """It has the steps whose draw lies under `share`. The draw depends on the step alone."""

    def __init__(self, limit: int) -> None:
        self.share, self._limit = 1.0, limit
        self._steps, self._values = np.zeros(0, np.int64), np.zeros(0)

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        self._steps = np.concatenate([self._steps, steps])
        self._values = np.concatenate([self._values, values])
        if self.share < 1 or len(self._steps) > self._limit:
            self._steps, self._values = self.at(self.share)
        while len(self._steps) > self._limit:
            self.share /= 2
            self._steps, self._values = self.at(self.share)

    def at(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """For a share up to its own."""
        kept = _draw(self._steps) < share if share < 1 else slice(None)
        return self._steps[kept], self._values[kept]


def _draw(steps: np.ndarray) -> np.ndarray:
    """From 0 to 1, with no pattern that evaluations could meet. The first steps get 0."""
    mixed = steps.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.where(steps <= 1, 0, (mixed >> np.uint64(40)) / 2**24)
