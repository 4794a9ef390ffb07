"""A fit's `max_time`, and how early the fit must stop for its last save and upload."""

import datetime
import math
import numbers
import re
import time

import numpy as np

from nbtrain.engine.execute.clock import Clock

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)(?![a-z])\s*"
_MARGIN, _MOST_MARGIN = 0.01, 60.0  # of the whole time, and in seconds


def seconds_of(given: object) -> float | None:
    seconds = given / np.timedelta64(1, "s") if isinstance(given, np.timedelta64) else given
    if isinstance(given, datetime.timedelta):
        seconds = given.total_seconds()
    elif isinstance(given, str) and re.fullmatch(f"({_PART})+", text := given.strip().lower()):
        seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))
    if seconds is None:
        return None
    if given is True or not (isinstance(seconds, numbers.Real) and 0 < float(seconds) < math.inf):
        raise ValueError(
            'max_time must be a number of seconds above 0, a timedelta, or a text such as "8h30m", '
            f"not {given!r:.60}."
        )
    return float(seconds)


class Deadline:
    """The end of a fit's time. The fit tries its ending out early, by a save and its upload.

    `endings` is how many times as long the real ending may take, as earlier saves can be under way.
    """

    def __init__(self, seconds: float, began: float, endings: int) -> None:
        self._end, self._endings = began + seconds - min(_MARGIN * seconds, _MOST_MARGIN), endings
        self._ending: float | None = None
        self._longest, self._last = 0.0, math.inf  # between two looks, as for an evaluation

    @property
    def is_untried(self) -> bool:
        return self._ending is None

    def note_ending(self, seconds: float) -> None:
        self._ending, self._last = seconds, math.inf

    def look(self, clock: Clock) -> None:
        """Call it between chunks."""
        self._longest, self._last = max(self._longest, clock() - self._last), clock()

    def seconds_left(self) -> float:
        """For training. One chunk may be in flight, and the next one as long as any has been."""
        reserve = self._endings * (self._ending or 0) + 2 * self._longest
        return self._end - reserve - time.monotonic()
