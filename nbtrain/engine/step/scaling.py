"""Whether an optimizer bears `lr_scale`, which multiplies its updates after it has made them.

One that tracks the weights in its own state, as a schedule-free optimizer or an average does, takes
its update to be applied as it is. Its jaxprs show that.
"""

import itertools
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from nbtrain.engine.jax_internals import inner_jaxprs
from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models import shadows
from nbtrain.engine.models.adapter import Gradient, ModelGraph

_CALLS = ("jit", "pjit", "cond")


def check(graph: ModelGraph, mesh: MeshConfig) -> None:
    if tracks_the_weights(graph, mesh):
        raise ValueError(
            "lr_scale must be 1 with this optimizer. It keeps weights in its own state, such as an "
            "average or a schedule-free one's, and they would not follow. Build it with another "
            "rate, and call trainer.update(optimizer=..., lr_scale=1), which keeps its state."
        )


def tracks_the_weights(graph: ModelGraph, mesh: MeshConfig) -> bool:
    return _ask(graph, mesh, _tracks)


def starts_from_the_weights(graph: ModelGraph, mesh: MeshConfig) -> bool:
    """Whether some of the optimizer's first state is computed from the weights' values."""
    return _ask(graph, mesh, lambda init, *rest: any(_anchors(init, rest[-1])))


def _ask(graph: ModelGraph, mesh: MeshConfig, question: Callable[..., bool]) -> bool:
    """Put a question to the optimizer's `init` and `update`, with the latter's arguments."""
    found: list[bool] = []

    def observe(*arguments: Any) -> None:
        found.append(question(*arguments))

    def update(leaves: list[Any]) -> None:
        def loss_at(params: list[Any]) -> Any:
            return sum(jnp.abs(x).sum().astype(float) for x in params)

        leaves = shadows.with_masters(graph, leaves)
        params = [leaves[i] for i in graph.trainable]
        graph.apply_gradients(leaves, Gradient(params, loss_at(params), loss_at, 1.0, observe))

    with jax.set_mesh(mesh.jax_mesh):
        jax.eval_shape(update, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in graph.structs])
    return any(found)


def _anchors(init: Callable[..., Any], params: Any) -> list[bool]:
    first = jax.make_jaxpr(init)(params).jaxpr
    return _reached(first, first.invars)


def _tracks(
    init: Callable[..., Any], update: Callable[..., Any], grads: Any, state: Any, params: Any
) -> bool:
    """Whether some of the state starts from the weights and moves with the gradient or pulls the
    weights towards it, or is made from both the weights and the update."""
    anchors, count = _anchors(init, params), len(jax.tree.leaves(params))
    step = jax.make_jaxpr(update)(grads, state, params).jaxpr
    sources = itertools.compress(step.invars[count:], anchors)
    distances = {x for eqn in step.eqns for x in eqn.outvars if not x.aval.shape}
    if any(_reached(step, sources, blocked=distances)[:count]):
        return True
    updates = [atom for atom in step.outvars[:count] if not isinstance(atom, core.Literal)]
    with_gradient = _reached(step, step.invars[:count])[count:]
    with_weights = _reached(step, step.invars[-count:], blocked=set(updates))[count:]
    with_update = _reached(step, updates)[count:]
    pairs = (
        *zip(anchors, with_gradient, strict=False),
        *zip(with_weights, with_update, strict=True),
    )
    return any(map(all, pairs))


def _reached(jaxpr: Any, sources: Iterable[Any], blocked: Container[Any] = ()) -> list[bool]:
    """For each output, whether it is computed from one of the sources, by no blocked value."""
    reached = set(sources)

    def flags(atoms: Iterable[Any]) -> list[bool]:
        return [not isinstance(atom, core.Literal) and atom in reached for atom in atoms]

    for eqn in jaxpr.eqns:
        given, is_cond = flags(eqn.invars), eqn.primitive.name == "cond"
        made = [any(given)] * len(eqn.outvars)
        if any(given) and eqn.primitive.name in _CALLS:
            inner = [getattr(one, "jaxpr", one) for one in inner_jaxprs(eqn)]
            each = [
                _reached(
                    one, (x for x, flag in zip(one.invars, given[is_cond:], strict=True) if flag)
                )
                for one in inner
            ]
            made = list(map(any, zip(*each, strict=True)))
        reached.update(
            x for x, flag in zip(eqn.outvars, made, strict=True) if flag and x not in blocked
        )
    return flags(jaxpr.outvars)
