"""Finding the steps at which a metric jumps, in a series that may arrive in pieces."""

import numpy as np

_BLOCK = 32
_LEAST = 8  # values, before any can be called a spike
_SPREADS = 6
_LEAST_RISE = 0.25  # of the usual value
_NEW_JUMP = 10


class SpikeFinder:
    """Finds spikes block by block. Each block is judged by the one before it; the first by itself.

    A spike lies above that block's median by six times the distance from the median to the ninth
    decile. Of a series of such steps only the first is a spike, and any that jumps tenfold again.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._tail = np.zeros(0, np.int64), np.zeros(0)  # from the last whole block on
        self._found = self._tail
        self._is_first = True
        self.left_out = 0

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        steps, values = map(np.concatenate, zip(self._tail, (steps, values), strict=True))
        if (whole := len(steps) - len(steps) % _BLOCK) > _BLOCK:
            found = self._with(steps[:whole], values[:whole])
            self._found = found[0][: self._limit], found[1][: self._limit]
            self.left_out += len(found[0]) - len(self._found[0])
            steps, values, self._is_first = steps[whole - _BLOCK :], values[whole - _BLOCK :], False
        self._tail = steps, values

    def spikes(self) -> tuple[np.ndarray, np.ndarray]:
        """The spikes' steps and values: first those that are not finite, then the largest."""
        return self._with(*self._tail)

    def _with(self, steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chosen = _jumps(values)
        chosen[:_BLOCK] &= self._is_first
        new = steps[chosen], values[chosen]
        steps, values = map(np.concatenate, zip(self._found, new, strict=True))
        order = np.lexsort((steps, -np.where(np.isfinite(values), values, np.inf)))
        return steps[order], values[order]


def usual(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median of the finite values along the last axis, and the level above which one jumps."""
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan), axis=-1)  # NaN goes last
    count = np.isfinite(ordered).sum(-1, keepdims=True)
    median, high = (
        np.take_along_axis(ordered, np.maximum(0, count - 1) * tenths // 10, -1)[..., 0]
        for tenths in (5, 9)
    )
    return median, median + np.maximum(_SPREADS * (high - median), _LEAST_RISE * np.abs(median))


@np.errstate(all="ignore")
def _jumps(values: np.ndarray) -> np.ndarray:
    previous = np.concatenate([np.zeros(1), values])[:-1]
    found = ~np.isfinite(values) & np.isfinite(previous)
    if len(values) < _LEAST:
        return found
    blocks = np.pad(values, (0, -len(values) % _BLOCK), constant_values=np.nan).reshape(-1, _BLOCK)
    judge = np.maximum(0, np.arange(len(values)) // _BLOCK - 1)
    median, level = (x[judge] for x in usual(blocks))
    previous[0] = values[0]  # where a curve begins high, nothing has jumped
    begins = (previous <= level) | (values - median > _NEW_JUMP * (previous - median))
    return found | ((values > level) & begins)
