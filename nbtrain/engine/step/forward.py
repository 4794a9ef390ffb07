"""The user's function, traced alone: no gradient, no optimizer, and no sum over the replicas."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from nbtrain.engine import jax_internals
from nbtrain.engine.jax_internals import walk
from nbtrain.engine.models import layers
from nbtrain.engine.step import objective
from nbtrain.engine.step.metrics import Values
from nbtrain.engine.step.tracing import is_nested, trace
from nbtrain.engine.user_code import UserCode

Function = Callable[[list[Any], Any], tuple[dict[int, Any], Values]]


class Forward:
    """`function(leaves, given) -> (changed leaves, values)`, for one shape of batch.

    Watching the user's code doubles a trace's time. So one that has a `twin`, a trace of the same
    code for another shape, takes what that has seen.

    Attributes:
        batch: The dtype and the shape of each of the batch's arrays, by name.
        code: What of the user's has run for it.
        linen_layers: The Linen modules that it has called, described.
    """

    def __init__(
        self,
        function: Function,
        leaves: Sequence[Any],
        given: Any,
        fixed: Mapping[str, Any],
        twin: "Forward | None",
    ) -> None:
        self.batch = shapes_of(given.batch)
        self.code: UserCode = twin.code if twin else UserCode()
        self.linen_layers: dict[str, Any] = twin.linen_layers if twin else {}
        self._is_watched = twin is None
        others = jax.tree_util.tree_leaves_with_path(given._replace(batch=None))
        self._inputs = [*self.batch, *(jax.tree_util.keystr(path) for path, _ in others)]
        with self.watching(fixed):
            self.traced = trace(function, leaves, given)

    @contextlib.contextmanager
    def watching(self, fixed: Mapping[str, Any]) -> Iterator[None]:
        note = functools.partial(layers.note_linen_layer, self.linen_layers)
        with self.code.watching(fixed, note) if self._is_watched else contextlib.nullcontext():
            yield

    @functools.cached_property
    def has_own_rules(self) -> bool:
        """Whether it has a derivative's rule that is not JAX's. The jaxpr does not show that rule,
        which may close over values that are gone once the trace is over."""
        return any(map(jax_internals.has_own_rule, walk(self.traced.jaxpr)))

    @property
    def has_users_rules(self) -> bool:
        """Whether the user has written any rule, be it one that JAX wraps, as `defjvps` does."""
        rules = (rule for eqn in walk(self.traced.jaxpr) for rule in jax_internals.rules_of(eqn))
        return self.has_own_rules or any(is_nested(eqn) for rule in rules for eqn in walk(rule))

    def objective(self, names: Sequence[str], *, of_the_loss: bool) -> objective.Digest:
        """A digest of the loss's computation, or else of the changed leaves', without Optax's
        numbers. `names` are the leaves'."""
        changed = [names[i] for i in sorted(self.traced.changes)]
        values = self.traced.result.items()
        labels = [name for name, value in values for _ in jax.tree.leaves(value)]
        outputs = [None] * len(changed) + [x if x == "loss" else None for x in labels]
        if not of_the_loss:
            outputs = [*changed, *[None] * len(labels)]
        inputs = [*names, *self._inputs]
        return objective.digest(self.traced.jaxpr, inputs, outputs, with_optimizer=False)


def shapes_of(batch: Any) -> dict[str, list[Any]]:
    return {
        f"batch{jax.tree_util.keystr(path)}": [str(leaf.dtype), list(leaf.shape)]
        for path, leaf in jax.tree_util.tree_leaves_with_path(batch)
    }
