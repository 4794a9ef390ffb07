"""Batches as a program reads them from the device: stacked, and described by a spec."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import jax
import numpy as np

from nbtrain.engine import chips
from nbtrain.engine.batch_nodes import HostColumn, Refusal
from nbtrain.engine.mesh import MeshConfig, check_range


class BatchSpec(NamedTuple):
    """What a program is compiled for: a batch's arrays, and how many batches lie in one stack.

    With `pool_rows`, the stack holds row numbers, and the rows lie in a pool of that length.
    """

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    capacity: int = 1
    pool_rows: int | None = None

    @property
    def rows(self) -> int:
        """It is 0 without data."""
        return next((shape[0] for shape in self.shapes if shape), 0)

    @property
    def batch_bytes(self) -> int:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs)

    def device_bytes(self, mesh: MeshConfig) -> int:
        """The bytes of one batch that lies whole on a device, with the chip's padding."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(chips.matrix_bytes(mesh.platform, *pair) for pair in pairs)

    def is_within(self, other: BatchSpec) -> bool:
        """Whether it has the same arrays, and none of them is larger along any axis."""
        if self is other or self.treedef != other.treedef:
            return self is other
        pairs = zip(self.shapes, other.shapes, strict=True)
        return all(len(a) == len(b) and all(map(operator.le, a, b)) for a, b in pairs)

    def with_rows(self, rows: int, capacity: int) -> BatchSpec:
        shapes = tuple((rows, *shape[1:]) if shape else shape for shape in self.shapes)
        return self._replace(shapes=shapes, capacity=capacity)

    def without(self, refusals: dict[int, Refusal]) -> BatchSpec:
        """The spec with some of its arrays left on the host."""
        if not refusals:
            return self
        if not any(shape for i, shape in enumerate(self.shapes) if i not in refusals):
            HostColumn(next(iter(refusals.values()))).refuse()  # nothing else is left to read
        every = range(len(self.shapes))
        nodes = [HostColumn(refusals[i]) if i in refusals else i for i in every]
        kept, treedef = jax.tree.flatten(self.treedef.unflatten(nodes))
        shapes, dtypes = tuple(self.shapes[i] for i in kept), tuple(self.dtypes[i] for i in kept)
        return self._replace(treedef=treedef, shapes=shapes, dtypes=dtypes)

    def out_of_range(self, arrays: dict[int, np.ndarray]) -> dict[int, Refusal]:
        """A refusal for each array that holds integers too wide for the devices, such as ids."""
        refusals, names = {}, list(self.describe()) if arrays else []
        for i, array in arrays.items():
            try:
                check_range(names[i], array, self.dtypes[i])
            except ValueError as error:
                refusals[i] = Refusal(ValueError, str(error))
        return refusals

    def batch(self) -> Any:
        return self.treedef.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def stack(self, mesh: MeshConfig) -> list[jax.ShapeDtypeStruct]:
        """A stack's shapes. Rows are padded for the transfer alone: `read` cuts them back."""

        def stacked(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            if not shape:
                return jax.ShapeDtypeStruct((self.capacity,), dtype, sharding=mesh.replicated)
            padded = (self.capacity, mesh.padded(shape[0]), *shape[1:])
            return jax.ShapeDtypeStruct(padded, dtype, sharding=mesh.by_rows(1))

        if self.pool_rows is not None:
            return [stacked((self.rows,), np.int32)]
        return list(map(stacked, self.shapes, self.dtypes))

    def pool(self, mesh: MeshConfig) -> list[jax.ShapeDtypeStruct]:
        if self.pool_rows is None:
            return []
        return [
            jax.ShapeDtypeStruct(
                flat_shape((self.pool_rows, *shape[1:])), dtype, sharding=mesh.replicated
            )
            for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
        ]

    def read(self, stack: list[Any], pool: list[Any], index: Any, mesh: MeshConfig) -> Any:
        leaves = [
            jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
            for x in stack
        ]
        if self.pool_rows is not None:
            leaves = take_rows(pool, leaves[0], self.shapes)
        rows = mesh.by_rows()
        leaves = [mesh.constrain(x[: self.rows], rows) if x.ndim else x for x in leaves]
        return self.treedef.unflatten(leaves)

    def describe(self) -> dict[str, str]:
        return {
            f"batch{jax.tree_util.keystr(path)}": f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in jax.tree_util.tree_leaves_with_path(self.batch())
        }


class BatchSlice(NamedTuple):
    """Batches `start` to `start + size` of a stack that lies on the devices."""

    spec: BatchSpec
    stack: list[Any]
    pool: list[Any]
    start: int
    size: int
    is_bulky: bool = False  # the stack is its own, and takes much of a device's memory


def flat_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An array's shape in a pool. A TPU pads the last axis to 128, be it an image's 3 colours."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape


def take_rows(pool: list[Any], rows: Any, shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
    """Some rows of a pool, in the shapes that they have in a batch."""
    taken = (x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False) for x in pool)
    return [x.reshape(*rows.shape, *shape[1:]) for x, shape in zip(taken, shapes, strict=True)]
