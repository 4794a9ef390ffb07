"""What a loss function returns, and its reduction on the device to sums for each replica."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain._checks import MAX_KEY_LENGTH, MAX_KEYS, MAX_TENSOR_BYTES, one_of
from nbtrain.engine.batch_nodes import HostColumn
from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.step.labels import AxisLabels


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weighted:
    """A loss or metric whose value is `sum(values * weights) / sum(weights)`.

    The sums run across replicas, microbatches and batches, so each token counts once. `weights`
    aligns with the leading axes of `values`, and gets no gradient. Weight 0 ignores a value. Unless
    the first axis is the rows, there is no value for each replica.

    >>> loss = Weighted(jnp.ones((4, 16)), weights=jnp.arange(16)[None] < jnp.arange(4)[:, None])
    """

    values: Any
    weights: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tensor:
    """A metric that is an array of any fixed shape, such as a confusion matrix.

    `reduce` says how steps combine: `"last"`, `"sum"`, `"mean"` (weighted by rows), or `"each"`
    to keep every step. `labels` names the entries for the dashboard: one list for all axes of that
    length, or a dict with each axis's title and its list or None.

    >>> pets = ["cat", "dog"]
    >>> confusion = Tensor(jnp.eye(2), reduce="sum", labels={"true": pets, "predicted": pets})
    """

    x: Any
    reduce: str = field(default="last", metadata={"static": True})
    labels: Any = field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        one_of("reduce", self.reduce, ("last", "sum", "mean", "each"))
        if self.labels is not None and not isinstance(self.labels, AxisLabels):
            object.__setattr__(self, "labels", AxisLabels.of(self.labels, np.shape(self.x)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mean:
    """One step's `sum(total) * scale / sum(weight)`, with an entry per replica, or none.

    Where the weights are known before the step, they are in `counts`, and cost the device nothing.
    """

    total: Any
    weight: Any
    counts: tuple[int, ...] = field(default=(), metadata={"static": True})
    scale: int = field(default=1, metadata={"static": True})

    def pooled(self) -> tuple[jax.Array, Any]:
        weight = sum(self.counts) if self.weight is None else self.weight.sum()
        return self.total.sum() * self.scale, weight

    def value(self) -> jax.Array:
        return self.total if self.scale > 1 else divide(*self.pooled())


Measures = OrderedDict[str, Mean | Tensor]  # a plain dict would come out of JAX sorted
Values = OrderedDict[str, Any]  # the loss and the metrics, each an array, `Weighted` or a `Tensor`


def loss_of(measures: Measures) -> Mean:
    loss = measures["loss"]
    assert isinstance(loss, Mean)
    return loss


def array_of(value: Any) -> Any:
    """The array of a metric, which may be `Weighted` or a `Tensor`."""
    if isinstance(value, Tensor):
        return value.x
    return value.values if isinstance(value, Weighted) else value


def divide(total: Any, weight: Any) -> Any:
    """`total / weight`. With no weight at all, the total and its gradient are zero, and stay so."""
    return (
        total / (weight or 1) if isinstance(weight, int) else total / jnp.where(weight, weight, 1)
    )


def wide(array: Any) -> jax.Array:
    return jnp.asarray(array, jnp.float64 if array.dtype == np.float64 else jnp.float32)


def as_stored(array: Any) -> jax.Array:
    """A narrow float as float32, rounded as it will be in memory. XLA may keep more bits than the
    dtype has while it goes on computing with a value."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize >= 4:
        return array
    bits = jnp.finfo(array.dtype)
    return jax.lax.reduce_precision(wide(array), bits.nexp, bits.nmant)


@dataclass(frozen=True)
class Rows:
    """The rows that a call sees: each replica has `each` of them, until they run out.

    A step without data has none, if its loss is one number.
    """

    total: int
    each: int
    mesh: MeshConfig

    @property
    def weight(self) -> int:
        """How much the call counts in a mean over several."""
        return self.total or 1

    def are_an_axis_of(self, value: Any) -> bool:
        return self.total > 0 and array_of(value).shape[:1] == (self.total,)

    def counts(self) -> tuple[int, ...]:
        firsts = range(0, self.each * self.mesh.num_replicas, self.each)
        return tuple(max(0, min(self.each, self.total - first)) for first in firsts)

    def sums(self, values: jax.Array) -> jax.Array:
        """Each replica's sum of the rows that it holds, which needs no collective."""
        replicas = self.mesh.num_replicas
        flat = values.reshape(self.total, math.prod(values.shape[1:]))
        if missing := self.each * replicas - self.total:
            flat = jnp.pad(flat, ((0, missing), (0, 0)))
        return flat.reshape(replicas, self.each * flat.shape[1]).sum(axis=1)


def values_of(returned: Any, *, source: str, needs_loss: bool) -> Values:
    """Check what `source`, the user's function, returned."""
    values = dict(_named(returned, source, needs_loss))
    if isinstance(values.get("loss"), Tensor):
        raise TypeError("The loss cannot be a Tensor. Return one value per example, or a scalar.")
    if len(values) > MAX_KEYS:
        raise ValueError(f"{source} returned over {MAX_KEYS:,} metrics. Join them in a Tensor.")
    return OrderedDict((name, _with_arrays(name, value)) for name, value in values.items())


def measure(values: Values, rows: Rows) -> Measures:
    return OrderedDict((name, reduce(name, value, rows)) for name, value in values.items())


def _with_arrays(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return replace(value, x=_array(name, value.x))
    if isinstance(value, Weighted):
        return Weighted(_array(name, value.values), _array(name, value.weights))
    return _array(name, value)


def _named(returned: Any, source: str, needs_loss: bool) -> Iterator[tuple[str, Any]]:
    if not needs_loss and (returned is None or isinstance(returned, Mapping)):
        yield from _flatten(returned or {}, "")
        return
    loss, metrics = returned, {}
    if isinstance(returned, tuple | list) and len(returned) == 2:
        loss, metrics = returned
    if loss is None or isinstance(loss, tuple | list | Mapping) or not isinstance(metrics, Mapping):
        raise TypeError(
            f"{source} returned {_sketch(returned)}. It must return the loss, or the loss and a "
            'dict of metrics: return loss, {"accuracy": logits.argmax(-1) == labels}. '
            "A new state goes third, but only in loss_fn, and only if the Trainer has state=."
        )
    if "loss" in metrics:
        raise ValueError(f'{source} returned a metric named "loss" beside the loss. Rename it.')
    yield "loss", loss
    yield from _flatten(metrics, "")


def _flatten(metrics: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if not isinstance(name, str) or not 0 < len(prefix + name) <= MAX_KEY_LENGTH // 2:
            raise TypeError(
                f"A metric's name must be a string of 1 to {MAX_KEY_LENGTH // 2} characters, "
                f"not {name!r:.60}."
            )
        if prefix + name == "step":
            raise ValueError('A metric cannot be named "step", which is the run\'s own. Rename it.')
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _sketch(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_sketch, value))})"
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else type(value).__name__


def _array(name: str, value: Any) -> jax.Array:
    if isinstance(value, HostColumn):
        value.refuse()
    try:
        array = jnp.asarray(value[...] if hasattr(value, "get_metadata") else value)
    except (TypeError, ValueError):
        array = None
    if array is None or not isinstance(array.dtype, np.dtype):
        raise TypeError(
            f"metric {name!r} is a {type(value).__name__}. A metric is an array of numbers, "
            "nbtrain.Weighted or nbtrain.Tensor. Record anything else with trainer.run.log."
        )
    return array


def reduce(name: str, value: Any, rows: Rows) -> Mean | Tensor:
    if isinstance(value, Tensor):
        return replace(_tensor(name, value.x, value.reduce, rows.weight), labels=value.labels)
    values = jnp.asarray(array_of(value))
    if jnp.iscomplexobj(values):
        raise TypeError(f"metric {name!r} is complex. Take abs() of it, or wrap it in Tensor.")
    if isinstance(value, Weighted):
        return _weighted(name, wide(values), value.weights, rows)
    if not values.ndim:
        return Mean(wide(values), None, (rows.weight,), scale=rows.weight)
    if not rows.total:
        raise ValueError(
            f"metric {name!r} has shape {values.shape}, and there are no rows: without data, those "
            "are the loss's first axis. Take its mean, or wrap it in nbtrain.Tensor."
        )
    if not rows.are_an_axis_of(values):
        what, way = f"metric {name!r}", "Take its mean, or wrap it in nbtrain.Tensor."
        if name == "loss":
            what, way = "The loss", "Keep the rows as its first axis. Tensor is for metrics only."
        raise ValueError(
            f"{what} has shape {values.shape}, which is neither a scalar nor one value per "
            f"example ({rows.total}). {way}"
        )
    per_row = math.prod(values.shape[1:])
    return Mean(rows.sums(wide(values)), None, tuple(count * per_row for count in rows.counts()))


def row_sums(value: Any, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The sum and the weight of each row, for a metric with one or more values for each."""
    values = wide(array_of(value))
    pair = values, jnp.ones_like(values)
    if isinstance(value, Weighted):
        pair = _products(values, value.weights)
    return pair[0].reshape(rows.total, -1).sum(1), pair[1].reshape(rows.total, -1).sum(1)


def _products(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The values times their weights, and those in the same shape."""
    weights = jnp.expand_dims(weights, tuple(range(weights.ndim, values.ndim)))
    weights = jax.lax.stop_gradient(jnp.broadcast_to(weights.astype(values.dtype), values.shape))
    return jnp.where(weights != 0, values, 0) * weights, weights  # padding may hold NaN


def _weighted(name: str, values: jax.Array, weights: jax.Array, rows: Rows) -> Mean:
    pairs = zip(weights.shape, values.shape, strict=False)
    if weights.ndim > values.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name!r} has weights of shape {weights.shape}, which are not the leading axes of "
            f"its values, {values.shape}. Give one weight per row, or one per value."
        )
    products, weights = _products(values, weights)
    if rows.are_an_axis_of(values):
        return Mean(rows.sums(products), rows.sums(weights))
    return Mean(products.sum(), weights.sum()) if values.ndim else Mean(products, weights)


def _tensor(name: str, x: jax.Array, reduce: str, rows: int) -> Tensor:
    """A checked `Tensor`. A summed one is ready to add: widened, and for a mean, times its rows."""
    if x.nbytes > MAX_TENSOR_BYTES:
        raise ValueError(
            f"Tensor {name!r} takes {x.nbytes / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_TENSOR_BYTES // 2**20} MiB. Return a slice or a summary of it."
        )
    if reduce == "sum" and x.dtype.kind in "biu":
        x = x if x.dtype.itemsize >= 4 else x.astype(jnp.int32)
    elif reduce in ("sum", "mean"):
        x = x if jnp.iscomplexobj(x) else wide(x)
    return Tensor(x * rows if reduce == "mean" else x, reduce)
