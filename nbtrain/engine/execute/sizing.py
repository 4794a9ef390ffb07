"""`accumulate="auto"`: the fewest parts in which a batch fits a device, by the compiler's count."""

import bisect
import functools
from dataclasses import replace

from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.inspection import memory_of, mib
from nbtrain.engine.step.steps import TrainStep


def fewest_parts(executor: Executor, step: TrainStep, spec: BatchSpec) -> int:
    """Each trial compiles, so it doubles the number until that fits, and then bisects."""
    mesh = executor.live.mesh
    if (limit := mesh.memory_limit()) is None or not spec.rows:
        return 1
    rows = mesh.rows_per_replica(spec.rows)
    counts = sorted({-(-rows // size) for size in range(1, rows + 1)})  # others cut the rows alike

    @functools.cache
    def memory(count: int) -> int:
        return memory_of(executor.prepare(replace(step, microbatches=count), spec))

    low = high = 0
    while memory(counts[high]) > limit:
        if counts[high] == rows:
            raise MemoryError(
                f'accumulate="auto" finds no number that fits: with one row at a time, a device '
                f"needs {mib(memory(rows))}, and has {mib(limit)}. Use fsdp=True to shard the "
                "weights and the optimizer, train fewer of them, or use nnx.remat or shorter rows."
            )
        low, high = high + 1, min(len(counts) - 1, bisect.bisect_left(counts, 2 * counts[high]))
    return counts[bisect.bisect_left(counts, True, low, high, key=lambda n: memory(n) <= limit)]
