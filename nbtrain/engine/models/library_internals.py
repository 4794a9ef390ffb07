"""Private names of Flax, Optax and Keras. tests/engine/test_library_internals.py watches them."""

import os
from typing import Any

import optax

from nbtrain.engine.user_code import closure_of

OVERWRITTEN = "_overwrite_with_gradient"  # the collection of the scales of Flax's fp8 layers
CACHED_HASH = "_hash"  # an attribute of a FrozenDict
LINEN_SHAPE_CHECK = os.path.join("flax", "core", "scope.py")  # it traces a new lambda each time


SCALE = "step_size"  # the variable of `optax.scale`, which for a constant rate is that, negated


KERAS_TRAINABLE = "_trainable"  # a layer's or a variable's flag, without what its setter does


def keras_value(variable: Any) -> Any:
    """The array of a Keras variable, whatever scope this thread is in."""
    return variable._value


def set_keras_value(variable: Any, array: Any) -> None:
    """Unlike `assign`, this keeps the very array, and takes a shape in its place."""
    variable._value = array


def keras_sublayers(layer: Any) -> list[Any]:
    return list(layer._layers)


def keras_names_given(stem: str) -> int:
    """How many layers Keras has named `stem`, `stem_1` and so on."""
    from keras.src.backend.common import global_state

    return int((global_state.get_global_attribute("object_name_uids") or {}).get(stem, 0))


def chain_parts(tx: Any) -> list[optax.GradientTransformation]:
    """The transformations in an `optax.chain`. Any other has none."""
    inits, updates = closure_of(tx.init), closure_of(unwrapped(tx).update)
    pairs = inits.get("init_fns", ()), updates.get("update_fns", ())
    return list(map(optax.GradientTransformation, *pairs))


def unwrapped(part: Any) -> Any:
    """The transformation without the wrapper that a chain gives it."""
    while getattr(part.update, "__qualname__", "").startswith("with_extra_args_support."):
        part = closure_of(part.update)["tx"]
    return part


def name_of_part(part: Any) -> str:
    update = unwrapped(part).update
    return str(getattr(update, "__qualname__", type(update).__name__).partition(".")[0])


def variables_of_part(part: Any) -> dict[str, Any]:
    """What a transformation closes over, under the names of the arguments that it was given."""
    part = unwrapped(part)
    own = vars(part.update.__self__) if hasattr(part.update, "__self__") else {}
    found = closure_of(part.init) | closure_of(part.update)
    found |= {name.lstrip("_"): value for name, value in own.items()}
    for name in ("numeric_hps", "sched_hps", "other_hps"):  # of `inject_hyperparams`
        found |= {k: getattr(x, "schedule_fn", x) for k, x in found.pop(name, {}).items()}
    if (schedule := found.pop("step_size_fn", None)) is not None:
        found["learning_rate"] = closure_of(schedule).get("learning_rate", schedule)
    return found
