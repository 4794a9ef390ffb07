"""What a user waits for, and memory: each figure comes from a new process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import resource
import tempfile
import time

from benchmarks.timing import (
    fewer,
    figure,
    in_kernel,
    in_process,
    interleave,
    ratios,
    seconds,
    table,
)


def first_point(peer: str, name: str) -> float:
    """Seconds from `fit` until the widget has sent its first point, or the bare loop's first
    epoch of two steps."""
    import jax
    import optax

    import nbtrain
    from benchmarks import loops
    from benchmarks.workloads import WORKLOADS, loss_fn

    work = WORKLOADS[name]
    rows = {key: x[: 2 * work.batch_size] for key, x in work.data()[0].items()}
    jax.jit(lambda x: x @ x)(rows["image"][:2, :2]).block_until_ready()  # XLA's own start-up
    if peer == "bare":
        return seconds(
            loops.bare(work, rows, None, "stacked" if work.from_generator else "gather ahead"), 1
        )
    trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn)
    data = (
        work.batches(rows)
        if work.from_generator
        else nbtrain.Arrays(rows, work.batch_size, shuffle=True)
    )
    began = time.perf_counter()
    with trainer.events(data, epochs=1, save_every=False, display="widget") as events:
        return next(time.perf_counter() - began for event in events if event.step)


def peak_memory(peer: str) -> float:
    """The process's peak in MiB, for a model of 25 million weights under Adam."""
    import nbtrain
    from benchmarks import loops, workloads

    nbtrain.Trainer  # noqa: B018 (both processes load the same code)
    work = dataclasses.replace(
        workloads.WORKLOADS["wide"], model=lambda: workloads.mlp(784, 32_000)
    )
    rows = {key: x[:1280].copy() for key, x in work.data()[0].items()}
    job = work, rows, None
    (loops.bare(*job, "gather inside") if peer == "bare" else loops.with_nbtrain(*job, "none"))(1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def resume_memory(folder: str) -> float:
    """The peak in MiB with 200 MB of weights under Adam: of training, or else of a resume."""
    import numpy as np
    import optax
    from flax import nnx

    import nbtrain
    from benchmarks.workloads import loss_fn

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(2048, 2048, rngs=rngs) for _ in range(12)))
    trainer = nbtrain.Trainer(model, optax.adam(1e-4), loss_fn, dir=folder, resume=True)
    if is_new := not trainer.step:
        rows = {"image": np.ones((64, 2048), np.float32), "label": np.ones(64, np.int32)}
        trainer.fit(nbtrain.Arrays(rows, 32), steps=2, save_every=False, display="none")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if is_new:
        trainer.save()
    return peak


def memory_over_steps() -> list[float]:
    """Resident MiB after 50,000 and after 500,000 steps from a generator, with a display."""
    import optax
    import psutil

    import nbtrain
    from benchmarks.workloads import WORKLOADS, loss_fn

    work, found = WORKLOADS["generator"], []
    batches = itertools.cycle(work.batches(work.data()[0]))
    note = nbtrain.Every(
        50_000, lambda trainer: found.append(psutil.Process().memory_info().rss / 2**20)
    )
    trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(batches, steps=500_000, callbacks=[note], display="text")
    return [found[0], found[-1]]


def run(rounds: int) -> str:
    rows = []
    for name, title in (("small", "the small MLP"), ("transformer", "the transformer")):
        once = functools.partial(functools.partial, in_kernel, "waiting", "first_point")
        found = interleave({p: once(p, name) for p in ("nbtrain", "bare")}, fewer(rounds))
        ratio = figure(ratios(*found.values()), ceiling=1.3)
        rows.append(
            [
                f"From `fit` to the first point, {title}",
                f"{figure(found['nbtrain'])} s",
                f"× the bare loop's compilation: {ratio}",
            ]
        )
    ours, bare = (in_process("waiting", "peak_memory", peer) for peer in ("nbtrain", "bare"))
    title = "Peak memory, 25M weights under Adam"
    rows.append([title, f"{ours:,.0f} MiB", f"× the bare loop: {ours / bare:.2f}; limit 1.1"])
    with tempfile.TemporaryDirectory() as folder:
        trained, resumed = (in_process("waiting", "resume_memory", folder) for _ in range(2))
    title = "Peak memory of a resume, 50M weights under Adam"
    rows.append([title, f"{resumed:,.0f} MiB", f"× that of training: {resumed / trained:.2f}"])
    early, late = in_process("waiting", "memory_over_steps")
    rows.append(
        [
            "Memory after 500,000 steps from a generator",
            f"{late:,.0f} MiB",
            f"× that after 50,000: {late / early:.2f}",
        ]
    )
    return table(["What", "nbtrain", "Ratio"], rows)
