"""Short checksums of arrays, which tell whether two states or two data sets are the same."""

import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine import disk_cache, hosts
from nbtrain.engine.mesh import is_key, no_context_mesh

_BLOCK_BYTES = 2**20
# A larger array is summed where it lies. Runs store these digests, so the limit cannot change.
_ON_THE_HOST_BYTES = 4 * 2**20

_known: dict[tuple[int, Any], str] = {}


def of_all(parts: Iterable[object]) -> str:
    return hashlib.blake2s(repr(list(parts)).encode(), digest_size=8).hexdigest()


def of_numpy(array: np.ndarray) -> str:
    """The CRC-32C of an array's bytes in C order. Only a block of rows is copied at a time."""
    array, crc = np.atleast_1d(array), 0
    rows = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        crc = google_crc32c.extend(crc, array[start : start + rows].tobytes())
    return f"{crc:08x}"


def of_array(array: Any) -> str:
    """An array's digest, whatever its sharding. Among several processes, all must call this."""
    return once(array, _of_jax) if isinstance(array, jax.Array) else of_numpy(array)


def of_arrays(arrays: dict[str, Any]) -> str:
    return of_all((name, of_array(arrays[name])) for name in sorted(arrays))


@no_context_mesh()
def are_equal(a: jax.Array, b: jax.Array) -> bool:
    """Whether two arrays of one type hold the same bits. Among several processes, all must ask."""
    a, b = (jax.random.key_data(x) if is_key(x) else x for x in (a, b))
    if a.nbytes <= _ON_THE_HOST_BYTES:
        return hosts.to_numpy(a).tobytes() == hosts.to_numpy(b).tobytes()
    return bool(_are_equal(a, b))


def once(array: jax.Array, digest: Callable[[Any], str]) -> str:
    """`digest(array)`, kept for as long as the array lives, since a JAX array never changes."""
    if (key := (id(array), digest)) not in _known:
        _known[key] = digest(array)
        weakref.finalize(array, _known.pop, key, None).atexit = False
    return _known[key]


def _of_jax(array: Any) -> str:
    if is_key(array):
        with no_context_mesh():
            array = jax.random.key_data(array)
    if array.nbytes <= _ON_THE_HOST_BYTES:
        return of_numpy(hosts.to_numpy(array))
    with no_context_mesh():
        return f"{int(_mixed_sum(array)):08x}"


def _words(array: jax.Array) -> jax.Array:
    array = jax.device_put(array, jax.memory.Space.Device)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    wide = array if array.dtype.itemsize >= 4 else array.astype(np.float32)
    return jax.lax.bitcast_convert_type(wide, np.uint32)


@disk_cache.jit
def _are_equal(a: jax.Array, b: jax.Array) -> jax.Array:
    return (_words(a) == _words(b)).all()


@disk_cache.jit
def _mixed_sum(array: jax.Array) -> jax.Array:
    """The sum of the words, each mixed with its place. Integer sums are the same in any order."""
    words = _words(array)
    place = jnp.zeros((), np.uint32)
    for axis, size in enumerate(words.shape):
        place = place * np.uint32(size) + jax.lax.broadcasted_iota(np.uint32, words.shape, axis)
    mixed = words + place * np.uint32(0x9E3779B1)
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        mixed = (mixed ^ mixed >> 15) * np.uint32(factor)
    return (mixed ^ mixed >> 16).sum(dtype=np.uint32)
