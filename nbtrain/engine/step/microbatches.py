"""One gradient from several microbatches, equal to that of the whole batch."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine.cpu.rewriting import is_slow_in_a_loop
from nbtrain.engine.models.adapter import replaced
from nbtrain.engine.step.metrics import Mean, Measures, Rows, Tensor, divide, loss_of
from nbtrain.engine.step.tracing import trace

# (rows, leaves, batch, number) -> (changed leaves, (gradient of the loss's sum, measures))
Gradient = Callable[[Rows, list[Any], Any, Any], tuple[dict[int, Any], tuple[list[Any], Measures]]]


def accumulate(
    part: Gradient, leaves: list[Any], batch: Any, rows: Rows, microbatches: int
) -> tuple[dict[int, Any], list[Any], Measures]:
    """A batch's changes, gradient and measures. Each replica splits its own rows, so none moves."""
    size = -(-rows.each // microbatches)
    cuts = [_cut(rows, start, min(size, rows.each - start)) for start in range(0, rows.each, size)]
    changes: dict[int, Any] = {}
    total: Any = None
    groups = []
    first = 0
    # Microbatches of one shape share a loop. An uneven batch has up to four shapes.
    for part_rows, group in itertools.groupby(cuts):
        count = len(list(group))
        split = functools.partial(_split, rows, part_rows, first * size, count)
        stacked = jax.tree.map(split, batch)
        one = jax.tree.map(lambda x: x[0], stacked)
        now = replaced(leaves, changes)
        traced = trace(functools.partial(part, part_rows), now, one, np.int32(0))
        if total is None:
            total = [
                jnp.zeros(g.shape, jnp.promote_types(g.dtype, "float32")) for g in traced.result[0]
            ]

        def body(carry: Any, inputs: Any, traced: Any = traced, now: Any = now) -> Any:
            changed, (gradient, measures) = traced(replaced(now, carry[0]), *inputs)
            changed = {i: value.astype(carry[0][i].dtype) for i, value in changed.items()}
            sums = [a + b.astype(a.dtype) for a, b in zip(carry[1], gradient, strict=True)]
            return (changed, sums), measures

        numbers = jnp.arange(first, first + count, dtype=jnp.int32)
        carry = {i: now[i] for i in traced.changes}, total
        unroll = is_slow_in_a_loop(traced.jaxpr, rows.mesh)
        (changed, total), measures = jax.lax.scan(body, carry, (stacked, numbers), unroll=unroll)
        changes |= {i: value.astype(traced.changes[i].dtype) for i, value in changed.items()}
        groups.append((part_rows, count, measures))
        first += count
    joined: Measures = OrderedDict(
        (name, _join([(r, count, found[name]) for r, count, found in groups], rows))
        for name in groups[0][2]
    )
    weight = loss_of(joined).pooled()[1]
    pairs = zip(total, traced.result[0], strict=True)
    return changes, [divide(g, weight).astype(like.dtype) for g, like in pairs], joined


def _cut(rows: Rows, start: int, size: int) -> Rows:
    return Rows(sum(max(0, min(size, n - start)) for n in rows.counts()), size, rows.mesh)


def _split(rows: Rows, part: Rows, start: int, count: int, x: jax.Array) -> jax.Array:
    """`count` microbatches of a batch's array, `[count, part.total, ...]`."""
    if not x.ndim:
        return jnp.broadcast_to(x, (count,))
    mesh, rest = rows.mesh, x.shape[1:]
    own = _by_replica(x, rows)[:, start : start + count * part.each]
    parts = own.reshape(mesh.num_replicas, count, part.each, *rest).swapaxes(0, 1)
    flat = parts.reshape(count, mesh.num_replicas * part.each, *rest)
    return mesh.constrain(flat[:, : part.total], mesh.by_rows(1))


def _by_replica(x: jax.Array, rows: Rows) -> jax.Array:
    replicas = rows.mesh.num_replicas
    padding = [(0, replicas * rows.each - rows.total)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(replicas, rows.each, *x.shape[1:])


def _join(groups: list[tuple[Rows, int, Any]], rows: Rows) -> Mean | Tensor:
    """One measure from those of the microbatches, which each group holds stacked."""
    last = groups[-1][2]
    if isinstance(last, Mean):
        if len({mean.total.ndim for *_, mean in groups}) > 1:  # an axis equals some parts' rows
            total = sum(mean.total.sum() for *_, mean in groups)
            return Mean(total, sum(mean.weight.sum() for *_, mean in groups))
        total = sum(mean.total.sum(0) * mean.scale for *_, mean in groups)
        if last.weight is not None:
            return Mean(total, sum(mean.weight.sum(0) for *_, mean in groups))
        counts = np.sum([np.multiply(mean.counts, count) for _, count, mean in groups], axis=0)
        return Mean(total, None, tuple(counts.tolist()))
    if last.reduce == "last":
        return replace(last, x=last.x[-1])
    if last.reduce != "each":
        return replace(last, x=sum(tensor.x.sum(0) for *_, tensor in groups))
    pieces = [(part, x) for part, _, tensor in groups for x in tensor.x]
    if not all(x.shape[:1] == (part.total,) for part, x in pieces):
        return replace(last, x=jnp.concatenate([jnp.atleast_1d(x) for _, x in pieces]))
    in_order = jnp.concatenate([_by_replica(x, part) for part, x in pieces], axis=1)
    return replace(last, x=in_order.reshape(-1, *in_order.shape[2:])[: rows.total])
