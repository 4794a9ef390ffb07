"""All that a resume needs, as one immutable value."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.models.shadows import AVERAGE
from nbtrain.engine.row_losses import RowLosses

Change = tuple[str, Any]  # such as ("lr_scale", 0.3). JSON takes the value


class Counts(NamedTuple):
    """Completed steps and epochs, and the steps of the epoch under way."""

    step: int = 0
    epoch: int = 0
    epoch_step: int = 0

    def after(self, steps: int) -> Counts:
        return Counts(self.step + steps, self.epoch, self.epoch_step + steps)

    def next_epoch(self) -> Counts:
        return Counts(self.step, self.epoch + 1, 0)

    def stamp(self) -> dict[str, Any]:
        """The fields that every event has."""
        return {"step": self.step, "epoch": self.epoch}


class DataPosition(NamedTuple):
    """Batch `batch` of pass `passes`, in data of this `length` or with these `Arrays` settings."""

    passes: int
    batch: int
    iterator_state: dict[str, Any] | None
    arrays: dict[str, Any] | None
    length: int | None
    loader_epoch: int | None = None
    loader_random: list[str] | None = None
    without_data: bool | None = None
    restored: bool = False  # it is from a checkpoint, and no feed has gone there yet


class MetricAccumulator(NamedTuple):
    """What has been added up: means since the epoch began, and tensors since their last store."""

    means: dict[str, list[float]] = {}  # sum and weight
    tensors: dict[str, np.ndarray] = {}
    rows: dict[str, int] = {}  # behind each "mean" tensor

    def epoch_means(self) -> dict[str, float]:
        return {k: x / weight if weight else np.nan for k, (x, weight) in self.means.items()}

    def reduced_tensors(self) -> dict[str, np.ndarray]:
        return {
            name: np.array(value / (self.rows[name] or np.nan) if name in self.rows else value)
            for name, value in self.tensors.items()
        }


class Best(NamedTuple):
    """The best evaluation so far, by `keep_best`."""

    key: str
    mode: str
    step: int
    value: float


class Latecomers(NamedTuple):
    """Parameters that joined the optimizer after its first step, as an unfrozen layer does.

    They are updated as if the optimizer's `counts`, by name, were that much lower. `arrays` names
    them and their part of the optimizer's state.
    """

    counts: dict[str, int]
    arrays: list[str]


class TrainState(NamedTuple):
    """A job at one step. `leaves` are the model's and optimizer's arrays, as in `graph.names`."""

    graph: ModelGraph
    leaves: list[Any]
    key: Any  # the data of the random key from which each step's keys are made
    counts: Counts = Counts()
    examples: int = 0
    position: DataPosition | None = None
    sums: MetricAccumulator = MetricAccumulator()
    best: Best | None = None
    evaluated: dict[str, Any] = {}  # if this step is the best, the weights replaced since, by name
    unevaluated: tuple[str, ...] = ()  # the sets whose evaluation at this step was broken off
    lr_scale: float = 1.0
    changes: tuple[Change, ...] = ()  # made since the last step
    edited: bool = False  # since the last step, something else has changed the leaves or the graph
    written: frozenset[int] = frozenset()  # the leaves that some step changes
    revision: int = 0  # grows with every change of the leaves' values
    latecomers: tuple[Latecomers, ...] = ()
    columns: dict[str, list[str]] | None = {}  # each training DataFrame's order. None is sorted
    row_losses: RowLosses | None = None

    def arrays(self) -> dict[str, Any]:
        return dict(zip(self.graph.names, self.leaves, strict=True))

    def seen_by_evaluation(self) -> dict[str, Any]:
        return {k: x for k, x in self.arrays().items() if k.startswith(("model.", AVERAGE))}

    def frozen(self) -> set[int]:
        """The parameters that no step changes."""
        changing, graph = {*self.graph.differentiated, *self.written}, self.graph
        return {i for i in graph.params if i not in changing and graph.structs[i].size}

    def with_change(self, name: str, value: Any) -> TrainState:
        """The state with this change, which replaces one of that name since the last step."""
        return self._replace(changes=tuple((dict(self.changes) | {name: value}).items()))

    def with_arrays(self, arrays: dict[str, Any]) -> TrainState:
        """The state with some leaves replaced by arrays that are in place, in any dtypes."""
        leaves = list((self.arrays() | arrays).values())
        graph = self.graph.with_dtypes(leaves)
        return self._replace(graph=graph, leaves=leaves, revision=self.revision + 1)
