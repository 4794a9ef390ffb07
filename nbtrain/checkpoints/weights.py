"""A model's arrays by name: gathering them for an export, and loading them strictly."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.checkpoints import array_store, parking
from nbtrain.checkpoints.safetensors_file import Reader
from nbtrain.engine import hosts
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import check_range, is_weak, no_context_mesh, put, retyped, struct_of
from nbtrain.engine.models import shadows
from nbtrain.engine.models.adapter import ModelAdapter

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Source:
    """Stored arrays. `read` takes a sharding for each name, or None for numpy."""

    label: str
    shapes: Shapes
    read: Callable[[dict[str, Any]], dict[str, Any]]
    keep_alive: object = None  # a remote folder, whose temporary copy holds the files
    others: Shapes = field(default_factory=dict)  # not stored as weights, but there if asked for
    # Of some arrays, those that it is known to hold as they are.
    unchanged: Callable[[dict[str, Any]], Container[str]] = lambda arrays: ()


def on_the_host(live: LiveState, only: Any) -> dict[str, np.ndarray]:
    """The weights for an export, which has no use for those of a model that has diverged."""
    live.pull()
    leaves, _ = live.adapter.select_weights(only)
    if broken := [name for name in non_finite_weights(live.value) if name in leaves]:
        raise FloatingPointError(
            f"The weights are not finite ({', '.join(broken[:3])}), so they are not exported. "
            "trainer.fork() goes back to the last good step. If they are meant to be so, leave "
            "them out with only=."
        )
    arrays, found = live.value.arrays(), {}
    for name, leaf in leaves.items():
        own = hosts.to_numpy(arrays.get(shadows.AVERAGE + name, leaf))
        found[name] = np.asarray(own, getattr(leaf, "dtype", None), order="C")
    return found


def from_safetensors(files: dict[str, Reader], where: str) -> Source:
    shapes = {name: file.shapes[name] for name, file in sorted(files.items())}
    return _from_host(where, shapes, lambda name: files[name][name])


def convert_all(convert: Any, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    if not callable(convert):
        raise TypeError(f"convert must be a function of a dict of arrays, not {convert!r:.80}.")
    new = convert({k: x if x.flags.writeable else x.copy() for k, x in arrays.items()})
    if not (isinstance(new, Mapping) and new and all(isinstance(name, str) for name in new)):
        raise TypeError(f"convert must return a dict of arrays by name, not {new!r:.80}.")
    found = {name: np.asarray(array, order="C") for name, array in new.items()}
    for name in (name for name, array in found.items() if array.dtype.kind in "OUS"):
        raise TypeError(f"convert returned {new[name]!r:.60} for {name}, and no array of numbers.")
    return found


def converted(source: Source, convert: Callable[[dict[str, Any]], Mapping[str, Any]]) -> Source:
    arrays = convert_all(convert, source.read(dict.fromkeys(source.shapes)))
    shapes = {name: array.shape for name, array in arrays.items()}
    return _from_host(f"{source.label}, as converted,", shapes, arrays.pop)


def load(
    adapter: ModelAdapter,
    source: Source,
    only: Any,
    let_go: Callable[[Iterable[Any]], None] = lambda arrays: None,
) -> None:
    """Load weights, if all of them fit. Each array keeps its dtype and its sharding.

    The old ones wait on the disk meanwhile, if they are bulky. `let_go` is told of them first.
    """
    leaves, assign = adapter.select_weights(only, source.shapes)
    stored = {k: shape for k, shape in source.shapes.items() if only is None or k in leaves}
    stored |= {k: shape for k, shape in source.others.items() if k in leaves}
    if problems := mismatches({name: np.shape(leaf) for name, leaf in leaves.items()}, stored):
        lacks_state = adapter.is_immutable and adapter.state is None
        lacks_state &= any(name.startswith("state.") for name in stored.keys() - leaves.keys())
        raise ValueError(
            f"{source.label} does not fit the model:{listed(problems)}"
            + "It holds a state too: pass state=, and get both back. " * lacks_state
            + f"To load a part, call nbtrain.load(model, source, only={adapter.filter_example}), "
            "with a filter of your own. To rename or reshape, pass convert=."
        )
    unchanged = source.unchanged(leaves)
    wanted = {name: _sharding(leaf) for name, leaf in leaves.items() if name not in unchanged}
    parked = None if adapter.is_immutable else parking.park({name: leaves[name] for name in wanted})
    try:
        if parked is not None:
            let_go(leaves[name] for name in wanted if name in parked)
            leaves = {k: struct_of(x, x.sharding) if k in parked else x for k, x in leaves.items()}
            assign(list(leaves.values()))
        new = dict(leaves)
        for names in array_store.groups({name: np.shape(leaves[name]) for name in wanted}):
            found = source.read({name: wanted[name] for name in names})
            new |= {k: _like(leaves[k], found.pop(k), f"{source.label}'s {k}") for k in names}
    except BaseException:
        if parked is not None:
            new = {}
            assign([parked.get(k, x) for k, x in leaves.items()])
        raise
    shadows.note_loaded(new[name] for name in wanted)
    assign(list(new.values()))


def _like(leaf: Any, array: Any, name: str) -> Any:
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = array.dtype  # a counter that began as 0, and has been added floats to
    if jnp.issubdtype(array.dtype, jnp.integer) and array.dtype != dtype:
        for on_its_way in jax.dtypes.canonicalize_dtype(array.dtype), dtype:
            check_range(name, hosts.to_numpy(array), np.dtype(on_its_way))
    with no_context_mesh():
        cast = _cast(name, jnp.asarray(array), dtype)
    return retyped(cast, cast.dtype, is_weak(leaf) or type(leaf) in (int, float, complex))


def mismatches(own: Shapes, stored: Shapes) -> list[str]:
    return [
        f"{name}: {own.get(name, 'absent')} here, {stored.get(name, 'absent')} in the source"
        for name in own | stored
        if own.get(name) != stored.get(name)
    ]


def listed(problems: list[str]) -> str:
    more = [f"and {len(problems) - 40} more"] if len(problems) > 40 else []
    return "".join(f"\n  {line}" for line in problems[:40] + more) + "\n"


def _cast(name: str, array: jax.Array, dtype: Any) -> jax.Array:
    """Cast an array. Rounding is what the user has asked for, and any greater loss is refused."""
    dtype, lost = jax.dtypes.canonicalize_dtype(dtype), ""
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        array, lost = array.real, "an imaginary part" * bool(array.imag.any())
    cast = array.astype(dtype)
    if dtype.itemsize <= array.dtype.itemsize and dtype != array.dtype:
        overflowed = jnp.isfinite(array) & ~jnp.isfinite(cast)
        lost = "values" if overflowed.any() else lost
    if lost:
        raise ValueError(
            f"{name} has {lost} that the model's {dtype} cannot hold. Give it a wider dtype, or "
            "change the array in convert=."
        )
    return cast


def _sharding(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    on_a_mesh = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
    return sharding if on_a_mesh else None


def _from_host(label: str, shapes: Shapes, get: Callable[[str], Any]) -> Source:
    def read(wanted: dict[str, Any]) -> dict[str, Any]:
        return {name: place(name, np.asarray(get(name)), at) for name, at in wanted.items()}

    def place(name: str, array: np.ndarray, sharding: Any) -> Any:
        if sharding is not None:
            check_range(f"{label}'s {name}", array, jax.dtypes.canonicalize_dtype(array.dtype))
        return array if sharding is None else put(array, sharding)

    return Source(label, shapes, read)
