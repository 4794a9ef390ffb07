"""A record: one key's values at some steps, and its encoding as a TensorBoard event.

docs/reference/run-format.md specifies the encoding.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrain.tracking.format import protos

SCALAR = "scalar"
REPLICAS = "replicas"
TENSOR = "tensor"
IMAGE = "image"
TEXT = "text"
HISTOGRAM = "histogram"
TABLE = "table"
NOTE = "note"
WRITE = "write"  # its key is the number of bytes that follow, and that count only together
PROTO = "proto"  # an Event for TensorBoard alone; never in data/*.rec
PICTURED = (TENSOR, IMAGE, TEXT, HISTOGRAM, TABLE)
OF_A_HISTORY = (SCALAR, REPLICAS, NOTE, *PICTURED)
KINDS = (*OF_A_HISTORY, WRITE)

# The keys of notes.
CLOCK = "seconds"  # in fits
UNSCHEDULED = "unscheduled"  # an evaluation that ran only because a fit ended
ENDED = "ended"  # a fit ended here without a checkpoint, or a value was added after a crash
FINISHED = "finished"  # a fit has met its budget here
CHANGES = "changes"
SKIPS = "skips"
JOURNAL = "journal"
DIGEST = "digest"  # of the state, as a step has left it
EDITED = "edited"  # a callback has changed what this step's evaluation sees: to this digest, if any
PROGRAMS = "programs"  # the digests of those that train from this step on
EXPLANATION = "explanation"
RECIPE = "recipe"  # with which the run trains from this step on
EXAMPLES = "examples"  # the token of the file of the rows' losses up to this step
UNLEARNED = "unlearned"  # a summary of those
BACKFILL = "backfill/"  # then a digest of its arguments. How far it has come, and what it added
ADDED = "added/"  # then a key. A backfill has added that evaluation's value at this step

LAYERS = "layers/norms"  # the tensor of watch="layers"; nbtrain/engine/step/probes.py has it too

# TensorFlow's DataType numbers.
_STRING = 7
_CODES = {
    np.dtype(name): code
    for name, code in {
        "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6,
        "complex64": 8, "int64": 9, "bool": 10, "uint16": 17, "complex128": 18,
        "float16": 19, "uint32": 22, "uint64": 23,
    }.items()
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LIST_FIELDS = {1: "float_val", 2: "double_val", 9: "int64_val", 10: "bool_val"}


@dataclass(frozen=True, slots=True)
class Record:
    """One key's values: `values[i]` belongs to `steps[i]`. Text and huge ints are objects."""

    kind: str
    key: str
    steps: np.ndarray
    values: np.ndarray
    limits: tuple[float, float] | None = None  # of an image, the values of black and of white

    def where(self, chosen: Any) -> Record:
        return Record(self.kind, self.key, self.steps[chosen], self.values[chosen], self.limits)

    def in_order(self) -> Record:
        """The record with each step once, ascending. The last value written at a step counts."""
        if (self.steps[1:] > self.steps[:-1]).all():
            return self
        _, from_end = np.unique(self.steps[::-1], return_index=True)
        return self.where(len(self.steps) - 1 - from_end)


def join(records: Sequence[Record]) -> Record:
    """One key's records as one, in order, in a dtype that changes no value."""
    parts = [record.values for record in records]
    if records[0].kind == REPLICAS:
        # A run can go on with another number of devices.
        width = max(part.shape[1] for part in parts)
        parts = [pad_replicas(part, width) for part in parts]
    if len({part.dtype for part in parts}) > 1:
        parts = [widen(part) for part in parts]
        exact = all(map(fits_float, parts)) or len({part.dtype.kind for part in parts}) == 1
        parts = parts if exact else [part.astype(object) for part in parts]
    steps = np.concatenate([record.steps for record in records])
    return Record(records[0].kind, records[0].key, steps, np.concatenate(parts)).in_order()


def pad_replicas(rows: np.ndarray, width: int) -> np.ndarray:
    missing = width - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, missing)), constant_values=np.nan) if missing else rows


def fits_float(values: np.ndarray) -> bool:
    """Whether float64 holds each of the values exactly."""
    if values.dtype.kind in "iu":
        return not values.size or max(-int(values.min()), int(values.max())) <= 2**53
    return values.dtype.kind != "O"


def as_floats(values: np.ndarray) -> np.ndarray:
    """The nearest real numbers, for drawing."""
    if values.dtype.kind == "O":
        return np.clip(values, -1e308, 1e308).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(values) if values.dtype.kind == "c" else values, np.float64)


def nbytes(values: np.ndarray) -> int:
    """About how many bytes the values take when stored."""
    texts = values.flat if values.dtype.kind == "O" else ()
    return int(values.nbytes) + sum(len(text) for text in texts if isinstance(text, str))


def storable(dtype: np.dtype) -> bool:
    return dtype in _CODES or dtype.type.__module__ == "ml_dtypes"


@functools.cache
def dtype_named(name: str) -> np.dtype:
    if known := [dtype for dtype in _CODES if dtype.name == name]:
        return known[0]
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def widen(values: np.ndarray) -> np.ndarray:
    """The values with bfloat16, float8 and int4 as float32, which holds them exactly."""
    return values.astype(np.float32) if values.dtype.type.__module__ == "ml_dtypes" else values


def fill_tensor(proto: Any, array: np.ndarray) -> None:
    proto.tensor_shape.SetInParent()
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    if array.dtype.kind == "O":
        proto.dtype = _STRING
        texts = (item if isinstance(item, str) else hex(item) for item in array.flat)
        proto.string_val.extend(text.encode(errors="surrogatepass") for text in texts)
    else:
        array = widen(array)
        proto.dtype = _CODES[array.dtype]
        proto.tensor_content = array.tobytes()


def read_tensor(proto: Any) -> np.ndarray:
    """The array in a TensorProto. Its bytes decide the memory taken, never its stated shape."""
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if proto.dtype == _STRING:
        texts = [item.decode(errors="surrogatepass") for item in proto.string_val]
        return np.array(texts, object).reshape(shape)
    if proto.dtype not in _DTYPES:
        raise ValueError(f"unknown tensor type {proto.dtype}")
    dtype = _DTYPES[proto.dtype]
    if content := proto.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    listed = getattr(proto, _LIST_FIELDS.get(proto.dtype, "int_val")) if math.prod(shape) else ()
    return np.array(listed, dtype).reshape(shape)


def encode(record: Record) -> bytes:
    event = protos.Event(wall_time=time.time(), step=int(record.steps[0]))
    value = event.summary.value.add(tag=f"{record.kind}/{record.key}")
    fill_tensor(value.tensor, record.values)
    if record.values.dtype.type.__module__ == "ml_dtypes":
        value.metadata.display_name = record.values.dtype.name
    if record.limits is not None:
        value.metadata.summary_description = " ".join(map(repr, record.limits))
    if len(record.steps) > 1 and (record.steps[1:] - record.steps[:-1] != 1).any():
        fill_tensor(event.summary.value.add(tag="steps").tensor, record.steps)
    return bytes(event.SerializeToString())


def decode(data: bytes) -> Record | None:
    """The record in a frame's payload, or None if it holds something else."""
    try:
        event = protos.Event.FromString(data)
        value, *rest = event.summary.value
        kind, _, key = value.tag.partition("/")
        values = read_tensor(value.tensor)
        if value.metadata.display_name:
            values = values.astype(dtype_named(value.metadata.display_name))
        elif kind == SCALAR and values.dtype.kind == "O":
            values = np.array([int(text, 16) for text in values], object)
        limits = None
        if value.metadata.summary_description:
            low, high = map(float, value.metadata.summary_description.split())
            limits = low, high
        # Empty tensors take no bytes, so their steps must, or a shape would decide the memory.
        if len(values) > len(data):
            return None
        steps = read_tensor(rest[0].tensor) if rest else event.step + np.arange(len(values))
    except Exception:  # protobuf, numpy and ml_dtypes each have their own errors for bad bytes
        return None
    rank = {SCALAR: 1, NOTE: 1, TEXT: 1, REPLICAS: 2, TABLE: 2, HISTOGRAM: 3}.get(kind, values.ndim)
    sound = values.ndim == rank and steps.shape == values.shape[:1] and len(steps) > 0
    return Record(kind, key, steps.astype(np.int64, copy=False), values, limits) if sound else None


def peek_tag(head: bytes) -> bytes | None:
    """The tag of an encoded record, from its first bytes, without decoding its values."""
    try:
        at = 9 if head[0] == 0x09 else 0  # Event.wall_time
        if head[at] == 0x10:  # Event.step
            _, at = _varint(head, at + 1)
        for field in (0x2A, 0x0A, 0x0A):  # Event.summary, Summary.value, Value.tag
            if head[at] != field:
                return None
            length, at = _varint(head, at + 1)
        return head[at : at + length]
    except IndexError:
        return None


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 0x80:
        number |= (data[at] & 0x7F) << shift
        shift, at = shift + 7, at + 1
    return number | data[at] << shift, at + 1
