"""What the loop yields beside the public events. Only the driver sees these."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbtrain.engine.execute.executor import Phase
from nbtrain.engine.state import Change
from nbtrain.events import Event
from nbtrain.tracking.format.orders import Order


class Busy(NamedTuple):
    """The device has work, so this is the time for the host to draw."""

    total_steps: int | None
    flops_per_example: float


class Summaries(NamedTuple):
    """Training tensors and weight histograms that are due for storing."""

    step: int
    tensors: dict[str, np.ndarray]
    histograms: dict[str, np.ndarray]


class Changed(NamedTuple):
    """The step after `step` is the first that was made with these changes."""

    step: int
    changes: tuple[Change, ...]


class Skipped(NamedTuple):
    """These steps of the coming `Chunk` made no update: for each, why."""

    steps: dict[int, str]


class Next(NamedTuple):
    """A chunk is about to be dispatched. If `settled`, all earlier events are out."""

    settled: bool


class FirstStep(NamedTuple):
    """All is ready for the fit's first step. After a `Fail` it is not made."""


class Lost(NamedTuple):
    """An error of the device has taken the state. Whoever can, puts another in its place."""


class Boundary(NamedTuple):
    """A chunk, or with `last` the fit, is over. The loop takes its commands next."""

    last: bool = False


class ReadyToSave(NamedTuple):
    """The answer to `Save`: all events are out, and the state stands still."""


class AtRest(NamedTuple):
    """The answer to `Rest`: all events are out, and the state stands still. A paused loop yields
    it again and again, and `is_held` if it has nothing to do until the next command."""

    is_held: bool


class Ordered(NamedTuple):
    """The loop has done its part of an order, and stands as at `AtRest`."""

    order: Order


Report = (
    Event
    | Phase
    | Busy
    | Summaries
    | Changed
    | Skipped
    | Next
    | FirstStep
    | Lost
    | Boundary
    | ReadyToSave
    | AtRest
    | Ordered
)
Reports = Iterator[Report]
