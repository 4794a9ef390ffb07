"""The wait for a cell that is run again, in a kernel with the widget on."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from typing import Any

from benchmarks.timing import figure, in_kernel, interleave, ratios, seconds, table

_EPOCHS, _BATCH, _EVAL_BATCH = 20, 64, 256


def _jobs() -> dict[str, tuple[Any, Any]]:
    """Each is a function that builds the model, and one that fits it, always with another rate."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    import optax

    import nbtrain
    from benchmarks.workloads import keras_mlp, loss_fn, mlp

    train, test = nbtrain.datasets.digits()
    for name in "Trainer", "Arrays":
        getattr(nbtrain, name)
    rates = (3e-3 * 1.01**i for i in itertools.count())

    def ours(model: Any, **options: Any) -> None:
        data, held_out = (
            nbtrain.Arrays(train, _BATCH, shuffle=True),
            nbtrain.Arrays(test, _EVAL_BATCH),
        )
        trainer = nbtrain.Trainer(model, optax.adam(next(rates)), loss_fn, name="digits")
        trainer.fit(data, epochs=_EPOCHS, eval_data=held_out, display="widget", **options)

    def theirs(steps_per_execution: int, model: Any) -> None:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        adam = keras.optimizers.Adam(next(rates))
        model.compile(adam, loss, steps_per_execution=steps_per_execution)
        held_out = {"validation_data": (test["image"], test["label"])}
        held_out["validation_batch_size"] = _EVAL_BATCH
        model.fit(train["image"], train["label"], _BATCH, _EPOCHS, verbose=0, **held_out)

    in_flax, in_keras = functools.partial(mlp, 64, 64), functools.partial(keras_mlp, 64, 64, keras)
    fits = {"nbtrain": ours, "unsaved": functools.partial(ours, save_every=False)}
    peers = {f"keras {size}": (in_keras, functools.partial(theirs, size)) for size in (11, 22)}
    return {name: (in_flax, fit) for name, fit in fits.items()} | peers


def _time(build: Any, fit: Any) -> tuple[float, float]:
    """Seconds for the whole job, and for all but building the model."""
    models = list[Any]()
    building = seconds(lambda: models.append(build()))
    return building + (fitting := seconds(fit, *models)), fitting


def first_fit(peer: str, cache: str) -> tuple[float, float]:
    """The README's job in a new process, once its imports are done."""
    os.environ |= {"NBTRAIN_CACHE": "1" if cache else "0", "XDG_CACHE_HOME": cache}
    return _time(*_jobs()[peer])


def readme_job(rounds: int) -> dict[str, list[float]]:
    contenders = {name: lambda job=job: _time(*job)[0] for name, job in _jobs().items()}
    interleave(contenders, 1)  # the cell's first run
    return interleave(contenders, rounds)


def further_fit(name: str, rounds: int) -> dict[str, list[float]]:
    """Seconds for a further fit of one step, and for JAX to trace a bare step."""
    import jax
    import optax
    from flax import nnx

    import nbtrain
    from benchmarks.workloads import WORKLOADS, loss_fn

    work = WORKLOADS[name]
    rows = work.data()[0]
    data, batch = nbtrain.Arrays(rows, work.batch_size), next(work.batches(rows))
    trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn)
    graphdef, params = nnx.split(work.model())
    adam = optax.adam(1e-3)
    moments = adam.init(params)

    def fit(**options: Any) -> None:
        trainer.fit(data, steps=1, **{"display": "none", "save_every": False} | options)

    def step(params: Any, moments: Any, batch: Any) -> Any:
        grads = jax.grad(lambda p: loss_fn(nnx.merge(graphdef, p), batch)[0].mean())(params)
        updates, moments = adam.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    def trace() -> None:
        jax.make_jaxpr(lambda *inputs: step(*inputs))(params, moments, batch)

    jobs = {
        "plain": fit,
        "widget": functools.partial(fit, display="widget"),
        "saved": functools.partial(fit, save_every=None),
        "trace": trace,
    }
    contenders = {name: functools.partial(seconds, job) for name, job in jobs.items()}
    interleave(contenders, 1)
    return interleave(contenders, rounds)


def run(rounds: int) -> str:
    found = in_kernel("rerun", "readme_job", 2 * rounds)
    best = min((name for name in found if name.startswith("keras")), key=lambda k: sum(found[k]))
    titles = {"nbtrain": "As in the README", "unsaved": "With `save_every=False`, as Keras"}
    rows = [
        [
            title,
            figure(found[name]),
            figure(found[best]),
            figure(ratios(found[best], found[name]), 12),
        ]
        for name, title in titles.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        cases = {"warm": ("nbtrain", folder), "cold": ("nbtrain", ""), "keras": (best, "")}
        new = {k: functools.partial(in_kernel, "rerun", "first_fit", *x) for k, x in cases.items()}
        new["warm"]()
        first: dict[str, Any] = interleave(new, 3)
    for name, part, title in (
        ("warm", 1, "Its first fit in a new process"),
        ("warm", 0, "… with building the model"),
        ("cold", 1, "The first fit, with an empty cache"),
    ):
        own, theirs = ([pair[part] for pair in first[peer]] for peer in (name, "keras"))
        gain = figure(ratios(theirs, own), 2 if (name, part) == ("warm", 1) else None)
        rows.append([title, figure(own), figure(theirs), gain])
    keras = f"Keras (`steps_per_execution={best.split()[1]}`), s"
    tables = [table(["The README's job, run again", "nbtrain, s", keras, "nbtrain ×"], rows)]
    rows = []
    for name, title in (("digits", "The MLP"), ("transformer", "The transformer")):
        found = in_kernel("rerun", "further_fit", name, rounds)
        times = [figure([1000 * x for x in found[k]]) for k in ("plain", "widget", "saved")]
        rows.append([title, *times, figure(ratios(found["plain"], found["trace"]))])
    head = ["A further `fit` of one step", "ms", "With the dashboard", "With its checkpoint"]
    return "\n\n".join([*tables, table([*head, "× a bare trace"], rows)])
