"""One step again, with probes: its values for each row, and its norms for each parameter."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from nbtrain.engine import disk_cache
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute import cache
from nbtrain.engine.mesh import MeshConfig, put, struct_of
from nbtrain.engine.step import probes
from nbtrain.engine.step.calling import Fixed, StepInput
from nbtrain.engine.step.fingerprint import jax_settings
from nbtrain.engine.step.metrics import Mean, Tensor
from nbtrain.engine.step.reuse import Analysed
from nbtrain.engine.step.tracing import Traced, trace
from nbtrain.explain import by_row
from nbtrain.replay.replayer import Attempt


class Readings(NamedTuple):
    by_row: dict[str, np.ndarray]  # `[rows, 2]`: sums and weights
    norms: dict[str, np.ndarray]  # by kind, `[parameters]`
    parameters: list[str]
    losses: list[float]

    @property
    def loss(self) -> float:
        return self.losses[0] if self.losses else np.nan

    @property
    def size(self) -> float:
        """The norm of the gradient, or under `from_step` of the update."""
        return float(np.linalg.norm(self.norms.get("gradient", self.norms.get("update", 0))))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([*self.losses, self.size, *self.norms.get("update", ())]).all())


class Prober:
    """Runs steps with probes. Steps with one function and one shape of batch compile once."""

    def __init__(self, mesh: MeshConfig) -> None:
        self.mesh = mesh
        self._programs: dict[Any, Any] = {}

    def read(self, attempt: Attempt, sources: Any = None, column: str | None = None) -> Readings:
        """A step's readings. Row i is replaced by row `sources[i]`, in one column or in all."""
        state, given = attempt.state, self.input_of(attempt)
        if sources is not None:
            arrays, treedef = jax.tree.flatten(given.batch)
            columns = attempt.batches.spec.describe()
            for i, (name, x) in enumerate(zip(columns, arrays, strict=True)):
                if x.ndim and column in (None, name):
                    arrays[i] = put(np.asarray(x)[sources], x.sharding)
            given = given._replace(batch=jax.tree.unflatten(treedef, arrays))
        key, leaves = (attempt.train, state.graph, attempt.batches.spec), attempt.leaves()
        with jax.set_mesh(self.mesh.jax_mesh):
            if key not in self._programs:
                step = replace(
                    attempt.train, extra_probes=(probes.layers,), example_probe=by_row.example_probe
                )
                function = functools.partial(step, state.graph, attempt.rows)
                self._programs[key] = _Program(trace(function, leaves, given), self.mesh)
            measures = jax.device_get(self._programs[key](leaves, given))
        values = {
            name[1:]: np.asarray(one.x, float)
            for name, one in measures.items()
            if name.startswith(by_row.PREFIX) and one.x[:, 1].any()
        }
        names = sorted(filter(attempt.train.is_loss, measures), key=lambda name: name != "loss")
        losses = [_mean(one) for name in names if isinstance(one := measures[name], Mean)]
        if not isinstance(norms := measures.get(probes.LAYERS), Tensor):
            return Readings(values, {}, [], losses)
        (_, kinds), (_, parameters) = norms.labels
        by_kind = dict(zip(kinds, np.asarray(norms.x, float), strict=True))
        return Readings(values, by_kind, list(parameters), losses)

    def input_of(self, attempt: Attempt) -> StepInput:
        state, (spec, stack, pool, start, *_) = attempt.state, attempt.batches
        with jax.set_mesh(self.mesh.jax_mesh):
            batch = _reader(spec, self.mesh)(stack, pool, np.int32(start))
        scale = np.array(state.lr_scale, jax.dtypes.canonicalize_dtype(float))
        step, number = np.int32(state.counts.step), np.int32(0)
        return StepInput(batch, state.key, step, number, scale, Fixed.of(state))


class _Program:
    """A traced step's measures. Later calls and later processes find it compiled."""

    def __init__(self, traced: Traced, mesh: MeshConfig) -> None:
        _, self._constants, self._found = Analysed.of(traced, training=True)
        self._placed = cache.place(self._constants, mesh)
        self._mesh, self._executables = mesh, dict[Any, cache.Executable]()

    def __call__(self, *inputs: Any) -> Any:
        def measures(constants: list[Any], *inputs: Any) -> Any:
            return self._constants.step_with(constants)(*inputs)[1]

        def lower() -> jax.stages.Lowered:
            return jax.jit(measures, out_shardings=self._mesh.replicated).lower(*inputs)

        inputs, found = ([one.array for one in self._placed], *inputs), self._found
        arrays, treedef = jax.tree.flatten(inputs)
        placing = tuple(struct_of(x, getattr(x, "sharding", None)) for x in arrays)
        if placing not in self._executables:
            keep, result = found.may_be_kept and found.complete, self._constants.step.result
            trees = treedef, jax.tree.structure(result), self._mesh.replicated
            key = (found.structure, placing, trees, jax_settings()) if keep else object()
            self._executables[placing] = cache.find(key, keep=keep)
        return self._executables[placing].compiled(lower)(*inputs)


@functools.lru_cache(16)
def _reader(spec: BatchSpec, mesh: MeshConfig) -> Any:
    # Left to XLA, uneven rows may get a sharding that JAX cannot express on the mesh.
    whole = mesh.replicated if spec.rows % mesh.num_replicas else None
    return disk_cache.jit(functools.partial(spec.read, mesh=mesh), out_shardings=whole)


def _mean(measure: Mean) -> float:
    total, weight = measure.pooled()
    return float(total) / float(weight or 1)
