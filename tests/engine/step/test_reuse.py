"""A step that reuses an earlier trace must be the one that a trace of its own would give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.engine.step import reuse
from nbtrain.engine.step.steps import TrainStep
from tests import jobs

X = np.linspace(0.5, 2, 8, dtype=np.float32).reshape(4, 2)


def straight_through(slope):
    floor = jax.custom_jvp(jnp.floor)
    floor.defjvps(lambda tangent, answer, x: slope * tangent)
    return floor


def root(slope):
    """Only the derivative uses `tangent_solve`."""

    def solve(f, guess):
        return -f(0.0)

    return jax.vmap(
        lambda y: jax.lax.custom_root(lambda x: x - y, y, solve, lambda g, b: slope * b)
    )


def backward(slope):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
    return identity


def primitive(slope, own=jax.extend.core.Primitive("own")):  # noqa: B008
    own.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(own, lambda context, x: [x])
    jax.interpreters.ad.defjvp(own, lambda tangent, x: slope * tangent)
    return own.bind


def own_schedule(rate):
    return optax.sgd(lambda count: rate / (1 + count))


def trained(layer=jax.nn.relu, optimizer=None, name="loss", weights=1.0, **options):
    def loss_fn(params, x):
        loss = weights * (layer(x @ params["w"]) - 5) ** 2
        return loss, {f"other_{name}": loss}

    optimizer, model = optimizer or optax.adam(0.1), {"w": jnp.ones(2), "b": jnp.ones(2)}
    trainer = nbtrain.Trainer(model, optimizer, loss_fn, mesh=jobs.mesh(1), **options)
    run = trainer.fit(nbtrain.Arrays(X, 4), steps=3, save_every=False)
    return trainer.model["w"].tolist(), run.history().to_dict(), run.recipe


def clipped(limit):
    return optax.chain(optax.clip(limit), optax.sgd(0.01))


PAIRS = {
    "rate": ({"optimizer": optax.adam(0.1)}, {"optimizer": optax.adam(0.2)}),
    "equal numbers": ({"optimizer": optax.sgd(0.1, 0.1)}, {"optimizer": optax.sgd(0.01, 0.9)}),
    "optimizer": ({"optimizer": clipped(1.0)}, {"optimizer": optax.sgd(0.01)}),
    "own schedule": ({"optimizer": own_schedule(0.01)}, {"optimizer": own_schedule(0.02)}),
    "branch": tuple({"optimizer": optax.apply_if_finite(clipped(x), 1)} for x in (1.0, 2.0)),
    "number": ({"weights": 1.0}, {"weights": 2.0}),
    "array": ({"weights": np.ones(4)}, {"weights": np.arange(4.0)}),
    "metric": ({"name": "a"}, {"name": "b"}),
    "watch": ({}, {"watch": "grad_norm"}),
    "ema": ({"ema": 0.1}, {"ema": 0.2}),
    "trainable": ({"trainable": lambda k: k == "w"}, {"trainable": lambda k: k == "b"}),
    "stop_gradient": ({"layer": lambda x: x}, {"layer": jax.lax.stop_gradient}),
}
for rule in straight_through, root, backward, primitive:
    PAIRS[rule.__name__] = tuple(functools.partial(rule, slope) for slope in (1.0, -1.0))


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_an_earlier_step_changes_no_later_one(pair):
    def after(*jobs):
        reuse.clear()
        return [trained(job()) if callable(job) else trained(**job) for job in jobs]

    first, second = after(*pair)
    assert [second] == after(pair[1]) and first != second


def test_only_the_function_and_the_update_are_traced_again(monkeypatch):
    trained(optimizer=optax.adam(0.1))
    monkeypatch.setattr(TrainStep, "__call__", None)
    assert trained(optimizer=optax.adam(0.2))[2]["optimizer.learning_rate"] == 0.2
