"""What the engine asks of a kind of model. A new kind subclasses both classes."""

import abc
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
from flax import nnx

from nbtrain.engine.mesh import MeshConfig, is_weak

Changes = dict[int, Any]  # new leaves, by their index
SURGERY = "If you have added or resized layers, make a new Trainer for the model."


class Gradient(NamedTuple):
    """What a step gives the optimizer. `loss_at` is the same batch's loss at other parameters."""

    grads: list[Any]  # of the `trainable` leaves
    loss: Any
    loss_at: Callable[[list[Any]], Any]
    lr_scale: Any
    # It is shown the optimizer's `init`, its `update`, and the three trees that this gets.
    observe: Callable[..., None] | None = None


class Shadows(NamedTuple):
    """Whether 16-bit weights have float32 masters, and the decay of an average, if there is one."""

    masters: bool = False
    ema: float | None = None


@dataclass(frozen=True, eq=False)
class ModelGraph(abc.ABC):
    """All about a model and its optimizer but their arrays. Its methods are pure.

    Programs are compiled for one such object. Its integers are indices of leaves.
    """

    names: tuple[str, ...]
    structs: tuple[jax.ShapeDtypeStruct, ...]
    weights: tuple[int, ...]  # what an export holds
    params: tuple[int, ...]
    trainable: tuple[int, ...]
    overwritten: tuple[int, ...]  # by their gradients, as the scales of Flax's fp8 layers are
    _: KW_ONLY
    shadows: Shadows = field(default_factory=Shadows)
    masters: dict[int, int] = field(default_factory=dict)  # by their weights
    averages: dict[int, int] = field(default_factory=dict)
    loss_scale: tuple[int, ...] = ()  # the scale, and the finite steps since it has changed

    @property
    def count(self) -> int:
        """How many of the leaves the user's objects hold. The shadows come after those."""
        return len(self.names) - len(self.masters) - len(self.averages) - len(self.loss_scale)

    @property
    def differentiated(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*self.trainable, *self.overwritten)))

    @abc.abstractmethod
    def train_call(self, fn: Callable[[Any], Any], leaves: Sequence[Any]) -> tuple[Any, Changes]:
        """`fn(model)` in training mode, and the leaves that it has changed."""

    @abc.abstractmethod
    def eval_model(self, leaves: Sequence[Any], batch_index: Any = None) -> Any:
        """A model in eval mode. With an index, its own random streams differ for each."""

    def eval_call(self, fn: Callable[[Any], Any], leaves: Sequence[Any], batch_index: Any) -> Any:
        """`fn(model)` in eval mode."""
        return fn(self.eval_model(leaves, batch_index))

    def outline(self) -> Any:
        """The model with shapes for its arrays, for the recipe to describe."""
        return self.train_call(lambda model: model, self.structs)[0]

    @abc.abstractmethod
    def apply_gradients(self, leaves: Sequence[Any], gradient: Gradient) -> Changes:
        """The optimizer's update."""

    @abc.abstractmethod
    def streams(self) -> tuple[int, ...]:
        """The leaves of the model's own random streams."""

    @abc.abstractmethod
    def adapter(self, leaves: Sequence[Any]) -> "ModelAdapter":
        """A new model and optimizer of this kind, which hold these arrays."""

    def rngs(self, key: jax.Array) -> nnx.Rngs:
        """What a function gets that names an `rngs` parameter."""
        return nnx.Rngs(key)

    def state(self, leaves: Sequence[Any]) -> Any:
        """What a function gets that names a `state` parameter."""
        return None

    def take_state(self, returned: Any, role: str, leaves: Sequence[Any]) -> tuple[Any, Changes]:
        """What a function has returned, without a new state in it, and that state's changes."""
        return returned, {}

    def with_dtypes(self, leaves: Sequence[Any]) -> Self:
        structs = tuple(
            struct.update(dtype=x.dtype, weak_type=is_weak(x))
            for struct, x in zip(self.structs, leaves, strict=True)
        )
        return self if structs == self.structs else replace(self, structs=structs)

    def hyperparams(self) -> Iterator[tuple[int, str, str, bool]]:
        """The leaves of `optax.inject_hyperparams`: the index, the name of the state that holds
        it, its own name, and whether it follows a schedule."""
        for i, path in enumerate(self.names):
            owner, _, name = path.rpartition(".hyperparams.")
            if ".opt_state" in owner:
                schedule = f"{owner}.hyperparams_states.{name}."
                yield i, owner, name, any(other.startswith(schedule) for other in self.names)


class Leaf(NamedTuple):
    name: str
    value: Any
    annotation: jax.sharding.PartitionSpec | None


class OptimizerSpec(NamedTuple):
    """What makes an optimizer again. It holds no array."""

    tx: Any
    trainable: Any


class Weights(NamedTuple):
    """Some arrays by the names of an export, and a function that replaces them in that order."""

    arrays: dict[str, Any]
    assign: Callable[[list[Any]], None]


class ModelAdapter(abc.ABC):
    """The user's own model and optimizer, which the user may read and change between chunks."""

    model: Any
    optimizer: Any
    state: Any = None
    shadows = Shadows()
    is_immutable = all_in_eval_mode = False
    filter_example: str  # for an error's advice

    @abc.abstractmethod
    def read(self, written: Sequence[Any]) -> list[Leaf] | None:
        """The objects' leaves, or None if they still hold those `written`, in that structure."""

    @abc.abstractmethod
    def describe(self, leaves: Sequence[Any], structs: tuple[Any, ...]) -> ModelGraph:
        """The graph of what was last read."""

    @abc.abstractmethod
    def write(self, leaves: Sequence[Any]) -> None:
        """Make the model and the optimizer hold these arrays."""

    def assign(self, name: str, tree: Any) -> None:
        """Take what the user has assigned to the Trainer's `model` or `state`."""
        setattr(self, name, tree)

    def variables(self) -> dict[str, Any]:
        """The mutable objects that hold the model's arrays, by name. A pytree has none."""
        return {}

    @abc.abstractmethod
    def select_weights(self, only: Any, stored: Container[str] = ()) -> Weights:
        """The weights that the filter `only` picks. `stored` are the names that a source offers."""

    @abc.abstractmethod
    def optimizer_spec(self) -> OptimizerSpec: ...

    def optimizer_state(self) -> Any:
        """Optax's own tree, whose leaves are named `optimizer.opt_state.…`."""
        return self.optimizer.opt_state

    @abc.abstractmethod
    def with_optimizer(self, optimizer: Any, trainable: Any, mesh: MeshConfig) -> "ModelAdapter":
        """An adapter of the same model with a new optimizer's state. None means as before."""


def short(name: str) -> str:
    return name.removeprefix("model.")


def replaced(leaves: Sequence[Any], changes: Changes) -> list[Any]:
    return [changes.get(i, leaf) for i, leaf in enumerate(leaves)]
