"""The data of an `Arrays` at one moment, and the digest that tells when it has changed."""

import os
from typing import Any

import jax
import numpy as np

from nbtrain.engine import digests
from nbtrain.engine.batch_nodes import column_orders
from nbtrain.engine.data.batches import Columns, mapped_file
from nbtrain.engine.data.pools import Pool

_CHECKED_AT_ONCE_BYTES = 64 * 2**20


class Contents:
    """Checked columns, the spec of all their rows as one batch, and their copy on the devices."""

    def __init__(self, columns: Columns, digest: str | None = None) -> None:
        leaves, whole = columns.for_the_devices("data")
        for name, array in zip(columns.names, columns.arrays, strict=True):
            if not array.ndim:
                raise ValueError(
                    f"data{name} is a scalar. Give it one row per example, or drop it."
                )
        columns.check_lengths("data", range(len(columns.arrays)))
        # A large mapped file takes long to read, so it is checked as it goes to the devices.
        quick = {
            i: leaf
            for i, leaf in enumerate(leaves)
            if leaf.nbytes <= _CHECKED_AT_ONCE_BYTES or mapped_file(leaf) is None
        }
        unfit = whole.out_of_range(quick)
        self.columns, self.digest, self.whole = columns, digest, whole.without(unfit)
        self.pool = Pool([leaf for i, leaf in enumerate(leaves) if i not in unfit], self.whole)


def digest_of(columns: Columns) -> str:
    """A digest of the names, the shapes and the values. Of Python's objects, only texts count."""
    layout = column_orders(columns.treedef.unflatten(columns.arrays))
    triples = zip(columns.names, columns.arrays, columns.given, strict=True)
    own = [(name, x.shape, x.dtype.name, _digest(x, given)) for name, x, given in triples]
    return digests.of_all([*layout.items(), *own])


def _digest(array: np.ndarray, given: Any) -> object:
    if isinstance(given, jax.Array):
        return digests.once(given, _of_jax)
    file = mapped_file(array) if array.nbytes > _CHECKED_AT_ONCE_BYTES else None
    if file is not None and file.mode == "r" and os.path.exists(file.filename or ""):
        about, start = os.stat(file.filename or ""), array.ctypes.data - file.ctypes.data
        return about.st_size, about.st_mtime_ns, file.offset + start, array.strides
    if array.dtype.kind in "OT":
        return digests.of_all(x if isinstance(x, str | bytes) else None for x in array.flat)
    return digests.of_numpy(array)


def _of_jax(array: jax.Array) -> str:
    return digests.of_numpy(np.asarray(array))
