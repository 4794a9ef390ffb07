"""Making room on the devices: large arrays wait on the disk, and come back whatever happens."""

import contextlib
import gc
import tempfile
import weakref
from collections.abc import Container, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from nbtrain.engine.interrupts import held_back
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import is_key, is_weak
from nbtrain.engine.models.adapter import replaced
from nbtrain.engine.state import TrainState

BULKY_BYTES = 64 * 2**20  # so much is too much to hold twice
_LARGE_BYTES = 2**12


class Parked:
    """This process's shards of some arrays, in a file without a name. Zeros take no room."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this object)
        weakref.finalize(self, self._file.close)
        self._layouts: dict[Hashable, tuple[Any, ...]] = {}
        self._offsets: dict[tuple[Hashable, str], int] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._layouts

    def __setitem__(self, key: Hashable, array: jax.Array) -> None:
        for place, shard in {str(one.index): one for one in array.addressable_shards}.items():
            # A copy, since JAX would keep the host's view of the shard itself.
            raw = np.asarray(jax.device_put(shard.data, may_alias=False)).reshape(-1).view("u1")
            if raw.any():
                self._offsets[key, place] = self._file.seek(0, 2)
                self._file.write(raw.data)
        self._file.flush()
        self._layouts[key] = array.shape, array.dtype, array.sharding

    def get(self, key: Hashable, default: Any = None) -> Any:
        if key not in self:
            return default
        shape, dtype, sharding = self._layouts[key]

        def shard(index: Any) -> np.ndarray:
            values = np.zeros(sharding.shard_shape(shape), dtype)
            if (offset := self._offsets.get((key, str(index)))) is not None:
                self._file.seek(offset)
                self._file.readinto(values.reshape(-1).view("u1").data)
            return values

        return jax.make_array_from_callback(shape, sharding, shard)


def is_large(array: Any) -> bool:
    is_plain = isinstance(array, jax.Array) and not (is_key(array) or is_weak(array))
    return is_plain and array.nbytes >= _LARGE_BYTES and not array.is_deleted()


def park(arrays: dict[Any, Any]) -> Parked | None:
    """The large ones among the arrays. None if they are not bulky, or the disk has no room."""
    large = {key: array for key, array in arrays.items() if is_large(array)}
    if sum(array.nbytes for array in large.values()) > BULKY_BYTES:
        with contextlib.suppress(OSError):
            parked = Parked()
            for key, array in large.items():
                parked[key] = array
            return parked
    return None


class Held:
    """A state that takes next to no room on the devices. In its `outline`, shapes stand for the
    arrays that are parked. Those at the places `shared` stay, by default the frozen parameters."""

    def __init__(self, state: TrainState, shared: Container[int] | None = None) -> None:
        shared = state.frozen() if shared is None else shared
        self._parked = parked = park({i: x for i, x in enumerate(state.leaves) if i not in shared})
        shapes = {i: x for i, x in enumerate(state.graph.structs) if parked and i in parked}
        self.outline = state._replace(leaves=replaced(state.leaves, shapes)) if shapes else state

    def state(self) -> TrainState:
        return self.outline._replace(leaves=list(map(self._leaf, range(len(self.outline.leaves)))))

    def arrays(self, wanted: Container[str]) -> dict[str, Any]:
        names = self.outline.graph.names
        return {name: self._leaf(i) for i, name in enumerate(names) if name in wanted}

    def give_to(self, live: LiveState) -> None:
        """Make it the live state, which gets the arrays once it needs them."""
        with held_back():
            live.release(self.outline, self._leaf)
            if self._parked is not None:
                gc.collect()  # NNX's walks over a model leave cycles that hold its arrays

    def _leaf(self, i: int) -> Any:
        leaf = self.outline.leaves[i]
        return leaf if self._parked is None else self._parked.get(i, leaf)


@contextlib.contextmanager
def making_room(live: LiveState, shared: Container[int] | None = None) -> Iterator[Held]:
    """Park the live state meanwhile. It is back afterwards, unless another has taken its place."""
    with live.dispatching:  # a snapshot waits
        try:
            (held := Held(live.value, shared)).give_to(live)
            yield held
        finally:
            with held_back():
                live.take_back()
