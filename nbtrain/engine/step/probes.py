"""Probes look inside a training step, and add metrics. What none of them reads, XLA drops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from nbtrain.engine.models.adapter import ModelGraph, short
from nbtrain.engine.step.metrics import (
    Measures,
    Rows,
    Tensor,
    Weighted,
    as_stored,
    divide,
    reduce,
    row_sums,
    wide,
)

LAYERS = "layers/norms"
ROW_LOSSES = "\0rows"  # a tensor that no event has: it goes into the state's `row_losses`


class Observed(NamedTuple):
    """What a probe sees: the leaves around the update, and the `grads` of `graph.trainable`."""

    graph: ModelGraph
    before: Sequence[Any]
    after: Sequence[Any]
    grads: Sequence[Any] = ()
    lr_scale: Any = 1.0


Probe = Callable[[Observed], Mapping[str, Any]]  # it returns metrics, as a loss function does


def attach(measures: Measures, probes: Sequence[Probe], seen: Observed, rows: Rows) -> Measures:
    """Add the probes' metrics, and the hyperparameters. The user's own of the same name wins."""
    for probe in (*probes, hyperparams, loss_scale):
        for name, value in probe(seen).items():
            measures.setdefault(name, reduce(name, value, rows))
    return measures


def grad_norm(seen: Observed) -> dict[str, Any]:
    return {"grad_norm": jnp.sqrt(sum(jnp.sum(wide(jnp.abs(g)) ** 2) for g in seen.grads))}


def layers(seen: Observed) -> dict[str, Any]:
    """The norms of each trained parameter, `[kinds, parameters]`. The weight is the old one."""
    before, after = ([x[i] for i in seen.graph.trainable] for x in (seen.before, seen.after))
    updates = [as_stored(new) - as_stored(old) for old, new in zip(before, after, strict=True)]
    kinds = {"gradient": seen.grads, "update": updates, "weight": before}
    norms = {
        kind: jnp.sqrt(jnp.stack([jnp.sum(wide(jnp.abs(x)) ** 2) for x in arrays]))
        for kind, arrays in kinds.items()
        if arrays
    }
    names = [short(seen.graph.names[i]) for i in seen.graph.trainable]
    labels = {"norm": list(norms), "parameter": names}
    return {LAYERS: Tensor(jnp.stack([*norms.values()]), "each", labels=labels)} if norms else {}


def row_losses(losses: Sequence[Any], rows: Rows) -> dict[str, Tensor]:
    """`[rows, 1]`: each row's loss. Under `Weighted` a second column has the row's weight."""
    for value in filter(rows.are_an_axis_of, losses):
        total, weight = row_sums(value, rows)
        columns = [divide(total, weight), weight][: 1 + isinstance(value, Weighted)]
        return {ROW_LOSSES: Tensor(jnp.stack(columns, 1).astype(jnp.float32), "each")}
    raise ValueError(
        'watch="examples" needs a loss for each row, and the function returns one for the whole '
        "batch. Leave its last .mean() out, and keep the rows as its first axis."
    )


def hyperparams(seen: Observed) -> dict[str, Any]:
    """The learning rate and scheduled values that `optax.inject_hyperparams` has just used."""
    found = [
        (owner, name, seen.after[i])
        for i, owner, name, scheduled in seen.graph.hyperparams()
        if (name == "learning_rate" or scheduled) and not seen.after[i].shape
    ]
    several = len({owner for owner, *_ in found}) > 1
    plumbing = ("opt_state", "inner_states", "inner_state")
    metrics: dict[str, Any] = {}
    for owner, name, value in found:
        label = [word for word in owner.split(".")[1:] if several and word not in plumbing]
        scaled = value * seen.lr_scale if name == "learning_rate" else value
        metrics.setdefault("/".join([*label, name]), scaled)
    return metrics


def loss_scale(seen: Observed) -> dict[str, Any]:
    """Under a name without "loss", which would have it watched and drawn as one."""
    return {"grad_scale": seen.before[seen.graph.loss_scale[0]]} if seen.graph.loss_scale else {}


WATCHED: dict[str, Probe] = {"grad_norm": grad_norm, "layers": layers}
WATCHES = (*WATCHED, "weights", "examples")
