"""The README's job for 4 rates and 8 seeds, from the call until all runs are on the disk."""

from __future__ import annotations

import functools
import itertools
import os
import resource
from collections.abc import Sequence
from typing import Any

from benchmarks.timing import (
    fewer,
    figure,
    in_kernel,
    interleave,
    ratios,
    seconds,
    side_by_side,
    table,
)

_RATES, _SEEDS = (1e-3, 3e-3, 1e-2, 3e-2), 8
_EPOCHS, _BATCH, _EVAL_BATCH = 20, 64, 256


def _model(seed: int) -> Any:
    from flax import nnx

    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))


def with_nbtrain(seeds: int = _SEEDS, *, compiles: bool = True, **options: Any) -> None:
    import optax

    import nbtrain
    from benchmarks.workloads import loss_fn
    from nbtrain.engine.execute import cache

    def make(lr: float, seed: int) -> Any:
        return nbtrain.Trainer(_model(seed), optax.adam(lr), loss_fn, seed=seed)

    if compiles:  # as the others do
        cache.clear()
    train, test = nbtrain.datasets.digits()
    data, held_out = nbtrain.Arrays(train, _BATCH, shuffle=True), nbtrain.Arrays(test, _EVAL_BATCH)
    configs, options = {"lr": _RATES, "seed": range(seeds)}, options | {"display": "widget"}
    runs = nbtrain.sweep(make, configs, data, epochs=_EPOCHS, eval_data=held_out, **options)
    assert all(run.summary["eval/accuracy"] > 0.8 for run in runs)


def with_keras(rates: Sequence[float] = _RATES) -> None:
    """One seed of each rate. Every fit builds and compiles anew, so each takes as long."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    import nbtrain
    from benchmarks.workloads import keras_mlp

    train, test = nbtrain.datasets.digits()
    held_out = {"validation_data": (test["image"], test["label"])}
    held_out["validation_batch_size"] = _EVAL_BATCH
    for lr in rates:
        model = keras_mlp(64, 64, keras)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(lr), loss, steps_per_execution=11)  # see rerun.py
        model.fit(train["image"], train["label"], _BATCH, _EPOCHS, verbose=0, **held_out)


def by_hand() -> None:
    """One program for an epoch and its evaluation. It leaves the short last batch out."""
    import jax
    import numpy as np
    import optax
    from flax import nnx

    import nbtrain
    from benchmarks.workloads import loss_fn

    train, test = jax.device_put(nbtrain.datasets.digits())
    graphdef, count = nnx.graphdef(_model(0)), len(train["label"])

    def loss(params: Any, batch: Any) -> Any:
        return loss_fn(nnx.merge(graphdef, params), batch)[0].mean()

    @jax.jit
    def epoch(state: Any, lr: float, rows: Any) -> Any:
        def step(state: Any, batch: Any) -> Any:
            updates, moments = optax.adam(lr).update(jax.grad(loss)(state[0], batch), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        state = jax.lax.scan(step, state, jax.tree.map(lambda x: x[rows], train))[0]
        return state, loss(state[0], test)

    for lr, seed in itertools.product(_RATES, range(_SEEDS)):
        params, random = nnx.state(_model(seed)), np.random.default_rng(seed)
        state = params, optax.adam(lr).init(params)
        for _ in range(_EPOCHS):
            rows = random.permutation(count)[: count - count % _BATCH].reshape(-1, _BATCH)
            state, score = epoch(state, lr, rows)
        assert float(score) < 1


def speed(rounds: int) -> dict[str, list[float]]:
    jobs = {"nbtrain": with_nbtrain, "keras": with_keras, "hand": by_hand}
    jobs["unsaved"] = functools.partial(with_nbtrain, save_every=False)
    with_nbtrain(1)  # imports
    with_keras(_RATES[:1])
    found = interleave({k: functools.partial(seconds, job) for k, job in jobs.items()}, rounds)
    return found | {"keras": [_SEEDS * x for x in found["keras"]]}


def side_by_side_speed(rounds: int) -> dict[str, list[float]]:
    """Eight members on eight devices. The first round compiles."""
    jobs = {
        name: functools.partial(seconds, functools.partial(with_nbtrain, 2, compiles=False, **own))
        for name, own in {"own": {"devices": 1}, "all": {}}.items()
    }
    return interleave(jobs, 1 + rounds)


def peak(seeds: int) -> float:
    with_nbtrain(seeds)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run(rounds: int) -> str:
    found = in_kernel("sweep", "speed", fewer(rounds))
    titles = {"nbtrain": "`sweep`", "unsaved": "With `save_every=False`, as the others"}
    rows = [
        [
            title,
            figure(found[name]),
            figure(ratios(found["keras"], found[name]), 11),
            figure(ratios(found["hand"], found[name])),
        ]
        for name, title in titles.items()
    ]
    rows.append(["A loop of Keras fits: 8 × the time of four", figure(found["keras"]), "–", "–"])
    rows.append(["A loop by hand, which records nothing", figure(found["hand"]), "–", "–"])
    few, many = side_by_side(functools.partial(in_kernel, "sweep", "peak"), [_SEEDS, 2 * _SEEDS])
    memory = f"Peak memory: {few:.0f} MiB with 32 members, and {many / few:.2f} × that with 64."
    eight = in_kernel("sweep", "side_by_side_speed", 3, devices=8)
    first, *later = ratios(eight["all"], eight["own"])
    memory += (
        f"\n\nEight members on 8 virtual devices, with `devices=1`: {figure(later, 3)} × the "
        f"default's speed, and {first:.2f} × when both have to compile."
    )
    return f"{table(['32 members', 'Seconds', 'Speed × Keras', '× by hand'], rows)}\n\n{memory}"
