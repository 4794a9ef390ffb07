"""From some values that are not finite, back through a jaxpr to where they began.

A step often holds others that do no harm, such as a masked `log` or an attention mask. So this
follows single elements, and only to those that they were computed from.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine.step.constants import in_optimizer
from nbtrain.explain import sites
from nbtrain.explain.scope import Scope, called, compiled_parts, is_array, is_literal, opened
from nbtrain.explain.sites import Site

ROWS = "nbtrain rows"  # the `checkpoint_name` of the numbers of a microbatch's rows
# Each of their inputs' elements reaches the output.
_SPREADING = (
    "dot_general", "conv_general_dilated", "reduce_sum", "reduce_max", "broadcast_in_dim",
    "reshape", "transpose", "squeeze", "concatenate",
)  # fmt: skip
_ELEMENTWISE_PARAMS = {
    "accuracy", "y", "new_dtype", "weak_type", "out_dtype", "name", "sharding", "layout",
    "context_mesh", "unconstrained_dims",
}  # fmt: skip


class Source(NamedTuple):
    """The equation that has made the elements of `mask`, and the rows that it worked on."""

    eqn: Any
    site: Site | None
    mask: np.ndarray
    rows: np.ndarray | None
    in_optimizer: bool


class Lead(NamedTuple):
    """The input through which the values came. None stands for a constant."""

    input: int | None
    mask: np.ndarray


class _Context(NamedTuple):
    site: Site | None = None
    rows: np.ndarray | None = None
    in_optimizer: bool = False


class Backtracker:
    def __init__(self) -> None:
        self.suspect: Source | None = None  # to blame if the trail ends in a constant
        self._has_met_nan = False
        self._parts = functools.cache(compiled_parts)

    def scope(self, jaxpr: Any, inputs: Sequence[Any]) -> Scope:
        return Scope(jaxpr, inputs, self._parts(jaxpr))

    def follow(
        self, scope: Scope, output: int, mask: np.ndarray, context: _Context | None = None
    ) -> Source | Lead:
        atom, context = scope.jaxpr.outvars[output], context or _Context()
        marks = (eqn for eqn in scope.jaxpr.eqns if eqn.primitive.name == "name")
        if mark := next((eqn for eqn in marks if eqn.params["name"] == ROWS), None):
            context = context._replace(rows=np.asarray(scope.value(mark.invars[0])))
        while (eqn := scope.producer(atom)) is not None:
            optimizes = context.in_optimizer or (context.site is None and in_optimizer(eqn))
            here = Source(eqn, sites.site_of(eqn, context.site), mask, context.rows, optimizes)
            found = self._through(scope, here, eqn.outvars.index(atom), context)
            if isinstance(found, Source) or found.input is None:
                return found
            atom, mask = eqn.invars[found.input], found.mask
        return Lead(scope.input_index(atom), mask)

    def _through(self, scope: Scope, here: Source, output: int, context: _Context) -> Source | Lead:
        eqn, name = here.eqn, here.eqn.primitive.name
        operands = [_typed(scope.value(atom), atom) for atom in eqn.invars]
        inner = eqn.params["branches"][int(operands[0])] if name == "cond" else called(eqn)
        inner = eqn.params["jaxpr"] if name == "scan" else inner
        if inner is None:
            return self._through_primitive(scope, here, output, operands)
        site = sites.inherited_by(inner, here.site, context.site)
        context = _Context(site, context.rows, here.in_optimizer)
        if name == "scan":
            return self._through_scan(here, output, operands, context)
        skipped = len(operands) - len(opened(inner).invars)  # a cond's index
        found = self.follow(self.scope(inner, operands[skipped:]), output, here.mask, context)
        if isinstance(found, Lead) and found.input is not None:
            return Lead(found.input + skipped, found.mask)
        return found

    def _through_primitive(
        self, scope: Scope, here: Source, output: int, operands: list[Any]
    ) -> Source | Lead:
        """The operand to follow, or this equation if none is bad. NaN goes before infinity, and
        then the operand that was computed first."""
        eqn, result = here.eqn, np.asarray(scope.value(here.eqn.outvars[output]))
        is_nan = np.isnan(result[here.mask]).any()
        mask = here.mask & np.isnan(result) if is_nan else here.mask
        is_whole = (mask == (np.isnan(result) if is_nan else ~np.isfinite(result))).all()
        order = sorted(range(len(operands)), key=lambda i: scope.place(eqn.invars[i]))
        for is_bad in (np.isnan, np.isinf)[not is_nan :]:
            for i in (i for i in order if _is_inexact(eqn.invars[i])):
                if not (bad := is_bad(np.asarray(operands[i]))).any():
                    continue
                if not (is_whole and eqn.primitive.name in _SPREADING):
                    bad = bad & _reads(scope.jaxpr, eqn, operands, i, output, mask)
                if bad.any():
                    if not self._has_met_nan and here.site is not None:
                        self.suspect = here._replace(mask=mask)
                    self._has_met_nan |= is_nan and is_bad is np.isinf
                    return Lead(i, np.asarray(bad))
        return here._replace(mask=mask)

    def _through_scan(
        self, here: Source, output: int, operands: list[Any], context: _Context
    ) -> Source | Lead:
        eqn, mask = here.eqn, here.mask
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        carried = _unstacked(eqn.outvars, opened(body).outvars)
        first_stacked = _unstacked(eqn.invars, opened(body).invars)
        fixed = operands[: first_stacked - carried]
        carry = operands[len(fixed) : first_stacked]
        order, inputs = list(range(length))[:: -1 if eqn.params["reverse"] else 1], []
        for turn in order:
            inputs.append([*fixed, *carry, *(x[turn] for x in operands[first_stacked:])])
            scope = self.scope(body, inputs[-1])
            carry = [_typed(scope.value(atom), atom) for atom in scope.jaxpr.outvars[:carried]]
        last = length - 1
        if output >= carried:
            last = next(i for i, turn in enumerate(order) if mask[turn].any())
            mask = mask[order[last], ...]
        for i in range(last, -1, -1):
            found = self.follow(self.scope(body, inputs[i]), output, mask, context)
            if isinstance(found, Source) or found.input is None or found.input < len(fixed):
                return found
            if found.input >= first_stacked:
                stacked = np.zeros((length, *found.mask.shape), bool)
                stacked[order[i]] = found.mask
                return Lead(found.input, stacked)
            output, mask = found.input - len(fixed), found.mask
        return Lead(len(fixed) + output, mask)


def _reads(
    jaxpr: Any, eqn: Any, operands: list[Any], index: int, output: int, mask: np.ndarray
) -> np.ndarray:
    """Which elements of an operand the masked ones of an output are computed from."""
    shape, name = np.shape(operands[index]), eqn.primitive.name
    if name == "select_n":
        return np.asarray(mask & (np.asarray(operands[0]) == index - 1))
    if eqn.params.keys() <= _ELEMENTWISE_PARAMS and name != "dynamic_update_slice":
        padded = (1,) * (mask.ndim - len(shape)) + shape
        wider = tuple(axis for axis, size in enumerate(padded) if size == 1)
        return mask.any(wider, keepdims=True).reshape(shape)
    if is_literal(eqn.invars[index]):
        return np.ones(shape, bool)
    # The derivative at all ones shows what is connected, and integers such as indices stay real.
    atoms = list(dict.fromkeys(atom for atom in eqn.invars if not is_literal(atom)))
    alone = jaxpr.replace(constvars=[], invars=atoms, outvars=[eqn.outvars[output]], eqns=[eqn])

    def connected(values: list[Any], mask: Any) -> Any:
        pairs = zip(atoms, values, strict=True)
        plain = {atom: jnp.ones_like(x) if _is_inexact(atom) else x for atom, x in pairs}

        def function(x: Any) -> Any:
            return jax.core.eval_jaxpr(alone, (), *(plain | {eqn.invars[index]: x}).values())[0]

        result, pull_back = jax.vjp(function, plain[eqn.invars[index]])
        return pull_back(mask.astype(result.dtype))[0] != 0

    try:
        return np.asarray(jax.jit(connected)([operands[eqn.invars.index(x)] for x in atoms], mask))
    except (NotImplementedError, ValueError, TypeError):  # it has no derivative, as a `while`
        return np.ones(shape, bool)


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's inputs or outputs have no axis for the turns."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _typed(value: Any, atom: Any) -> Any:
    return np.asarray(value, atom.aval.dtype) if is_literal(atom) else value


def _is_inexact(atom: Any) -> bool:
    return is_array(atom) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
