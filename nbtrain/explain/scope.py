"""One evaluation of a jaxpr that keeps every value, so that it can be walked backwards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from nbtrain.checkpoints import parking
from nbtrain.checkpoints.parking import Parked, is_large
from nbtrain.engine.jax_internals import inner_jaxprs

_NO_CALLS = ("scan", "while", "cond", "shard_map", "pallas_call")


class Scope:
    """The values of all of a jaxpr's variables. Without its compiled `parts`, it is evaluated here,
    as under a trace. Of several parts, the large values wait on the disk."""

    def __init__(
        self, jaxpr: Any, inputs: Sequence[Any], parts: list["Part"] | None = None
    ) -> None:
        self.jaxpr, self._parked = opened(jaxpr), Parked() if parts and parts[1:] else None
        given = [*getattr(jaxpr, "consts", ()), *inputs]
        self._values = dict(zip([*self.jaxpr.constvars, *self.jaxpr.invars], given, strict=True))
        for reads, makes, evaluate in parts or [
            _part(self.jaxpr, self.jaxpr.eqns, _read(self.jaxpr))
        ]:
            for var, value in zip(makes, evaluate(*map(self.value, reads)), strict=True):
                is_parked = self._parked is not None and is_large(value)
                (self._parked if is_parked else self._values)[var] = value  # type: ignore[index]
        eqns = self.jaxpr.eqns
        self._producers = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}

    def value(self, atom: Any) -> Any:
        if is_literal(atom):
            return atom.val
        own = self._values.get(atom)
        return own if self._parked is None else self._parked.get(atom, own)

    def producer(self, atom: Any) -> Any:
        """The equation that makes an atom. An input, a constant and a literal have none."""
        return None if (i := self.place(atom)) < 0 else self.jaxpr.eqns[i]

    def place(self, atom: Any) -> int:
        return -1 if is_literal(atom) else self._producers.get(atom, -1)

    def input_index(self, atom: Any) -> int | None:
        return next((i for i, var in enumerate(self.jaxpr.invars) if var is atom), None)


class Part(NamedTuple):
    """Some consecutive equations, as a function from the variables that they read."""

    reads: list[Any]
    makes: list[Any]
    evaluate: Callable[..., Any]


def compiled_parts(jaxpr: Any) -> list[Part]:
    """The jaxpr, cut so that the values of one part take little of a device's memory."""
    inner, pieces, size = opened(jaxpr), list[list[Any]]([[]]), 0
    read = _read(inner)
    can_be_cut = all(is_array(var) for eqn in inner.eqns for var in eqn.outvars)
    for eqn in inner.eqns:
        if can_be_cut and size > parking.BULKY_BYTES:
            pieces, size = [*pieces, []], 0
        pieces[-1].append(eqn)
        size += sum(x.aval.size * x.aval.dtype.itemsize for x in eqn.outvars if is_array(x))
    found = (_part(inner, eqns, read) for eqns in pieces)
    return [part._replace(evaluate=jax.jit(part.evaluate)) for part in found]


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


def _read(jaxpr: Any) -> set[Any]:
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return {atom for atom in atoms if not is_literal(atom)}


def _part(jaxpr: Any, eqns: list[Any], read: set[Any]) -> Part:
    """It makes each array that something reads."""
    own = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    operands = (atom for eqn in eqns for atom in eqn.invars if not is_literal(atom))
    reads = list(dict.fromkeys(atom for atom in operands if atom not in own))
    makes = [var for var in own if var in read and is_array(var)]
    alone = jaxpr.replace(constvars=[], invars=reads, outvars=makes, eqns=eqns)
    return Part(reads, makes, functools.partial(jax.core.eval_jaxpr, alone, ()))
