"""The chunk program: a loop of steps over a stack of batches, and the table that it fills."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine import digests
from nbtrain.engine.cpu.rewriting import is_slow_in_a_loop, rewritten
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute import cache, flops
from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models.adapter import SURGERY, replaced
from nbtrain.engine.state import TrainState
from nbtrain.engine.step import guard as guards
from nbtrain.engine.step import precision, reuse
from nbtrain.engine.step.calling import Fixed, StepInput
from nbtrain.engine.step.fingerprint import jax_settings
from nbtrain.engine.step.forward import Forward
from nbtrain.engine.step.metrics import Mean, Measures, Tensor
from nbtrain.engine.step.steps import Step

NOT_FINITE, OVERFLOW = 1, 2
_MAX_STEPS = 4096
_MAX_OUTPUT_BYTES = 16 * 2**20
_LONG_STEP_FLOPS, _LONG_STEP_BYTES = 10**10, 2**20  # beside either, a dispatch takes no time


class ChunkProgram:
    """Runs up to `capacity` steps in one loop, whose trip count is a runtime value.

    It depends on the model and the batch spec alone, never on where chunks end, so each step runs
    the same machine code in every fit. Where a loop would slow the step down, the program is
    `stepwise`: the same body without the loop, dispatched back to back.

    With `guard` it skips each step that is not finite, and under a loss scale each that overflows.
    The table's last column then has `NOT_FINITE` or `OVERFLOW` for those.
    """

    def __init__(
        self,
        step: Step,
        state: TrainState,
        spec: BatchSpec,
        mesh: MeshConfig,
        guard: bool,
        updates: reuse.Updates,
        twin: Forward | None = None,
    ) -> None:
        graph, number = state.graph, np.int32(0)
        self.graph, self.spec, self.training, self._mesh = graph, spec, step.training, mesh
        self._key = jax.ShapeDtypeStruct(state.key.shape, state.key.dtype, sharding=mesh.replicated)
        self._lr_scale = jax.ShapeDtypeStruct((), jnp.result_type(float), sharding=mesh.replicated)
        self._fixed = Fixed.of(state)
        given = StepInput(spec.batch(), self._key, number, number, self._lr_scale, self._fixed)
        forwards: dict[Any, Forward] = {}
        with jax.set_mesh(mesh.jax_mesh):
            own = dataclasses.replace(step, forwards=forwards, twin=twin)
            alone = functools.partial(
                own.forward, graph, graph.structs, given.of_a_part(given.batch, 0)
            )
            self.rows = own.rows(spec.rows, lambda: alone().traced.result, mesh)
            found = reuse.analysed(own, graph, self.rows, given, updates)
        self.step, self._constants, self._fingerprint = found
        self.forward = next(iter(forwards.values()), None)  # of the first microbatch, in training
        self.written = sorted(self.step.changes)
        self.unwritten = [i for i in range(len(graph.names)) if i not in self.step.changes]
        self.casts = dict(self._casts())
        measures: Measures = self.step.result
        self.means = {name: one for name, one in measures.items() if isinstance(one, Mean)}
        self.tensors = {name: one for name, one in measures.items() if isinstance(one, Tensor)}
        # Float sums go on from dispatch to dispatch, so that they are added in step order. Integer
        # sums start anew, and the host adds them in 64 bits.
        self.carried = {
            name: jax.ShapeDtypeStruct(one.x.shape, one.x.dtype, sharding=mesh.replicated)
            for name, one in self.tensors.items()
            if one.reduce in ("sum", "mean") and not _is_count(one)
        }
        self.guard, self._losses = guard and step.training, tuple(filter(step.is_loss, self.means))
        self.may_skip = self.guard or (step.training and bool(graph.loss_scale))
        self._weighted = [i for i, m in enumerate(self.means.values()) if m.weight is not None]
        self._scaled = [(i, m.scale) for i, m in enumerate(self.means.values()) if m.scale != 1]
        self.names = {name: bool(mean.total.shape) for name, mean in self.means.items()}
        self._dtype = np.result_type(np.float32, *(m.total.dtype for m in self.means.values()))
        self.stepwise = is_slow_in_a_loop(self.step.jaxpr, mesh) or self._would_hold_the_host()
        each = [one.x for one in self.tensors.values() if one.reduce == "each"]
        step_bytes = 8 * len(self.means) + sum(math.prod(x.shape) * x.dtype.itemsize for x in each)
        roomy = max(1, _MAX_OUTPUT_BYTES // max(1, step_bytes))
        self.capacity = 1 if self.stepwise else min(spec.capacity, _MAX_STEPS, roomy)
        self.output_bytes = self.capacity * step_bytes
        self.compiled: Any = None
        self._executable: cache.Executable | None = None

    @functools.cached_property
    def flops(self) -> int:
        return flops.count(self.step.jaxpr)

    @functools.cached_property
    def constants(self) -> list[jax.Array]:
        self._placed = cache.place(self._constants, self._mesh)
        return [one.array for one in self._placed]

    @functools.cached_property
    def identity(self) -> int:
        """A hash that is the same for programs that take the same time."""
        return hash(self._fingerprint.structure)

    @functools.cached_property
    def digest(self) -> tuple[str, str]:
        """Digests of the batch's shapes and of all that a step does, the same in any process."""
        executable = self.executable()
        executable.digest = executable.digest or self._fingerprint.digest()
        constants = map(digests.of_array, self._constants.values)
        parts = jax.__version__, executable.digest, self._text, self.written, *constants
        return digests.of_all(self.spec.describe().items()), digests.of_all(parts)

    @functools.cached_property
    def _text(self) -> bytes | None:
        """A hash of the lowered program, where the fingerprint does not cover all of it."""
        if self._fingerprint.complete:
            return None
        return hashlib.sha256(self.lower().as_text().encode()).digest()

    def is_comparable(self, state: TrainState) -> bool:
        """Whether a trace for that state can differ from this one only by an edit of the code."""
        return self.graph.structs == state.graph.structs and self._fixed == Fixed.of(state)

    def computes_as(self, other: "ChunkProgram") -> bool:
        """Whether two traces for one batch spec are of the same code."""
        same = self._fingerprint.structure == other._fingerprint.structure
        return self is other or (same and self._constants.same_as(other._constants))

    def executable(self) -> cache.Executable:
        if self._executable is None:
            found = self._fingerprint
            key = found.structure, tuple(found.callbacks), self._text, self._surroundings()
            self._executable = cache.find(key, keep=found.may_be_kept)
        return self._executable

    def lower(self) -> jax.stages.Lowered:
        mesh, inputs = self._mesh, self._inputs()
        table = mesh.replicated if mesh.several_hosts else mesh.by_rows(1)  # each host reads it
        outputs = [one.sharding for one in inputs[0]], table, mesh.replicated
        with jax.set_mesh(mesh.jax_mesh):
            return jax.jit(self._chunk, donate_argnums=0, out_shardings=outputs).lower(*inputs)

    def unpack(self, table: np.ndarray, into: np.ndarray) -> None:
        """Turn the steps' table into sums and weights, `[2, metrics, replicas, steps]`."""
        columns = table.T
        into[0], into[1] = columns[: len(self.means)], self._counts
        for i, scale in self._scaled:
            into[0, i] *= scale
        if self._weighted:
            into[1, self._weighted] = columns[len(self.means) :][: len(self._weighted)]

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """The weights that are known before the step, `[metrics, replicas, 1]`."""
        counts = np.zeros((len(self.means), self._mesh.num_replicas, 1))
        for row, mean in zip(counts, self.means.values(), strict=True):
            row[: len(mean.counts), 0] = mean.counts
        return counts

    def _would_hold_the_host(self) -> bool:
        """Whether a loop costs more than it gains, as it does on a GPU for all but short steps: XLA
        reads its condition back after each turn on the caller's thread, so no batch is loaded."""
        if self._mesh.platform != "gpu":
            return False
        is_long = self.flops >= _LONG_STEP_FLOPS * self._mesh.jax_mesh.size
        return is_long or self.spec.batch_bytes >= _LONG_STEP_BYTES

    def _inputs(self) -> tuple[Any, ...]:
        mesh, structs = self._mesh, self.graph.structs
        return (
            [structs[i] for i in self.written],
            [structs[i] for i in self.unwritten],
            (self._constants.structs(mesh), self._key, self._lr_scale),
            (self.spec.stack(mesh), self.spec.pool(mesh)),
            self.carried,
            jax.ShapeDtypeStruct((4,), np.int32, sharding=mesh.replicated),
        )

    def _surroundings(self) -> Hashable:
        """All that `lower` reads beside the step's jaxpr."""
        inputs = tuple((x.shape, x.dtype, x.sharding) for x in jax.tree.leaves(self._inputs()))
        means = tuple((name, one.weight is None) for name, one in self.means.items())
        tensors = tuple((name, one.reduce) for name, one in self.tensors.items())
        outputs = tuple(self.written), tuple(self.step.result), means, tensors
        guard = self.may_skip and (self.guard, self._losses, self.graph.streams())
        loop = self.capacity, self.stepwise, self.spec.shapes
        return inputs, outputs, self.training, guard, loop, jax_settings()

    def _casts(self) -> Any:
        """The variables that must first take the type that a step gives, as a loop keeps types."""
        for i, new in self.step.changes.items():
            name, old = self.graph.names[i], self.graph.structs[i]
            if new.shape != old.shape:
                raise ValueError(
                    f"A step changes the shape of {name} from {old.shape} to {new.shape}. Create "
                    f"it with the shape that it will have. {SURGERY}"
                )
            if new.dtype != old.dtype or (old.weak_type and not new.weak_type):
                yield name, new

    def _chunk(
        self, written: Any, others: Any, fixed: Any, data: Any, carried: Any, where: Any
    ) -> Any:
        """The program itself, which gives the written leaves, the table and the tensors."""
        mesh, structs = self._mesh, self.graph.structs
        (constants, key, lr_scale), (stack, pool) = fixed, data
        start, count, first_step, first_index = where
        step = self._constants.step_with(constants)
        step = dataclasses.replace(step, jaxpr=rewritten(step.jaxpr, mesh))

        def body(i: Any, carry: Any) -> Any:
            written, table, tensors = carry
            leaves = dict(zip(self.written + self.unwritten, written + others, strict=True))
            batch = self.spec.read(stack, pool, start + i, mesh)
            given = StepInput(batch, key, first_step + i * self.training, first_index + i, lr_scale)
            before = list(map(mesh.fetched, replaced(structs, leaves), structs))
            changes, measures = step(before, given)
            sound = fault = None
            if self.may_skip:
                sound = (fault := self._fault(before, changes, measures)) == 0
                always = {*self.graph.streams(), *self.graph.loss_scale}
                changes = guards.only_if(sound, before, changes, always)
            written = [mesh.stored(changes[j], structs[j]) for j in self.written]
            table = mesh.constrain(_store(table, self._row(measures, fault), i), mesh.by_rows(1))
            tensors = {k: _fold(held, measures[k], i, sound) for k, held in tensors.items()}
            return written, table, tensors

        columns = len(self.means) + len(self._weighted) + self.may_skip
        table = jnp.zeros((self.capacity, mesh.num_replicas, columns), self._dtype)
        tensors = {
            name: jnp.zeros(_leading(one, self.capacity) + one.x.shape, one.x.dtype)
            for name, one in self.tensors.items()
        }
        carry = written, table, tensors | carried
        zero = np.int32(0)
        return body(0, carry) if self.stepwise else jax.lax.fori_loop(zero, count, body, carry)

    def _fault(self, before: list[Any], changes: Any, measures: Any) -> Any:
        """Why the step is skipped, or 0."""
        fault: Any = 0
        if self.guard:
            losses = [measures[name].total for name in self._losses]
            fault = jnp.where(guards.is_sound(losses, before, changes), 0, NOT_FINITE)
        if self.graph.loss_scale:
            fault = jnp.where(
                precision.has_overflowed(self.graph, before, changes), OVERFLOW, fault
            )
        return fault

    def _row(self, measures: Any, fault: Any) -> jax.Array:
        """One step's sums and weights, `[replicas, columns]`. A global value sits at replica 0."""
        replicas = self._mesh.num_replicas
        means = [measures[name] for name in self.means]
        columns = [mean.total for mean in means] + [means[i].weight for i in self._weighted]
        columns += [] if fault is None else [fault]
        columns = [x if x.ndim else jnp.where(jnp.arange(replicas) == 0, x, 0) for x in columns]
        if not columns:
            return jnp.zeros((replicas, 0), self._dtype)
        return jnp.stack([x.astype(self._dtype) for x in columns], axis=1)


def _store(buffer: jax.Array, value: jax.Array, i: Any) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(buffer, value, i, 0, allow_negative_indices=False)


def _leading(tensor: Tensor, capacity: int) -> tuple[int, ...]:
    return (capacity,) if tensor.reduce == "each" else (2,) if _is_count(tensor) else ()


def _is_count(tensor: Tensor) -> bool:
    return tensor.reduce == "sum" and tensor.x.dtype.kind in "iu"


def _fold(held: jax.Array, tensor: Tensor, i: Any, sound: Any) -> Any:
    x = tensor.x
    if tensor.reduce in ("each", "last"):
        return x if tensor.reduce == "last" else _store(held, x, i)
    if _is_count(tensor):  # in halves, neither of which can overflow within one dispatch
        x = jnp.stack([jnp.right_shift(x, 16), jnp.bitwise_and(x, 0xFFFF)])
    return held + x if sound is None else jnp.where(sound, held + x, held)
