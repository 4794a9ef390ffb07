"""The arrays that a state has beside the model's and the optimizer's own.

They are float32 masters of 16-bit weights, an average of the weights, and float16's loss scale.
They come last among the leaves, and the user's objects never hold them.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine.mesh import MeshConfig, put, retyped, struct_of
from nbtrain.engine.models.adapter import ModelGraph, Shadows, short

MASTER, AVERAGE, LOSS_SCALE = "master.", "average.", "loss_scale."
_FIRST_SCALE = {f"{LOSS_SCALE}value": np.float32(2**15), f"{LOSS_SCALE}steps": np.int32(0)}

_loaded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_shadow(name: str) -> bool:
    return name.startswith((MASTER, AVERAGE, LOSS_SCALE))


def is_half(array: Any) -> bool:
    return getattr(array, "dtype", None) in (jnp.bfloat16, jnp.float16)


def widened(array: Any) -> Any:
    """A 16-bit float array in float32. Any other is returned as it is."""
    return retyped(array, jnp.float32, False) if is_half(array) else array


def extended(
    graph: ModelGraph, leaves: list[Any], wanted: Shadows, kept: Mapping[str, Any], mesh: MeshConfig
) -> tuple[ModelGraph, list[Any]]:
    """A model's graph and leaves with their shadows. Those that are not `kept` start afresh."""
    trained = [i for i in graph.trainable if i not in graph.overwritten]
    masters = [i for i in trained if wanted.masters and is_half(leaves[i])]
    averaged = trained if wanted.ema is not None else []
    is_scaled = wanted.masters and any(leaves[i].dtype == jnp.float16 for i in graph.params)
    names = [MASTER + short(graph.names[i]) for i in masters]
    names += [AVERAGE + short(graph.names[i]) for i in averaged]
    names += _FIRST_SCALE if is_scaled else ()
    if not names:
        return replace(graph, shadows=wanted), leaves
    arrays = dict(zip(graph.names, leaves, strict=True)) | {k: kept[k] for k in names if k in kept}
    own = [arrays[k] if k in arrays else fresh(k, arrays, mesh.replicated) for k in names]
    places = iter(range(len(leaves), len(leaves) + len(own)))
    return replace(
        graph,
        names=(*graph.names, *names),
        structs=(*graph.structs, *(struct_of(x, x.sharding) for x in own)),
        shadows=wanted,
        masters=dict(zip(masters, places, strict=False)),
        averages=dict(zip(averaged, places, strict=False)),
        loss_scale=tuple(places),
    ), leaves + own


def fresh(name: str, arrays: Mapping[str, Any], replicated: Any) -> Any:
    """A shadow as it starts, for a state with these arrays."""
    if name in _FIRST_SCALE:
        is_real = any(isinstance(x, jax.Array) for x in arrays.values())
        return (put if is_real else struct_of)(_FIRST_SCALE[name], replicated)
    weight = name.partition(".")[2]
    array = arrays.get(MASTER + weight, arrays[f"model.{weight}"])
    return retyped(array, jnp.promote_types(array.dtype, jnp.float32), False)


def outdated(name: str, array: Any, is_changed: bool, is_untrained: bool) -> list[str]:
    """The shadows that start afresh, now that the user has put this array in a weight's place."""
    if was_loaded(array) or (is_changed and is_untrained):
        return [MASTER + short(name), AVERAGE + short(name)]
    return [MASTER + short(name)] if is_changed else []


def note_loaded(arrays: Iterable[Any]) -> None:
    """Tell these from the arrays that the user assigns, which leave the average as it is."""
    _loaded.update({id(array): array for array in arrays})


def was_loaded(array: Any) -> bool:
    return _loaded.get(id(array)) is array


def with_masters(graph: ModelGraph, leaves: Sequence[Any]) -> list[Any]:
    return [leaves[graph.masters.get(i, i)] for i in range(len(leaves))]


def with_averages(graph: ModelGraph, leaves: Sequence[Any]) -> list[Any]:
    """The leaves that an evaluation sees: each average in its weight's place and dtype."""
    averages = graph.averages
    return [
        leaves[averages[i]].astype(leaf.dtype) if i in averages else leaf
        for i, leaf in enumerate(leaves)
    ]
