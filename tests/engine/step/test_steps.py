"""A step by itself: a pure function of arrays."""

import jax
import numpy as np
import optax
import pytest

from nbtrain.engine.step.calling import StepInput, UserFunction
from nbtrain.engine.step.metrics import Rows, Tensor
from nbtrain.engine.step.steps import TrainStep
from tests import jobs
from tests.fit.test_state import live_state
from tests.support import slow

BATCH = jobs.rows(6)


def run(step, live, leaves, key):
    given = StepInput(BATCH, key, np.int32(0), np.int32(0))
    return step(live.value.graph, Rows(6, 6, live.mesh), leaves, given)


@pytest.mark.parametrize("microbatches", [*slow(1), 4])
def test_a_probe_sees_the_examples_the_gradients_and_the_updates(microbatches):
    def probe(seen):
        bias = seen.graph.names.index("model.head.bias")
        return {
            "gradient": Tensor(seen.grads[seen.graph.trainable.index(bias)]),
            "update": Tensor(seen.after[bias] - seen.before[bias]),
        }

    def example_probe(step, graph, rows, leaves, given):
        return {"examples": Tensor(step.call(graph, leaves, given)[0][0], "each")}

    live, logits = live_state(jobs.Net(), optax.sgd(0.5)), jobs.Net()(BATCH["x"])
    step = TrainStep(
        UserFunction(jobs.classify, "loss_fn"),
        microbatches,
        extra_probes=(probe,),
        example_probe=example_probe,
    )
    _, measures = run(step, live, live.value.leaves, live.value.key)
    gradient = (jax.nn.softmax(logits) - np.eye(4)[BATCH["y"]]).mean(0)
    assert list(measures) == ["loss", "accuracy", "examples", "gradient", "update"]
    np.testing.assert_allclose(measures["examples"].x, jobs.classify(jobs.Net(), BATCH)[0], 1e-5)
    np.testing.assert_allclose(measures["gradient"].x, gradient, 1e-4)
    np.testing.assert_allclose(measures["update"].x, -0.5 * gradient, 1e-4)


def test_one_trace_serves_several_models_and_seeds_under_vmap():
    def loss_fn(model, batch, key):
        return jobs.classify(model, batch)[0] * jax.random.uniform(key)

    step = TrainStep(UserFunction(loss_fn, "loss_fn"))
    lives = [live_state(jobs.Net(seed=seed), optax.adam(0.1), seed=seed) for seed in range(2)]
    inputs = [(live.value.leaves, live.value.key) for live in lives]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *inputs)
    together = jax.jit(jax.vmap(lambda *one: run(step, lives[0], *one)[0]))(*stacked)
    for member, one in enumerate(inputs):
        alone = jax.jit(lambda *one: run(step, lives[0], *one)[0])(*one)
        for i, leaf in alone.items():
            np.testing.assert_allclose(together[i][member], leaf, rtol=1e-4, atol=1e-6)
