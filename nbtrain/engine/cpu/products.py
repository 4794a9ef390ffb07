"""For inputs such as `[batch, time, features]`, a dense layer's gradient sums over several leading
axes. XLA copies a transposed operand for that, and for a sum over one axis it does not."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def faster(eqn: Any) -> Callable[..., jax.Array] | None:
    (summed, theirs), (batched, _) = eqn.params["dimension_numbers"]
    count = len(summed)

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        flat = [x.reshape(math.prod(x.shape[:count]), -1) for x in (left, right)]
        out = lax.dot_general(flat[0], flat[1], (((0,), (0,)), ((), ())), eqn.params["precision"])
        return out.reshape(left.shape[count:] + right.shape[count:])

    is_deep = count > 1 and not batched and tuple(summed) == tuple(theirs) == (*range(count),)
    return product if is_deep else None
