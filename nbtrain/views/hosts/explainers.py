"""The Trainers of this process, for a dashboard that asks one to explain a step."""

import weakref
from dataclasses import asdict
from typing import Any

trainers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by run ids


class Answer(dict[str, Any]):
    """A `summary` or an `error`, or neither if the run is not of this process."""

    def _repr_json_(self) -> dict[str, Any]:
        return dict(self)


def answer(run_id: str, step: int) -> Answer:
    """labextension/src/plugin/kernels.ts calls this by its name."""
    if (trainer := trainers.get(run_id)) is None:
        return Answer()
    try:
        return Answer(summary=asdict(trainer.explain(step)._summary))
    except Exception as error:  # also of the user's functions and data
        return Answer(error=str(error)[:500] or type(error).__name__)
