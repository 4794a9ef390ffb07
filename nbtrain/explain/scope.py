"""One evaluation of a jaxpr that keeps every value, so that it can be walked backwards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from nbtrain.engine.step.tracing import inner_jaxprs

_NO_CALLS = ("scan", "while", "cond", "shard_map", "pallas_call")


class Scope:
    """The values of all of a jaxpr's variables. `evaluate` is its `evaluator`, perhaps jitted."""

    def __init__(
        self, jaxpr: Any, inputs: Sequence[Any], evaluate: Callable[..., Any] | None = None
    ) -> None:
        self.jaxpr = opened(jaxpr)
        given = [*getattr(jaxpr, "consts", ()), *inputs]
        self._values = dict(zip([*self.jaxpr.constvars, *self.jaxpr.invars], given, strict=True))
        made = (evaluate or evaluator(jaxpr))(*inputs)
        self._values |= zip(_made(self.jaxpr), made, strict=True)
        eqns = self.jaxpr.eqns
        self._producers = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}

    def value(self, atom: Any) -> Any:
        return atom.val if is_literal(atom) else self._values.get(atom)

    def producer(self, atom: Any) -> Any:
        """The equation that makes an atom. An input, a constant and a literal have none."""
        return None if (i := self.place(atom)) < 0 else self.jaxpr.eqns[i]

    def place(self, atom: Any) -> int:
        return -1 if is_literal(atom) else self._producers.get(atom, -1)

    def input_index(self, atom: Any) -> int | None:
        return next((i for i, var in enumerate(self.jaxpr.invars) if var is atom), None)


def evaluator(jaxpr: Any) -> Callable[..., Any]:
    inner = opened(jaxpr)
    everything = inner.replace(outvars=_made(inner))
    return functools.partial(jax.core.eval_jaxpr, everything, getattr(jaxpr, "consts", ()))


def called(eqn: Any) -> Any:
    """The jaxpr of an equation that does no more than call it, as `jit` and `custom_jvp` do."""
    found = [] if eqn.primitive.name in _NO_CALLS else list(inner_jaxprs(eqn))
    if len(found) != 1:
        return None
    inner = opened(found[0])
    pairs = (inner.invars, eqn.invars), (inner.outvars, eqn.outvars)
    return found[0] if all(_shapes(own) == _shapes(outer) for own, outer in pairs) else None


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def is_array(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray)


def _shapes(atoms: Sequence[Any]) -> list[Any]:
    return [getattr(atom.aval, "shape", None) for atom in atoms]


def _made(jaxpr: Any) -> list[Any]:
    """The arrays that a jaxpr's equations make, and that something reads."""
    read = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    used = {atom for atom in read if not is_literal(atom)}
    return [var for eqn in jaxpr.eqns for var in eqn.outvars if var in used and is_array(var)]
