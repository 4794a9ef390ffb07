"""A call's time, and what the host spends it on."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

COMPILING, PAUSED, PROFILING = _STILL = "compiling", "paused", "profiling"


class Clock:
    """Seconds, which stand still for a compilation, a pause or the profiler's files."""

    def __init__(self) -> None:
        self.spent: defaultdict[str, float] = defaultdict(float)

    def __call__(self) -> float:
        return time.perf_counter() - sum(self.spent.get(name, 0.0) for name in _STILL)

    @contextlib.contextmanager
    def spending(self, name: str) -> Iterator[None]:
        """Count the time inside under `name`, except what is spent on something else within."""
        began = time.perf_counter() - sum(self.spent.values())
        try:
            yield
        finally:
            own = time.perf_counter() - sum(self.spent.values()) - began
            self.spent[name] += own
