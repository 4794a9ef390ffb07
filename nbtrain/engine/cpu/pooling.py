"""Pooling and its gradient as operations on slices, which XLA vectorizes and fuses."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nbtrain.engine.cpu import windows

REDUCTIONS = {
    "reduce_window_max": (lax.max, -math.inf),
    "reduce_window_min": (lax.min, math.inf),
    "reduce_window_sum": (lax.add, 0),
}


def faster(eqn: Any) -> Callable[..., jax.Array] | None:
    params, (join, fill) = eqn.params, REDUCTIONS[eqn.primitive.name]
    window, counts = params["window_dimensions"], eqn.outvars[0].aval.shape

    def pool(x: jax.Array) -> jax.Array:
        x = windows.padded(x, fill, params["padding"], params["base_dilation"])
        seen = windows.slices(
            x, window, params["window_dilation"], params["window_strides"], counts
        )
        return functools.reduce(join, seen)

    return pool if math.prod(window) <= windows.MAX_PLACES else None


def faster_gradient(eqn: Any) -> Callable[..., jax.Array] | None:
    """Of a maximum or a minimum. As in XLA, all of it goes to the first of equal values."""
    params, stays = eqn.params, eqn.params["select_prim"].bind
    window, strides = params["window_dimensions"], params["window_strides"]
    ones, fill = (1,) * len(window), -math.inf if params["select_prim"] is lax.ge_p else math.inf

    def scatter(gradient: jax.Array, given: jax.Array) -> jax.Array:
        x = windows.padded(given, fill, params["padding"], ones)
        best, *others = windows.slices(x, window, ones, strides, gradient.shape)
        winner = jnp.zeros(best.shape, jnp.int32)
        for i, other in enumerate(others, 1):
            kept = stays(best, other)
            best, winner = jnp.where(kept, best, other), jnp.where(kept, winner, i)
        lows = [low for low, _ in params["padding"]]
        if window == strides:
            whole = _tiled(gradient, winner, window)
            return windows.spread(whole, [-low for low in lows], ones, given.shape)
        parts = (
            windows.spread(
                jnp.where(winner == i, gradient, 0),
                list(map(operator.sub, place, lows)),
                strides,
                given.shape,
            )
            for i, place in enumerate(windows.places(window))
        )
        return functools.reduce(operator.add, parts)

    return scatter if math.prod(window) <= windows.MAX_PLACES else None


def _tiled(gradient: jax.Array, winner: jax.Array, window: windows.Sizes) -> jax.Array:
    """Where the windows lie side by side, each place gets an axis, and nothing needs adding."""
    apart = [size for count in gradient.shape for size in (count, 1)]
    numbers = jnp.arange(math.prod(window)).reshape([size for n in window for size in (1, n)])
    whole = jnp.where(winner.reshape(apart) == numbers, gradient.reshape(apart), 0)
    return whole.reshape(list(map(operator.mul, gradient.shape, window)))
