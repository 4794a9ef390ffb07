"""A snapshot as bytes: the length of a JSON text, that text, and the arrays that it refers to."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from nbtrain.views.model.snapshot import Snapshot


def encode(snapshot: Snapshot) -> bytes:
    """The snapshot's bytes. An array lies plane by plane, all first bytes and then all second,
    which compresses well. Equal arrays, such as the steps of several curves, are there once."""
    offsets: dict[bytes, int] = {}
    arrays = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            array = np.ascontiguousarray(narrow(value)).reshape(-1, 1)
            data = array.view(np.uint8).T.tobytes()
            if data not in offsets:
                offsets[data] = len(arrays)
                arrays.extend(data)
            return {"$array": [array.dtype.name, offsets[data], array.size]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$number": json.dumps(value)}
        if isinstance(value, dict):  # users' keys, which could be "__proto__" or "$array"
            return {"$map": [[key, plain(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if dataclasses.is_dataclass(value):
            return {name: plain(item) for name, item in vars(value).items()}
        return value

    text = json.dumps(plain(snapshot), separators=(",", ":")).encode()
    return len(text).to_bytes(4, "little") + text + arrays


def narrow(array: np.ndarray) -> np.ndarray:
    """The array in the smallest of the page's types that changes no value."""
    if array.dtype.kind in "biu":
        low, high = int(array.min(initial=0)), int(array.max(initial=0))
        kinds = np.iinfo(np.uint8), np.iinfo(np.int16), np.iinfo(np.int32)
        fitting = (kind.dtype for kind in kinds if kind.min <= low <= high <= kind.max)
        return array.astype(next(fitting, np.float64), copy=False)
    with np.errstate(all="ignore"):
        single = array.astype(np.float32, copy=False)
    exact = single is array or np.array_equal(single, array, equal_nan=True)
    return single if exact else array.astype(np.float64, copy=False)
