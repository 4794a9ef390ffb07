"""A step's part in mixed precision and in the average. Together they are this plain loop:

grads = grad(lambda w: loss(w) * scale)(weights).astype(float32) / scale
if finite(grads):
    masters = apply_updates(masters, optimizer.update(grads))
    weights = masters.astype(weights.dtype)
    average = ema * average + (1 - ema) * masters
scale = scale / 2 if not finite(grads) else scale * 2 after 2,000 finite steps in a row
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from nbtrain.engine.models.adapter import Changes, ModelGraph

GROWTH_STEPS = 2000
_LEAST_SCALE, _MOST_SCALE = 2.0**-14, 2.0**24


def scale_of(graph: ModelGraph, leaves: Sequence[Any]) -> Any:
    """The factor on the loss, or None where there is none."""
    return leaves[graph.loss_scale[0]] if graph.loss_scale else None


def rescaled(graph: ModelGraph, leaves: Sequence[Any], loss: Any, grads: Sequence[Any]) -> Changes:
    """The next scale. A loss that is not finite is no matter of the scale, and nor is a gradient at
    the least one."""
    if not graph.loss_scale:
        return {}
    scale, steps = (leaves[i] for i in graph.loss_scale)
    is_finite = jnp.stack([jnp.isfinite(one).all() for one in grads]).all()
    is_too_high = jnp.isfinite(loss) & ~is_finite & (scale > _LEAST_SCALE)
    steps = jnp.where(is_too_high, 0, steps + is_finite)
    grown = jnp.where(steps == GROWTH_STEPS, jnp.minimum(2 * scale, _MOST_SCALE), scale)
    new = jnp.where(is_too_high, scale / 2, grown), steps % GROWTH_STEPS
    return dict(zip(graph.loss_scale, new, strict=True))


def has_overflowed(graph: ModelGraph, leaves: Sequence[Any], changes: Changes) -> Any:
    return changes[graph.loss_scale[0]] < leaves[graph.loss_scale[0]]


def with_shadows(graph: ModelGraph, leaves: Sequence[Any], updated: Changes) -> Changes:
    """An update that was made to the masters, as the changes of weights, masters and averages."""
    changes, decay = dict(updated), graph.shadows.ema or 0.0
    for i, place in graph.averages.items():
        new = updated.get(i, leaves[graph.masters.get(i, i)]).astype(leaves[place].dtype)
        changes[place] = decay * leaves[place] + (1 - decay) * new
    for i, place in graph.masters.items():
        changes[place], changes[i] = updated[i], updated[i].astype(leaves[i].dtype)
    return changes
