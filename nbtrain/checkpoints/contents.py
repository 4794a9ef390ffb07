"""A `TrainState` to and from what a checkpoint holds: arrays by name, and metadata."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from nbtrain.checkpoints import array_store, weights
from nbtrain.checkpoints.directory import DamagedError
from nbtrain.engine import digests, errors, hosts
from nbtrain.engine.mesh import is_key, no_context_mesh, put, retyped
from nbtrain.engine.models import shadows
from nbtrain.engine.row_losses import RowLosses
from nbtrain.engine.state import (
    Best,
    Counts,
    DataPosition,
    Latecomers,
    MetricAccumulator,
    TrainState,
)
from nbtrain.tracking.format import changes
from nbtrain.tracking.format.metadata import Metadata

# Prefixes of the stored names, beside "model." and "optimizer.".
_SUMS, _ROWS, _EVALUATED = "tally.", "examples.", "evaluated."
_ON_THE_HOST = _SUMS, _ROWS
_POSITION: tuple[str, ...] = ("passes", "index", "anchor", "arrays", "length")
_POSITION += ("loader_epoch", "loader_random", "without_data")
_OWN = "anchor", "loader_random"  # each process has its own


class MismatchError(ValueError):
    """A checkpoint's arrays, of these `shapes`, are not those of the model and the optimizer."""

    shapes: dict[str, tuple[int, ...]]


def split(
    state: TrainState, *, with_digests: bool = False
) -> tuple[dict[str, Any], dict[str, Any], Metadata]:
    """The checkpoint's own arrays, the parameters that no step changes, and the metadata."""
    graph, position = state.graph, state.position
    frozen = {graph.names[i] for i in state.frozen()}
    arrays = state.arrays() | {_SUMS + name: x for name, x in state.sums.tensors.items()}
    if state.row_losses is not None:
        arrays |= {_ROWS + name: x for name, x in state.row_losses.arrays().items()}
    own = {graph.names[i] for i in graph.weights}
    weak = {name for name, x in zip(graph.names, graph.structs, strict=True) if x.weak_type}

    def entry(name: str, x: Any, frozen: bool) -> dict[str, Any]:
        found = {"shape": x.shape, "dtype": str(x.dtype), "weight": name in own, "frozen": frozen}
        found |= {"digest": digests.of_array(x)} if frozen and with_digests else {}
        return found | {"weak": True} if name in weak else found

    metadata = Metadata(
        **state.counts._asdict(),
        examples=state.examples,
        position=position_fields(position),
        means={name: list(map(float.hex, pair)) for name, pair in state.sums.means.items()},
        tensor_rows=state.sums.rows,
        best=state.best and state.best._asdict() | {"value": repr(state.best.value)},
        arrays={name: entry(name, x, name in frozen) for name, x in arrays.items()},
        evaluated={name: entry(name, x, False) for name, x in state.evaluated.items()},
        unevaluated=list(state.unevaluated),
        lr_scale=state.lr_scale,
        changes=changes.dumps(state.changes),
        edited=state.edited,
        latecomers=[group._asdict() for group in state.latecomers],
        frozen=None,
    )
    shared = {name: arrays.pop(name) for name in frozen}
    return arrays | {_EVALUATED + name: x for name, x in state.evaluated.items()}, shared, metadata


def position_fields(position: DataPosition | None) -> dict[str, Any] | None:
    """The data's position as it is stored, without what differs between several processes."""
    fields = position and dict(zip(_POSITION, position, strict=False))
    return fields | dict.fromkeys(_OWN) if fields and hosts.several() else fields


def with_every_host(metadata: Metadata, position: DataPosition | None) -> Metadata:
    """The states of all processes' loaders, for a checkpoint. All must call it."""
    if not hosts.several() or position is None or metadata.position is None:
        return metadata
    own = dict(zip(_OWN, (position.iterator_state, position.loader_random), strict=True))
    return replace(metadata, position=metadata.position | {"hosts": hosts.from_each(lambda: own)})


def position_of(fields: dict[str, Any] | None) -> DataPosition | None:
    """This process's stored position. A loader's state serves only the same number of processes."""
    if not fields:
        return None
    each = fields.get("hosts") or [fields]
    own = each[jax.process_index()] if len(each) == jax.process_count() else {}
    fields = fields | {name: own.get(name) for name in _OWN}
    return DataPosition._make([*map(fields.get, _POSITION), True])


def unchanged(entries: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Those of the arrays that a checkpoint has too, by its digests. They need not be read."""
    return {
        name: x
        for name, x in arrays.items()
        if isinstance(x, jax.Array) and not x.is_deleted() and "digest" in entries.get(name, ())
        if (str(x.dtype), x.shape) == (entries[name]["dtype"], tuple(entries[name]["shape"]))
        if digests.of_array(x) == entries[name]["digest"]
    }


def wanted_of(metadata: Metadata, like: TrainState) -> dict[str, Any]:
    """The stored arrays that a state like this one has, each with its sharding or None."""
    placed = shardings(like)
    return {k: placed.get(k) for k in metadata.arrays if k in placed or k.startswith(_ON_THE_HOST)}


def read_state(
    path: Path, metadata: Metadata, like: TrainState, at_hand: dict[str, Any]
) -> TrainState:
    """A checkpoint as a state with the graph, the shardings and the key of `like`."""
    placed = shardings(like)
    wanted = {k: sharding for k, sharding in wanted_of(metadata, like).items() if k not in at_hand}
    found = read_arrays(path, metadata, wanted) | {k: x for k, x in at_hand.items() if k in placed}
    evaluated = {name: placed[name] for name in metadata.evaluated if name in placed}
    state = join(found, metadata, like)
    return state._replace(evaluated=read_arrays(path, metadata, evaluated, evaluated=True))


def shardings(like: TrainState) -> dict[str, Any]:
    return {k: one.sharding for k, one in zip(like.graph.names, like.graph.structs, strict=True)}


def join(arrays: dict[str, Any], metadata: Metadata, like: TrainState) -> TrainState:
    """The inverse of `split`, for arrays that are in place. Random keys come as their data."""
    found, best = dict(arrays), metadata.best
    for name, old in zip(like.graph.names, like.graph.structs, strict=True):
        if name not in found:
            found[name] = shadows.fresh(name, found, old.sharding)
        elif is_key(old) and not is_key(found[name]):
            with no_context_mesh():
                keys = jax.random.wrap_key_data(found[name], impl=_key_impl(old))
            found[name] = put(keys, old.sharding)
        elif metadata.arrays[name].get("weak"):
            found[name] = retyped(found[name], found[name].dtype, True)
    tensors, rows = (
        {k.removeprefix(prefix): found.pop(k) for k in list(found) if k.startswith(prefix)}
        for prefix in _ON_THE_HOST
    )
    means = {name: list(map(float.fromhex, pair)) for name, pair in metadata.means.items()}
    return like.with_arrays(found)._replace(
        counts=Counts(metadata.step, metadata.epoch, metadata.epoch_step),
        examples=metadata.examples,
        position=position_of(metadata.position),
        sums=MetricAccumulator(means, tensors, metadata.tensor_rows),
        best=Best(best["key"], best["mode"], best["step"], float(best["value"])) if best else None,
        row_losses=RowLosses.of(rows) if rows else None,
        evaluated={},
        unevaluated=tuple(metadata.unevaluated),
        lr_scale=metadata.lr_scale,
        changes=tuple(changes.loads(metadata.changes)),
        edited=metadata.edited,
        latecomers=tuple(Latecomers(x["counts"], x["arrays"]) for x in metadata.latecomers),
    )


def _key_impl(struct: jax.ShapeDtypeStruct) -> Any:
    found = []
    bare = jax.ShapeDtypeStruct((), struct.dtype)
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), bare)
    return found[0]


def read_arrays(
    path: Path, metadata: Metadata, wanted: dict[str, Any], *, evaluated: bool = False
) -> dict[str, Any]:
    """Arrays by name, each straight into its sharding, or as numpy where that is None.

    With `evaluated`, the weights are those that the best evaluation saw at this step.
    """
    folders: dict[Path, dict[str, Any]] = {}
    for name, sharding in wanted.items():
        apart = evaluated and name in metadata.evaluated
        entry = (metadata.evaluated if apart else metadata.arrays)[name]
        folder = path.parent / str(metadata.frozen) if entry["frozen"] else path
        folders.setdefault(folder, {})[_EVALUATED * apart + name] = entry, sharding
    try:
        parts = [array_store.read(folder, part) for folder, part in folders.items()]
    except Exception as error:  # without checksums, damage shows only here, and in many kinds
        if errors.is_out_of_memory(error):
            raise
        raise DamagedError(f"The checkpoint {path} cannot be read: {error!s:.300}") from error
    return {name.removeprefix(_EVALUATED): x for part in parts for name, x in part.items()}


def check_fits(where: object, entries: dict[str, Any], like: TrainState) -> None:
    graph = like.graph
    own = (
        name for name in entries if not (name.startswith(_ON_THE_HOST) or shadows.is_shadow(name))
    )
    stored = {name: tuple(entries[name]["shape"]) for name in own}
    shapes = {graph.names[i]: graph.structs[i].shape for i in range(graph.count)}
    problems = weights.mismatches(shapes, stored)
    for i in graph.trainable:
        name, dtype = graph.names[i], str(graph.structs[i].dtype)
        if name in stored and entries[name]["dtype"] != dtype:
            problems.append(f"{name}: {dtype} here, {entries[name]['dtype']} in the source")
    if problems:
        error = MismatchError(
            f"The checkpoint {where} is of another model or optimizer:{weights.listed(problems)}"
            "Build them as before, or pick another name and pass warm_start= for the weights."
        )
        error.shapes = stored
        raise error
