"""`jax.random.fold_in` as straight-line code, with the same bits. On a CPU, JAX makes a loop of its
rounds, and each step's key takes three of those."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Threefry-2x32, with 20 rounds.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def faster(eqn: Any) -> Callable[..., jax.Array] | None:
    key, data = (one.aval for one in eqn.invars)
    is_one_key = str(key.dtype) == "key<fry>" and not (key.shape or data.shape)
    return _fold_in if is_one_key and data.dtype == np.uint32 else None


def _fold_in(key: jax.Array, data: jax.Array) -> jax.Array:
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ _PARITY
    a, b = first, data + second
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
    return jax.random.wrap_key_data(jnp.stack([a, b]), impl="threefry2x32")
