"""Looks at a job that change nothing: its program's cost, and one uncompiled step."""

import collections
import re
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine import hosts
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import fetched
from nbtrain.engine.step.calling import Fixed, StepInput
from nbtrain.engine.step.metrics import measure
from nbtrain.engine.step.steps import Step
from nbtrain.engine.step.tracing import current_code

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """The result of `Trainer.dry_run`.

    Attributes:
        memory_per_device: Bytes for the state, the data and the step's temporary arrays.
        memory_limit: A device's bytes, where the backend gives them.
        flops_per_step: Of matrix products and convolutions, over all devices.
        collectives: How often each kind stands in the program, such as `{"all-reduce": 1}`.
        hlo: The compiled program, as text.
    """

    memory_per_device: int
    memory_limit: int | None
    flops_per_step: int
    collectives: dict[str, int]
    hlo: str = field(repr=False)

    @property
    def fits(self) -> bool | None:
        """Whether the job fits a device's memory, or None if its limit is unknown."""
        return None if self.memory_limit is None else self.memory_per_device <= self.memory_limit

    def __repr__(self) -> str:
        verdict = "the backend gives no limit"
        if self.memory_limit is not None:
            verdict = f"{'fits' if self.fits else 'does not fit'} in {mib(self.memory_limit)}"
        collectives = ", ".join(f"{count} {kind}" for kind, count in self.collectives.items())
        return (
            f"memory per device  {mib(self.memory_per_device)} ({verdict})\n"
            f"flops per step     {self.flops_per_step:.3g}\n"
            f"collectives        {collectives or 'none'}"
        )


def dry_run(executor: Executor, step: Step, feed: Feed) -> DryRun:
    spec = feed.spec()
    assert spec is not None
    program = executor.prepare(step, spec)
    hlo = program.compiled.as_text()
    return DryRun(
        memory_per_device=memory_of(program),
        memory_limit=executor.live.mesh.memory_limit(),
        flops_per_step=program.flops,
        collectives=dict(collections.Counter(_COLLECTIVE.findall(hlo))),
        hlo=hlo,
    )


def memory_of(program: ChunkProgram) -> int:
    """The bytes that a compiled program takes on each device."""
    memory = program.compiled.memory_analysis()
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return int(used - memory.alias_size_in_bytes + memory.generated_code_size_in_bytes)


def debug(live: LiveState, step: Step, feed: Feed) -> Any:
    """What the user's function returns for the next batch, uncompiled."""
    batches, state, mesh = feed.peek(1), live.value, live.mesh
    assert batches is not None
    spec, leaves = batches.spec, [hosts.to_numpy(stack)[batches.start] for stack in batches.stack]
    if spec.pool_rows is not None:
        pairs = zip(batches.pool, spec.shapes, strict=True)
        leaves = [np.asarray(x)[leaves[0]].reshape(len(leaves[0]), *s[1:]) for x, s in pairs]
    with jax.set_mesh(mesh.jax_mesh), jax.disable_jit(), current_code():
        cut = [jnp.asarray(x[: spec.rows] if x.ndim else x) for x in leaves]
        batch = spec.treedef.unflatten(cut)
        given = StepInput(batch, state.key, jnp.int32(state.counts.step), 0, 1.0, Fixed.of(state))
        returned, changes = step.call(state.graph, arrays := fetched(state.leaves), given)
        values, _ = step.outcome(state.graph, arrays, returned, changes)
        measure(checked := step.checked(values), step.rows(spec.rows, lambda: checked, mesh))
    return returned


def mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
