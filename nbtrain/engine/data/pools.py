"""The rows of an `Arrays` on the devices. All of them in a process share one budget."""

import threading
import weakref
from typing import Any

import jax
import numpy as np

from nbtrain.engine.data.batches import mapped_file
from nbtrain.engine.data.spec import BatchSpec, flat_shape
from nbtrain.engine.mesh import MeshConfig, check_range, put

_lock = threading.Lock()
_placed: weakref.WeakKeyDictionary["Pool", None] = weakref.WeakKeyDictionary()  # the oldest first


class Pool:
    """Rows that go to the devices when they are read, and leave when others need the room."""

    def __init__(self, leaves: list[np.ndarray], whole: BatchSpec) -> None:
        self._leaves, self._whole = leaves, whole
        self._arrays: dict[Any, list[jax.Array]] = {}  # by mesh

    def on(self, mesh: MeshConfig) -> list[jax.Array]:
        with _lock:
            _placed.pop(self, None)
            if mesh.jax_mesh not in self._arrays:
                pairs = list(zip(self._leaves, self._whole.dtypes, strict=True))
                for name, (leaf, dtype) in zip(self._whole.describe(), pairs, strict=True):
                    check_range(name, leaf, dtype)
                self._make_room(mesh)
                flat = (_own(x, dtype, mesh).reshape(flat_shape(x.shape)) for x, dtype in pairs)
                self._arrays[mesh.jax_mesh] = [put(x, mesh.replicated) for x in flat]
            _placed[self] = None
            return self._arrays[mesh.jax_mesh]

    def _make_room(self, mesh: MeshConfig) -> None:
        pools, devices = [*_placed, self], set(mesh.jax_mesh.devices.flat)
        copies = (sum(not devices.isdisjoint(x.devices.flat) for x in one._arrays) for one in pools)
        sizes = [one._whole.device_bytes(mesh) * n for one, n in zip(pools, copies, strict=True)]
        missing = sum(sizes) + self._whole.device_bytes(mesh) - mesh.room_for_data()
        for pool, size in zip(pools, sizes, strict=True):
            if missing > 0:
                pool._arrays, missing = {}, missing - size


def _own(leaf: np.ndarray, dtype: np.dtype, mesh: MeshConfig) -> np.ndarray:
    """The array, copied on a CPU, where JAX may use its memory and a change would show at once."""
    is_fixed = mapped_file(leaf) is not None and not leaf.flags.writeable
    return np.array(leaf, dtype, copy=True if mesh.platform == "cpu" and not is_fixed else None)
