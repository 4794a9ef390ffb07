"""One step's tensor, image, histogram or text, at a bounded size."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrain.tracking.format import images, records
from nbtrain.views.model import table_pictures
from nbtrain.views.model.snapshot import Picture, Window
from nbtrain.views.model.wire import narrow

_MAX_TEXT = 8000
_MAX_BUCKETS = 256
_BUCKETS_IN_THE_BULK = 32  # at most, where they differ in width
_IMAGE_SIDE, _IMAGE_BYTES = 2048, (48_000, 400_000)
OVERVIEW_CELLS = 64 * 64


@np.errstate(all="ignore")
def draw(
    record: records.Record, room: int, window: Window | None = None, as_mask: bool = False
) -> Picture:
    """The picture of a record with one step. An array is whole if it fits in `room` bytes and has
    no `window`."""
    kind, step = record.kind, int(record.steps[0])
    value = record.values[0] if kind == records.TEXT else record.values[0, ...]
    if kind == records.TEXT:
        more = f"… ({len(value) - _MAX_TEXT:,} more characters)" if len(value) > _MAX_TEXT else ""
        return Picture(step, "text", text=value[:_MAX_TEXT] + more)
    if kind == records.TABLE:
        return table_pictures.draw(step, value, room)
    if kind == records.HISTOGRAM:
        return _histogram(step, value)
    known = Picture(step, "array", value.shape, value.dtype.name)
    if kind == records.IMAGE:
        return _image(known, value, record.limits, room, as_mask and images.may_be_mask(value))
    if not value.size or not value.ndim:
        return replace(known, form="text", text=str(value.tolist()) if value.size else "(empty)")
    numbers = np.abs(value) if value.dtype.kind == "c" else records.widen(value)
    note = "magnitudes" if value.dtype.kind == "c" else ""
    whole = replace(known, stats=_stats(numbers), values=numbers, note=note)
    if window is None and value.size <= room and (values := narrow(numbers)).nbytes <= room:
        return replace(whole, values=values)
    return part_of(whole, window, OVERVIEW_CELLS if window is None else 4 * OVERVIEW_CELLS)


def part_of(whole: Picture, window: Window | None, cells: int) -> Picture:
    """A window, by default the first slice over the last two axes. If that has more than so many
    cells, each block of them gives its value of the largest magnitude."""
    shape = whole.shape
    if window is None:
        shown = [axis for axis, size in enumerate(shape) if size > 1][-2:]
        window = tuple((0, size if axis in shown else 1) for axis, size in enumerate(shape))
    if len(window) != len(shape) or not all(
        0 <= start < stop <= size for (start, stop), size in zip(window, shape, strict=True)
    ):
        raise ValueError(f"The window {window} does not lie in a tensor of shape {shape}.")
    values = whole.values[tuple(slice(*pair) for pair in window)]
    blocks = [1] * len(shape)
    while (
        math.prod(counts := [-(-n // b) for n, b in zip(values.shape, blocks, strict=True)]) > cells
    ):
        blocks[counts.index(max(counts))] *= 2
    for axis, block in enumerate(blocks):
        values = _pool(values, axis, block) if block > 1 else values
    return replace(whole, values=narrow(values).copy(), window=window, blocks=tuple(blocks))


def _image(known: Picture, value: np.ndarray, limits: Any, room: int, as_mask: bool) -> Picture:
    pixels, room = images.pixels(value, limits, as_mask), int(np.clip(room // 2, *_IMAGE_BYTES))
    text = images.data_uri(pixels, _IMAGE_SIDE, room, may_lose=not as_mask, blends=not as_mask)
    if as_mask:
        return replace(known, form="image", text=text, classes=images.classes(value))
    stats = {k: x for k, x in _stats(records.widen(value.real)).items() if k not in ("mean", "std")}
    notes = [images.reading(value), "compressed with loss" * text.startswith("data:image/webp")]
    return replace(known, form="image", text=text, stats=stats, note="; ".join(filter(None, notes)))


def _stats(numbers: np.ndarray) -> dict[str, float]:
    finite = numbers if (mask := np.isfinite(numbers)).all() else numbers[mask]
    stats = {}
    if finite.size:
        stats = {"min": finite.min(), "max": finite.max()}
        stats |= {"mean": finite.mean(dtype=float), "std": finite.std(dtype=float)}
    if finite.size < numbers.size:
        stats["not finite"] = numbers.size - finite.size
    return {name: float(value) for name, value in stats.items()}


def _pool(values: np.ndarray, axis: int, block: int) -> np.ndarray:
    """Each block's value of the largest magnitude, along one axis. A NaN wins."""
    starts = np.arange(0, values.shape[axis], block)
    low, high = (pick.reduceat(values, starts, axis) for pick in (np.minimum, np.maximum))
    return np.where(-low.astype(float) > high, low, high)


def _histogram(step: int, buckets: np.ndarray) -> Picture:
    """A histogram's picture. Neighbours are joined where another tool wrote very many buckets, or
    very narrow ones."""
    used = np.flatnonzero(buckets[:, 2]) if buckets.size else buckets
    if not used.size:
        return Picture(step, "text", text="(empty)")
    left, right, counts = buckets[used[0] : used[-1] + 1].T.astype(np.float64)
    starts = _wide_enough(left, right, counts)
    starts = starts[:: -(-len(starts) // _MAX_BUCKETS)]
    ends = np.append(starts[1:], len(counts)) - 1
    values = np.stack([left[starts], right[ends], np.add.reduceat(counts, starts)], axis=1)
    stats = {"min": left[0], "max": right[-1], "count": counts.sum()}
    return Picture(step, "histogram", stats=stats, values=values)


def _wide_enough(left: np.ndarray, right: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The first buckets of the groups to join. TensorBoard's narrow towards zero, down to 1e-12,
    where a single value would be a needle of density."""
    widths = right - left
    if np.allclose(widths, widths[0], rtol=1e-3, atol=0):
        return np.arange(len(counts))
    first, last = np.searchsorted(np.cumsum(counts) / counts.sum(), [0.01, 0.99])
    least = max((right[last] - left[first]) / _BUCKETS_IN_THE_BULK, (right[-1] - left[0]) / 1e6)
    starts = [0]
    for i in range(1, len(counts)):
        if min(left[i] - left[starts[-1]], right[-1] - left[i]) >= least > 0:
            starts.append(i)
    return np.array(starts)
