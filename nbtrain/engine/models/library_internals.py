"""The private names of Flax and Optax. tests/engine/test_library_internals.py watches them."""

import contextlib
import inspect
import os
from typing import Any

import optax

OVERWRITTEN = "_overwrite_with_gradient"  # the collection of the scales of Flax's fp8 layers
CACHED_HASH = "_hash"  # an attribute of a FrozenDict
LINEN_SHAPE_CHECK = os.path.join("flax", "core", "scope.py")  # it traces a new lambda each time


def chain_parts(tx: Any) -> list[optax.GradientTransformation]:
    """The transformations in an `optax.chain`. Any other has none."""
    with contextlib.suppress(TypeError, KeyError):
        inits, updates = (inspect.getclosurevars(one).nonlocals for one in (tx.init, tx.update))
        return list(map(optax.GradientTransformation, inits["init_fns"], updates["update_fns"]))
    return []


def name_of_part(part: Any) -> str:
    inner = inspect.getclosurevars(part.update).nonlocals.get("tx", part)  # the chain wraps it
    return str(inner.update.__qualname__.partition(".")[0])
