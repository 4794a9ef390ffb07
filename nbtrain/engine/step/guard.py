"""Skipping a step on the device, where it turns out not to be finite."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nbtrain.engine.models.adapter import Changes
from nbtrain.engine.step.metrics import as_stored


def guarded(
    losses: Iterable[Any], leaves: Sequence[Any], changes: Changes, streams: Container[int]
) -> tuple[jax.Array, Changes]:
    """Whether the step is sound, and its changes if so. Else only the random streams move on.

    A value that was not finite before, such as a running minimum, may stay so.
    """
    sound = jnp.bool_(True)
    for loss in losses:
        sound &= jnp.isfinite(loss).all()
    for i, new in changes.items():
        if jnp.issubdtype(new.dtype, jnp.inexact):
            sound &= (jnp.isfinite(as_stored(new)) | ~jnp.isfinite(leaves[i])).all()
    return sound, {
        i: new if i in streams else jax.lax.select(sound, new, leaves[i])
        for i, new in changes.items()
    }
