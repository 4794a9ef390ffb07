"""A digest of how some of a jaxpr's outputs are computed, which is the same in any process.

Each value is known by its operation and its operands alone. So names, the order of statements,
`jit`, `remat`, shardings, and all that the outputs do not depend on leave no mark.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from nbtrain.engine import digests, jax_internals
from nbtrain.engine.jax_internals import inner_jaxprs
from nbtrain.engine.step.constants import in_optimizer

_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
_COPIES = ("sharding_constraint", "reshard", "device_put", "copy", "name")
_INCIDENTAL = ("sharding", "out_sharding", "name", "unroll", "callback")


class Digest(NamedTuple):
    """`arrays` are those that the computation closes over. Only their shapes are in the `text`."""

    text: str
    arrays: list[Any]


def digest(
    jaxpr: Any, inputs: Sequence[str], outputs: Sequence[str | None], *, with_optimizer: bool
) -> Digest:
    """The digest of the outputs that have a name. An input is known by its name too."""
    needed, consts, used = jax_internals.pruned(jaxpr, [name is not None for name in outputs])
    walker = _Walker(with_optimizer)
    found = walker.jaxpr(needed, [x for x, flag in zip(inputs, used, strict=True) if flag], consts)
    return Digest(digests.of_all(zip(filter(None, outputs), found, strict=True)), walker.arrays)


class _Walker:
    def __init__(self, with_optimizer: bool) -> None:
        self._with_optimizer = with_optimizer
        self.arrays: list[Any] = []

    def jaxpr(self, closed: Any, inputs: Sequence[str], consts: Any = None) -> list[str]:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = getattr(closed, "consts", ()) if consts is None else consts
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            known[var] = self._array(var, array)

        def name(atom: Any, eqn: Any = None) -> str:
            if not isinstance(atom, core.Literal):
                return known[atom]
            if eqn is not None and not self._with_optimizer and in_optimizer(eqn):
                return _type(atom)
            aval: Any = atom.aval
            if aval.shape:
                return self._array(atom, atom.val)
            return _type(atom) + np.asarray(atom.val, aval.dtype).tobytes().hex()

        for eqn in jaxpr.eqns:
            made = self._equation(eqn, [name(atom, eqn) for atom in eqn.invars])
            known.update(zip(eqn.outvars, made, strict=True))
        return list(map(name, jaxpr.outvars))

    def _equation(self, eqn: Any, operands: list[str]) -> list[str]:
        operation = eqn.primitive.name
        if operation in _COPIES and len(operands) == len(eqn.outvars):
            return operands
        if operation in _CALLS:
            return self.jaxpr(next(inner_jaxprs(eqn)), operands)
        params = [
            (k, self._param(x))
            for k, x in sorted(jax_internals.params_of(eqn).items())
            if k not in _INCIDENTAL
        ]
        whole = digests.of_all([operation, params, operands, list(map(_type, eqn.outvars))])
        return [f"{whole}.{i}" for i in range(len(eqn.outvars))]

    def _param(self, value: Any) -> Any:
        if hasattr(value, "eqns"):
            count = len(getattr(value, "jaxpr", value).invars)
            return self.jaxpr(value, list(map(str, range(count))))
        if isinstance(value, tuple | list):
            return list(map(self._param, value))
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return re.sub(r" at 0x\w+", "", repr(value))

    def _array(self, atom: Any, array: Any) -> str:
        self.arrays.append(array)
        return _type(atom)


def _type(atom: Any) -> str:
    return f"{getattr(atom.aval, 'dtype', '')}{getattr(atom.aval, 'shape', '')}"
