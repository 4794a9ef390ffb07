"""JAX's default random generator as straight-line code, with the same bits. On a CPU, JAX makes a
loop of its rounds, and each draw, split and fold takes one of those."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Form = Callable[..., jax.Array]

# Threefry-2x32, with 20 rounds.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def faster_fold(eqn: Any) -> Form | None:
    data = eqn.invars[1].aval
    return _fold_in if _is_one_key(eqn) and not data.shape and data.dtype == np.uint32 else None


def faster_split(eqn: Any) -> Form | None:
    shape = eqn.params["shape"]
    return (lambda key: _fold_in(key, _places(shape))) if _goes_by_places(eqn) else None


def faster_draw(eqn: Any) -> Form | None:
    def draw(key: jax.Array) -> jax.Array:
        bits = jnp.bitwise_xor(*_hash(key, _places(eqn.params["shape"])))
        return bits.astype(eqn.outvars[0].aval.dtype)

    return draw if _goes_by_places(eqn) and eqn.params["bit_width"] <= 32 else None


def _is_one_key(eqn: Any) -> bool:
    key = eqn.invars[0].aval
    return str(key.dtype) == "key<fry>" and not key.shape


def _goes_by_places(eqn: Any) -> bool:
    """Whether each entry of the result is a hash of its own flat index, and that fits one word."""
    settings: Any = jax.config
    is_short = math.prod(eqn.params["shape"]) < 2**32
    return settings.jax_threefry_partitionable and _is_one_key(eqn) and is_short


def _places(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


def _fold_in(key: jax.Array, data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack(_hash(key, data), -1), impl="threefry2x32")


def _hash(key: jax.Array, data: jax.Array) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ _PARITY
    a, b = first, data + second
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
    return a, b
