"""Looks at the weights, each done on the devices so that only a few numbers travel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine import disk_cache, hosts
from nbtrain.engine.mesh import fetched, no_context_mesh
from nbtrain.engine.models.adapter import short
from nbtrain.engine.state import TrainState

_BUCKETS = 32
_SMALL = 2**20


@no_context_mesh()
def non_finite_weights(state: TrainState) -> list[str]:
    """The trained weights that are not finite. A mask or a running minimum may well be infinite."""
    graph = state.graph
    indices = [i for i in graph.trainable if jnp.issubdtype(graph.structs[i].dtype, jnp.inexact)]
    weights = [state.leaves[i] for i in indices]
    if sum(leaf.size for leaf in weights) <= _SMALL and not hosts.several():
        finite = [np.isfinite(np.asarray(leaf)).all() for leaf in weights]  # compiles nothing
    else:
        finite = jax.device_get(_all_finite(fetched(weights)))
    return [short(graph.names[i]) for i, ok in zip(indices, finite, strict=True) if not ok]


@no_context_mesh()
def dispatch_histograms(state: TrainState) -> Callable[[], dict[str, np.ndarray]]:
    """Dispatch the histograms of the trained weights. The result waits for them when called."""
    graph = state.graph
    indices = [i for i in graph.trainable if graph.structs[i].size]
    results = _histograms(fetched([state.leaves[i] for i in indices]))

    def read() -> dict[str, np.ndarray]:
        found = {}
        for i, result in zip(indices, results, strict=True):
            low, high, below = map(hosts.to_numpy, result)
            edges = np.linspace(float(low), float(high), _BUCKETS + 1)
            counts = np.diff(below, prepend=0)
            found[f"weights/{short(graph.names[i])}"] = np.stack([edges[:-1], edges[1:], counts], 1)
        return found

    return read


@disk_cache.jit
def _all_finite(weights: list[Any]) -> list[Any]:
    return [jnp.isfinite(leaf).all() for leaf in weights]


@disk_cache.jit
def _histograms(weights: list[Any]) -> list[Any]:
    def one(leaf: jax.Array) -> Any:
        x = jnp.real(leaf).astype(jnp.float32)
        finite = jnp.isfinite(x)
        low = jnp.where(finite.any(), x.min(where=finite, initial=jnp.inf), 0)
        high = jnp.where(finite.any(), x.max(where=finite, initial=-jnp.inf), 0)
        rights = jnp.linspace(low, high, _BUCKETS + 1)[1:].at[-1].set(jnp.inf)
        # One count per edge keeps a sharded array sharded, and a TPU is slow to scatter.
        return low, high, jax.lax.map(lambda right: (finite & (x < right)).sum(), rights)

    return [one(leaf) for leaf in weights]
