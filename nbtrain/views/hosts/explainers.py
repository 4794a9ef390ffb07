"""The runs of this process whose steps a dashboard can have explained."""

import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from nbtrain.tracking.format.explanations import Summary

Explain = Callable[[int], Summary]
_offers: dict[str, weakref.WeakMethod[Explain]] = {}  # by run ids


def offer(run_id: str, method: Explain) -> None:
    """The method answers for this run, for as long as its object lives."""
    _offers[run_id] = weakref.WeakMethod(method)


class Answer(dict[str, Any]):
    """A `summary` or an `error`, or neither if the run is not of this process."""

    def _repr_json_(self) -> dict[str, Any]:
        return dict(self)


def answer(run_id: str, step: int) -> Answer:
    """labextension/src/plugin/kernels.ts calls this by its name."""
    if run_id not in _offers or (explain := _offers[run_id]()) is None:
        return Answer()
    try:
        return Answer(summary=asdict(explain(step)))
    except Exception as error:  # also of the user's functions and data
        return Answer(error=str(error)[:500] or type(error).__name__)
