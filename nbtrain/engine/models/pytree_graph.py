"""A pytree model inside a step: built from the arrays, and taken apart afterwards."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nbtrain.engine.mesh import is_key
from nbtrain.engine.models import optimizers
from nbtrain.engine.models.adapter import Changes, Gradient, ModelAdapter, ModelGraph
from nbtrain.engine.models.pytree_leaves import Skeleton, named
from nbtrain.engine.models.sameness import is_same

MODEL, STATE, OPT_STATE = "model", "model.state", "optimizer.opt_state"  # how names begin


@dataclass(frozen=True, eq=False)
class PytreeGraph(ModelGraph):
    skeletons: dict[str, Skeleton]  # by those three
    tx: Any
    params_def: Any  # the tree that the optimizer sees, with None for all that does not train
    remake: Callable[[dict[str, Any]], ModelAdapter]  # from the trees

    def train_call(self, fn: Callable[[Any], Any], leaves: Sequence[Any]) -> tuple[Any, Changes]:
        return fn(self._build(MODEL, leaves)), {}

    def eval_model(self, leaves: Sequence[Any], batch_index: Any = None) -> Any:
        return self._build(MODEL, leaves)

    def state(self, leaves: Sequence[Any]) -> Any:
        return self._build(STATE, leaves)

    def take_state(self, returned: Any, role: str, leaves: Sequence[Any]) -> tuple[Any, Changes]:
        length = len(returned) if type(returned) is tuple else 0
        if role == "step_fn":
            if length != 2 or not (returned[1] is None or isinstance(returned[1], Mapping)):
                raise TypeError(
                    "For a pytree, step_fn must return the new state and a dict of metrics: "
                    'return state.apply_gradients(grads=grads), {"loss": loss}'
                )
            return returned[1], self._changes(MODEL, returned[0], role, leaves)
        if role != "loss_fn" or STATE not in self.skeletons:
            return returned, {}
        if length != 3:
            raise TypeError(
                "With state=, loss_fn must return three things: return loss, metrics, new_state. "
                "The metrics may be {}. In evaluation, return the state as it came."
            )
        return returned[:2], self._changes(STATE, returned[2], role, leaves)

    def apply_gradients(self, leaves: Sequence[Any], gradient: Gradient) -> Changes:
        params = self.params_def.unflatten([leaves[i] for i in self.trainable])
        grads, tx = self.params_def.unflatten(gradient.grads), optimizers.driven(self.tx, gradient)
        with optimizers.explaining():
            updates, opt_state = tx.update(grads, self._build(OPT_STATE, leaves), params)
            params = optax.apply_updates(params, updates)
        changes = dict(zip(self.trainable, jax.tree.leaves(params), strict=True))
        return changes | self._changes(OPT_STATE, opt_state, "The optimizer", leaves)

    def streams(self) -> tuple[int, ...]:
        """The model's keys. One of `jax.random.PRNGKey` is two numbers, told only by its name."""
        return tuple(
            i
            for i, (name, x) in enumerate(zip(self.names, self.structs, strict=True))
            if name.startswith(MODEL) and ".opt_state" not in name
            if is_key(x) or (x.dtype == "uint32" and re.search("key|rng", name.lower()))
        )

    def adapter(self, leaves: Sequence[Any]) -> ModelAdapter:
        return self.remake({prefix: self._build(prefix, leaves) for prefix in self.skeletons})

    def _build(self, prefix: str, leaves: Sequence[Any]) -> Any:
        return self.skeletons[prefix].build(dict(zip(self.names, leaves, strict=True)))

    def _changes(self, prefix: str, tree: Any, role: str, leaves: Sequence[Any]) -> Changes:
        skeleton, now = self.skeletons[prefix], named(tree, prefix)
        problems = [f"{k[len(prefix) + 1 :]} is new" for k in now.keys() - skeleton.names]
        problems += [f"{k[len(prefix) + 1 :]} is gone" for k in skeleton.names - now.keys()]
        if problems:
            some = ", ".join(dict.fromkeys([*sorted(problems)[:2], *problems[:1], problems[-1]]))
            raise ValueError(
                f"{role} returned a state of another structure than it got: {some}. Return the "
                "same tree with new values, and give it all its arrays from the start."
            )
        for name, leaf in skeleton.static.items():
            if not (is_same(leaf, now[name]) or callable(leaf)):
                raise ValueError(
                    f"{role} changed {name[len(prefix) + 1 :]}, which is the plain value "
                    f"{leaf!r:.40}. Only arrays are carried from step to step: make it one."
                )
        own = ((i, name) for i, name in enumerate(self.names) if name in now)
        return {i: jnp.asarray(now[name]) for i, name in own if now[name] is not leaves[i]}
