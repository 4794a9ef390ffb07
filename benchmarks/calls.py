"""Each public call and command, on a small and a large job, beside the same work done by hand."""

from __future__ import annotations

import functools
import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.timing import figure, in_process, interleave, ratios, seconds, table

Job = Callable[[], object]


class Size(NamedTuple):
    layers: int
    width: int
    rows: int
    batch_size: int
    steps: int
    logged: int  # steps of five metrics, in the runs that are read


SIZES = {"small": Size(2, 48, 3000, 50, 300, 1000), "large": Size(24, 320, 20_000, 100, 12, 10**6)}


def _computing(size: Size) -> dict[str, tuple[Job, Job | None]]:
    import jax
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    import safetensors.numpy
    from flax import nnx

    import nbtrain
    from benchmarks.workloads import loss_fn

    def build(**options: Any) -> Any:
        rngs = nnx.Rngs(0)
        layers = (nnx.Linear(size.width, size.width, rngs=rngs) for _ in range(size.layers))
        model = nnx.Sequential(*(one for layer in layers for one in (nnx.tanh, layer)))
        return nbtrain.Trainer(model, optax.adam(1e-4), loss_fn, **options)

    random, numbers = np.random.default_rng(0), itertools.count()
    rows = {"image": random.random((size.rows, size.width), np.float32)}
    rows["label"] = random.integers(0, size.width, size.rows, np.int32)
    data, trainer, twin = nbtrain.Arrays(rows, size.batch_size), build(name="job"), build()
    few = nbtrain.Arrays({key: x[: size.batch_size] for key, x in rows.items()}, size.batch_size)
    run = trainer.fit(data, steps=size.steps, display="none")
    graphdef, params = nnx.split(trainer.eval_model)
    state = jax.tree.leaves(nnx.state((trainer.model, trainer.optimizer)))
    state, weights = [x.copy() for x in state], jax.tree.leaves(params)
    checkpointer, batches = ocp.StandardCheckpointer(), list(data)

    def passes(function: Callable[..., Any]) -> Job:
        compiled = jax.jit(lambda params, batch: function(nnx.merge(graphdef, params), batch))
        return lambda: np.concatenate(jax.device_get([compiled(params, one) for one in batches]))

    def outputs(model: Any, batch: Any) -> Any:
        return model(batch["image"])

    def save(name: object) -> None:
        checkpointer.save(run.path.parent.resolve() / f"orbax-{name}", state)
        checkpointer.wait_until_finished()

    def train() -> None:
        twin.fit(data, steps=size.steps, save_every=False, display="none")

    def export() -> None:
        arrays = {str(i): np.asarray(x) for i, x in enumerate(weights)}
        safetensors.numpy.save_file(arrays, "theirs.safetensors")

    def load() -> None:
        jax.block_until_ready(jax.device_put(safetensors.numpy.load_file("theirs.safetensors")))

    save("first")
    restore = functools.partial(checkpointer.restore, run.path.parent.resolve() / "orbax-first")
    losses, other = passes(lambda *both: loss_fn(*both)[0]), trainer.eval_model
    return {
        "`evaluate`; a jitted loop": (lambda: trainer.evaluate(data), losses),
        "`predict`; a jitted loop": (lambda: trainer.predict(data, outputs), passes(outputs)),
        "`examples`; a jitted loop": (lambda: trainer.examples(data), losses),
        "`explain`; a fit to that step": (lambda: trainer.explain(size.steps), train),
        "`fork`; a fit to that step": (lambda: trainer.fork(size.steps - 1), train),
        "`backfill`; a fit": (
            lambda: trainer.backfill(eval_data={f"set{next(numbers)}": few}, eval_every=size.steps),
            train,
        ),
        "`save`; Orbax": (twin.save, lambda: save(next(numbers))),
        "`restore`; Orbax": (twin.restore, lambda: restore(state)),
        "`export`; safetensors": (lambda: trainer.export("ours.safetensors"), export),
        "`load`; safetensors": (lambda: nbtrain.load(other, "ours.safetensors"), load),
        "A model and its `Trainer`": (build, None),
        "The same, with `resume=True`": (lambda: build(name="job", resume=True), None),
        "`update(optimizer=...)`": (lambda: twin.update(optimizer=optax.adam(1e-4)), None),
        "`dry_run`": (lambda: trainer.dry_run(data), None),
        "`debug`": (lambda: trainer.debug(data), None),
    }


def _reading(size: Size) -> dict[str, tuple[Job, Job | None]]:
    import numpy as np
    import pandas as pd

    import nbtrain
    from nbtrain.tracking.format import records

    for name in "a", "b":
        with nbtrain.track(name, dir="logs", config={"name": name}, display="none") as run:
            assert run._source.writer is not None
            for key in "loss", "b", "c", "d", "e":
                values = np.random.default_rng(len(key)).random(size.logged, np.float32)
                run._source.writer.add(records.SCALAR, key, range(1, size.logged + 1), values)
    run.history().to_parquet("plain.parquet")

    def command(*words: str) -> Job:
        return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

    def fresh() -> Any:
        return nbtrain.Run("logs/a")

    cli, python = functools.partial(command, "-m", "nbtrain"), command("-c", "import numpy")
    read = functools.partial(pd.read_parquet, "plain.parquet")
    return {
        "`history`; `read_parquet`": (lambda: fresh().history(), read),
        "`spikes`; `read_parquet`": (lambda: fresh().spikes(), read),
        "`diff`; `read_parquet`": (lambda: repr(nbtrain.diff("a", "b", dir="logs")), read),
        "`table(best=...)`; `read_parquet`": (
            lambda: nbtrain.runs("logs").table(("loss", "min")),
            read,
        ),
        "`report`; `read_parquet`": (lambda: fresh().report("a.html"), read),
        "`nbtrain ls`; importing numpy": (cli("ls", "--dir", "logs"), python),
        "`nbtrain show`; importing numpy": (cli("show", "logs/a"), python),
    }


def measure(size: str, rounds: int) -> dict[str, dict[str, list[float]]]:
    """Seconds for each call and its peer. The first round compiles, and does not count."""
    found = {}
    for title, pair in (_computing(SIZES[size]) | _reading(SIZES[size])).items():
        jobs = {k: job for k, job in zip(("ours", "peer"), pair, strict=True) if job is not None}
        contenders = {name: functools.partial(seconds, job) for name, job in jobs.items()}
        interleave(contenders, 1)
        found[title] = interleave(contenders, rounds)
    return found


def run(rounds: int) -> str:
    small, large = (in_process("calls", "measure", size, min(rounds, 3)) for size in SIZES)

    def cells(times: dict[str, list[float]]) -> list[str]:
        ratio = figure(ratios(times["ours"], times["peer"])) if "peer" in times else "–"
        return [f"{1000 * statistics.median(times['ours']):,.0f}", ratio]

    rows = [[title, *cells(small[title]), *cells(large[title])] for title in small]
    return table(["Call; its peer", "Small, ms", "Time × peer", "Large, ms", "Time × peer"], rows)
