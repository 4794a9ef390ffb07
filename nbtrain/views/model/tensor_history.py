"""One key's tensors over the steps, in bounded memory."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nbtrain.tracking.format import annotations, images, records
from nbtrain.tracking.format.records import Record
from nbtrain.views.model import table_pictures
from nbtrain.views.model.pictures import OVERVIEW_CELLS, draw, part_of
from nbtrain.views.model.snapshot import Picture, TensorView
from nbtrain.views.model.thinning import EveryNth

Drawing = Callable[[bool], Picture]  # it is told whether an image is a mask
_KEPT_STEPS = 4096
_LEAST_PICTURES = 32
_LAZY_BYTES = 2**16
_LEAST_WHOLE = 8  # if fewer fit, the earlier steps are shown coarsely


class TensorHistory:
    """One key's pictures: as many as fit in `room` bytes, and the step numbers of more."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._labels: dict[int, str] = {}  # by the steps from which on they hold
        self._captions: dict[int, str] = {}
        self.last, self._largest = -1, 0
        self._steps = EveryNth[int]()
        self._pictures = EveryNth[tuple[int, Drawing]]()
        self._may_be_masks, self._has_a_mask = True, False

    @property
    def count(self) -> int:
        return self._steps.count

    @property
    def are_masks(self) -> bool:
        """Whether its images hold classes. All its steps decide, so that all look alike."""
        return self._may_be_masks and self._has_a_mask

    def add(self, record: Record) -> None:
        @functools.cache
        def picture(i: int) -> tuple[int, Drawing, int]:
            step, own = int(record.steps[i]), record.where([i])  # a copy
            lazy = functools.cache(functools.partial(draw, own, self._room // 4, None))
            if (size := records.nbytes(own.values)) <= _LAZY_BYTES:
                return step, lazy, size
            is_open = record.kind == records.IMAGE and self._may_be_masks
            drawn = [lazy(False), lazy(is_open)]  # now, so that the large value is not kept
            return step, drawn.__getitem__, drawn[0].size

        if record.kind == records.IMAGE:
            self._may_be_masks &= not record.limits and all(map(images.may_be_mask, record.values))
            self._has_a_mask |= self._may_be_masks and any(map(images.is_mask, record.values))
        count, self.last = len(record.steps), int(record.steps[-1])
        self._largest = max(self._largest, 500 + picture(count - 1)[2])
        self._steps.add(count, lambda i: int(record.steps[i]), _KEPT_STEPS)
        limit = max(_LEAST_PICTURES, self._room // self._largest)
        self._pictures.add(count, lambda i: picture(i)[:2], limit)
        if len(self._captions) > 2 * len(self._pictures):
            held = {k: self._captions[k] for k, _ in self._pictures if k in self._captions}
            self._captions = held | {k: x for k, x in self._captions.items() if k > self.last}
        if len(self._labels) > 2 * len(self._pictures):
            held = {k: annotations.labels_at(self._labels, k) for k, _ in self._pictures}
            self._labels = held | {k: x for k, x in self._labels.items() if k > self.last}

    def annotate(self, key: str, notes: dict[int, str]) -> None:
        texts = self._labels if key.startswith(annotations.LABELS) else self._captions
        texts.update({step: str(text) for step, text in notes.items()})

    def view(self, key: str, budget: int) -> TensorView:
        """The newest picture, and as many earlier ones, evenly spaced, as fit in `budget` bytes."""
        kept = [functools.partial(lazy, self.are_masks) for _, lazy in self._pictures]
        newest, steps = _coarse(kept[-1](), budget), list(self._steps)
        left = budget - newest.size
        usual = max((kept[i]() for i in (-1, 0, len(kept) // 2)), key=lambda one: one.size)
        whole = left // usual.size >= min(_LEAST_WHOLE, len(kept) - 1)
        share = budget if whole else left // max(1, min(len(kept) - 1, _LEAST_PICTURES))
        count = min(len(kept), 1 + max(0, left) // _coarse(usual, share).size)
        chosen = np.linspace(len(kept) - 1, 0, count).round().astype(int)[:0:-1]
        pictures = [_coarse(kept[i](), share) for i in chosen] + [newest]
        pictures = [replace(x, caption=self._captions.get(x.step, "")) for x in pictures]
        listed = np.array(steps[::-1][:: 1 + len(steps) * 16 // max(budget, 2000)][::-1])
        return TensorView(key, self.count, listed, *self._labelled(pictures, budget))

    def _labelled(
        self, pictures: list[Picture], budget: int
    ) -> tuple[list[Picture], annotations.Labels]:
        """The newest labels, and its own for each picture that has others. No room means none."""
        texts = [annotations.labels_at(self._labels, one.step) for one in pictures]
        newest, room = texts[-1], max(budget, 4000)
        fit = sum(len(text) for text in texts if text != newest) < room
        pictures = [
            one if text == newest else replace(one, labels=annotations.read_labels(text * fit))
            for one, text in zip(pictures, texts, strict=True)
        ]
        return pictures, annotations.read_labels(newest * (len(newest) < room))


def _coarse(picture: Picture, budget: int) -> Picture:
    if picture.form == "table":
        return table_pictures.within(picture, budget)
    if picture.form != "array" or picture.window is not None or picture.size <= budget:
        return picture
    return part_of(picture, None, int(np.clip(budget // 4, 256, OVERVIEW_CELLS)))
