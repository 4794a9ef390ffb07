"""The adapter for Keras: a dict of the model's arrays trains as any pytree does."""

import copy
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import keras
from flax import nnx

from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models.adapter import (
    Changes,
    Gradient,
    Leaf,
    ModelAdapter,
    OptimizerSpec,
    Weights,
    short,
)
from nbtrain.engine.models.keras_model.network import Network, Settings
from nbtrain.engine.models.pytree_graph import MODEL, PytreeGraph
from nbtrain.engine.models.pytree_leaves import choose
from nbtrain.engine.models.pytree_model import PytreeAdapter
from nbtrain.engine.models.sameness import is_same

_FAR = 0x9E3779B1  # between the places of two evaluation batches in a random stream


@dataclass(frozen=True, eq=False)
class KerasGraph(PytreeGraph):
    network: Network
    settings: Settings
    choice: "_Choice | None"
    marked: frozenset[str]  # the variables that Keras has as trainable

    def train_call(self, fn: Callable[[Any], Any], leaves: Sequence[Any]) -> tuple[Any, Changes]:
        before = self._build(MODEL, leaves)
        returned, after = self.network.call(fn, before, self.settings, training=True)
        changed = {f"{MODEL}.{k}": x for k, x in after.items() if x is not before[k]}
        return returned, {i: changed[name] for i, name in enumerate(self.names) if name in changed}

    def eval_call(self, fn: Callable[[Any], Any], leaves: Sequence[Any], batch_index: Any) -> Any:
        arrays, offset = self._build(MODEL, leaves), jnp.uint32(batch_index) * jnp.uint32(_FAR)
        arrays |= {name: arrays[name].at[1].add(offset) for name in self.network.seeds}
        return self.network.call(fn, arrays, self.settings, training=False)[0]

    def eval_model(self, leaves: Sequence[Any], batch_index: Any = None) -> Any:
        return self.network.clone(self._build(MODEL, leaves), self.settings).model

    def outline(self) -> Any:
        return self.network.described(self._build(MODEL, self.structs), self.settings)

    def apply_gradients(self, leaves: Sequence[Any], gradient: Gradient) -> Changes:
        if self.choice is not None and (moved := self.marked ^ self.choice.marked):
            raise ValueError(
                f"Keras's trainable has changed for {min(moved)} since the optimizer was made. To "
                "train as it says now, call trainer.update(optimizer=trainer.optimizer)."
            )
        return super().apply_gradients(leaves, gradient)

    def streams(self) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(self.names) if short(name) in self.network.seeds)

    def adapter(self, leaves: Sequence[Any]) -> ModelAdapter:
        tree = super().adapter(leaves)
        assert isinstance(tree, PytreeAdapter)
        return KerasAdapter(
            _Holder(self.network, None, self.settings, self.marked), tree, self.choice
        )


@dataclass(frozen=True)
class _Choice:
    """What an optimizer was made for: the user's `trainable`, and what Keras had as that."""

    given: Any
    marked: frozenset[str]


@dataclass
class _Holder:
    """The network that is traced, and the user's `own`. A replay or a fork gets its own only when
    somebody asks for the model, since a clone is slow and takes memory."""

    traced: Network
    own: Network | None
    settings: Settings
    marked: frozenset[str]


class KerasAdapter(ModelAdapter):
    filter_example = PytreeAdapter.filter_example

    def __init__(self, holder: _Holder, tree: PytreeAdapter, choice: _Choice | None) -> None:
        self._holder, self._tree, self._choice = holder, tree, choice

    @classmethod
    def of(cls, model: Any) -> "KerasAdapter":
        if keras.backend.backend() != "jax":
            raise TypeError(
                f"Keras runs on {keras.backend.backend()}, and nbtrain needs JAX. Restart, and set "
                'os.environ["KERAS_BACKEND"] = "jax" before Keras is imported.'
            )
        if not (model.built and model.weights):
            raise ValueError(
                f"The Keras model {model.name!r} has no weights yet. Call it on a batch first, or "
                "begin it with keras.Input."
            )
        network = Network(model)
        holder = _Holder(network, network, network.settings(), network.trainable())
        return cls(holder, PytreeAdapter(network.arrays()), None)

    @property
    def model(self) -> Any:  # type: ignore[override]
        holder = self._holder
        holder.own = holder.own or holder.traced.clone(self._tree.model, holder.settings)
        return holder.own.model

    @property
    def optimizer(self) -> Any:  # type: ignore[override]
        return self._tree.optimizer

    def read(self, written: Sequence[Any]) -> list[Leaf] | None:
        before = copy.copy(holder := self._holder)
        self._look()
        return self._tree.read(written if is_same(before, holder) else ())

    def describe(self, leaves: Sequence[Any], structs: tuple[Any, ...]) -> KerasGraph:
        fields, holder = dict(vars(self._tree.describe(leaves, structs))), self._holder
        seeds = {f"{MODEL}.{name}" for name in holder.traced.seeds}
        fields["weights"] = tuple(i for i in fields["weights"] if fields["names"][i] not in seeds)
        return KerasGraph(
            **fields,
            network=holder.traced,
            settings=holder.settings,
            choice=self._choice,
            marked=holder.marked,
        )

    def write(self, leaves: Sequence[Any]) -> None:
        self._tree.write(leaves)
        self._hand_over()

    def select_weights(self, only: Any, stored: Container[str] = ()) -> Weights:
        self._look()
        names = [name for name in self._tree.model if name not in self._holder.traced.seeds]
        names = names if only is None else choose(only, "only", names, names)
        found = self._tree.select_weights(set(names).__contains__)

        def assign(new: list[Any]) -> None:
            found.assign(new)
            self._hand_over()

        return Weights(found.arrays, assign)

    def optimizer_spec(self) -> OptimizerSpec:
        assert self._choice is not None
        return OptimizerSpec(self.optimizer.tx, self._choice.given)

    def with_optimizer(self, optimizer: Any, trainable: Any, mesh: MeshConfig) -> "KerasAdapter":
        self._look()
        given = self._choice.given if trainable is None and self._choice else trainable
        if not (names := sorted(marked := self._holder.marked)):
            raise ValueError("No weight of the Keras model is trainable. Set some layer's to True.")
        if given is not None and given is not nnx.Param:
            names = choose(given, "trainable", names, self._tree.model)
        self._tree.shadows, other = self.shadows, copy.copy(self)
        other._tree = self._tree.with_optimizer(optimizer, set(names).__contains__, mesh)
        other._choice = _Choice(given, marked)
        return other

    def _look(self) -> None:
        """Take the arrays and the settings that the user's model has now."""
        holder = self._holder
        if holder.own is not None:
            if not holder.own.is_current():
                holder.traced = holder.own = Network(holder.own.model)
            holder.settings, holder.marked = holder.own.settings(), holder.own.trainable()
            self._tree.model = holder.own.arrays()

    def _hand_over(self) -> None:
        if self._holder.own is not None:
            self._holder.own.hold(self._tree.model)
