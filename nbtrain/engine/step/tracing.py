"""A step, traced once: its jaxpr tells what it changes, what it costs, and how to run it."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nbtrain.engine import jax_internals
from nbtrain.engine.mesh import struct_of
from nbtrain.engine.models.library_internals import LINEN_SHAPE_CHECK

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_LIBRARIES = (
    *(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, optax)),
    *(_OURS, contextlib.__file__, functools.__file__),
)


class _Caches(threading.local):
    """A context on which JAX's caches are keyed too. Its current value has only libraries'
    functions in them, which never change, and is given up as soon as one of the user's gets in."""

    context = jax.make_user_context()
    numbers = itertools.count(1)
    current = 0  # for all threads
    is_entered = False

    @classmethod
    def give_up(cls) -> None:
        cls.current = next(cls.numbers)


_caches = _Caches()


@dataclass(frozen=True)
class Traced:
    """`function(leaves, *args) -> ({index: new leaf}, result)`, to call again without Python."""

    jaxpr: Any
    changes: dict[int, jax.ShapeDtypeStruct]
    result: Any
    consts: Sequence[Any]

    def __call__(self, leaves: Sequence[Any], *args: Any) -> tuple[dict[int, Any], Any]:
        inputs = jax.tree.leaves((leaves, args))
        outputs = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.consts, *inputs)
        outputs = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]  # literals
        structure = jax.tree.structure((self.changes, self.result))
        changes, result = jax.tree.unflatten(structure, outputs)
        return changes, result


def trace(function: Callable[..., Any], leaves: Sequence[Any], *args: Any) -> Traced:
    """Trace the user's code as it is now."""
    make = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
    with current_code():
        jaxpr, (changes, result) = make(*jax.tree.map(struct_of, (list(leaves), *args)))
    if any(map(is_nested, jax_internals.walk(jaxpr))):
        _Caches.give_up()
    # The shapes that an older JAX returns have lost their weak types.
    changes = dict(zip(sorted(changes), map(struct_of, jaxpr.out_avals), strict=False))
    return Traced(jaxpr, changes, result, jaxpr.consts)


@contextlib.contextmanager
def current_code() -> Iterator[None]:
    """A context in which JAX takes no function and no array of the user's from its caches, as it
    otherwise does under `jit`, `scan`, `eval_shape` and the like."""

    def on_trace(file: str) -> None:
        if not (file.startswith(_LIBRARIES) or LINEN_SHAPE_CHECK in file):
            _Caches.give_up()

    if _caches.is_entered:
        yield
        return
    _caches.is_entered = True
    try:
        with _Caches.context(_Caches.current), jax_internals.watching_traces(on_trace):
            yield
    except BaseException:
        _Caches.give_up()
        raise
    finally:
        _caches.is_entered = False


def is_nested(eqn: Any) -> bool:
    """Whether the user's code made it within the trace of a library's function, as under
    `jnp.piecewise`."""
    by_user = False
    for code in jax_internals.stack(eqn)[0]:
        if not code.co_filename.startswith(_LIBRARIES):
            by_user = True
        elif code.co_filename.startswith(_OURS):
            return False
        elif jax_internals.begins_kept_trace(code):
            break
    return by_user
