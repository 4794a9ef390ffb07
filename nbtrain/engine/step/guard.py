"""Skipping a step on the device, where it turns out not to be finite."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nbtrain.engine.models.adapter import Changes
from nbtrain.engine.step.metrics import as_stored


def is_sound(losses: Iterable[Any], leaves: Sequence[Any], changes: Changes) -> jax.Array:
    """Whether the step is finite. A value that was not before, such as a minimum, may stay so."""
    checks = [jnp.isfinite(loss) for loss in losses]
    for i, new in changes.items():
        if jnp.issubdtype(new.dtype, jnp.inexact):
            checks.append(jnp.isfinite(as_stored(new)) | ~jnp.isfinite(leaves[i]))
    # A reduction is a small step's dearest part, and on a CPU one of floats is the fastest.
    by_shape: dict[tuple[int, ...], Any] = {}
    for check in checks:
        by_shape[check.shape] = by_shape.get(check.shape, True) & check
    return jnp.asarray(sum(jnp.where(x, 0.0, 1.0).sum() for x in by_shape.values()) == 0)


def only_if(sound: Any, leaves: Sequence[Any], changes: Changes, always: Container[int]) -> Changes:
    return {
        i: new if i in always else jax.lax.select(sound, new, leaves[i])
        for i, new in changes.items()
    }
