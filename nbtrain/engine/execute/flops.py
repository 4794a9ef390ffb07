"""A step's model FLOPs: those of its matrix products and convolutions, over all devices."""

import math
from typing import Any

import jax

from nbtrain.engine import jax_internals
from nbtrain.engine.jax_internals import inner_jaxprs


def count(jaxpr: Any) -> int:
    """A jaxpr's FLOPs. A `cond` counts as its dearest branch, and a `while` as one turn. What
    `remat` computes a second time does not count."""
    return sum(_of_equation(eqn) for eqn in jaxpr.eqns if not jax_internals.is_recomputed(eqn))


def _of_equation(eqn: Any) -> int:
    name, params = eqn.primitive.name, eqn.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    elif name == "conv_general_dilated":
        kernel = eqn.invars[1].aval.shape
        features = kernel[params["dimension_numbers"].rhs_spec[0]]
        depth = math.prod(kernel) // max(1, features * math.prod(params["lhs_dilation"]))
    elif name == "custom_linear_solve":  # its other functions serve derivatives alone
        return count(params["jaxprs"].solve)
    else:
        inner = list(map(count, inner_jaxprs(eqn)))
        return max(inner) if name == "cond" else sum(inner) * _repeats(name, params)
    return int(2 * depth * math.prod(eqn.outvars[0].aval.shape))


def _repeats(name: str, params: dict[str, Any]) -> int:
    if name == "shard_map":  # along an axis that splits no input, all do the same work
        axes = set(jax.tree.leaves([tuple(spec) for spec in params["in_specs"]]))
        return math.prod(params["mesh"].shape[axis] for axis in axes)
    if name == "pallas_call":
        return math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return int(params["length"]) if name == "scan" else 1
