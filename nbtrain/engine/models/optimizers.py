"""Checking an Optax transformation and calling it, under any kind of model."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models.adapter import SURGERY, Gradient
from nbtrain.engine.models.library_internals import chain_parts, name_of_part


class OptimizerError(ValueError):
    """An optimizer cannot update this model."""


def checked(optimizer: Any, wanted: str) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be {wanted}, not {optimizer!r:.80}.")
    return optax.with_extra_args_support(optimizer)


def is_state(node: Any) -> bool:
    of_optax = isinstance(node, tuple) and type(node).__module__.startswith("optax")
    return of_optax and not isinstance(node, optax.LookaheadParams)


def driven(tx: Any, gradient: Gradient) -> optax.GradientTransformationExtraArgs:
    """`tx` with the extra arguments that it asks for, and its updates times `lr_scale`."""

    def unscaled(grads: Any, state: Any, params: Any, **extras: Any) -> Any:
        offered = {"grad": grads, "value_fn": lambda at: gradient.loss_at(jax.tree.leaves(at))}
        if isinstance(tx, optax.GradientTransformationExtraArgs):
            extras.setdefault("value", gradient.loss)
        while True:  # a chain hides its parts' signatures, and a part may refuse what it lacks
            try:
                return tx.update(grads, state, params, **extras)
            except TypeError as error:
                if asked := (offered.keys() - extras.keys()) & _missing(error):
                    extras |= {name: offered[name] for name in asked}
                elif "value" in extras and "unexpected keyword argument 'value'" in str(error):
                    del extras["value"]
                else:
                    raise

    def update(grads: Any, state: Any, params: Any, **extras: Any) -> Any:
        if gradient.observe is not None:
            gradient.observe(tx.init, unscaled, grads, state, params)
        updates, state = unscaled(grads, state, params, **extras)
        return jax.tree.map(lambda x: (x * gradient.lr_scale).astype(x.dtype), updates), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        way = f"{SURGERY} An nnx.Optimizer serves only the model that it was made for."
        if _missing(error):
            way = "An optimizer gets value, grad and value_fn. For others, use Trainer.from_step."
        raise OptimizerError(f"The optimizer's update failed: {error!s:.500}\n{way}") from error


def check_suits(tx: Any, opt_state: Any, params: Any, mesh: MeshConfig) -> None:
    """Refuse an optimizer that expects another gradient than a step gives."""
    states = jax.tree.leaves(opt_state, lambda node: isinstance(node, optax.LookaheadState))
    if any(isinstance(node, optax.LookaheadState) for node in states):
        raise TypeError(
            "optax.lookahead takes the gradient of its fast weights alone, so the step must be "
            "yours. Use Trainer.from_step, with the LookaheadParams in its state."
        )
    if mesh.compile_only or not any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
        return
    with jax.set_mesh(mesh.jax_mesh):
        if _conjugates(tx, params):
            raise ValueError(
                "nbtrain conjugates the gradient of complex weights, and this optimizer does so "
                f"again, so the loss would climb. Remove {_conjugating_part(tx, params)}. To "
                "resume a run that had it, put optax.identity() in its place."
            )


def _conjugates(tx: Any, params: Any) -> bool:
    """Whether gradients along 1 + i move a weight along 1 - i, in either direction."""

    def moves(sign: int) -> list[Any]:
        zeros = jax.tree.map(jnp.zeros_like, params)
        grads = jax.tree.map(lambda x: x + sign * (1 + 1j) if jnp.iscomplexobj(x) else x, zeros)
        _, state = tx.update(grads, tx.init(zeros), zeros)  # a warm-up needs a second step
        return [complex(x.sum()) for x in jax.tree.leaves(tx.update(grads, state, zeros)[0])]

    with contextlib.suppress(Exception):  # it wants other arguments
        differences = (a - b for a, b in zip(moves(1), moves(-1), strict=True))  # without noise
        return any(one.real * one.imag < 0 for one in differences)
    return any(_conjugates(part, params) for part in chain_parts(tx))


def _conjugating_part(tx: Any, params: Any) -> str:
    for number, part in enumerate(chain_parts(tx), 1):
        if _conjugates(part, params):
            return f"part {number} of its chain, {name_of_part(part)}(...)"
    return "the part that calls conj"


def _missing(error: Exception) -> set[str]:
    """The arguments that Python says a call has lacked."""
    found = re.search(r"missing \d+ required .*", str(error))
    return set(re.findall(r"'(\w+)'", found[0])) if found else set()
