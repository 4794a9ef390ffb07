"""What every view shows: a bounded picture of some runs. See labextension/src/snapshot.ts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrain.tracking.format.annotations import Labels
from nbtrain.tracking.format.explanations import Summary
from nbtrain.tracking.format.manifest import Progress
from nbtrain.tracking.read.ways import Way

Window = tuple[tuple[int, int], ...]  # for each axis of a tensor, a start and a stop


@dataclass(frozen=True)
class Points:
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Band:
    steps: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Series:
    """One key's curve. Each of the `values` is the recorded one at its step, finite or not. If some
    are left out, `means` has the mean of each bucket of steps, for smoothing."""

    key: str
    chart: str
    label: str
    last: float
    steps: np.ndarray
    values: np.ndarray
    means: Points | None = None
    band: Band | None = None
    sample: Points | None = None  # in a comparison that is thinned: at the same steps for all
    by_epoch: bool = False  # in a comparison: its steps are epochs, and the others' are not


@dataclass(frozen=True)
class Stray:
    """A replica that stands out, and why: "high", "low" or "not finite"."""

    replica: int
    reason: str


@dataclass(frozen=True)
class ReplicaColumn:
    """One metric at some steps: `values` is `[steps, replicas]`, and `overall` the global value."""

    key: str
    group: str
    steps: np.ndarray
    values: np.ndarray
    overall: np.ndarray
    strays: list[Stray]


@dataclass(frozen=True)
class Picture:
    """One step's value of a key that is not a number.

    `form` is "array", "histogram" (rows of left edge, right edge and count), "image" (a data URI in
    `text`), "table" (see `table_pictures`) or "text". An array's `values` are all of it, or with a
    `window` that part, in which each value stands for a block of so many cells along each axis.
    """

    step: int
    form: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    stats: dict[str, float] = field(default_factory=dict)
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    window: Window | None = None
    blocks: tuple[int, ...] = ()
    text: str = ""
    caption: str = ""
    note: str = ""
    labels: Labels | None = None  # if they are not those of the `TensorView`
    classes: dict[str, str] = field(default_factory=dict)  # a mask's, with their colours

    @property
    def size(self) -> int:
        return 300 + self.values.nbytes + len(self.text.encode(errors="replace"))


@dataclass(frozen=True)
class TensorView:
    """One key's pictures. It was stored at `count` steps: `steps` has many, `pictures` some."""

    key: str
    count: int
    steps: np.ndarray
    pictures: list[Picture]
    labels: Labels = field(default_factory=list)


@dataclass(frozen=True)
class LayersView:
    """The layers' norms, `[steps, kinds, parameters]`, at some of the `count` steps with norms."""

    kinds: list[str]
    names: list[str]
    count: int
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class SpikesView:
    key: str
    count: int
    largest: Points


@dataclass(frozen=True)
class ChangeView:
    step: int
    name: str
    value: str


@dataclass(frozen=True)
class RunView:
    name: str
    base_name: str
    id: str
    path: str
    source: str
    status: str
    step: int
    progress: Progress
    config: dict[str, str]
    provenance: dict[str, str]
    recipe: dict[str, str]
    kind: str  # the same for runs that are seeds of one another, and empty without a recipe
    version: str = ""  # differs whenever the run has changed
    history: str = ""  # differs whenever values that were shown may no longer be the run's
    way: Way = field(default_factory=Way)  # to go on
    asking: Way = field(default_factory=Way)  # why
    stopping: str = ""
    code: str = ""
    clock: Band | None = None
    series: list[Series] = field(default_factory=list)
    replicas: list[ReplicaColumn] = field(default_factory=list)
    tensors: list[TensorView] = field(default_factory=list)
    changes: list[ChangeView] = field(default_factory=list)
    more_changes: int = 0
    parent: tuple[str, int] | None = None
    layers: LayersView | None = None
    spikes: SpikesView | None = None
    explanations: list[Summary] = field(default_factory=list)  # the newest first
    more_explanations: int = 0
    diverged: bool = False
    abandoned: bool = False  # then it belongs to no group
    tags: tuple[str, ...] = ()
    notes: str = ""
    extremes: dict[str, list[float]] = field(default_factory=dict)  # see `compared.extremes`


@dataclass(frozen=True)
class Metric:
    """In a comparison, the keys that share a chart and a column. Each run has one of them."""

    title: str
    keys: list[str]
    lower_is_better: bool


@dataclass(frozen=True)
class DiffView:
    """Where two runs part. The first row of `settings` is its head."""

    sentence: str
    notes: list[str]
    settings: list[list[str]]
    code: str


@dataclass(frozen=True)
class SweepView:
    ended: int
    count: int


@dataclass(frozen=True)
class Snapshot:
    runs: list[RunView]
    compare: bool
    left_out: int  # the keys and runs for which there was no room
    notes: list[str] = field(default_factory=list)  # such as that a run's folder is gone
    metrics: list[Metric] = field(default_factory=list)
    group_by: list[str] | None = None
    sweep: SweepView | None = None  # while it runs
    diff: DiffView | None = None  # in a comparison of two
    places: list[tuple[str, str]] = field(default_factory=list)  # a server's paths, with their ids


@dataclass(frozen=True)
class Query:
    """What a reader has asked to see more closely: some steps, or a `tensor`. Of that, a `window`
    at one `step`, or without a step the window's first cell at all steps, or all of it at
    some `steps`."""

    steps: tuple[float, float] | None = None
    filter: str = ""
    tensor: str | None = None
    step: int | None = None
    window: Window | None = None

    @classmethod
    def parse(cls, message: dict[str, Any]) -> Query:
        def given(name: str, convert: Any) -> Any:
            return None if message.get(name) is None else convert(message[name])

        def pair(values: Any) -> tuple[int, int]:
            first, last = (min(max(int(value), -1), 2**62) for value in values)
            return first, last

        try:
            window = given("window", lambda pairs: tuple(map(pair, pairs)))
            chosen = given("tensor", str), given("step", int), window
            return cls(given("steps", pair), given("filter", str) or "", *chosen)
        except (TypeError, ValueError, OverflowError, AttributeError):
            raise ValueError(f"Not a query: {message!r:.100}") from None
