"""Checking the user's optimizer for an NNX model, and making its state on the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models import optimizers, shadows
from nbtrain.engine.models.nnx_leaves import named_leaves


def make_optimizer(
    model: nnx.Module, optimizer: Any, trainable: Any, mesh: MeshConfig, *, is_wide: bool
) -> Any:
    """With `is_wide`, the state is that of float32 weights."""
    if isinstance(optimizer, nnx.Optimizer):
        own = _names(model, optimizer.wrt)
        if trainable is not nnx.Param and own != _names(model, _differentiable(trainable)):
            raise ValueError(
                "trainable selects other variables than the nnx.Optimizer's wrt. Leave trainable "
                "out, or pass the Optax transformation itself."
            )
        if is_wide:
            _widen(optimizer, ...)
        return optimizer
    wanted = "an Optax transformation, such as optax.adam(1e-3), or an nnx.Optimizer"
    tx = optimizers.checked(optimizer, wanted)
    wrt = _differentiable(trainable)
    if not _names(model, wrt):
        raise ValueError(
            f"trainable={trainable!r} selects no float variable of the model. Check the filter; "
            "a bridged Linen module has parameters only after lazy_init."
        )
    if _names(model, wrt) == _names(model, trainable):
        wrt = trainable
    with jax.set_mesh(mesh.jax_mesh):  # annotated variables can be made only under a mesh
        if is_wide and any(map(shadows.is_half, jax.tree.leaves(nnx.state(model, wrt)))):
            _widen(model := nnx.clone(model), wrt)
        if mesh.compile_only:
            return nnx.eval_shape(lambda model: nnx.Optimizer(model, tx, wrt=wrt), model)
        return nnx.Optimizer(model, tx, wrt=wrt)


def _widen(node: Any, filter: Any) -> None:
    nnx.update(node, jax.tree.map(shadows.widened, nnx.state(node, filter)))


def _differentiable(trainable: Any) -> Any:
    """The filter without batch statistics and counters, which a filter by path also matches."""
    return nnx.All(trainable, nnx.Not(nnx.BatchStat), _is_float_variable)


def _is_float_variable(path: Any, node: Any) -> bool:
    dtypes = (getattr(leaf, "dtype", type(leaf)) for leaf in jax.tree.leaves(node))
    return isinstance(node, nnx.Variable) and all(jnp.issubdtype(t, jnp.inexact) for t in dtypes)


def _names(model: nnx.Module, filter: Any) -> list[str]:
    return list(named_leaves(nnx.state(model, filter)))
