"""What a fit reports, as frozen dataclasses of plain numbers and numpy arrays.

At one step the order is `Chunk`, `Evaluation`, `EpochEnd`, `Checkpoint`.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

__all__ = ["Checkpoint", "Chunk", "End", "EpochEnd", "Evaluation", "Event", "Start"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events: the completed updates and epochs, as they stand after it."""

    step: int
    epoch: int


@dataclass(frozen=True, kw_only=True)
class Start(Event):
    """A fit begins. `total_steps` is the step at which it will end, or None if that is unknown."""

    total_steps: int | None
    num_replicas: int


@dataclass(frozen=True, kw_only=True)
class Chunk(Event):
    """The device made the updates from `step - num_steps + 1` to `step`.

    Attributes:
        seconds: The chunk's duration, without compilation.
        data_seconds: The part of `seconds` in which the device waited for data.
        metrics: Each metric's global value at each step, `[num_steps]`.
        replicas: The same for each replica, `[num_steps, R]`. Scalar metrics have no entry.
        tensors: Each `Tensor`, reduced over the steps since it was last stored.
        per_step: The names of the `"each"` tensors, which hold one entry per step of this chunk.
    """

    num_steps: int
    num_examples: int
    seconds: float
    data_seconds: float
    metrics: dict[str, np.ndarray] = field(repr=False)
    replicas: dict[str, np.ndarray] = field(repr=False)
    tensors: dict[str, np.ndarray] = field(repr=False)
    per_step: frozenset[str] = field(repr=False)
    _weightless: dict[str, np.ndarray] = field(repr=False, default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Evaluation(Event):
    """One pass over an evaluation set, in which each example counts once.

    Attributes:
        name: `"eval"`, or the set's name.
        replicas: Each metric's mean on each replica, `[R]`.
        batches: Each metric and each `"each"` tensor, with one entry per batch.
        tensors: Each `Tensor`, reduced over the pass.
        scheduled: False if it ran only because the fit ended, or came from `Trainer.evaluate`.
    """

    name: str
    num_examples: int
    metrics: dict[str, float]
    replicas: dict[str, np.ndarray] = field(repr=False)
    batches: dict[str, np.ndarray] = field(repr=False)
    tensors: dict[str, np.ndarray] = field(repr=False)
    scheduled: bool = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class EpochEnd(Event):
    """An epoch is complete. `metrics` holds its weighted means."""

    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Event):
    """The state after `step` updates was saved in the folder `path`."""

    path: Path


@dataclass(frozen=True, kw_only=True)
class End(Event):
    """The fit is over: `"finished"`, `"stopped"`, `"diverged"` or `"failed"`."""

    status: str
