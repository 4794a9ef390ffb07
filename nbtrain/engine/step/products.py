"""A faster form of one kind of matrix product, for a CPU.

For inputs such as `[batch, time, features]`, a dense layer's gradient sums over several leading
axes. XLA's CPU backend copies a transposed operand for that, and for a sum over one axis it does
not. Between several devices, joining axes could move rows, so there nothing is changed.
"""

import math
from dataclasses import replace
from typing import Any

from jax.extend import core

from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.step.tracing import Traced


class _FlatProduct(core.Primitive):
    """A product over joined leading axes. Its jaxpr is only evaluated, so it needs no rules."""

    def bind(self, left: Any, right: Any, **params: Any) -> Any:  # type: ignore[override]
        count = len(params["dimension_numbers"][0][0])
        depth = math.prod(left.shape[:count])
        flat = [x.reshape(depth, math.prod(x.shape[count:])) for x in (left, right)]
        params |= {"dimension_numbers": (((0,), (0,)), ((), ())), "out_sharding": None}
        product = core.primitives.dot_general_p.bind(*flat, **params)
        return product.reshape(left.shape[count:] + right.shape[count:])


_FLAT_PRODUCT = _FlatProduct("dot_general")


def flattened(step: Traced, mesh: MeshConfig) -> Traced:
    if mesh.platform != "cpu" or mesh.jax_mesh.size > 1:
        return step
    inner = step.jaxpr.jaxpr
    eqns = [eqn.replace(primitive=_FLAT_PRODUCT) if _is_deep(eqn) else eqn for eqn in inner.eqns]
    return replace(step, jaxpr=step.jaxpr.replace(jaxpr=inner.replace(eqns=eqns)))


def _is_deep(eqn: Any) -> bool:
    if eqn.primitive is not core.primitives.dot_general_p:
        return False
    (left, right), (batched, _) = eqn.params["dimension_numbers"]
    return len(left) > 1 and not batched and tuple(left) == tuple(right) == (*range(len(left)),)
