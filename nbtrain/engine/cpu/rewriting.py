"""A jaxpr with the faster forms in it. They are chosen by shapes alone, and never by a timing.

This comes after differentiation and just before lowering, so all else sees the user's operations.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from nbtrain.engine.cpu import convolutions, keys, pooling, products
from nbtrain.engine.jax_internals import walk
from nbtrain.engine.mesh import MeshConfig

_CONVOLUTION = "conv_general_dilated"
_Forms = dict[str, Callable[[Any], Any]]
_FORMS: _Forms = {
    _CONVOLUTION: convolutions.faster,
    "select_and_scatter_add": pooling.faster_gradient,
    "random_fold_in": keys.faster,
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
    """The closed jaxpr. For another backend, or with nothing to gain, it is the same. Convolutions
    gain by letting the step into a loop, so either all are rewritten, or none."""
    if mesh.platform != "cpu":
        return jaxpr
    forms = dict(_FORMS)
    if mesh.jax_mesh.size > 1:  # joining a product's axes could move rows
        del forms["dot_general"]
    if not _convolves(new := _inside(jaxpr, forms)):
        return new
    del forms[_CONVOLUTION]
    return _inside(jaxpr, forms)


def is_slow_in_a_loop(jaxpr: Any, mesh: MeshConfig) -> bool:
    """Whether one of XLA's own convolutions remains."""
    return mesh.platform == "cpu" and _convolves(jaxpr) and _convolves(rewritten(jaxpr, mesh))


def _convolves(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == _CONVOLUTION for eqn in walk(jaxpr))


def _inside(value: Any, forms: _Forms) -> Any:
    """A jaxpr, open or closed, or any parameter of an equation. If nothing changes, the same."""
    if type(value) is tuple:
        new = tuple(_inside(one, forms) for one in value)
        return value if all(map(operator.is_, new, value)) else new
    if not hasattr(value, "eqns"):
        return value
    inner = getattr(value, "jaxpr", value)
    eqns = [_equation(eqn, forms) for eqn in inner.eqns]
    if all(map(operator.is_, eqns, inner.eqns)):
        return value
    changed = inner.replace(eqns=eqns)
    return changed if inner is value else value.replace(jaxpr=changed)


def _equation(eqn: Any, forms: _Forms) -> Any:
    name = eqn.primitive.name
    if name in forms and _is_plain(eqn) and (form := forms[name](eqn)) is not None:
        return eqn.replace(primitive=_stand_in, params={"form": form, "aval": eqn.outvars[0].aval})
    params = {key: _inside(x, forms) for key, x in eqn.params.items() if name not in _OPAQUE}
    return eqn if all(x is eqn.params[k] for k, x in params.items()) else eqn.replace(params=params)


def _is_plain(eqn: Any) -> bool:
    """Whether no array is empty, and all floats are of one type, wide enough for partial sums."""
    avals = [one.aval for one in (*eqn.invars, *eqn.outvars)]
    floats = {one.dtype for one in avals} if eqn.primitive.name != "random_fold_in" else None
    is_wide = floats in (None, {np.dtype("float32")}, {np.dtype("float64")})
    return is_wide and all(one.size for one in avals)
