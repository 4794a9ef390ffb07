"""The adapter for any pytree: a dict of arrays, Linen's params, an Equinox module, a TrainState."""

import copy
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from nbtrain._checks import notice
from nbtrain.engine.mesh import MeshConfig, is_key
from nbtrain.engine.models import optimizers, shadows
from nbtrain.engine.models.adapter import SURGERY, Leaf, ModelAdapter, OptimizerSpec, Weights, short
from nbtrain.engine.models.library_internals import OVERWRITTEN
from nbtrain.engine.models.pytree_graph import MODEL, OPT_STATE, STATE, PytreeGraph
from nbtrain.engine.models.pytree_leaves import (
    Skeleton,
    choose,
    loose_numbers,
    named,
    names_under,
    split,
)
from nbtrain.engine.models.sameness import is_same


@dataclass
class Optimizer:
    """`trainer.optimizer` for a pytree: the Optax transformation `tx`, and its `opt_state`."""

    tx: Any
    opt_state: Any = field(repr=False)
    _trainable: Any = field(repr=False)  # as the user gave it
    _shapes: dict[str, tuple[int, ...]] = field(repr=False)  # of the arrays that train, by name
    _params_def: Any = field(repr=False)


class PytreeAdapter(ModelAdapter):
    """Holds a pytree model's newest trees. Those that the user has given are never changed."""

    is_immutable = True
    _has_told_of_numbers = False
    filter_example = 'lambda name: "head" not in name'

    def __init__(self, model: Any, state: Any = None, *, custom_step: bool = False) -> None:
        self.model, self.state, self.optimizer = model, state, None
        self._custom_step, self._has_state = custom_step, state is not None
        self._skeletons: dict[str, Skeleton] = {}
        self._written: tuple[list[Any], Any] | None = None  # the flattened trees
        if self._has_state and any(f"{k}.".startswith(f"{STATE}.") for k in named(model, MODEL)):
            raise ValueError(
                'The model has an entry named "state", which is also the name under which '
                "state= is stored. Rename that entry."
            )

    def read(self, written: Sequence[Any]) -> list[Leaf] | None:
        if len(written) and self._written is not None:
            (now, treedef), (before, its_treedef) = jax.tree.flatten(self._trees()), self._written
            if list(map(id, now)) == list(map(id, before)) and is_same(treedef, its_treedef):
                return None
        self._skeletons, arrays = self._split(lambda name: self._custom_step)
        self._names, boxes = tuple(arrays), dict[str, Any]()
        for prefix, tree in self._trees().items():  # Linen's `with_partitioning`
            boxes |= names_under(tree, prefix, lambda node: hasattr(node, "get_partition_spec"))
        specs = {name: _on_the_mesh(box) for name, box in boxes.items()}
        return [Leaf(name, value, specs.get(name)) for name, value in arrays.items()]

    def describe(self, leaves: Sequence[Any], structs: tuple[Any, ...]) -> PytreeGraph:
        arrays, optimizer = dict(zip(self._names, structs, strict=True)), self.optimizer
        weights = self._weights(arrays)
        params = trainable = self._params(weights)
        if optimizer is not None:
            self._check_fits(arrays)
            trainable = list(optimizer._shapes)
        position = {name: i for i, name in enumerate(self._names)}

        def indices(names: Iterable[str]) -> tuple[int, ...]:
            return tuple(position[name] for name in names)

        overwritten = [name for name in weights if OVERWRITTEN in name.split(".")]
        groups = indices(weights), indices(params), indices(trainable), indices(overwritten)
        tx, params_def = (optimizer.tx, optimizer._params_def) if optimizer else (None, None)
        remake = _Remake(optimizer and replace(optimizer, opt_state=None))
        return PytreeGraph(self._names, structs, *groups, self._skeletons, tx, params_def, remake)

    def write(self, leaves: Sequence[Any]) -> None:
        self._assign(self._skeletons, dict(zip(self._names, leaves, strict=True)))
        self._written = jax.tree.flatten(self._trees())

    def assign(self, name: str, tree: Any) -> None:
        """Replace the model or the state, if it fits."""
        other = copy.copy(self)
        setattr(other, name, tree)
        if (other.state is not None) != self._has_state:
            raise ValueError("A Trainer has a state for good, or none. Pass state= to a new one.")
        skeletons, arrays = other._split(lambda name: self._custom_step)
        if self.optimizer is not None:
            self._check_fits(arrays)
        before, now = self._skeletons[MODEL].static, skeletons[MODEL].static
        numbers = [k for k, x in now.items() if type(x) in (int, float) and before.get(k, x) != x]
        if numbers and not self._has_told_of_numbers:
            self._has_told_of_numbers = True
            notice(
                f"{short(numbers[0])} is a Python number, which no checkpoint holds: build the "
                "model with its new value when you resume. As an array it would be saved."
            )
        setattr(self, name, tree)

    def select_weights(self, only: Any, stored: Container[str] = ()) -> Weights:
        skeletons, arrays = self._split(lambda name: short(name) in stored)
        weights = {short(name): x for name, x in self._weights(arrays).items()}
        if only is not None:
            own = list(map(short, skeletons[MODEL].names))
            is_tree = not callable(only) or jax.tree.leaves(only)[0] is not only
            names = [name for name in weights if name in own or not is_tree]
            weights = {name: weights[name] for name in choose(only, "only", names, own)}

        def assign(new: list[Any]) -> None:
            named = {f"{MODEL}.{name}": x for name, x in zip(weights, new, strict=True)}
            self._assign(skeletons, arrays | named)

        return Weights(weights, assign)

    def optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.optimizer.tx, self.optimizer._trainable)

    def with_optimizer(self, optimizer: Any, trainable: Any, mesh: MeshConfig) -> "PytreeAdapter":
        if (own := self.optimizer) is not None:
            optimizer = own.tx if optimizer is None or optimizer is own else optimizer
            trainable = own._trainable if trainable is None else trainable
        tx = optimizers.checked(optimizer, "an Optax transformation, such as optax.adam(1e-3)")
        skeleton, arrays = split(self.model, MODEL)
        names = list(map(short, self._params(self._weights(arrays))))
        if not names:
            raise ValueError(
                "The model holds no array of floats to train. Make its parameters with jax.numpy."
            )
        if trainable is not None and trainable is not nnx.Param:
            names = choose(trainable, "trainable", names, map(short, skeleton.names))
        elif own is None:
            _tell_of_surprises(self.model, names)
        chosen = {name: arrays[name] for name in (f"{MODEL}.{one}" for one in names)}
        if self.shadows.masters:
            chosen = {name: shadows.widened(array) for name, array in chosen.items()}
        params = skeleton.treedef.unflatten(map(chosen.get, skeleton.names))
        with jax.set_mesh(mesh.jax_mesh):
            opt_state = jax.eval_shape(tx.init, params) if mesh.compile_only else tx.init(params)
        optimizers.check_suits(tx, opt_state, params, mesh)
        other, shapes = copy.copy(self), {name: x.shape for name, x in chosen.items()}
        other.optimizer = Optimizer(tx, opt_state, trainable, shapes, jax.tree.structure(params))
        return other

    def _trees(self) -> dict[str, Any]:
        trees = {MODEL: self.model} | ({STATE: self.state} if self._has_state else {})
        return trees | ({OPT_STATE: self.optimizer.opt_state} if self.optimizer else {})

    def _split(self, numbers: Any) -> tuple[dict[str, Skeleton], dict[str, Any]]:
        """All skeletons and arrays. A state's Python number, like a step, counts as an array."""
        skeletons, arrays = {}, dict[str, Any]()
        for prefix, tree in self._trees().items():
            skeletons[prefix], own = split(tree, prefix, numbers if prefix == MODEL else bool)
            arrays |= own
        return skeletons, arrays

    def _assign(self, skeletons: dict[str, Skeleton], arrays: dict[str, Any]) -> None:
        trees = {prefix: skeleton.build(arrays) for prefix, skeleton in skeletons.items()}
        self.model, self.state = trees[MODEL], trees.get(STATE)
        if self.optimizer is not None:
            self.optimizer.opt_state = trees[OPT_STATE]

    def _weights(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """The arrays without a run's own: keys, an optimizer's state and a TrainState's step."""
        of_a_run = {*names_under(self.model, MODEL, optimizers.is_state)}
        of_a_run |= {f"{MODEL}.step"} if hasattr(self.model, "opt_state") else set()
        return {
            name: x
            for name, x in arrays.items()
            if name.startswith(MODEL) and name not in of_a_run
            if not (hasattr(x, "dtype") and is_key(x))
        }

    def _params(self, weights: dict[str, Any]) -> list[str]:
        """The weights that can train. For a `step_fn` it guesses: no scalar, such as a minimum."""
        floats = [k for k, x in weights.items() if jnp.issubdtype(x.dtype, jnp.inexact)]
        if not self._custom_step:
            return [k for k in floats if not (self._has_state and k.startswith(f"{STATE}."))]
        so_named = [name for name in floats if "params" in name.split(".")]
        return so_named or [name for name in floats if weights[name].shape]

    def _check_fits(self, arrays: dict[str, Any]) -> None:
        for name, shape in self.optimizer._shapes.items():
            if (now := getattr(arrays.get(name), "shape", "no array")) != shape:
                raise ValueError(
                    f"The optimizer trains {short(name)} of shape {shape}, and the model now has "
                    f"{now} there. {SURGERY}"
                )


@dataclass(frozen=True)
class _Remake:
    """Makes an adapter of other trees."""

    optimizer: Optimizer | None  # without its arrays

    def __call__(self, trees: dict[str, Any]) -> PytreeAdapter:
        own = self.optimizer
        adapter = PytreeAdapter(trees[MODEL], trees.get(STATE), custom_step=own is None)
        adapter.optimizer = own and replace(own, opt_state=trees[OPT_STATE])
        return adapter


def _on_the_mesh(box: Any) -> Any:
    """A box's partitioning, with Linen's logical axes turned into the mesh's by its rules."""
    spec = box.get_partition_spec()
    if not isinstance(box, linen.LogicallyPartitioned):
        return spec
    return linen.logical_to_mesh_axes(spec, box.rules)  # type: ignore[attr-defined]


def _tell_of_surprises(model: Any, trained: list[str]) -> None:
    if floats := [k for k, x in loose_numbers(model, MODEL).items() if type(x) is float]:
        notice(
            f"{', '.join(map(short, floats[:3]))}: a Python float is not trained. To train it, "
            "make it an array, such as jnp.array(0.0)."
        )
    if any(name.startswith("batch_stats.") for name in trained):
        raise ValueError(
            "The model holds batch_stats, which the optimizer would train. Pass them apart: "
            'Trainer(variables["params"], ..., state=variables["batch_stats"]).'
        )
