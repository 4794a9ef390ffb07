"""Calling the user's function, with what its parameters ask for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from nbtrain.engine.batch_nodes import ColumnOrders, NoBatch, as_given
from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.state import Latecomers, TrainState
from nbtrain.engine.user_code import fixed_arguments

_EXTRAS = ("key", "rngs", "step", "training")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Fixed:
    """What a step takes from the state beside arrays. It is part of the trace."""

    columns: ColumnOrders | None = field(default=None, hash=False)
    latecomers: tuple[Latecomers, ...] = field(default=(), hash=False)

    @classmethod
    def of(cls, state: TrainState) -> "Fixed":
        return cls(state.columns, state.latecomers)


class StepInput(NamedTuple):
    """A step's arguments. `number` is the microbatch's in training, the batch's in evaluation."""

    batch: Any
    key: Any
    step: Any
    number: Any
    lr_scale: Any = 1.0
    fixed: Fixed = Fixed()

    def of_a_part(self, batch: Any, number: Any) -> "StepInput":
        """What the user's function gets for one microbatch."""
        number = np.int32(number) if isinstance(number, int) else number
        return self._replace(batch=batch, number=number, lr_scale=None)


class UserFunction:
    """`fn(model, batch)`, or without data `fn(model)`, and whatever else it asks for by name."""

    def __init__(self, fn: Callable[..., Any], role: str, has_state: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"{role} must be a function of (model, batch), not {fn!r:.80}.")
        self.fn, self.role, self.has_state = fn, role, has_state
        self._signature = inspect.signature(fn)
        if not self.needs_no_batch:
            self._check(with_batch=True)

    @property
    def needs_no_batch(self) -> bool:
        """Whether all its parameters after the model can be filled without data."""
        parameters = self._signature.parameters.values()
        is_open = any(one.kind is one.VAR_POSITIONAL for one in parameters)
        return not is_open and not self._problem(with_batch=False)

    def fixed_arguments(self, *, with_batch: bool) -> dict[str, Any]:
        asked = self._asked(with_batch)
        return {k: x for k, x in fixed_arguments(self.fn).items() if k not in asked}

    def __call__(
        self, graph: ModelGraph, leaves: list[Any], given: StepInput, training: bool, model: Any
    ) -> Any:
        def key(use: int) -> jax.Array:
            key = jax.random.fold_in(jax.random.wrap_key_data(given.key), 2 * use + training)
            key = jax.random.fold_in(key, given.step) if training else key
            return jax.random.fold_in(key, given.number)

        extras: dict[str, Callable[[], Any]] = {
            "key": lambda: key(0),
            "rngs": lambda: graph.rngs(key(1)),
            "step": lambda: given.step,
            "training": lambda: training,
            "state": lambda: graph.state(leaves),
        }
        self._check(with_batch := not isinstance(given.batch, NoBatch))
        batch = [as_given(given.batch, given.fixed.columns)] * with_batch
        asked = {name: extras[name]() for name in self._asked(with_batch)}
        try:
            return self.fn(model, *batch, **asked)
        except Exception as error:
            if (
                with_batch
                and (second := [*self._signature.parameters][1:2])
                and second[0] in _EXTRAS
            ):
                error.add_note(
                    f"nbtrain: there is data, so in {self} its parameter {second[0]} has got the "
                    "batch. Leave the data out, or add a parameter for the batch."
                )
            raise

    def __str__(self) -> str:
        return f"{self.role}({', '.join(self._signature.parameters)})"

    def _asked(self, with_batch: bool) -> list[str]:
        bound = getattr(self.fn, "keywords", ())  # what a functools.partial has fixed stays fixed
        offered = _EXTRAS + ("state",) * self.has_state
        further = list(self._signature.parameters)[1 + with_batch :]
        return [name for name in further if name in offered and name not in bound]

    def _check(self, with_batch: bool) -> None:
        if problem := self._problem(with_batch):
            raise TypeError(problem)

    def _problem(self, with_batch: bool) -> str:
        asked, first = self._asked(with_batch), ["model", "batch"][: 1 + with_batch]
        if self.has_state and self.role == "loss_fn" and "state" not in asked:
            return (
                f"With state=, {self} must name it: def loss_fn({', '.join(first)}, state), "
                "which returns (loss, metrics, new_state)."
            )
        try:
            self._signature.bind(*first, **dict.fromkeys(asked))
        except TypeError as error:
            gets = "It gets (model, batch)" if with_batch else "Without data it gets the model"
            return (
                f"{self} cannot be called: {error}. {gets}, and can ask by name for "
                f"{', '.join(_EXTRAS)}, and for state if the Trainer has state=. Fix other "
                "arguments with functools.partial."
            )
        return ""
