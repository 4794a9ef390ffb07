"""The constants of a traced step that its program takes as arguments.

They are the arrays that it closes over, and the numbers of its optimizer. So another rate, or other
class weights, need no other program. The model's own numbers stay, for XLA to fold.
"""

import copy
import functools
import hashlib
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from nbtrain.engine import jax_internals
from nbtrain.engine.mesh import MeshConfig, is_key, is_split
from nbtrain.engine.step.tracing import Traced

_OPTAX = os.path.dirname(optax.__file__) + os.sep
_LOSSES = _OPTAX + "losses"
_PER_CALL = "apply_gradients"  # the name of that method in an adapter, and in Flax's TrainState
# An equation's number; those of a branch and of an equation in it, if any; and an operand's.
Place = tuple[int, ...]
SHARED_BYTES = 2**16  # a smaller array is not worth sharing between programs
_copies: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


class Constants:
    """A step's constants. `values` has closed-over arrays, then one vector of numbers per dtype."""

    def __init__(self, step: Traced, *, training: bool) -> None:
        self.step = step
        closed = step.jaxpr.consts
        self._closed = [i for i, x in enumerate(closed) if isinstance(x, jax.Array) or _is_host(x)]
        # The copy keeps a later change in place out of this trace.
        self.values = [_copy_of(x) if _is_host(x := closed[i]) else x for i in self._closed]
        self.left_in = [x for i, x in enumerate(closed) if i not in self._closed]
        self.places: dict[Place, tuple[int, int]] = {}  # which of the values, and where in it
        vectors: dict[Any, list[Any]] = {}
        for place, literal in _optimizer_numbers(step.jaxpr, ()) if training else ():
            numbers = vectors.setdefault(dtype := literal.aval.dtype, [])
            self.places[place] = len(self._closed) + list(vectors).index(dtype), len(numbers)
            numbers.append(np.asarray(literal.val))
        self.values += [np.array(numbers, dtype) for dtype, numbers in vectors.items()]

    def structs(self, mesh: MeshConfig) -> list[jax.ShapeDtypeStruct]:
        """The `values` as a program takes them."""

        def struct(x: Any) -> jax.ShapeDtypeStruct:
            sharding = mesh.sharding_for(x, None) if is_split(x) else mesh.replicated
            dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding)

        return list(map(struct, self.values))

    def same_as(self, other: "Constants") -> bool:
        """Whether two traces of one structure have the same constants."""
        return all(map(_same, self.values, other.values))

    def are_the_numbers_of(self, update: "Constants") -> bool:
        """Whether a step has no constants but its update's, and none of them lies in a branch."""
        is_flat = not self._closed and all(len(place) == 2 for place in self.places)
        is_alike = [*self.places.values()] == [*update.places.values()]
        return is_flat and is_alike and self.same_as(update)

    def renumbered(self, values: list[Any]) -> "Constants":
        """Those of the step with another update's numbers, if `are_the_numbers_of` holds."""
        closed, other = self.step.jaxpr, copy.copy(self)
        eqns = list(closed.eqns)
        for (number, i), (vector, index) in self.places.items():
            operands = list(eqns[number].invars)
            operands[i] = core.Literal(values[vector][index], operands[i].aval)
            eqns[number] = eqns[number].replace(invars=operands)
        jaxpr = closed.replace(jaxpr=closed.jaxpr.replace(eqns=eqns))
        other.step, other.values = replace(self.step, jaxpr=jaxpr), values
        return other

    def step_with(self, values: Sequence[Any]) -> Traced:
        """The step, with these in the place of its own `values`."""
        closed, given = self.step.jaxpr, dict(zip(self._closed, values, strict=False))
        consts = [given.get(i, own) for i, own in enumerate(closed.consts)]
        return replace(self.step, jaxpr=self._substituted(closed, (), values), consts=consts)

    def _substituted(self, closed: Any, path: Place, values: Sequence[Any]) -> Any:
        def rewritten(number: int, eqn: Any) -> Any:
            found = ((i, self.places.get((*path, number, i))) for i in range(len(eqn.invars)))
            numbers = {i: (values[place[0]], place[1]) for i, place in found if place}
            branches = [
                self._substituted(branch, (*path, number, i), values)
                for i, branch in enumerate(_optimizer_branches(eqn))
            ]
            primitive = _Substituting(eqn.primitive, numbers, branches)
            return eqn.replace(primitive=primitive) if numbers or branches else eqn

        inner = closed.jaxpr
        return closed.replace(
            jaxpr=inner.replace(eqns=[rewritten(*x) for x in enumerate(inner.eqns)])
        )


class _Substituting(core.Primitive):
    """A primitive, with entries of vectors for some operands. Its jaxpr is only ever evaluated."""

    def __init__(
        self, real: Any, numbers: dict[int, tuple[Any, int]], branches: Sequence[Any]
    ) -> None:
        super().__init__(real.name)
        self.multiple_results = real.multiple_results
        self._real, self._numbers, self._branches = real, numbers, branches

    def bind(self, *given: Any, **params: Any) -> Any:  # type: ignore[override]
        operands = list(given)
        for i, (vector, index) in self._numbers.items():
            operands[i] = jax.lax.index_in_dim(vector, index, keepdims=False)
        if not self._branches:
            return self._real.bind(*operands, **params)
        evaluate = jax.core.eval_jaxpr
        branches = [functools.partial(evaluate, one.jaxpr, one.consts) for one in self._branches]
        return jax.lax.switch(operands[0], branches, *operands[1:])


def _optimizer_numbers(jaxpr: Any, path: Place) -> Iterator[tuple[Place, Any]]:
    for number, eqn in enumerate(jaxpr.eqns):
        operands = [i for i, x in enumerate(eqn.invars) if _is_number(x) and _may_vary(eqn, i)]
        if operands and (path or in_optimizer(eqn)):
            yield from (((*path, number, i), eqn.invars[i]) for i in operands)
        for i, branch in enumerate(_optimizer_branches(eqn)):
            yield from _optimizer_numbers(branch, (*path, number, i))


def _optimizer_branches(eqn: Any) -> Sequence[Any]:
    """The branches of an optimizer's `cond`, where `optax.apply_if_finite` holds its update."""
    plain = eqn.primitive is core.primitives.cond_p and not eqn.params.get("branches_platforms")
    return eqn.params["branches"] if plain and in_optimizer(eqn) else ()


def in_optimizer(eqn: Any) -> bool:
    """Whether an optimizer made the equation. Its Python stack tells, even within a `step_fn`."""
    for code in jax_internals.stack(eqn)[0]:
        file = code.co_filename
        if code.co_name == _PER_CALL or (file.startswith(_OPTAX) and not file.startswith(_LOSSES)):
            return True
    return False


def _may_vary(eqn: Any, position: int) -> bool:
    """Whether an operand can be an argument. An array's power is quick only for a known exponent,
    and a primitive that is bound to a function, as under `custom_jvp`, cannot be stood in for."""
    if eqn.primitive is core.primitives.pow_p:
        return position == 0 or not eqn.outvars[0].aval.shape
    return not jax_internals.is_bound_to_a_function(eqn.primitive)


def _is_number(atom: Any) -> bool:
    aval: Any = atom.aval
    return (
        isinstance(atom, core.Literal) and not aval.shape and jnp.issubdtype(aval.dtype, np.number)
    )


def _is_host(value: Any) -> bool:
    """Whether it is a numpy array, which JAX wraps in a class that differs between releases."""
    return hasattr(value, "__array__") and not isinstance(value, jax.Array | jax.Ref)


def _copy_of(value: Any) -> np.ndarray:
    """A copy that all traces share for as long as the array holds the same values."""
    array = np.array(value, order="C")
    if array.nbytes < SHARED_BYTES:
        return array
    contents = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
    return _copies.setdefault((array.shape, array.dtype, contents), array)


def _same(a: Any, b: Any) -> bool:
    if a is b or not all(getattr(x, "is_fully_addressable", True) for x in (a, b)):
        return a is b
    a, b = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    return bool(a.tobytes() == b.tobytes())
