"""Making room on the devices for a restore, in a way that a broken-off restore can undo."""

import contextlib
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nbtrain.engine.live import LiveState


@contextlib.contextmanager
def making_room(live: LiveState) -> Iterator[None]:
    """Park the optimizer's large arrays on the disk meanwhile. After an error they are back."""
    try:
        if indices := live.value.bulky():
            with contextlib.suppress(OSError):  # without room on the disk, they stay where they are
                parked = _Parked({i: live.value.leaves[i] for i in indices})
                live.release(indices, parked.array)
        yield
    except BaseException:
        live.take_back()
        raise


class _Parked:
    """This process's shards of some arrays, in a file without a name. Zeros take no room."""

    def __init__(self, arrays: dict[int, Any]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this object)
        weakref.finalize(self, self._file.close)
        self._layouts = {i: (x.shape, x.dtype, x.sharding) for i, x in arrays.items()}
        self._offsets: dict[tuple[int, str], int] = {}
        for i, array in arrays.items():
            for place, shard in {str(one.index): one for one in array.addressable_shards}.items():
                # A copy, since JAX would keep the host's view of the shard itself.
                raw = np.asarray(jax.device_put(shard.data, may_alias=False)).reshape(-1).view("u1")
                if raw.any():
                    self._offsets[i, place] = self._file.tell()
                    self._file.write(raw.data)
        self._file.flush()

    def array(self, i: int) -> jax.Array:
        shape, dtype, sharding = self._layouts[i]

        def shard(index: Any) -> np.ndarray:
            values = np.zeros(sharding.shard_shape(shape), dtype)
            if (offset := self._offsets.get((i, str(index)))) is not None:
                self._file.seek(offset)
                self._file.readinto(values.reshape(-1).view("u1").data)
            return values

        return jax.make_array_from_callback(shape, sharding, shard)
