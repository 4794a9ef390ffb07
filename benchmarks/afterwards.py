"""What a backfill takes beside the training, and what it costs to watch each row."""

from __future__ import annotations

import functools
import resource
from typing import Any

from benchmarks.timing import figure, in_process, interleave, ratios, seconds, table

_EPOCHS, _ROWS = 32, (1_000_000, 10_000_000)
_WISHES = {
    "evaluations": ("`eval_data=...`", 1.2),
    "grad_norm": ('`watch="grad_norm"`', 2.2),
    "layers": ('`watch="layers"`', 2.2),
    "examples": ('`watch="examples"`', 2.2),
}


def fashion_mlp(rounds: int) -> dict[str, list[float]]:
    import optax

    import nbtrain
    from benchmarks.workloads import WORKLOADS, loss_fn

    work = WORKLOADS["wide"]
    rows = work.data()[0]
    data = nbtrain.Arrays(rows, work.batch_size, shuffle=True)
    held_out = nbtrain.Arrays({key: x[:2000] for key, x in rows.items()}, 1000)

    plain: dict[str, list[float]] = {f"without {wish}": [] for wish in _WISHES}

    def timed(wish: str, *, afterwards: bool) -> float:
        building: Any = {"watch": wish} if wish != "evaluations" else {}
        fitting: Any = {"eval_data": held_out} if wish == "evaluations" else {}
        own = {} if afterwards else building
        trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn, **own)
        fit = functools.partial(trainer.fit, data, epochs=_EPOCHS, display="none")
        if not afterwards:
            return seconds(functools.partial(fit, **fitting))
        plain[f"without {wish}"].append(seconds(fit))
        return seconds(functools.partial(trainer.backfill, **building, **fitting))

    contenders = {}
    for wish in _WISHES:
        contenders[wish] = functools.partial(timed, wish, afterwards=True)
        contenders[f"with {wish}"] = functools.partial(timed, wish, afterwards=False)
    interleave(contenders, 1)  # compiles
    return interleave(contenders, rounds) | {name: times[1:] for name, times in plain.items()}


def watching(rounds: int) -> list[float]:
    """The speed of short fits with `watch="examples"`, over that of those without."""
    import optax

    import nbtrain
    from benchmarks.workloads import WORKLOADS, loss_fn

    work = WORKLOADS["wide"]
    data = nbtrain.Arrays(work.data()[0], work.batch_size, shuffle=True)

    def timed(watch: Any) -> float:
        trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn, watch=watch)
        return seconds(lambda: trainer.fit(data, epochs=work.epochs, display="none"))

    contenders = {"with": lambda: timed("examples"), "without": lambda: timed(())}
    interleave(contenders, 1)
    found = interleave(contenders, 4 * rounds)
    return ratios(found["without"], found["with"])


def many_rows(count: int, watch: list[str]) -> tuple[float, float]:
    """The seconds of three passes of a linear model and of `run.examples()`, and the peak MiB."""
    import jax.numpy as jnp
    import numpy as np
    import optax
    import pandas as pd  # noqa: F401 (its import is not to be timed)

    import nbtrain

    def job(rows: int) -> None:
        x = np.random.default_rng(0).random((rows, 4), np.float32)
        trainer = nbtrain.Trainer(jnp.zeros(4), optax.sgd(0.01), loss_fn, watch=watch)
        run = trainer.fit(nbtrain.Arrays(x, 1000, shuffle=True), epochs=3, display="none")
        assert not watch or len(run.examples()) == rows

    def loss_fn(w: Any, x: Any) -> Any:
        return (x @ w - 1) ** 2

    job(1000)
    return seconds(job, count), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run(rounds: int) -> str:
    found = in_process("afterwards", "fashion_mlp", rounds)
    rows = [
        [
            title,
            figure(ratios(found[wish], found[f"without {wish}"]), ceiling=limit),
            figure(ratios(found[wish], found[f"with {wish}"])),
        ]
        for wish, (title, limit) in _WISHES.items()
    ]
    speeds = figure(in_process("afterwards", "watching", rounds), floor=0.95)
    text = table(["Fashion-MNIST MLP: a backfill of", "Time × its fit", "× a fit with it"], rows)
    text += f'\n\nA fit with `watch="examples"` has {speeds} × the speed of one without.'
    sizes = []
    for count in _ROWS:
        on, off = (in_process("afterwards", "many_rows", count, x) for x in (["examples"], []))
        more = (on[1] - off[1]) * 2**20 / count
        sizes.append([f"{count:,}", f"{on[0]:.1f}", f"{off[0]:.1f}", f"{more:.0f}"])
    head = ["Rows", 's with `watch="examples"`', "s without", "More peak memory, bytes per row"]
    return f"{text}\n\n{table(head, sizes)}"
