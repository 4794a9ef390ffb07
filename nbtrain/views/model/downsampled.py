"""What a dashboard shows of a run, in bounded memory."""

from collections.abc import Iterable, Sequence

import numpy as np

from nbtrain._metric_names import is_loss
from nbtrain.tracking.format import annotations, recipe, records
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.read.spikes import SpikeFinder
from nbtrain.views.model.change_history import ChangeHistory
from nbtrain.views.model.layer_history import LayerHistory
from nbtrain.views.model.tensor_history import TensorHistory
from nbtrain.views.model.thinning import KeptRows, Line, SharedSample, evenly, union

BUCKETS = 1024
LEADING_KEYS = 4
_BATCH_BYTES = 4 * 2**20
_KEYS_WITH_SPIKES = 32
_KEPT_SPIKES = 8


class DownsampledRun:
    """One run's records, thinned as they come through `add`, whether it is live or finished.

    `lines` and `bands` say which steps matter, and `rows` hold the values at those steps. A run
    that is `compared` has `samples` instead.
    """

    def __init__(self, buckets: int, *, compared: bool = False) -> None:
        self.samples: dict[str, SharedSample] = {}
        self._compared = compared
        self.lines: dict[str, Line] = {}
        self.bands: dict[str, Line] = {}  # the lowest and the highest replica
        self.rows: dict[tuple[str, str], KeptRows] = {}  # by kind and key
        self.histories: dict[str, TensorHistory] = {}
        self.clock = Line(128)
        self.changes = ChangeHistory()
        self.spikes: dict[str, SpikeFinder] = {}  # of one key, a training loss
        self.explanations: dict[int, str] = {}  # by their steps, in the order of their making
        self.code: dict[str, str] = {}  # of the newest recipe
        self.unlearned: tuple[int, str] | None = None  # the latest such note, and its step
        self.out_of_order = False
        self._buckets = buckets
        self._landmarks: tuple[tuple[int, ...], np.ndarray] = (), union([])
        self._unpruned: set[tuple[str, str]] = set()
        self._room = self._prune_at = min(4096 * buckets, 2**26)  # bytes, for the rows
        self.layers = LayerHistory(self._room // 2)

    def add(self, incoming: Iterable[Record]) -> None:
        """Take in records. Small ones are joined first, as the work is mostly per call."""
        batch: dict[tuple[str, str], list[Record]] = {}
        size = 0
        for record in incoming:
            if size > _BATCH_BYTES:
                self.add_together(list(map(records.join, batch.values())))
                batch, size = {}, 0
            if record.kind in records.PICTURED:
                self._add_tensors(record.in_order())
            elif record.kind in records.OF_A_HISTORY:
                batch.setdefault((record.kind, record.key), []).append(record)
                size += record.values.nbytes + 500
        self.add_together(list(map(records.join, batch.values())))

    def add_together(self, batch: Sequence[Record]) -> None:
        """Take in one record for each of some keys. Their rows outlast this call, since another
        key's values at the same steps may come in the next, and show that these matter."""
        newest = {}
        for record in batch:
            if record.kind == records.NOTE:
                self._add_note(record)
            elif self._add_numbers(record):
                newest[record.kind, record.key] = int(record.steps[0]) - 1
        self._unpruned |= newest.keys()
        if newest and sum(rows.nbytes for rows in self.rows.values()) > self._prune_at:
            older = {
                x for x in self._unpruned if x not in newest or self.rows[x].first <= newest[x]
            }
            grown = {key for _, key in older if key in self.lines}
            wanted = self.wanted_steps(list(self.lines), self._buckets, grown)
            for kind, key in (name for name in older if name[1] in wanted):
                self.rows[kind, key].keep(wanted[key], after=newest.get((kind, key), 2**62))
            self._unpruned = set(newest)
            self._prune_at = self._room + sum(rows.nbytes for rows in self.rows.values())

    def wanted_steps(
        self, keys: list[str], buckets: int, only: Iterable[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Each key's extremes, and the landmarks. The first few long keys share all their steps."""
        leading = [key for key in keys if self.lines[key].count > buckets][:LEADING_KEYS]
        shared = union(self.lines[key].extremes(buckets) for key in leading)
        landmarks = self.landmarks(buckets // 2)
        return {
            key: union([shared if key in leading else self.lines[key].extremes(buckets), landmarks])
            for key in (keys if only is None else only)
        }

    def landmarks(self, limit: int) -> np.ndarray:
        """The steps at which every key is kept: any key's spikes, and those of sparse keys such as
        an evaluation's."""
        lines = [*self.lines.values()][:_KEYS_WITH_SPIKES]
        lines += [*self.bands.values()][:LEADING_KEYS]
        if self._landmarks[0] != (state := (limit, *(line.count for line in lines))):
            self._landmarks = state, self._landmarks_of(lines, limit)
        return self._landmarks[1]

    def _landmarks_of(self, lines: list[Line], limit: int) -> np.ndarray:
        each = max(1, min(8, limit // 4 // max(1, len(lines))))
        spikes = union(line.spikes(each) for line in lines)
        longest = max((line.count for line in lines), default=0)
        sparse = union(x.extremes(self._buckets) for x in lines if 2 * x.count <= longest)
        return np.union1d(spikes, sparse[::-1][evenly(len(sparse), max(1, limit - len(spikes)))])

    def _add_numbers(self, record: Record) -> bool:
        lines = self.lines if record.kind == records.SCALAR else self.bands
        line = lines.setdefault(record.key, Line(self._buckets))
        if line.count and record.steps[0] <= line.last:
            self.out_of_order = True
            return False
        if record.kind == records.SCALAR:
            low = high = records.as_floats(record.values)
        else:
            by_replica = np.ascontiguousarray(record.values.T)  # numpy is slow along a short axis
            low, high = (records.as_floats(f.reduce(by_replica)) for f in (np.fmin, np.fmax))
        line.add(record.steps, low, high)
        if self._compared:
            sample = self.samples.setdefault(record.key, SharedSample(2 * self._buckets))
            sample.add(record.steps, low)
            return False
        if record.kind == records.SCALAR and line.count == len(record.steps):
            is_training_loss = is_loss(record.key) and "/" not in record.key
            if (is_training_loss and not self.spikes) or record.key in ("loss", "train/loss"):
                self.spikes = {record.key: SpikeFinder(_KEPT_SPIKES)}
        if record.kind == records.SCALAR and record.key in self.spikes:
            self.spikes[record.key].add(record.steps, low)
        self.rows.setdefault((record.kind, record.key), KeptRows()).add(record)
        return True

    def _add_note(self, record: Record) -> None:
        if record.key == records.CLOCK:
            later = record.where(record.steps > (self.clock.last if self.clock.count else -1))
            if len(later.steps):
                self.clock.add(later.steps, later.values, later.values)
        elif record.key == records.CHANGES:
            self.out_of_order |= bool(record.steps[0] <= self.changes.last)
            self.changes.add(_by_step(record))
        elif record.key == records.RECIPE:
            self.code = (recipe.loads(record.values[-1]) or recipe.EMPTY).code
        elif record.key == records.UNLEARNED:
            if self.unlearned is None or record.steps[-1] >= self.unlearned[0]:
                self.unlearned = int(record.steps[-1]), record.values[-1]
        elif record.key == records.SKIPS:
            self.changes.add_skips(_by_step(record))
        elif record.key == records.EXPLANATION:
            new = _by_step(record)
            self.explanations = {k: x for k, x in self.explanations.items() if k not in new} | new
        elif record.key == annotations.LABELS + records.LAYERS:
            self.layers.labels = annotations.read_labels(record.values[-1])
        elif record.key.startswith((annotations.LABELS, annotations.CAPTION)):
            self._history(record.key.partition("/")[2]).annotate(record.key, _by_step(record))

    def _add_tensors(self, record: Record) -> None:
        history: LayerHistory | TensorHistory = self.layers
        if record.key != records.LAYERS or not LayerHistory.takes(record):
            history = self._history(record.key)
        self.out_of_order |= bool(record.steps[0] <= history.last)
        if record.steps[0] > history.last:
            history.add(record)

    def _history(self, key: str) -> TensorHistory:
        return self.histories.setdefault(key, TensorHistory(self._room // 8))


def _by_step(note: Record) -> dict[int, str]:
    return dict(zip(note.steps.tolist(), note.values, strict=True))
