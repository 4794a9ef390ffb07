"""Values on their way to the writer's thread. Taking one is cheap, and never waits for a device."""

import contextlib
import importlib
import itertools
import json
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbtrain._checks import MAX_KEY_LENGTH, MAX_KEYS, MAX_TENSOR_BYTES, warn
from nbtrain._optional import is_instance
from nbtrain.tracking.format import annotations, protos, records
from nbtrain.tracking.format.images import Image, is_picture, pictures_in
from nbtrain.tracking.format.records import PROTO, Record
from nbtrain.tracking.write.values import Ready, is_table, labels_of

_MAX_ITEMS = 2_000_000
_MAX_BYTES = 256 * 2**20
_RECORD_BYTES = 32 * 2**20
_DTYPES: dict[Any, Any] = {float: np.float64, int: np.int64, bool: np.bool_}


class LogQueue:
    """Holds logged values until they become records. Any thread may add, and one collects.

    An item is a kind, a key, a step and its value; or a range of steps and an array of values.
    """

    def __init__(self, keys: set[str]) -> None:
        self._items: list[tuple[str, str, Any, Any]] = []
        self._array_bytes = 0
        self.problems: deque[str] = deque()  # warnings, for the user's thread to raise
        self._keys = keys
        self._labels: dict[str, Any] = {}
        self._skipped: set[object] = set()

    def __len__(self) -> int:
        return len(self._items)

    def is_full(self) -> bool:
        return len(self._items) > _MAX_ITEMS or self._array_bytes > _MAX_BYTES

    def add(self, kind: str, key: str, steps: int | range, values: Any) -> None:
        self._items.append((kind, key, steps, values))
        self._array_bytes += getattr(values, "nbytes", 0)

    def add_record(self, record: Record) -> None:
        edges = [0, *np.flatnonzero(np.diff(record.steps) != 1) + 1, len(record.steps)]
        for part in (record.where(slice(*pair)) for pair in itertools.pairwise(edges)):
            steps = range(int(part.steps[0]), int(part.steps[-1]) + 1)
            values = _Limited(part.values, part.limits) if part.limits else part.values
            self.add(record.kind, record.key, steps, values)

    def log_numbers(self, values: Mapping[Any, Any], step: int) -> bool:
        """Queue all values at once if they are plain numbers under known keys. Otherwise False."""
        items = [
            (records.SCALAR, key, step, value)
            for key, value in values.items()
            if type(value) in _DTYPES and type(key) is str and key in self._keys
        ]
        if are_all := len(items) == len(values):
            self._items.extend(items)
        return are_all

    def log(self, key: Any, value: Any, step: int) -> None:
        if type(key) is not str and isinstance(key, str):  # a string enum formats as its name
            key = str.__str__(key)
        if key not in self._keys and not self._admit(key):
            return
        if type(value) in _DTYPES:
            self._items.append((records.SCALAR, key, step, value))
        elif type(value).__module__.startswith("nbtrain.") and hasattr(value, "labels"):  # a Tensor
            self.label(key, value.labels, step)
            self.log(key, value.x, step)
        elif is_picture(value):
            self.log(key, Image(value), step)
        elif pictures := pictures_in(value):
            for i, picture in enumerate(pictures):
                self.log(f"{key}/{i}", picture, step)
        elif _lies_elsewhere(value.array if isinstance(value, Image) else value):
            self._skip(
                key,
                "other processes hold some of this array. Call jax.experimental.multihost_utils."
                "process_allgather(array, tiled=True) in every process, and log the result.",
            )
        elif (found := self._freeze(key, value)) is not None:
            self._items.append((found[0], key, step, found[1]))
            if found[0] == records.TENSOR and (labels := labels_of(value)):
                self.label(key, labels, step)
            if isinstance(value, Image) and (caption := value._caption()):
                self._items.append((records.NOTE, annotations.CAPTION + key, step, caption))
        else:
            dtype = f" of {value.dtype}" if hasattr(value, "dtype") else ""
            self._skip(
                key,
                f"its value is a {type(value).__name__}{dtype}. log takes numbers, numeric arrays, "
                "strings, tables, figures, nbtrain.Image, Summary protos, and dicts of these.",
            )

    def label(self, key: str, labels: Any, step: int) -> None:
        """Note the labels of a tensor's axes, which hold from this step on."""
        if (labels := labels or ()) != self._labels.get(key, ()):
            self._labels[key] = labels
            self.add(records.NOTE, annotations.LABELS + key, step, json.dumps(labels))

    def forget_labels(self) -> None:
        """Have all labels noted again, since a rewind may have dropped their notes."""
        self._labels = dict.fromkeys(self._labels)

    def peek(self, *, wait: bool) -> tuple[list[Record], int]:
        """The items so far, joined by key, and their number. Without `wait`, it stops at a value
        that a device has yet to compute."""
        groups: dict[tuple[str, str], list[tuple[Any, list[Any], list[Any]]]] = {}
        items = list(self._items)
        count = len(items)
        for position, (kind, key, step, value) in enumerate(items):
            limits = None
            if type(value) is _Limited:
                value, limits = value
            form: Any = type(value)
            if form is _OnDevice:
                if not (wait or value.is_ready()):
                    count = position
                    break
                try:
                    value, form = value.fetch(), np.ndarray
                except Exception as error:  # the computation failed, in the framework's own way
                    self.problems.append(f"{key!r} at step {step} was not recorded: {error}")
                    continue
            if form is np.ndarray:
                form = value.dtype, value.shape[type(step) is range :], type(step) is range, limits
            elif form is int and not -(2**63) <= value < 2**63:
                form = object
            runs = groups.get((kind, key))
            if runs is None:
                runs = groups[kind, key] = [(form, [], [])]
            elif runs[-1][0] != form:
                runs.append((form, [], []))
            runs[-1][1].append(step)
            runs[-1][2].append(value)
        joined = (_join(*name, *run) for name, runs in groups.items() for run in runs)
        return list(itertools.chain.from_iterable(joined)), count

    def discard(self, count: int) -> None:
        del self._items[:count]
        self._array_bytes = 0

    def _admit(self, key: Any) -> bool:
        if not isinstance(key, str) or not key or key.encode(errors="replace").decode() != key:
            self._skip(key, "a key must be a string of valid text, and not empty.")
            return False
        if len(key) > MAX_KEY_LENGTH:
            raise ValueError(
                f"The key {key[:40]!r}... is longer than {MAX_KEY_LENGTH:,} characters. Shorten it."
            )
        if len(self._keys) >= MAX_KEYS:
            raise ValueError(
                f"{key!r} would take the run past {MAX_KEYS:,} keys. If your keys contain a step "
                "or an index, pass step=, or log the values as one array."
            )
        self._keys.add(key)
        return True

    def _skip(self, key: Any, reason: str) -> None:
        if key not in self._skipped:
            self._skipped.add(key)
            warn(f"Skipped {key!r}: {reason}")

    def _freeze(self, key: str, value: Any) -> tuple[str, Any] | None:
        """The value's kind, and a copy that later changes to the value cannot reach."""
        if isinstance(value, str):
            self._count(key, len(value))
            return records.TEXT, str.__str__(value)
        if isinstance(value, bytes) or _is_summary(value):
            data = value if isinstance(value, bytes) else value.SerializeToString()
            self._count(key, len(data))
            with contextlib.suppress(Exception):  # DecodeError
                event = protos.Event(summary=protos.Summary.FromString(data))
                return (PROTO, event.SerializeToString()) if event.summary.value else None
            return None
        if isinstance(value, Ready):
            self._count(key, memoryview(value.value).nbytes)
            return value
        if is_table(value):
            from nbtrain.tracking.format import frames

            self._count(key, len(encoded := frames.encode(value)))
            return records.TABLE, encoded
        for number in (int, float):  # their subclasses: IntEnum, np.float64
            if isinstance(value, number):
                return records.SCALAR, number(value)
        source = value.array if isinstance(value, Image) else value
        if isinstance(source, list | tuple | complex):
            try:
                source = np.array(source)
            except (ValueError, TypeError, RuntimeError):
                return None
        if not (hasattr(source, "__array__") and hasattr(source, "shape")):
            return None
        dtype = getattr(source, "dtype", None)
        self._count(key, math.prod(source.shape) * getattr(dtype, "itemsize", 4))
        copy = _copy(source)
        if copy is None:
            return None
        if isinstance(value, Image):
            return records.IMAGE, _Limited(copy, value.range) if value.range else copy
        number_like = not len(source.shape) and "complex" not in str(dtype)
        return records.SCALAR if number_like else records.TENSOR, copy

    def _count(self, key: str, size: int) -> None:
        if size > MAX_TENSOR_BYTES:
            raise ValueError(
                f"{key!r} takes {size / 2**20:,.0f} MiB, and the limit for one value is "
                f"{MAX_TENSOR_BYTES // 2**20} MiB. Log a slice or a summary of it."
            )
        self._array_bytes += size


class _Limited(NamedTuple):
    """An image's array, and its `range`."""

    array: Any
    limits: tuple[float, float]


class _OnDevice:
    """Copies of a JAX or PyTorch array's parts, which may still be waiting to be computed."""

    def __init__(self, shape: tuple[int, ...], parts: list[tuple[Any, Any]]) -> None:
        self._shape, self._parts = shape, parts

    def is_ready(self) -> bool:
        return all(x.is_ready() if hasattr(x, "is_ready") else x.is_cpu for _, x in self._parts)

    def fetch(self) -> np.ndarray:
        parts = [(index, _to_numpy(part)) for index, part in self._parts]
        whole = np.empty(self._shape, parts[0][1].dtype)
        for index, part in parts:
            whole[index] = part
        return whole


def _to_numpy(array: Any) -> np.ndarray:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    tensor = array.cpu().to_dense().resolve_conj()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):  # numpy has no such types of its own
        return np.asarray(tensor.float().numpy().astype(records.dtype_named(name)))
    return np.asarray(tensor.numpy())


def _distinct_shards(array: Any) -> list[Any]:
    return list({str(shard.index): shard for shard in array.addressable_shards}.values())


def _lies_elsewhere(value: Any) -> bool:
    """Whether the value is a JAX array of which only other processes hold some part."""
    if not is_instance(value, "jax.Array") or is_instance(value, "jax.Tracer"):
        return False
    local = value.is_fully_addressable
    return not local and sum(shard.data.size for shard in _distinct_shards(value)) < value.size


def _copy(source: Any) -> np.ndarray | _OnDevice | None:
    if is_instance(source, "jax.Tracer"):
        return None
    if is_instance(source, "torch.Tensor"):
        return _OnDevice(tuple(source.shape), [(..., source.detach().clone())])
    if is_instance(source, "jax.Array"):
        if not isinstance(source.dtype, np.dtype):
            return None
        # The user's next step may donate it. A copy of the whole would need every process to join.
        put, shards = importlib.import_module("jax").device_put, _distinct_shards(source)
        parts = [(one.index, put(one.data, one.device, may_alias=False)) for one in shards]
        return _OnDevice(source.shape, parts)
    masked = isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source)
    array = np.asarray(source.astype(float).filled(np.nan) if masked else source)
    array = np.array(array, array.dtype.newbyteorder("=") if array.dtype.kind in "iufc" else None)
    return array if records.storable(array.dtype) else None


def _is_summary(value: Any) -> bool:
    """Whether it is a Summary proto. TensorFlow, TensorBoard and tensorboardX each have a class."""
    return getattr(getattr(value, "DESCRIPTOR", None), "name", None) == "Summary"


def _join(kind: str, key: str, form: Any, steps: list[Any], values: list[Any]) -> list[Record]:
    if type(steps[0]) is not range:
        dtype = form[0] if type(form) is tuple else _DTYPES.get(form, object)
        record = Record(kind, key, np.array(steps, np.int64), np.array(values, dtype))
    elif all(a.stop == b.start and a.step == b.step == 1 for a, b in itertools.pairwise(steps)):
        span = np.arange(steps[0].start, steps[-1].stop, steps[0].step)
        record = Record(kind, key, span, np.concatenate(values))
    else:
        spans = [np.arange(span.start, span.stop, span.step) for span in steps]
        record = Record(kind, key, np.concatenate(spans), np.concatenate(values))
    if kind == records.IMAGE:
        record = replace(record, limits=form[-1])
    if kind in (records.TEXT, records.TABLE, PROTO) or not record.values.size:
        rows = 1
    else:
        rows = max(1, _RECORD_BYTES // record.values[:1].nbytes)
    return [record.where(slice(i, i + rows)) for i in range(0, len(record.steps), rows)]
