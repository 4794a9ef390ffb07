"""Where a step's loss, gradient or update ceased to be finite."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from nbtrain.engine import jax_internals
from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.step.calling import StepInput, UserFunction
from nbtrain.engine.step.metrics import Mean
from nbtrain.engine.step.tracing import Traced, trace
from nbtrain.explain import sites
from nbtrain.explain.backtrack import ROWS, Backtracker, Lead, Source
from nbtrain.explain.probing import Prober
from nbtrain.replay.replayer import Attempt


@dataclass(frozen=True)
class Origin:
    """Where a value that is not finite began: at an operation, or in a `column` of the batch.

    `backward` says that the loss was finite, and only the gradient was not.
    """

    file: str | None = None
    line: int | None = None
    operation: str | None = None
    backward: bool = False
    column: str | None = None


class Finding(NamedTuple):
    """An origin, its `victim` ("loss", "gradient" or "update") and its rows in the batch."""

    origin: Origin
    victim: str
    rows: np.ndarray
    weight: str | None = None  # that was not finite before the step


class _Marked(UserFunction):
    """The user's function, for a batch that comes with row numbers to mark in the jaxpr."""

    def __init__(self, function: UserFunction) -> None:
        vars(self).update(vars(function))

    def __call__(
        self, graph: ModelGraph, leaves: list[Any], given: StepInput, training: bool, model: Any
    ) -> Any:
        batch, numbers = given.batch
        mark = checkpoint_name(numbers, ROWS)  # the barrier keeps it from being pruned
        batch = jax.tree.map(lambda x: jax.lax.optimization_barrier((x, mark))[0], batch)
        return super().__call__(graph, leaves, given._replace(batch=batch), training, model)


def find(attempt: Attempt, prober: Prober) -> Finding | None:
    state, rows, given = attempt.state, attempt.rows, prober.input_of(attempt)
    graph, step = state.graph, replace(attempt.train, function=_Marked(attempt.train.function))
    given = given._replace(batch=(given.batch, np.arange(rows.total, dtype=np.int32)))

    def losses_and_weights(leaves: list[Any], given: StepInput) -> Any:
        changes, measures = step(graph, rows, leaves, given)
        losses = [x.total for k, x in measures.items() if isinstance(x, Mean) and step.is_loss(k)]
        return {}, (losses, [changes[i] for i in graph.trainable if i in changes])

    with jax.set_mesh(prober.mesh.jax_mesh):
        leaves, tracker = attempt.leaves(), Backtracker()
        traced = trace(losses_and_weights, leaves, given)
        flags = jax.device_get(jax.jit(functools.partial(_are_finite, traced))(leaves, given))
        if all(flags):
            return None
        # One output's jaxpr is without the other weights' gradients and updates.
        output = flags.index(False)
        alone = jax_internals.only(traced.jaxpr, output)
        scope = tracker.scope(alone, jax.tree.leaves((leaves, given)))
        if not (mask := ~np.isfinite(np.asarray(scope.value(scope.jaxpr.outvars[0])))).any():
            return None
        found = tracker.follow(scope, 0, np.asarray(mask))

    victim = "loss" if output < len(traced.result[0]) else "gradient"
    victim = victim if traced.result[0] else "update"  # a step_fn without a loss
    columns, nowhere = list(attempt.batches.spec.describe()), np.zeros(0, int)
    if isinstance(found, Lead) and found.input is not None:
        if found.input < len(graph.names):
            weight = graph.names[found.input].removeprefix("model.")
            return Finding(Origin(), victim, nowhere, weight)
        if (index := found.input - len(graph.names)) < len(columns):
            bad_rows = _rows(found.mask, np.arange(rows.total))
            return Finding(Origin(column=columns[index]), victim, bad_rows)
    if (source := found if isinstance(found, Source) else tracker.suspect) is None:
        return Finding(Origin(), "loss" if victim == "loss" else "update", nowhere)
    victim = "update" if source.in_optimizer else victim
    operation, site = source.eqn.primitive.name, source.site or sites.library_site(source.eqn)
    if victim == "gradient":
        operation = sites.steep_operation(traced.jaxpr, source.site) or operation
    file, line = (site.code.co_filename, site.line) if site else (None, None)
    own = nowhere if victim == "update" or source.rows is None else _rows(source.mask, source.rows)
    return Finding(Origin(file, line, operation, victim == "gradient"), victim, own)


def _are_finite(traced: Traced, leaves: list[Any], given: StepInput) -> list[Any]:
    return [jnp.isfinite(x).all() for x in jax.tree.leaves(traced(leaves, given))]


def _rows(mask: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    if (
        not (mask.ndim and len(numbers))
        or len(mask) % len(numbers)
        or (len(mask) > len(numbers) and mask.ndim > 2)
    ):
        return numbers[:0]
    return numbers[mask.reshape(len(numbers), -1).any(1)]
