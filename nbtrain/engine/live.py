"""A Trainer's current state, kept in step with the user's own model and optimizer."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine.digests import are_equal
from nbtrain.engine.mesh import (
    MeshConfig,
    check_range,
    is_weak,
    no_context_mesh,
    put,
    retyped,
    struct_of,
)
from nbtrain.engine.models import shadows
from nbtrain.engine.models.adapter import Leaf, ModelAdapter, ModelGraph, replaced, short
from nbtrain.engine.models.sameness import is_same
from nbtrain.engine.state import TrainState

# The originals are let go after this many bytes of copies, so the state is never there twice.
_COPY_BYTES = 32 * 2**20


class LiveState:
    """The current `TrainState`. During a fit `value` is the truth: `push` gives its arrays to the
    user's objects, and `pull` takes what the user has assigned to them."""

    def __init__(
        self,
        adapter: ModelAdapter,
        mesh: MeshConfig,
        seed: int = 0,
        kept: dict[str, Any] | None = None,
    ) -> None:
        """`kept` has the shadows, by name, that are not to start afresh."""
        self.adapter, self.mesh = adapter, mesh
        self.dispatching = threading.RLock()  # held from a donation until its result is the state
        self._ours: set[int] = set()  # the leaves that nobody else holds, and that may be donated
        self._lent: Sequence[Any] = ()  # what the user's objects hold
        self._bring_back: Callable[[int], Any] | None = None  # for the leaves that are released
        self._pushed: list[Any] | None = None  # the leaves for which they stand
        with no_context_mesh():
            key = self._put(np.asarray(jax.random.key_data(jax.random.key(seed))), mesh.replicated)
        self.value = TrainState(*self._describe(adapter.read(()) or [], kept or {}), key)
        self.push()

    @classmethod
    def of(cls, state: TrainState, mesh: MeshConfig, seed: int = 0) -> "LiveState":
        """A live state with its own model and optimizer. It shares arrays, and donates copies."""
        with jax.set_mesh(mesh.jax_mesh):
            adapter = state.graph.adapter(state.leaves)
        adapter.shadows = state.graph.shadows
        live = cls(adapter, mesh, seed, state.arrays())
        own = live.value
        key = own.key if state.key is None else state.key
        live.assign(state._replace(graph=own.graph, leaves=own.leaves, key=key))
        return live

    @classmethod
    def place(cls, adapter: ModelAdapter, mesh: MeshConfig) -> None:
        """Only put the model's arrays where a live state would have them."""
        if not mesh.compile_only:
            found = ((_as_array(*x[:2], None, False), x.annotation) for x in adapter.read(()) or [])
            placed = [put(array, mesh.sharding_for(array, spec)) for array, spec in found]
            adapter.write(placed)

    def snapshot(self) -> "LiveState":
        """The state at a whole step, for any thread, and for as long as that needs it."""
        with self.dispatching:
            self.lend()
            state = self.value
        return LiveState.of(state, self.mesh)

    @contextlib.contextmanager
    def as_if(self, other: "LiveState") -> Iterator[None]:
        """Be the other meanwhile, with its model and its optimizer."""
        own = dict(vars(self))
        try:
            vars(self).update(vars(other), dispatching=self.dispatching)
            yield
        finally:
            vars(other).update(vars(self), dispatching=other.dispatching)
            vars(self).update(own)

    def update(self, **fields: Any) -> None:
        """Change what is not an array."""
        self.value = self.value._replace(**fields)

    def note(self, name: str, value: Any) -> None:
        self.value = self.value.with_change(name, value)

    def assign(self, state: TrainState) -> None:
        """Take another state, whose arrays somebody else may hold."""
        self.value = state
        self._ours.clear()
        self.push()

    def advance(self, steps: int, indices: Sequence[int], values: Sequence[Any]) -> None:
        """Take the results of some training steps."""
        state = self.value
        self.value = state._replace(
            leaves=replaced(state.leaves, dict(zip(indices, values, strict=True))),
            counts=state.counts.after(steps),
            evaluated={},
            unevaluated=(),
            changes=(),
            edited=False,
            revision=state.revision + 1,
        )

    def push(self) -> None:
        leaves = self.value.leaves
        if self._pushed is not leaves and not self.mesh.compile_only:
            self._pushed = leaves
            self._lent = self.mesh.for_the_user(leaves[: self.value.graph.count])
            self.adapter.write(self._lent)

    def release(self, outline: TrainState, bring_back: Callable[[int], Any]) -> None:
        """Take a state in which shapes stand for some arrays, until `take_back` gets those."""
        self._bring_back = bring_back
        self.assign(outline)

    def let_go(self, arrays: Iterable[Any]) -> None:
        """Hold these arrays of the user's model no longer, as they are about to be replaced there.
        A `pull` must follow."""
        self.pull()
        ids, state = set(map(id, arrays)), self.value
        gone = {i: state.graph.structs[i] for i, x in enumerate(self._lent) if id(x) in ids}
        self.update(leaves=replaced(state.leaves, gone))
        self._pushed, self._lent = self.value.leaves, replaced(self._lent, gone)

    def take_back(self) -> None:
        """Get the arrays again that were released, if nothing has replaced them."""
        if (bring_back := self._bring_back) is not None:
            back = {i: bring_back(i) for i, x in enumerate(self.value.leaves) if is_released(x)}
            if back:
                self.assign(self.value._replace(leaves=replaced(self.value.leaves, back)))
            self._bring_back = None

    def pull(self) -> None:
        self.take_back()
        self.push()
        if (found := self.adapter.read(self._lent)) is None:
            return
        state, before = self.value, self.value.arrays()
        own = {id(lent): leaf for lent, leaf in zip(self._lent, state.leaves, strict=False)}
        kept, is_untrained = dict(before), not state.counts.step
        for i, (name, given, annotation) in enumerate(found):
            array = old = before.get(name)
            if own.get(id(given), given) is not old:
                array = self._place(Leaf(name, own.get(id(given), given), annotation), old)
                # `nnx.jit` gives the model new arrays, also for those that it has only read.
                array = old if _has_the_values_of(array, old) else array
                is_changed = array is not old and not _is_rounded(array, old, before, name)
                for stale in shadows.outdated(name, given, is_changed, is_untrained):
                    kept.pop(stale, None)
            found[i] = Leaf(name, array, annotation)
        graph, leaves = self._describe(found, kept, is_placed=True)
        changed = [k for k, x in zip(graph.names, leaves, strict=True) if x is not before.get(k)]
        evaluated = state.evaluated
        if state.best is not None and state.best.step == state.counts.step:
            weights = {state.graph.names[i] for i in state.graph.weights}
            weights |= set(state.graph.names[state.graph.count :])
            evaluated = {name: before[name] for name in changed if name in weights} | evaluated
        graph = state.graph if is_same(graph, state.graph) else graph
        revision = state.revision + bool(changed)
        self.update(graph=graph, leaves=leaves, evaluated=evaluated, revision=revision)
        self.update(edited=state.edited or bool(changed) or graph is not state.graph)
        self.assign(self.value)

    def switch(self, adapter: ModelAdapter, kept: dict[str, Any]) -> None:
        """Go on with another optimizer. `kept` replaces some of its arrays, by name."""
        state, self.adapter = self.value, adapter
        kept = {k: x for k, x in state.arrays().items() if not k.startswith("optimizer.")} | kept
        found = [
            one._replace(value=kept.get(one.name, one.value)) for one in adapter.read(()) or []
        ]
        graph, leaves = self._describe(found, kept)
        self.update(graph=graph, leaves=leaves, written=frozenset(), revision=state.revision + 1)
        self.assign(self.value._replace(edited=True))

    def lend(self) -> None:
        """Let the user keep the arrays that the model now holds: they will not be donated."""
        self._ours.clear()

    def is_intact(self) -> bool:
        """Whether the state can be saved after an error of the device. Among several processes it
        cannot: one may be gone, and a save would wait for it."""
        try:
            return not self.mesh.several_hosts and bool(jax.block_until_ready(self.value.leaves))
        except (RuntimeError, ValueError):
            return False

    def make_donatable(self, indices: Sequence[int]) -> None:
        """Copy the leaves that the user may hold, or that share a buffer with another."""
        if self._ours.issuperset(indices):
            return
        group: list[int] = []
        waiting, size = sorted(set(indices) - self._ours), 0
        for i in waiting:
            group.append(i)
            size += self.value.leaves[i].nbytes
            if size > _COPY_BYTES or i == waiting[-1]:
                self.update(leaves=_with_copies(self.value.leaves, group))
                self._ours.update(group)
                group, size = [], 0
                self.push()

    def copies(self, indices: Sequence[int]) -> list[Any]:
        """The leaves, with copies of some that can be donated while the state keeps its own."""
        return _with_copies(self.value.leaves, list(indices))

    def eval_copy(self) -> Any:
        self.pull()
        graph = self.value.graph
        own = [i for i in range(graph.count) if graph.names[i].startswith("model.")]
        with no_context_mesh():
            leaves = _with_copies(shadows.with_averages(graph, self.value.leaves), own)
        return graph.eval_model(self.mesh.for_the_user(leaves))

    def _describe(
        self, found: list[Leaf], kept: dict[str, Any], *, is_placed: bool = False
    ) -> tuple[ModelGraph, list[Any]]:
        leaves = [leaf.value if is_placed else self._place(leaf, None) for leaf in found]
        structs = tuple(struct_of(leaf, self.mesh.sharding_for(leaf, None)) for leaf in leaves)
        with jax.set_mesh(self.mesh.jax_mesh):
            graph = self.adapter.describe(leaves, structs)
        return shadows.extended(graph, leaves, self.adapter.shadows, kept, self.mesh)

    def _place(self, leaf: Leaf, old: Any) -> Any:
        array = _as_array(leaf.name, leaf.value, old, self.mesh.compile_only)
        return self._put(array, self.mesh.sharding_for(array, leaf.annotation))

    def _put(self, array: Any, sharding: Any) -> Any:
        return struct_of(array, sharding) if self.mesh.compile_only else put(array, sharding)


def is_released(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _has_the_values_of(new: Any, old: Any) -> bool:
    if not (isinstance(old, jax.Array) and isinstance(new, jax.Array)) or old.is_deleted():
        return False
    return struct_of(new, new.sharding) == struct_of(old, old.sharding) and are_equal(new, old)


def _is_rounded(new: Any, old: Any, arrays: dict[str, Any], name: str) -> bool:
    """Whether a weight whose earlier array is gone, as by a donation, is still its master's."""
    master = arrays.get(shadows.MASTER + short(name))
    if not isinstance(master, jax.Array) or (isinstance(old, jax.Array) and not old.is_deleted()):
        return False
    return _has_the_values_of(new, retyped(master, new.dtype, is_weak(new)))


@no_context_mesh()
def _with_copies(leaves: list[Any], indices: list[int]) -> list[Any]:
    """Copy some leaves. A transfer compiles nothing, but takes no key and no multi-host array."""
    chosen = {i: leaves[i] for i in indices}
    local = {i: x for i, x in chosen.items() if x.is_fully_addressable}
    plain = {i: x for i, x in local.items() if isinstance(x.dtype, np.dtype)}
    moved = jax.device_put(plain, {i: x.sharding for i, x in plain.items()}, may_alias=False)
    return replaced(leaves, {i: moved[i] if i in moved else jnp.copy(x) for i, x in chosen.items()})


def _as_array(name: str, leaf: Any, old: Any, abstract_is_fine: bool) -> Any:
    """A leaf as an array. A Python number is weak, as under `jit`, or like the float before it."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and abstract_is_fine:
        return leaf
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise RuntimeError(
                f"The array {name} was deleted, by a donation or a failure of the device. "
                "Build the model again, and go on with Trainer(..., resume=True)."
            )
        return leaf
    if not isinstance(leaf, bool | int | float | complex | np.ndarray | np.generic):
        raise TypeError(
            f"{name} holds a {type(leaf).__name__}, and a variable must hold arrays. Build the "
            "model with real values, and keep other things in plain attributes."
        )
    if (
        isinstance(leaf, int | float)
        and old is not None
        and jnp.issubdtype(old.dtype, jnp.floating)
    ):
        if not is_weak(old):
            return np.array(leaf, old.dtype)
        leaf = float(leaf)
    dtype = jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype)
    check_range(name, np.asarray(leaf), dtype)
    if type(leaf) in (int, float, complex):
        with no_context_mesh():
            return jax.device_put(leaf)
    return np.array(leaf, dtype)
