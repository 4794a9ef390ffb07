"""What asking why costs: the kept states, a replay, the guard, and the layers' norms."""

from __future__ import annotations

import functools
import resource
import time
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.timing import figure, in_process, interleave, ratios, seconds, side_by_side, table

LONG_RUN_SECONDS = 20
TITLES = {"small": "Small MLP", "wide": "Fashion-MNIST MLP", "transformer": "Transformer"}


def _job(name: str, **options: Any) -> tuple[Any, Any]:
    import optax

    import nbtrain
    from benchmarks.workloads import WORKLOADS, loss_fn

    work = WORKLOADS[name]
    data = nbtrain.Arrays(work.data()[0], work.batch_size, shuffle=True)
    return nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn, **options), data


def long_run() -> dict[str, float]:
    """The time in the journal is all that the states cost, but for a gap between two chunks."""
    import threading

    from nbtrain.session.journal import Journal

    def timed(*arguments: Any, **options: Any) -> bool:
        began = time.perf_counter()
        due = before_chunk(*arguments, **options)
        spent.append(time.perf_counter() - began)
        return due

    (trainer, data), before_chunk, spent = _job("wide"), Journal.before_chunk, list[float]()
    threading.Timer(LONG_RUN_SECONDS, trainer.stop).start()
    with mock.patch.object(Journal, "before_chunk", timed):
        total = seconds(lambda: trainer.fit(data, steps=10**9, display="none"))
    paths = list(trainer.run.path.glob("replay/*"))
    steps = sorted([*(int(path.name.split("-")[0]) for path in paths), trainer.step])
    worst = steps[int(np.diff(steps).argmax()) + 1] - 1
    return {
        "steps": trainer.step,
        "states": len(paths),
        "mib": sum(path.stat().st_size for path in paths) / 2**20,
        "percent": 100 * sum(spent) / total,
        "explain": seconds(trainer.explain, worst),
        "fork": seconds(trainer.fork, worst),
    }


def peak_memory(keeps: bool) -> float:
    """In MiB, with a state of 69 MiB."""
    import optax
    from flax import nnx

    import nbtrain
    from benchmarks.workloads import loss_fn
    from nbtrain.checkpoints import kept_states

    rngs, rows = nnx.Rngs(0), {"image": np.ones((64, 1000), np.float32), "label": np.ones(64, int)}
    model = nnx.Sequential(*(nnx.Linear(1000, 1000, rngs=rngs) for _ in range(6)))
    trainer = nbtrain.Trainer(model, optax.adam(1e-4), loss_fn)
    with mock.patch.object(kept_states, "MAX_BYTES", kept_states.MAX_BYTES * keeps):
        trainer.fit(nbtrain.Arrays(rows, 32), steps=20, save_every=False, display="none")
    assert len(list(trainer._session.journal.states)) == keeps
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def options(name: str, rounds: int) -> dict[str, list[float]]:
    from benchmarks.workloads import WORKLOADS

    def contender(fitting: dict[str, Any], **building: Any) -> Any:
        trainer, data = _job(name, **building)
        fitting |= {"steps": len(data) * WORKLOADS[name].epochs // 3, "save_every": False}
        return functools.partial(seconds, lambda: trainer.fit(data, display="none", **fitting))

    contenders = {
        "plain": contender({}),
        "skip": contender({"skip": "non-finite"}),
        "layers": contender({}, watch="layers"),
    }
    interleave(contenders, 1)  # compiles
    return interleave(contenders, rounds)


def run(rounds: int) -> str:
    long = in_process("replay", "long_run")
    peak = functools.partial(in_process, "replay", "peak_memory")
    rise = [(on - off) / 69 for on, off in (side_by_side(peak, [True, False]) for _ in range(2))]
    limit = max(30, LONG_RUN_SECONDS / 8)
    kept = [
        [
            f"States after {LONG_RUN_SECONDS} s",
            f"{long['states']}, in {long['mib']:.0f} MiB, for {long['steps']:,} steps",
        ],
        ["Time spent keeping them, %", f"{long['percent']:.2f}; limit 1"],
        [
            "`explain` of the step furthest from a state, s",
            f"{long['explain']:.1f}; limit {limit:g}",
        ],
        ["`fork` at that step, s", f"{long['fork']:.1f}; limit {limit:g}"],
        ["Rise in peak memory, in states of 69 MiB", figure(rise, ceiling=1)],
    ]
    speeds = []
    for name, title in TITLES.items():
        found = in_process("replay", "options", name, min(rounds, 3))
        speeds.append(
            [title, *(figure(ratios(found["plain"], found[k])) for k in ("skip", "layers"))]
        )
    head = ["Speed, × that without", '`skip="non-finite"`', '`watch="layers"`']
    return f"{table(['What', 'Figure'], kept)}\n\n{table(head, speeds)}"
