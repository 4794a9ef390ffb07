"""Skipping a step on the device, where it turns out not to be finite."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nbtrain.engine.models.adapter import Changes
from nbtrain.engine.step.metrics import as_stored


def is_sound(losses: Iterable[Any], leaves: Sequence[Any], changes: Changes) -> jax.Array:
    """Whether the step is finite. A value that was not before, such as a minimum, may stay so."""
    sound = jnp.bool_(True)
    for loss in losses:
        sound &= jnp.isfinite(loss).all()
    for i, new in changes.items():
        if jnp.issubdtype(new.dtype, jnp.inexact):
            sound &= (jnp.isfinite(as_stored(new)) | ~jnp.isfinite(leaves[i])).all()
    return sound


def only_if(sound: Any, leaves: Sequence[Any], changes: Changes, always: Container[int]) -> Changes:
    return {
        i: new if i in always else jax.lax.select(sound, new, leaves[i])
        for i, new in changes.items()
    }
