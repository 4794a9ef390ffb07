"""One key's tensors over the steps, in bounded memory."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrain.tracking.format import annotations
from nbtrain.tracking.format.records import Record
from nbtrain.views.model import table_pictures
from nbtrain.views.model.pictures import OVERVIEW_CELLS, draw, part_of
from nbtrain.views.model.snapshot import Picture, TensorView
from nbtrain.views.model.thinning import EveryNth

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
        self.begin("")

    @property
    def count(self) -> int:
        return self._steps.count

    def begin(self, kind: str) -> None:
        self.kind, self.last = kind, -1
        self._steps = EveryNth[int]()
        self._pictures = EveryNth[tuple[int, Callable[[], Picture]]]()

    def add(self, record: Record) -> None:
        def picture(i: int) -> tuple[int, Callable[[], Picture]]:
            step, own = int(record.steps[i]), record.where([i])  # a copy
            lazy = functools.cache(functools.partial(draw, own, self._room // 4))
            if _nbytes(own.values[0]) <= _LAZY_BYTES:
                return step, lazy
            drawn = lazy()  # now, so that the large value is not kept
            return step, lambda: drawn

        count, self.last = len(record.steps), int(record.steps[-1])
        each = 500 + min(_nbytes(record.values[-1]), _LAZY_BYTES)
        self._steps.add(count, lambda i: int(record.steps[i]), _KEPT_STEPS)
        self._pictures.add(count, picture, max(_LEAST_PICTURES, self._room // each))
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
        kept, steps = [lazy for _, lazy in self._pictures], list(self._steps)
        newest = kept[-1]()
        if newest.size > budget:
            newest = _coarse(newest, budget)
        left = budget - newest.size
        whole = left // newest.size >= min(_LEAST_WHOLE, len(kept) - 1)
        share = left // max(1, min(len(kept) - 1, _LEAST_PICTURES))
        each = newest.size if whole else _coarse(kept[-1](), share).size
        count = min(len(kept), 1 + max(0, left) // each)
        chosen = np.linspace(len(kept) - 1, 0, count).round().astype(int)[:0:-1]
        pictures = [kept[i]() if whole else _coarse(kept[i](), share) for i in chosen] + [newest]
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


def _nbytes(value: Any) -> int:
    return len(value) if isinstance(value, str) else int(value.nbytes)
