"""Which adapter serves a model, and what is surely none."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx

from nbtrain._optional import is_instance
from nbtrain.engine.models.adapter import ModelAdapter
from nbtrain.engine.models.nnx_model import NnxAdapter
from nbtrain.engine.models.pytree_leaves import split
from nbtrain.engine.models.pytree_model import PytreeAdapter


def adapter_for(model: Any, state: Any = None, *, custom_step: bool = False) -> ModelAdapter:
    """An adapter without an optimizer."""
    is_keras = is_instance(model, "keras.Layer") and not isinstance(model, nnx.Module)
    if is_keras and (custom_step or state is not None):
        raise TypeError(
            "A Keras model holds its own state, and trains by a loss_fn and an Optax optimizer. "
            "For from_step or state=, pass the lists of its arrays, and use its stateless_call."
        )
    if is_keras:
        from nbtrain.engine.models.keras_model.adapter import KerasAdapter

        return KerasAdapter.of(model)
    if state is not None and (custom_step or isinstance(model, nnx.Module)):
        whose = "The state of from_step is its first argument" if custom_step else ""
        raise TypeError(f"{whose or 'An nnx.Module holds its own state'}. Leave state= out.")
    if isinstance(model, nnx.Module):
        return NnxAdapter(model)
    if any(map(_is_module, jax.tree.leaves(model, _is_module))):
        raise TypeError(
            f"model is a {type(model).__name__} that holds an nnx.Module. Make the modules "
            "attributes of one nnx.Module, and pass that."
        )
    if not split(model, "", lambda name: custom_step)[1]:
        way = "Pass an nnx.Module, a Keras model, or a pytree such as a dict or an Equinox module."
        if hasattr(model, "init") and hasattr(model, "apply"):
            way = 'For Linen, pass module.init(...)["params"], and call module.apply in loss_fn.'
        raise TypeError(f"model is {model!r:.60}, in which JAX finds no array. {way}")
    return PytreeAdapter(model, state, custom_step=custom_step)


def check_takes_an_optimizer(model: Any) -> None:
    if hasattr(model, "opt_state") and not isinstance(model, nnx.Module):
        raise TypeError(
            f"A {type(model).__name__} has its own optimizer. Call Trainer.from_step(state, "
            "train_step), or pass state.params as the model."
        )


def axis_rules() -> Callable[[], Any]:
    """A context in which another thread has this one's rules for Flax's logical axes."""
    return functools.partial(linen.logical_axis_rules, linen.get_logical_axis_rules())


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)
