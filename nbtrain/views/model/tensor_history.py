"""One key's tensors over the steps, in bounded memory."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrain.tracking.format import annotations, records
from nbtrain.tracking.format.records import Record
from nbtrain.views.model import logged_tables
from nbtrain.views.model.pictures import OVERVIEW_CELLS, draw, part_of
from nbtrain.views.model.snapshot import Picture, TensorView

_KEPT_STEPS = 4096
_LEAST_PICTURES = 32
_LAZY_BYTES = 2**16
_LEAST_WHOLE = 8  # if fewer fit, the earlier steps are shown coarsely


class TensorHistory:
    """Every n-th step and the newest: as many as fit in `room` bytes, and the numbers of more."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._labels: dict[int, str] = {}  # by the steps from which on they hold
        self.begin("")

    def begin(self, kind: str) -> None:
        self.kind, self.count, self.last = kind, 0, -1
        self._steps: dict[int, int] = {}  # by their ordinal, as are the pictures
        self._pictures: dict[int, tuple[int, Callable[[], Picture]]] = {}
        self._captions: dict[int, str] = getattr(self, "_captions", {})

    def add(self, record: Record) -> None:
        first, self.count = self.count, self.count + len(record.steps)
        self.last = int(record.steps[-1])

        def renew(kept: dict[int, Any], limit: int, make: Any) -> dict[int, Any]:
            stride = 1 << ((self.count - 1) // limit).bit_length()
            new = {*range(first + -first % stride, self.count, stride), self.count - 1}
            old = {number: item for number, item in kept.items() if number % stride == 0}
            return old | {number: make(number - first) for number in sorted(new)}

        def picture(i: int) -> tuple[int, Callable[[], Picture]]:
            step = int(record.steps[i])
            value = record.values[i] if self.kind == records.TEXT else record.values[i, ...].copy()
            lazy = functools.cache(functools.partial(draw, self.kind, step, value, self._room // 4))
            if _nbytes(value) <= _LAZY_BYTES:
                return step, lazy
            drawn = lazy()  # now, so that the large value is not kept
            return step, lambda: drawn

        each = 500 + min(_nbytes(record.values[-1]), _LAZY_BYTES)
        self._steps = renew(self._steps, _KEPT_STEPS, lambda i: int(record.steps[i]))
        self._pictures = renew(self._pictures, max(_LEAST_PICTURES, self._room // each), picture)
        if len(self._captions) > 2 * len(self._pictures):
            steps = {step for step, _ in self._pictures.values()}
            self._captions = {
                k: x for k, x in self._captions.items() if k in steps or k > self.last
            }
        if len(self._labels) > 2 * len(self._pictures):
            held = {k: annotations.labels_at(self._labels, k) for k, _ in self._pictures.values()}
            self._labels = held | {k: x for k, x in self._labels.items() if k > self.last}

    def annotate(self, note: Record) -> None:
        if note.key.startswith(annotations.LABELS):
            self._labels |= dict(zip(note.steps.tolist(), map(str, note.values), strict=True))
        else:
            self._captions |= dict(zip(note.steps.tolist(), map(str, note.values), strict=True))

    def view(self, key: str, budget: int) -> TensorView:
        """The newest picture, and as many earlier ones, evenly spaced, as fit in `budget` bytes."""
        kept, steps = [lazy for _, lazy in self._pictures.values()], list(self._steps.values())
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
        return logged_tables.within(picture, budget)
    if picture.form != "array" or picture.window is not None or picture.size <= budget:
        return picture
    return part_of(picture, None, int(np.clip(budget // 4, 256, OVERVIEW_CELLS)))


def _nbytes(value: Any) -> int:
    return len(value) if isinstance(value, str) else int(value.nbytes)
