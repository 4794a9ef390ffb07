"""What "best" means."""

import math
from typing import NamedTuple

from nbtrain import events
from nbtrain._checks import suggest


class Goal(NamedTuple):
    """An evaluation metric that should go down, or up."""

    key: str
    mode: str
    owner: str

    def check(self, sets: dict[str, list[str]], summarized: bool) -> None:
        if not sets:
            raise ValueError(f"{self.owner} watches {self.key!r}, and needs eval_data for that.")
        known = [f"{name}/{key}" for name, keys in sets.items() for key in keys]
        may_come = summarized and self.key.startswith(tuple(f"{n}/" for n in sets))
        if self.key not in known and not may_come:
            raise self._unknown(known)

    def value(self, event: events.Evaluation) -> float | None:
        """The metric's value in an evaluation, or None if that is of another set."""
        values = {f"{event.name}/{key}": value for key, value in event.metrics.items()}
        if self.key.rpartition("/")[0] == event.name and self.key not in values:
            raise self._unknown(list(values))
        return values.get(self.key)

    def improves(self, value: float, best: float | None) -> bool:
        if best is None:
            return not math.isnan(value)
        return value < best if self.mode == "min" else value > best

    def _unknown(self, known: list[str]) -> ValueError:
        return ValueError(
            f"{self.owner} watches {self.key!r}, which no evaluation gives. "
            + suggest(self.key, known)
        )
