"""The norms of `watch="layers"` over the steps, in bounded memory."""

import numpy as np

from nbtrain.tracking.format.annotations import Labels
from nbtrain.tracking.format.records import Record
from nbtrain.views.model.snapshot import LayersView
from nbtrain.views.model.thinning import bucket_width

_LEAST_STEPS, _MOST_STEPS = 24, 1024


class LayerHistory:
    """The layers' norms at the step of each bucket whose first kind of norm is largest. So each
    value is a recorded one, and no jump is lost. It begins anew when other parameters train."""

    def __init__(self, room: int) -> None:
        self._room = room
        self.labels: Labels = []
        self.count, self.last = 0, -1
        self._steps, self._values = np.zeros(0, np.int64), np.zeros((0, 0, 0))

    @staticmethod
    def takes(record: Record) -> bool:
        values = record.values
        return values.ndim == 3 and values.dtype.kind == "f" and values.size > 0

    def add(self, record: Record) -> None:
        if record.values.shape[1:] != self._values.shape[1:]:
            self._steps, self._values = record.steps[:0], record.values[:0]
        self.count, self.last = self.count + len(record.steps), int(record.steps[-1])
        self._steps = np.concatenate([self._steps, record.steps])
        self._values = np.concatenate([self._values, record.values])
        self._steps, self._values = self._thinned(self._room)

    def view(self, budget: int) -> LayersView:
        titles = [names for _, names in self.labels] if len(self.labels) == 2 else [[], []]
        kinds, names = (
            own if len(own) == size else list(map(str, range(size)))
            for own, size in zip(titles, self._values.shape[1:], strict=True)
        )
        return LayersView(kinds, names, self.count, *self._thinned(budget))

    @np.errstate(all="ignore")
    def _thinned(self, budget: int) -> tuple[np.ndarray, np.ndarray]:
        steps, values = self._steps, self._values
        limit = int(np.clip(budget // values[0].nbytes, _LEAST_STEPS, _MOST_STEPS))
        if len(steps) <= limit:
            return steps, values
        buckets = steps // bucket_width(int(steps[0]), int(steps[-1]), limit)
        sizes = np.nan_to_num((values[:, 0].astype(float) ** 2).sum(1), nan=np.inf)
        order = np.lexsort((-sizes, buckets))
        kept = order[np.unique(buckets[order], return_index=True)[1]]
        return steps[kept], values[kept]
