"""What TensorBoard shows of a run. data/ stays the truth; this is a thinned view of it."""

import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from nbtrain.tracking.format import config, images, protos, records, tfrecord
from nbtrain.tracking.format.records import PROTO, Record

_BUCKETS_PER_DOUBLING = 1024
_MANY_KEYS = 64  # a run with more gets a quarter of those buckets
_LARGE_BYTES = 2**16
_MAX_REPLICA_CHARTS = 16
_PICTURES_PER_RECORD = 4
_MAX_HEAT_MAP = 2**20


class Encoder:
    """Turns records into the frames of a TensorBoard file."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], int] = {}  # of the values that are dealt with
        self._waiting: dict[tuple[str, str], tuple[int, list[Record]]] = {}  # for their bucket
        self._left_out: dict[str, Record] = {}  # each key's newest large value, if it was

    def file_header(self) -> bytes:
        return _frame(protos.Event(wall_time=time.time(), file_version="brain.Event:2"))

    def attempt(self, step: int, name: str, settings: dict[str, Any]) -> bytes:
        """Drops what was written after `step`, and gives the hparams."""
        start = protos.Event(wall_time=time.time(), step=step + 1)
        start.session_log.status = protos.SessionLog.START
        data = protos.HParamsPluginData()
        data.session_start_info.group_name = _valid(name)
        for key, setting in config.flatten(settings).items():
            value = data.session_start_info.hparams[_valid(key)]
            if isinstance(setting, bool):
                value.bool_value = setting
            elif isinstance(setting, int | float) and abs(setting) <= 2**53:
                value.number_value = setting
            else:
                text = setting if isinstance(setting, str) else json.dumps(setting)
                value.string_value = _valid(text)
        event = protos.Event(wall_time=time.time())
        _add(event, "_hparams_/session_start_info", "hparams", np.zeros(0, np.float32))
        event.summary.value[0].metadata.plugin_data.content = data.SerializeToString()
        return _frame(start) + _frame(event)

    def encode(self, batch: Sequence[Record]) -> bytes:
        for record in batch:
            self._counts.setdefault((record.kind, record.key), 0)
        return b"".join(map(self._encode, batch))

    def rest(self) -> bytes:
        """The newest values, which were held back."""
        waiting, large, self._waiting, self._left_out = self._waiting, self._left_out, {}, {}
        charts = [self._charts(records.join(parts), is_last=True) for _, parts in waiting.values()]
        return b"".join(charts + [_frame(_event(one, 0, True, True)) for one in large.values()])

    def _encode(self, record: Record) -> bytes:
        if record.kind == records.NOTE:
            return b""
        if record.kind in (records.SCALAR, records.REPLICAS):
            return self._whole_buckets(record)
        count, seen = len(record.steps), self._counts[record.kind, record.key]
        self._counts[record.kind, record.key] += count
        pictured = np.linspace(count - 1, 0, _PICTURES_PER_RECORD).astype(int)
        kept = sorted(set(pictured.tolist())) if record.key == records.LAYERS else range(count)
        is_large = record.kind != records.TABLE and record.values[:1].nbytes > _LARGE_BYTES
        copied = {i: not is_large or _is_round(seen + i) for i in kept}
        self._left_out.pop(record.key, None)
        if not copied[count - 1]:
            self._left_out[record.key] = record.where([count - 1])
        return b"".join(_frame(_event(record, i, i in pictured, copied[i])) for i in kept)

    def _buckets(self) -> int:
        return _BUCKETS_PER_DOUBLING // (4 if len(self._counts) > _MANY_KEYS else 1)

    def _whole_buckets(self, record: Record) -> bytes:
        """The frames of the buckets that are full. Waiting thins slow runs as it does fast ones."""
        name = record.kind, record.key
        count, parts = self._waiting.pop(name, (0, []))
        count, seen, buckets = count + len(record.steps), self._counts[name], self._buckets()
        parts.append(record)
        width = 1 << ((seen + count - 1) // buckets).bit_length()
        over = (seen + count - 1) % width + 1 if width > 2 else 0  # the newest bucket waits
        if over >= count:
            self._waiting[name] = count, parts
            return b""
        joined = records.join(parts)
        whole = max(1, len(joined.steps) - over)
        if whole < len(joined.steps):
            self._waiting[name] = over, [joined.where(np.arange(whole, len(joined.steps)))]
        return self._charts(joined.where(slice(whole)), is_last=False)

    def _charts(self, record: Record, *, is_last: bool) -> bytes:
        seen = self._counts[record.kind, record.key]
        self._counts[record.kind, record.key] = seen + len(record.steps)
        values = record.values
        if values.dtype != np.float32:
            with np.errstate(over="ignore"):
                values = records.as_floats(values).astype(np.float32)
        prefix = f"replicas/{record.key}/"
        if record.kind == records.SCALAR:
            tags, lines = [record.key], values[None]
        elif values.shape[1] == 1:
            return b""
        elif values.shape[1] <= _MAX_REPLICA_CHARTS:
            tags, lines = [f"{prefix}{r}" for r in range(values.shape[1])], values.T
        else:
            tags = [prefix + "min", prefix + "max"]
            lines = np.stack([np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)])
        kept = _extremes(lines, seen, self._buckets())
        kept[:, -1] |= is_last
        return b"".join(
            _scalars(tag, record.steps[keep], line[keep])
            for tag, line, keep in zip(tags, lines, kept, strict=True)
        )


def _is_round(number: int) -> bool:
    """Whether a number is among the first eight, or the four of each later doubling."""
    return number % (1 << max(0, number.bit_length() - 3)) == 0


def _extremes(lines: np.ndarray, seen: int, per_doubling: int) -> np.ndarray:
    """Which points to keep: all of a key's first, then the extremes of ever wider buckets."""
    count = lines.shape[1]
    keep = np.zeros(lines.shape, bool)
    rows = np.arange(len(lines))[:, None]
    start = 0
    while start < count:
        doublings = ((seen + start) // per_doubling).bit_length()
        stop = min(count, (per_doubling << doublings) - seen)
        width = 1 << doublings
        if width <= 2:
            keep[:, start:stop] = True
        else:
            width = min(width, stop - start)
            # The last bucket overlaps the one before it, so that all have one width.
            firsts = np.minimum(np.arange(start, stop, width), stop - width)
            buckets = lines[:, firsts[:, None] + np.arange(width)]
            missing = np.isnan(buckets)
            keep[rows, firsts + np.where(missing, np.inf, buckets).argmin(2)] = True
            keep[rows, firsts + np.where(missing, -np.inf, buckets).argmax(2)] = True
            if missing.any():
                keep[rows, firsts + missing.argmax(2)] = True
        start = stop
    return keep


def _scalars(tag: str, steps: np.ndarray, values: np.ndarray) -> bytes:
    """One event per point, stamped out of a template: ten times as fast as a proto for each."""
    template = protos.Event(wall_time=time.time())
    template.summary.value.add(tag=tag, simple_value=1.0)
    # Fields may come in any order, and a varint may be padded, so every event has one length.
    # The value is the template's last four bytes.
    payload = b"\x10" + bytes(10) + template.SerializeToString()
    size = len(payload)
    rows = np.empty((len(steps), size + 16), np.uint8)
    rows[:, :-4] = np.frombuffer(tfrecord.header(size) + payload, np.uint8)
    digits = steps.view(np.uint64)[:, None] >> np.arange(0, 70, 7, dtype=np.uint64)
    rows[:, 13:23] = digits.astype(np.uint8) | 0x80
    rows[:, 22] &= 0x01
    rows[:, -8:-4] = np.ascontiguousarray(values).view(np.uint8).reshape(-1, 4)
    payloads = np.ascontiguousarray(rows[:, 12:-4]).view(f"V{size}").ravel().tolist()
    checks = tfrecord.mask(np.fromiter(map(crc32c, payloads), np.uint32, len(steps)))
    rows[:, -4:] = checks.view(np.uint8).reshape(-1, 4)
    return rows.tobytes()


def _event(record: Record, index: int, pictured: bool, copied: bool) -> Any:
    """The event for one value. If it is not `copied`, that holds at most a histogram."""
    event = protos.Event(wall_time=time.time(), step=int(record.steps[index]))
    key, array = record.key, record.values[index, ...]
    if record.kind == PROTO:
        event.MergeFromString(array.item())
    elif record.kind == records.TABLE:
        from nbtrain.tracking.format import frames

        _add(event, key, "text", np.array(_valid(frames.markdown(frames.as_frame(array))), object))
    elif record.kind == records.TEXT:
        _add(event, key, "text", np.array(_valid(array.item()), object))
    elif record.kind == records.HISTOGRAM:
        _add(event, key, "histograms", array)
    elif record.kind == records.IMAGE:
        if copied:
            _add_image(event, key, array, record.limits)
    else:
        # TensorBoard draws no other tensor, so a histogram and a heat map go beside it.
        if copied:
            _add(event, key, "", array)
        if pictured and array.size:
            numbers = records.as_floats(array)
            _add(event, f"{key}/histogram", "histograms", images.histogram(numbers))
            if copied and array.ndim == 2 and array.size <= _MAX_HEAT_MAP:
                finite = np.where(np.isfinite(numbers), numbers, 0)
                _add_image(event, f"{key}/image", finite / (np.abs(finite).max() or 1))
    return event


def _add(event: Any, tag: str, plugin: str, array: np.ndarray) -> None:
    value = event.summary.value.add(tag=tag)
    records.fill_tensor(value.tensor, array)
    if plugin:
        value.metadata.plugin_data.plugin_name = plugin


def _add_image(event: Any, tag: str, array: np.ndarray, limits: images.Limits = None) -> None:
    picture = images.pixels(array, limits)
    image = event.summary.value.add(tag=tag).image
    image.height, image.width, image.colorspace = picture.shape
    image.encoded_image_string = images.png(picture)


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _frame(event: Any) -> bytes:
    return tfrecord.frame(event.SerializeToString())
