"""A recipe's keys, from a traced step, its model, its optimizer and its data."""

import ast
import contextlib
import functools
import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from nbtrain.engine import digests
from nbtrain.engine.batch_nodes import NoBatch
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.live import LiveState
from nbtrain.engine.models import optimizer_parts
from nbtrain.engine.models.adapter import short
from nbtrain.engine.models.layers import Layers, Text
from nbtrain.engine.step import objective
from nbtrain.engine.step.calling import Fixed, StepInput
from nbtrain.engine.step.forward import Forward
from nbtrain.engine.step.steps import Step
from nbtrain.session.recipe import sources
from nbtrain.tracking.format import recipe as recipes
from nbtrain.tracking.format.recipe import Recipe

_PACKAGES = ("nbtrain", "jax", "jaxlib", "flax", "optax", "numpy")
_MAX_KEY_LENGTH, _MAX_OTHER_KEYS = 200, 200


def forward_at(step: Step, live: LiveState, spec: BatchSpec, stored: dict[str, Any]) -> Forward:
    """The user's function, traced for the batch's arrays in the shapes that they once had."""
    rows = next((shape[0] for _, shape in stored.values() if shape), 0)
    names = spec.describe()
    own = [
        stored.get(name, (dtype, shape and (rows, *shape[1:])))
        for name, dtype, shape in zip(names, spec.dtypes, spec.shapes, strict=True)
    ]
    batch = spec.treedef.unflatten(jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in own)
    if stored.keys() - names.keys():  # as when test data lacks a column that only the loss reads
        with contextlib.suppress(Exception):
            return _forward(step, live, batch)
        batch = _nested([(_path(k), jax.ShapeDtypeStruct(x[1], x[0])) for k, x in stored.items()])
    return _forward(step, live, batch if stored else NoBatch())


def _forward(step: Step, live: LiveState, batch: Any) -> Forward:
    state = live.value
    given = StepInput(batch, state.key, np.int32(0), 0, fixed=Fixed.of(state))
    with jax.set_mesh(live.mesh.jax_mesh):
        return step.forward(state.graph, state.graph.structs, given.of_a_part(batch, 0))


def _path(name: str) -> list[Any]:
    """The keys and indices in a name such as `batch['x'][0]`."""
    return [ast.literal_eval(key) for key in re.findall(r"\[(\d+|'.*?'|\".*?\")\]", name)]


def _nested(leaves: list[tuple[list[Any], Any]]) -> Any:
    """The dicts and tuples that have these leaves at these paths."""
    if not leaves[0][0]:
        return leaves[0][1]
    keys = dict.fromkeys(path[0] for path, _ in leaves)
    parts = {k: _nested([(path[1:], x) for path, x in leaves if path[0] == k]) for k in keys}
    return tuple(parts.values()) if list(keys) == list(range(len(keys))) else parts


def objective_of(step: Step, live: LiveState, forward: Forward) -> dict[str, str]:
    """The recipe's `objective`, and its `constants` if it closes over arrays."""
    text, arrays = forward.objective(live.value.graph.names, of_the_loss=step.needs_loss)
    constants = {"constants": digests.of_all(sorted(map(_digest_of, arrays)))} if arrays else {}
    return {"objective": text} | constants


def of_the_step(
    step: Step, live: LiveState, forward: Forward, program: ChunkProgram | None = None
) -> Recipe:
    """The optimizer, the model, the globals, the digests and the code."""
    graph, code = live.value.graph, forward.code
    with jax.set_mesh(live.mesh.jax_mesh):
        layers = Layers(graph.outline())
    values = _optimizers(live, layers, forward)
    has_own_update = forward.has_users_rules or code.is_incomplete or not step.needs_loss
    found = sources.of(function for _, function in code.functions)
    if set(graph.params) - set(graph.trainable):
        values["trainable"] = _listed([short(graph.names[i]) for i in graph.trainable])
    sizes = {i: graph.structs[i].size for i in (*graph.params, *graph.trainable)}
    values["model.parameters"] = sum(sizes.values())
    values["model.trainable"] = sum(sizes[i] for i in graph.trainable)
    model, text = layers.found | forward.linen_layers, "\n".join(found.values())
    model |= {key: value.shown(text) for key, value in model.items() if isinstance(value, Text)}
    values |= _limited({k + "'" * (k in values or k == "model.init"): x for k, x in model.items()})
    numbers = list(code.without_foreign_keys(code.numbers).items())[:_MAX_OTHER_KEYS]
    values |= {f"globals.{name}"[:_MAX_KEY_LENGTH]: number for name, number in numbers}
    values |= objective_of(step, live, forward)
    if has_own_update and program is not None:
        values["update"] = _update_of(program)
    others = dict(list(code.without_foreign_keys(code.others).items())[:_MAX_OTHER_KEYS])
    return Recipe(values, found, forward.batch, _versions(code.packages), others)


def of_the_data(feed: Feed, spec: BatchSpec) -> dict[str, Any]:
    if not spec.rows:
        return {"data": recipes.NO_DATA}
    settings, length = feed.identity
    values: dict[str, Any] = {"data": type(feed.data).__name__, "data.batch_size": spec.rows}
    if settings is not None:
        own = {k: x for k, x in settings.items() if k != "seed" or settings["shuffle"]}
        values |= {f"data.{name}": value for name, value in own.items()}
        values["data.digest"] = feed.digest
    else:
        values |= {} if length is None else {"data.batches": length}
        if (sampler := getattr(feed.data, "sampler", None)) is not None:
            values["data.sampler"] = type(sampler).__name__
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec.batch())[:_MAX_OTHER_KEYS]:
        name = ".".join(["data.columns", *(jax.tree_util.keystr((k,), simple=True) for k in path)])
        values[name[:_MAX_KEY_LENGTH]] = f"{leaf.dtype}{list(leaf.shape[1:])}"
    return values


def first_weights(live: LiveState) -> str:
    """A digest of the weights, whatever their names."""
    state = live.value
    return digests.of_all(sorted(digests.of_array(state.leaves[i]) for i in state.graph.weights))


def _optimizers(live: LiveState, layers: Layers, forward: Forward) -> dict[str, Any]:
    """The Trainer's, or under `from_step` those that the model holds or the function names."""
    found = layers.optimizers | forward.code.optimizers
    if live.adapter.optimizer is not None:
        found = {"": live.adapter.optimizer_spec().tx}
    values: dict[str, Any] = {}
    for name, tx in found.items():
        path = "optimizer" if len(found) == 1 else f"optimizer.{name}"
        values |= optimizer_parts.describe(tx, path, forward.code)
    return dict(list(values.items())[:_MAX_OTHER_KEYS])


def _update_of(program: ChunkProgram) -> str:
    """A digest of the whole step, for the user's code that the objective does not show."""
    jaxpr, count = program.step.jaxpr, len(program.written)
    inputs = list(map(str, range(len(jaxpr.in_avals))))
    outputs = [str(i) if i < count else None for i in range(len(jaxpr.out_avals))]
    text, arrays = objective.digest(jaxpr, inputs, outputs, with_optimizer=True)
    return digests.of_all([text, *sorted(map(_digest_of, arrays))])


def _limited(model: dict[str, Any]) -> dict[str, Any]:
    pairs = [(key[:_MAX_KEY_LENGTH], value) for key, value in recipes.fold(model).items()]
    rest = pairs[recipes.MAX_KEYS :]
    return dict(pairs[: recipes.MAX_KEYS]) | ({"model.rest": digests.of_all(rest)} if rest else {})


def _listed(names: list[str]) -> str:
    text = ", ".join(recipes.fold(dict.fromkeys(names)))
    return text if len(text) <= 80 else f"{text[:70]}… ({digests.of_all(names)[:6]})"


def _digest_of(array: Any) -> str:
    if isinstance(array, jax.Ref):
        return "a mutable array"
    return digests.of_array(array if isinstance(array, jax.Array) else np.asarray(array))


def _versions(others: Iterable[str]) -> dict[str, str]:
    names = sorted({*_PACKAGES, *others} - sys.stdlib_module_names)
    found = {name: version for name in names if (version := _version(name))}
    return {"python": platform.python_version()} | found


@functools.cache
def _version(package: str) -> str:
    with contextlib.suppress(ImportError, ValueError):
        own = getattr(sys.modules.get(package), "__version__", None)
        return str(own or importlib.metadata.version(package))
    return ""
