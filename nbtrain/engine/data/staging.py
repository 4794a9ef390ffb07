"""Batches from the host, gathered in buffers that travel to the devices in one piece."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from nbtrain.engine import disk_cache
from nbtrain.engine.data.batches import Columns
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.mesh import MeshConfig, no_context_mesh, put

# A stack of small batches stays within the host's cache. One of large batches grows with the
# devices' memory, up to a length at which its dispatch no longer counts.
_SMALL_BYTES, _SMALL_BATCHES = 4 * 2**20, 1024
_LARGE_BATCHES = 64
_IN_PLACE_BATCHES = 1  # one CPU device reads the stack where it lies, best while that is cached


class StagingBuffer:
    """Consecutive batches of one spec. Each is copied at once: a loader may reuse its buffers.

    It begins with the batch whose `leaves` it is given.
    """

    def __init__(
        self,
        leaves: list[Any],
        spec: BatchSpec,
        mesh: MeshConfig,
        iterator_state: Any,
        capacity: int | None = None,
    ) -> None:
        # In the end, `spec` is without the integers that overflow.
        self.spec = self._given = spec._replace(capacity=capacity or _capacity(spec, mesh))
        self.is_bulky = self.spec.capacity * spec.batch_bytes > _SMALL_BYTES
        self.iterator_state = iterator_state
        self.count = self.taken = 0
        self.open = True
        self.stack: list[Any] | None = None
        self._mesh = mesh
        self.buffers = [_aligned(struct.shape, struct.dtype) for struct in self.spec.stack(mesh)]
        self._all_buffers = self.buffers
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers)
        self._slots = [
            (buffer[:, : leaf.shape[0]] if leaf.ndim else buffer, leaf.shape, leaf.dtype)
            for buffer, leaf in zip(self.buffers, leaves, strict=True)
        ]
        # Integers are narrowed only when the buffer is full, where one check covers all of them.
        self._wide = [
            i for i, x in enumerate(leaves) if x.dtype.kind in "iu" and x.dtype != spec.dtypes[i]
        ]
        self._narrow = [self._slots[i][0] for i in self._wide]
        for i in self._wide:
            slot, shape, dtype = self._slots[i]
            self._slots[i] = np.empty(slot.shape, dtype), shape, dtype
        self._on_host: dict[int, tuple[Any, dict[int, np.ndarray]]] = {}  # by the batch
        self.add(leaves, spec.treedef)
        self._leave_out_unfit()

    def add(self, leaves: list[Any], treedef: Any) -> bool:
        if not self.open or treedef != self._given.treedef:
            return False
        count = self.count
        for leaf, (slot, shape, dtype) in zip(leaves, self._slots):  # noqa: B905 (hot; same tree)
            if type(leaf) is not np.ndarray or leaf.shape != shape or leaf.dtype != dtype:
                return False
            slot[count] = leaf
        self.count = count + 1
        self.open = self.count < self.spec.capacity
        return True

    def keep_on_the_host(self, columns: Columns) -> None:
        """Keep the columns of the newest batch that no device takes."""
        if own := {i: columns.arrays[i].copy() for i in columns.on_host}:
            self._on_host[self.count - 1] = columns.treedef, own

    def batch(self, index: int) -> Any:
        """A batch again, with all its columns."""
        leaves = [slot[index, ...] for slot, *_ in self._slots]
        treedef, own = self._on_host.get(index, (self._given.treedef, {}))
        for i, array in own.items():
            leaves.insert(i, array)
        return treedef.unflatten(leaves)

    def retire(self) -> int:
        """Let go of all that `batch` does not need. Returns the bytes of what is left."""
        self.stack, self.buffers, self._all_buffers = None, [], []
        if 2 * self.count <= self.spec.capacity:
            self._slots = [
                (x[: self.count].copy(), shape, dtype) for x, shape, dtype in self._slots
            ]
        on_host = (array for _, own in self._on_host.values() for array in own.values())
        return sum(slot.nbytes for slot, *_ in self._slots) + sum(x.nbytes for x in on_host)

    def close(self) -> None:
        self.open = False
        self._leave_out_unfit()
        for i, narrow in zip(self._wide, self._narrow, strict=True):
            narrow[: self.count] = self._slots[i][0][: self.count]
        self._wide, self._narrow = [], []

    def send(self) -> list[Any]:
        if self.stack is None:
            self.close()
            mesh, capacity = self._mesh, self.spec.capacity
            shardings = tuple(struct.sharding for struct in self.spec.stack(mesh))
            # Of a bulky stack only the filled part travels, rounded up so that few shapes compile.
            is_cut = self.is_bulky and _is_copied(mesh)
            length = 2 ** (self.count - 1).bit_length() if is_cut else capacity
            stack = [put(x[:length], to) for x, to in zip(self.buffers, shardings, strict=True)]
            if length < capacity:
                with no_context_mesh():
                    stack = _lengthener(capacity, shardings)(stack)
            self.stack = stack
        return self.stack

    def _leave_out_unfit(self) -> None:
        wide = {i: self._slots[i][0][: self.count] for i in self._wide}
        if unfit := self._given.out_of_range(wide):
            self.spec = self._given.without(unfit)
            self.buffers = [x for i, x in enumerate(self._all_buffers) if i not in unfit]


def _capacity(spec: BatchSpec, mesh: MeshConfig) -> int:
    """A stack's length, from the shapes and the devices alone, so all fits have one program."""
    small = min(_SMALL_BATCHES, _SMALL_BYTES // max(1, spec.batch_bytes))
    if small >= _LARGE_BATCHES:
        return small
    share = spec.with_rows(mesh.rows_per_replica(spec.rows), 1).device_bytes(mesh)
    large = _LARGE_BATCHES if _is_copied(mesh) else _IN_PLACE_BATCHES
    return max(1, small, min(large, mesh.room_for_a_stack() // share))


def _is_copied(mesh: MeshConfig) -> bool:
    return mesh.platform != "cpu" or mesh.jax_mesh.size > 1


@functools.lru_cache(64)
def _lengthener(capacity: int, shardings: tuple[Any, ...]) -> Any:
    def lengthen(stack: list[Any]) -> list[Any]:
        return [jnp.pad(x, [(0, capacity - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in stack]

    return disk_cache.jit(lengthen, out_shardings=list(shardings))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty buffer at a multiple of 64 bytes, which JAX on a CPU takes without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
