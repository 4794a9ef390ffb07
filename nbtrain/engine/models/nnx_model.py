"""The adapter for Flax NNX: a model and its `nnx.Optimizer` as a flat list of arrays, and back."""

import copy
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models import nnx_optimizer, optimizers
from nbtrain.engine.models.adapter import (
    Changes,
    Gradient,
    Leaf,
    ModelAdapter,
    ModelGraph,
    OptimizerSpec,
    Weights,
)
from nbtrain.engine.models.library_internals import OVERWRITTEN
from nbtrain.engine.models.nnx_leaves import annotations, is_variable, named_leaves
from nbtrain.engine.models.sameness import is_same

# Random streams and an optimizer's state belong to a run, not to the weights.
_WEIGHTS = nnx.Not(nnx.Any(nnx.RngState, nnx.OptState))


@dataclass(frozen=True, eq=False)
class NnxGraph(ModelGraph):
    train: Any
    eval: Any
    treedef: Any

    def train_call(self, fn: Callable[[Any], Any], leaves: Sequence[Any]) -> tuple[Any, Changes]:
        root = self._build(self.train, leaves)
        return fn(root["model"]), self._changes(root, leaves)

    def eval_model(self, leaves: Sequence[Any], batch_index: Any = None) -> Any:
        model = self._build(self.eval, leaves)["model"]
        if batch_index is not None and self._streams:  # no batch moves them on: each starts apart
            offset = jnp.uint32(batch_index) * jnp.uint32(0x9E3779B1)
            nnx.update(model, jax.tree.map(lambda n: n + offset, nnx.state(model, nnx.RngCount)))
        return model

    def apply_gradients(self, leaves: Sequence[Any], gradient: Gradient) -> Changes:
        root = self._build(self.train, leaves)
        model, optimizer = root["model"], root["optimizer"]
        takes_value = isinstance(optimizer.tx, optax.GradientTransformationExtraArgs)
        extras = {"value": gradient.loss} if takes_value else {}  # a subclass may read it
        optimizer.tx = optimizers.driven(optimizer.tx, gradient)
        structure: Any = jax.tree.structure(nnx.state(model, optimizer.wrt))
        with optimizers.explaining():
            optimizer.update(model, structure.unflatten(gradient.grads), **extras)
        return self._changes(root, leaves)

    def streams(self) -> tuple[int, ...]:
        return self._streams

    @functools.cached_property
    def _streams(self) -> tuple[int, ...]:
        tree = self.treedef.unflatten(self.structs[: self.count])
        names = named_leaves(nnx.filter_state(tree, nnx.RngState))
        return tuple(i for i, name in enumerate(self.names) if name in names)

    def adapter(self, leaves: Sequence[Any]) -> "NnxAdapter":
        return NnxAdapter(**self._build(self.train, leaves))

    def _build(self, graphdef: Any, leaves: Sequence[Any]) -> dict[str, Any]:
        return dict(nnx.merge(graphdef, self.treedef.unflatten(leaves[: self.count])))

    def _changes(self, root: dict[str, Any], before: Sequence[Any]) -> Changes:
        """The leaves that differ from `before`. Variables gained by `sow` are dropped."""
        now = named_leaves(nnx.state(root))
        after = (now.get(name, old) for name, old in zip(self.names, before, strict=True))
        return {i: new for i, new in enumerate(after) if new is not before[i]}


class NnxAdapter(ModelAdapter):
    filter_example = 'nnx.Not(nnx.PathContains("head"))'

    def __init__(self, model: nnx.Module, optimizer: Any = None) -> None:
        self.model, self.optimizer = model, optimizer
        self._root = {"model": model} | ({} if optimizer is None else {"optimizer": optimizer})
        self._modes: dict[Any, dict[str, Any]] | None = None  # as they were when first described
        self._structure: Any = None, None  # the graphdef and the treedef, as last described

    def optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.optimizer.tx, self.optimizer.wrt)

    def with_optimizer(self, optimizer: Any, trainable: Any, mesh: MeshConfig) -> "NnxAdapter":
        own = self.optimizer
        if own is not None and (optimizer is None or optimizer is own):
            if type(own) is not nnx.Optimizer:
                raise TypeError(
                    f"Only you can make another {type(own).__name__}. Pass a new one as optimizer=."
                )
            optimizer = own.tx
        if own is not None and trainable is None:
            trainable = nnx.Param if isinstance(optimizer, nnx.Optimizer) else own.wrt
        elif own is not None and trainable is nnx.Param:
            trainable = nnx.All(trainable)  # here that is no default, and must be checked
        other = copy.copy(self)
        other.optimizer = nnx_optimizer.make_optimizer(
            self.model, optimizer, trainable, mesh, is_wide=self.shadows.masters
        )
        other._root, other._structure = self._root | {"optimizer": other.optimizer}, (None, None)
        params = nnx.state(self.model, other.optimizer.wrt)
        arrays = jax.tree.map(_value, params, is_leaf=is_variable)
        optimizers.check_suits(other.optimizer.tx, other.optimizer.opt_state, arrays, mesh)
        return other

    def read(self, written: Sequence[Any]) -> list[Leaf] | None:
        graphdef, tree = nnx.split(self._root)
        leaves, treedef = jax.tree.flatten(tree)
        # The graphdef has the variables' metadata too, so `==` is enough for the treedef.
        same_shape = is_same(self._structure[0], graphdef) and self._structure[1] == treedef
        if not same_shape and _rewrap_hyperparams(self._root):
            return self.read(written)
        if same_shape and list(map(id, leaves)) == list(map(id, written)):
            return None
        self._last_read: tuple[Any, ...] = graphdef, treedef, tuple(named_leaves(tree))
        return list(map(Leaf, self._last_read[2], leaves, annotations(tree)))

    def describe(self, leaves: Sequence[Any], structs: tuple[Any, ...]) -> NnxGraph:
        graphdef, treedef, names = self._last_read
        self._structure = graphdef, treedef
        if self._modes is None:
            self._modes, self.all_in_eval_mode = _modes(self.model)
        root = nnx.merge(graphdef, treedef.unflatten(leaves))
        for path, module in _modules(root["model"]):
            for attribute, value in self._modes.get(path, {}).items():
                setattr(module, attribute, value)
        train, position = nnx.graphdef(root), {name: i for i, name in enumerate(names)}
        root["model"].eval()

        def indices(filter: Any) -> tuple[int, ...]:
            chosen = named_leaves({"model": nnx.state(root["model"], filter)})
            return tuple(position[name] for name in chosen)

        trainable = nnx.Param if self.optimizer is None else self.optimizer.wrt
        overwritten = indices(lambda _, variable: type(variable).__name__ == OVERWRITTEN)
        groups = indices(_WEIGHTS), indices(nnx.Param), indices(trainable), overwritten
        return NnxGraph(names, structs, *groups, train, nnx.graphdef(root), treedef)

    def write(self, leaves: Sequence[Any]) -> None:
        treedef = self._last_read[1] if self._structure[1] is None else self._structure[1]
        nnx.update(self._root, treedef.unflatten(leaves))

    def variables(self) -> dict[str, Any]:
        nodes = nnx.iter_graph({"model": self.model})
        return {".".join(map(str, path)): node for path, node in nodes if is_variable(node)}

    def select_weights(self, only: Any, stored: Container[str] = ()) -> Weights:
        tree = nnx.state(self.model, nnx.All(... if only is None else only, _WEIGHTS))
        if not jax.tree.leaves(tree):
            raise ValueError(
                f"only={only!r} selects none of the model's variables. Widen the filter."
            )
        structure: Any = jax.tree.structure(tree)
        return Weights(named_leaves(tree), lambda x: nnx.update(self.model, structure.unflatten(x)))


def _value(variable: Any) -> Any:
    leaves = jax.tree.leaves(variable)
    return leaves[0] if len(leaves) == 1 else leaves


def _modules(model: nnx.Module) -> Iterable[tuple[Any, nnx.Module]]:
    return ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module))


def _modes(model: nnx.Module) -> tuple[dict[Any, dict[str, Any]], bool]:
    """The attributes that `train()` and `eval()` switch, as they are; and if all are in eval."""

    def flags(module: nnx.Module) -> dict[tuple[Any, str], Any]:
        return {
            (path, name): value
            for path, node in _modules(module)
            for name, value in vars(node).items()
            if value is None or isinstance(value, bool)
        }

    now, clone = flags(model), nnx.clone(model)
    clone.train()
    training = flags(clone)
    clone.eval()
    switched = {key: value for key, value in flags(clone).items() if value != training.get(key)}
    modes: dict[Any, dict[str, Any]] = {}
    for path, name in switched.keys() & now.keys():
        modes.setdefault(path, {})[name] = now[path, name]
    return modes, bool(switched) and all(now.get(key) == value for key, value in switched.items())


def _rewrap_hyperparams(root: dict[str, Any]) -> bool:
    """Restore the variables that `hyperparams["learning_rate"] = 0.1` replaced. True if any."""
    changed = False
    for _, node in nnx.iter_graph(root):
        if not isinstance(node, nnx.Optimizer):
            continue
        for state in jax.tree.leaves(node.opt_state, lambda x: hasattr(x, "hyperparams_states")):
            for name, value in getattr(state, "hyperparams", {}).items():
                if not is_variable(value):
                    wrapped = nnx.OptArray(np.array(value, np.float32))
                    state.hyperparams[name], changed = wrapped, True
    return changed
