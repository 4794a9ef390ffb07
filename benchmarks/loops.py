"""nbtrain and its peers. Each is a function that trains some epochs, and waits for them."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import nbtrain
from benchmarks.workloads import Rows, Workload, grain_loader, keras_mlp, loss_fn, many_digits, mlp

Loop = Callable[[int], object]
EVAL_BATCH = 256
_STACKED = 200


def import_everything(keras_too: bool) -> None:
    """A tiny job of another shape, so that no import or start-up counts as compiling."""
    work = Workload(lambda: mlp(3, 2), functools.partial(keras_mlp, 3, 2), many_digits, 8, 1)
    rows = {"image": np.zeros((8, 3), np.float32), "label": np.zeros(8, np.int32)}
    with_nbtrain(work, rows, None, "widget")(1)
    if keras_too:
        with_keras(work, rows, None, 1)(1)


def with_nbtrain(
    work: Workload, train: Rows, test: Rows | None, display: str, **options: Any
) -> Loop:
    """Records every step's and replica's loss and accuracy. No peer saves, so nor does it."""
    trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn)
    data: Any = functools.partial(work.batches, train)
    if work.from_grain:
        data = grain_loader(train, work.batch_size)
    elif not work.from_generator:
        data = nbtrain.Arrays(train, work.batch_size, shuffle=True)
    options = {
        "save_every": False,
        "eval_data": test and nbtrain.Arrays(test, EVAL_BATCH),
    } | options
    return lambda epochs: trainer.fit(
        data, epochs=trainer.epoch + epochs, display=display, **options
    )


def bare(work: Workload, train: Rows, test: Rows | None, style: str) -> Loop:
    """No metrics, and nothing read back. `style` is how the steps get their rows:

    "gather ahead" and "gather inside" run one loop per epoch over data on the device, "stacked" one
    loop per 200 batches from the host (16 large ones), and "steps" dispatches them one by one.
    """
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    whole, by_rows, stacked = (
        NamedSharding(mesh, PartitionSpec(*s)) for s in ((), ("data",), (None, "data"))
    )
    graphdef, params = nnx.split(work.model())
    optimizer, random = optax.adam(1e-3), np.random.default_rng(0)
    leaves, treedef = jax.tree.flatten((params, optimizer.init(params)))
    state = jax.device_put(leaves, whole)
    pool, held_out = (None, None) if work.from_generator else jax.device_put((train, test), whole)
    size, count = work.batch_size, len(train["label"])
    full = count // size * size

    def step(state: Any, batch: Any) -> Any:
        params, moments = treedef.unflatten(state)
        grads = jax.grad(lambda p: loss_fn(nnx.merge(graphdef, p), batch)[0].mean())(params)
        updates, moments = optimizer.update(grads, moments, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), moments))

    def take(pool: Any, rows: Any) -> Any:
        return {key: x.at[rows].get(mode="promise_in_bounds") for key, x in pool.items()}

    def scan(state: Any, batches: Any) -> Any:
        return jax.lax.scan(lambda state, batch: (step(state, batch), None), state, batches)[0]

    def epoch(state: Any, pool: Any, rows: Any, rest: Any) -> Any:
        if style == "gather ahead":
            state = scan(state, take(pool, rows))
        else:
            state = jax.lax.scan(lambda s, r: (step(s, take(pool, r)), None), state, rows)[0]
        return step(state, take(pool, rest)) if full < count else state

    @jax.jit
    def evaluate(state: Any, rows: Any) -> Any:
        loss, metrics = loss_fn(nnx.merge(graphdef, treedef.unflatten(state)[0]), rows)
        return loss.mean(), metrics["accuracy"].mean()

    def compiled(function: Any, *shardings: Any) -> Any:
        return jax.jit(function, in_shardings=(whole, *shardings), donate_argnums=0)

    one_epoch, one_stack = compiled(epoch, whole, stacked, whole), compiled(scan, stacked)
    one_step = compiled(step, by_rows)
    one_gathered = compiled(lambda state, pool, rows: step(state, take(pool, rows)), whole, by_rows)

    def calls() -> Any:
        if work.from_generator:
            batches = work.batches(train)
            if style == "steps":
                yield from ((one_step, batch) for batch in batches)
            while group := list(itertools.islice(batches, 16 if work.from_grain else _STACKED)):
                yield (
                    one_stack,
                    {key: np.stack([batch[key] for batch in group]) for key in group[0]},
                )
            return
        order = random.permutation(count).astype(np.int32)
        if style == "steps":
            yield from ((one_gathered, pool, order[i : i + size]) for i in range(0, count, size))
        else:
            yield one_epoch, pool, order[:full].reshape(-1, size), order[full:]

    def run(epochs: int) -> object:
        nonlocal state
        results: collections.deque[Any] = collections.deque()
        for _ in range(epochs):
            for function, *arguments in calls():
                if mesh.size > 1:  # a longer queue deadlocks virtual devices
                    jax.block_until_ready(state)
                state = function(state, *arguments)
            if held_out is not None:
                results.append(evaluate(state, held_out))
        return jax.block_until_ready((state, list(results)))

    return run


def tutorial(work: Workload, train: Rows, test: Rows | None) -> Loop:
    """As in Flax's MNIST tutorial: `nnx.jit` around one step, with `nnx.MultiMetric`."""
    model, random = work.model(), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    metrics = nnx.MultiMetric(
        loss=nnx.metrics.Average("loss"), accuracy=nnx.metrics.Average("accuracy")
    )

    def measure(model: Any, batch: Any) -> Any:
        loss, more = loss_fn(model, batch)
        return loss.mean(), more["accuracy"].mean()

    @nnx.jit
    def train_step(model: Any, optimizer: Any, metrics: Any, batch: Any) -> None:
        (loss, accuracy), grads = nnx.value_and_grad(measure, has_aux=True)(model, batch)
        metrics.update(loss=loss, accuracy=accuracy)
        optimizer.update(model, grads)

    eval_step = nnx.jit(measure)

    def run(epochs: int) -> object:
        for _ in range(epochs):
            order, size = random.permutation(len(train["label"])), work.batch_size
            for start in range(0, len(order), size):
                batch = {key: x[order[start : start + size]] for key, x in train.items()}
                train_step(model, optimizer, metrics, batch)
            if test is not None:
                eval_step(model, test)
        return jax.block_until_ready(metrics.compute())

    return run


def with_keras(work: Workload, train: Rows, test: Rows | None, steps_per_execution: int) -> Loop:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    if jax.device_count() > 1:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    assert work.keras_model is not None
    model = work.keras_model(keras)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss, steps_per_execution=steps_per_execution)

    def run(epochs: int) -> object:
        if work.from_generator:
            pairs = ((b["image"], b["label"]) for _ in range(epochs) for b in work.batches(train))
            steps = epochs * len(train["label"]) // work.batch_size
            return model.fit(pairs, steps_per_epoch=steps, shuffle=False, verbose=0)
        validation = test and (test["image"], test["label"])
        return model.fit(
            train["image"],
            train["label"],
            work.batch_size,
            epochs,
            verbose=0,
            validation_data=validation,
            validation_batch_size=EVAL_BATCH,
        )

    return run


def with_torch(work: Workload, train: Rows) -> Loop:
    """Eager, with fused Adam, and pictures with their channels last."""
    import torch

    assert work.torch_model is not None
    model: Any = work.torch_model(torch.nn)
    x, y = torch.tensor(train["image"]), torch.tensor(train["label"]).long()
    if x.ndim == 4:
        model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def run(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(work.batch_size):
                batch = x[rows].permute(0, 3, 1, 2) if x.ndim == 4 else x[rows]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch), y[rows]).backward()
                optimizer.step()

    return run


def pinn(steps: int) -> tuple[Loop, Loop]:
    """A physics-informed network in nbtrain and as a bare `scan`. An epoch is so many steps."""
    rngs, optimizer = nnx.Rngs(0), optax.adam(1e-3)
    linear = (nnx.Linear(*sizes, rngs=rngs) for sizes in ((1, 32), (32, 32), (32, 1)))
    model = nnx.Sequential(next(linear), jax.nn.tanh, next(linear), jax.nn.tanh, next(linear))

    def residuals(model: Any, key: Any) -> Any:
        x = jax.random.uniform(key, (128,), maxval=np.pi)
        curvature = jax.vmap(jax.grad(jax.grad(lambda x: model(x[None])[0])))(x)
        return (curvature + jax.numpy.sin(x)) ** 2 + (model(np.array([[0], [np.pi]])) ** 2).sum()

    graphdef, params = nnx.split(nnx.clone(model))
    trainer = nbtrain.Trainer(model, optimizer, residuals)

    def step(state: Any, key: Any) -> Any:
        grads = jax.grad(lambda p: residuals(nnx.merge(graphdef, p), key).mean())(state[0])
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    epoch = jax.jit(lambda state, key: jax.lax.scan(step, state, jax.random.split(key, steps))[0])

    def by_hand(epochs: int) -> object:
        keys = map(jax.random.key, range(epochs))
        return jax.block_until_ready(
            functools.reduce(epoch, keys, (params, optimizer.init(params)))
        )

    return lambda n: trainer.fit(steps=n * steps, save_every=False, display="widget"), by_hand
