"""A jaxpr with the faster forms in it. They are chosen by shapes alone, and never by a timing.

This comes after differentiation and just before lowering, so all else sees the user's operations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from nbtrain.engine.cpu import convolutions, pooling, products
from nbtrain.engine.mesh import MeshConfig

_CONVOLUTION = "conv_general_dilated"
_FORMS: dict[str, Callable[[Any], Any]] = {
    _CONVOLUTION: convolutions.faster,
    "select_and_scatter_add": pooling.faster_gradient,
    "dot_general": products.faster,
    **dict.fromkeys(pooling.REDUCTIONS, pooling.faster),
}
_OPAQUE = "shard_map", "pallas_call", "custom_partitioning"  # their insides have rules of their own

_stand_in = core.Primitive("faster")
_stand_in.def_abstract_eval(lambda *inputs, form, aval: aval)
mlir.register_lowering(
    _stand_in, mlir.lower_fun(lambda *inputs, form, aval: form(*inputs), multiple_results=False)
)


def rewritten(jaxpr: Any, mesh: MeshConfig) -> Any:
    """The jaxpr, open or closed. For another backend, or with nothing to gain, it is the same."""
    if mesh.platform != "cpu":
        return jaxpr
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    eqns = [_equation(eqn, mesh) for eqn in inner.eqns]
    if all(new is old for new, old in zip(eqns, inner.eqns, strict=True)):
        return jaxpr
    new = inner.replace(eqns=eqns)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def is_slow_in_a_loop(jaxpr: Any, mesh: MeshConfig) -> bool:
    """Whether one of XLA's own convolutions remains."""
    return mesh.platform == "cpu" and _convolves(rewritten(jaxpr, mesh))


def _convolves(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_convolves, value))
    eqns = getattr(value, "eqns", ())
    return any(x.primitive.name == _CONVOLUTION or _convolves((*x.params.values(),)) for x in eqns)


def _equation(eqn: Any, mesh: MeshConfig) -> Any:
    name = eqn.primitive.name
    if name in _FORMS:
        # Between several devices, joining a product's axes could move rows.
        is_safe = _is_plain(eqn) and (name != "dot_general" or mesh.jax_mesh.size == 1)
        if not is_safe or (form := _FORMS[name](eqn)) is None:
            return eqn
        return eqn.replace(primitive=_stand_in, params={"form": form, "aval": eqn.outvars[0].aval})
    params = {key: _inside(x, mesh) for key, x in eqn.params.items() if name not in _OPAQUE}
    return eqn if all(x is eqn.params[k] for k, x in params.items()) else eqn.replace(params=params)


def _inside(value: Any, mesh: MeshConfig) -> Any:
    if type(value) is tuple and value and all(hasattr(one, "eqns") for one in value):
        new = tuple(rewritten(one, mesh) for one in value)
        return value if all(a is b for a, b in zip(new, value, strict=True)) else new
    return rewritten(value, mesh) if hasattr(value, "eqns") else value


def _is_plain(eqn: Any) -> bool:
    """Whether no array is empty, and all are of one type that is wide enough for partial sums."""
    avals = [one.aval for one in (*eqn.invars, *eqn.outvars)]
    is_wide = {one.dtype for one in avals} in ({np.dtype("float32")}, {np.dtype("float64")})
    return is_wide and all(one.size for one in avals)
