"""Each row's part in a step's metrics, also in those that the user's function has averaged."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.step.calling import StepInput
from nbtrain.engine.step.metrics import Rows, Tensor, Weighted, row_sums, wide
from nbtrain.engine.step.steps import Step
from nbtrain.explain.scope import Scope, called, is_literal

PREFIX = "\0"  # tells these from the step's own measures
_UNCHANGED = ("convert_element_type", "reshape", "squeeze", "copy", "stop_gradient", "reduce_sum")


def example_probe(
    step: Step, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
) -> dict[str, Tensor]:
    """A probe that gives, for each metric, each row's sum and weight as `[rows, 2]`.

    It calls the user's function once more, with the same keys, and XLA merges the two calls.
    """

    def metrics(leaves: list[Any], given: StepInput) -> OrderedDict[str, list[Any]]:
        return OrderedDict(
            (name, _values_and_weights(value))
            for name, value in step.values(graph, leaves, given)[1].items()
            if not isinstance(value, Tensor)
        )

    jaxpr, shapes = jax.make_jaxpr(metrics, return_shape=True)(leaves, given)
    scope = Scope(jaxpr, jax.tree.leaves((leaves, given)))
    batch = jax.tree.leaves(given.batch)
    of_batch = range(len(leaves), len(leaves) + len(batch))
    # Tokens are often flattened before their mean is taken.
    sizes = {x.shape[0] * x.shape[1] for x in batch if x.ndim > 1} | {rows.total}
    parts = _Parts(
        scope, [i in of_batch for i in range(len(scope.jaxpr.invars))], rows.total, sizes
    )
    found = {}
    for name, atoms in jax.tree.unflatten(jax.tree.structure(shapes), scope.jaxpr.outvars).items():
        values, weights = (wide(jnp.asarray(scope.value(atom))) for atom in atoms)
        if not values.ndim and (own := parts.of(atoms[0])) is not None:
            values, weights = own * rows.total, jnp.ones(())
        if rows.are_an_axis_of(values):
            sums = row_sums(Weighted(values, weights), rows)
        else:  # in the microbatches of another shape it may be known
            sums = jnp.zeros(rows.total), jnp.zeros(rows.total)
        found[PREFIX + name] = Tensor(jnp.stack(sums, 1), "each")
    return found


def _values_and_weights(metric: Any) -> list[Any]:
    return (
        [metric.values, metric.weights] if isinstance(metric, Weighted) else [metric, jnp.ones(())]
    )


class _Parts:
    """Follows a scalar back through sums and constant factors, to the sums over the rows."""

    def __init__(
        self,
        scope: Scope,
        of_batch: Sequence[bool],
        rows: int,
        sizes: set[int],
        outer: Callable[[int], Any] = lambda index: None,
    ) -> None:
        self._scope, self._rows, self._sizes, self._outer = scope, rows, sizes, outer
        self._of_batch = {v for v, flag in zip(scope.jaxpr.invars, of_batch, strict=True) if flag}
        for eqn in scope.jaxpr.eqns:
            if any(map(self._is_of_batch, eqn.invars)):
                self._of_batch.update(eqn.outvars)

    def of(self, atom: Any) -> Any:
        """Each row's part in a value's sum, or None if nothing in it comes from rows."""
        scope = self._scope
        if not self._is_of_batch(atom):
            return None
        if (eqn := scope.producer(atom)) is None:
            return self._outer(scope.input_index(atom) or 0)
        name, operands = eqn.primitive.name, [scope.value(x) for x in eqn.invars]
        if (inner := called(eqn)) is not None:
            inside, flags = Scope(inner, operands), list(map(self._is_of_batch, eqn.invars))
            parts = _Parts(inside, flags, self._rows, self._sizes, lambda i: self.of(eqn.invars[i]))
            return parts.of(inside.jaxpr.outvars[eqn.outvars.index(atom)])
        joins_rows = name == "reshape" or (name == "reduce_sum" and 0 in eqn.params["axes"])
        if joins_rows and jnp.ndim(operands[0]) and len(operands[0]) in self._sizes:
            return wide(operands[0]).reshape(self._rows, -1).sum(1)
        if name in _UNCHANGED:
            return self.of(eqn.invars[0])
        if name not in ("neg", "add", "sub", "mul", "div"):
            return None
        found = list(map(self.of, eqn.invars[: 1 if name == "div" else 2]))
        if name in ("neg", "sub") and found[-1] is not None:
            found[-1] = -found[-1]
        known = [i for i, part in enumerate(found) if part is not None]
        if not known:
            return None
        if name in ("neg", "add", "sub"):
            return functools.reduce(jnp.add, (found[i] for i in known))
        if jnp.ndim(factor := operands[1 - known[0]]):
            return None
        return found[known[0]] * factor if name == "mul" else found[0] / factor

    def _is_of_batch(self, atom: Any) -> bool:
        return not is_literal(atom) and atom in self._of_batch
