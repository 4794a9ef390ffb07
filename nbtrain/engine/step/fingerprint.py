"""What a traced step computes, as a value that can be compared and hashed.

Neither a function's identity nor its bytecode can tell that. Lowered text could, but lowering takes
longer than tracing, so it serves only for what this file does not know.
"""

import enum
import functools
import hashlib
import re
import types
from collections.abc import Container, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from nbtrain.engine import digests, jax_internals
from nbtrain.engine.step.constants import Constants, Place

_PLAIN = (
    *(type(None), bool, int, str, bytes, frozenset, enum.Enum, np.dtype, np.integer, type),
    *(jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh),
    *(jax.sharding.PartitionSpec, jax.core.ShapedArray),
)
_is_silent = functools.cache(re.compile("_log|_explain").search)
_MAX_SHARED_BYTES = 2**20  # a program that has copied more of the user's arrays counts as data
_NOWHERE: Place = (-1,)  # under it, no number is an argument


class Fingerprint:
    """What a step computes. Two with one `structure` differ at most in their `Constants` and their
    `callbacks`, or, unless it is `complete`, in something that only lowering shows.

    Attributes:
        structure: Nested tuples of plain values. It holds none of the user's objects.
        callbacks: What the step calls in Python. These are equal only if they are the same.
        embedded_bytes: Of the arrays that inner functions close over, which a program copies.
    """

    def __init__(self, jaxpr: Any, constants: Constants) -> None:
        self.callbacks: list[Hashable] = []
        self.complete, self.embedded_bytes = True, 0
        self._arguments: Container[Place] = constants.places
        self._inner: dict[int, Hashable] = {}
        self.structure = self._jaxpr(jaxpr.jaxpr, ()), tuple(map(self._value, constants.left_in))
        self._inner.clear()

    @property
    def may_be_kept(self) -> bool:
        """Whether its program holds none of the user's functions, and little of their data."""
        return not self.callbacks and self.embedded_bytes <= _MAX_SHARED_BYTES

    def digest(self) -> str:
        """A digest of the `structure`, without what differs from process to process."""
        known: dict[int, str] = {}

        def text(node: Any) -> str:
            if id(node) not in known:
                if isinstance(node, tuple | frozenset):
                    parts = list(map(text, node))
                    found = digests.of_all(parts if isinstance(node, tuple) else sorted(parts))
                else:
                    found = re.sub(r" at 0x\w+", "", repr(node))
                known[id(node)] = found
            return known[id(node)]

        return text(self.structure)

    def _jaxpr(self, jaxpr: Any, path: Place) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: i for i, var in enumerate(inputs)}

        def atom(one: Any, place: Place = ()) -> Hashable:
            if not isinstance(one, core.Literal):
                return numbers[one]
            return one.aval, None if place in self._arguments else self._array(one.val)

        equations = []
        for number, eqn in enumerate(jaxpr.eqns):
            here = *path, number
            operands = tuple([atom(one, (*here, i)) for i, one in enumerate(eqn.invars)])
            equations.append((eqn.primitive, operands, self._params(eqn, here), eqn.ctx))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        return tuple(var.aval for var in inputs), tuple(equations), tuple(map(atom, jaxpr.outvars))

    def _closed(self, jaxpr: Any, path: Place) -> Hashable:
        consts = tuple(map(self._value, getattr(jaxpr, "consts", ())))
        return self._jaxpr(getattr(jaxpr, "jaxpr", jaxpr), path), consts

    def _params(self, eqn: Any, path: Place) -> Hashable:
        name, found = eqn.primitive.name, list[Hashable]()
        for key, value in jax_internals.params_of(eqn).items():
            if key == "callback":
                self.callbacks.append(value)
            elif (name, key) == ("cond", "branches"):
                found.append((key, tuple(self._closed(x, (*path, i)) for i, x in enumerate(value))))
            elif name == "debug_print":  # JAX's own callback, which prints what these say
                found.append((key, repr(value)))
            elif key not in jax_internals.DERIVATIVE_RULES.get(name, ()):
                found.append((key, self._value(value)))
        return frozenset(found)  # their order depends on how the equation was made

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, _PLAIN) or kind.__name__ in jax_internals.PLAIN_CLASSES:
            return kind, value
        if isinstance(value, tuple | list):
            return kind, *map(self._value, value)
        if isinstance(value, float | complex):
            return repr(value)
        if hasattr(value, "eqns"):
            if id(value) not in self._inner:
                self._inner[id(value)] = self._closed(value, _NOWHERE)
            return self._inner[id(value)]
        if hasattr(value, "__array__") and getattr(value, "is_fully_addressable", True):
            return self._array(value)
        if isinstance(value, types.FunctionType | jax.stages.Wrapped) and _is_in_jax(value):
            return value
        self.complete = False
        return kind.__name__

    def _array(self, value: Any) -> Hashable:
        is_key = isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        if not array.shape:
            return array.dtype, array.tobytes()
        self.embedded_bytes += array.nbytes
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def jax_settings() -> str:
    """JAX's settings on this thread, without those that only make it print."""
    return repr([pair for pair in jax.config.values.items() if not _is_silent(pair[0])])


def _is_in_jax(function: Any) -> bool:
    """Whether it is a top-level function of JAX's, such as a part of a random generator."""
    name = f"{function.__module__}.{getattr(function, '__qualname__', '<')}"
    return name.startswith("jax.") and "<" not in name
