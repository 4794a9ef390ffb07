"""Keras 3 models, beside Keras's own stateless loop."""

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import nbtrain
from tests import jobs

keras = pytest.importorskip("keras")
BATCHES = [jobs.rows(16, seed) for seed in range(6)]


def build(seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Dense(16, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.01)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(16, activation="tanh"),
            keras.layers.Dense(4, name="head"),
        ]
    )


def loss_fn(model, batch):
    loss, metrics = jobs.classify(model, batch)
    return loss + sum(model.losses), metrics


def make(model=None, devices=1, **options):
    model = build() if model is None else model
    return nbtrain.Trainer(model, jobs.sgd(), loss_fn, mesh=jobs.mesh(devices), **options)


def values(model):
    return [np.array(one.value) for one in model.variables]


def stateless_loop(model, batches):
    """The loop of Keras's guide for JAX. It leaves the result in the model."""
    weights = [one.value for one in model.trainable_variables]
    others, tx, losses = [one.value for one in model.non_trainable_variables], jobs.sgd(), []

    def mean_loss(weights, others, batch):
        logits, others, extra = model.stateless_call(
            weights, others, batch["x"], training=True, return_losses=True
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        return loss.mean() + sum(extra), others

    state, gradient = tx.init(weights), jax.jit(jax.value_and_grad(mean_loss, has_aux=True))
    for batch in batches:
        (loss, others), grads = gradient(weights, others, batch)
        updates, state = tx.update(grads, state)
        weights, losses = optax.apply_updates(weights, updates), [*losses, loss]
    variables = model.trainable_variables + model.non_trainable_variables
    for variable, value in zip(variables, weights + others, strict=True):
        variable.assign(value)
    return losses


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.first_case
def test_dropout_and_batch_norm_match_keras_own_loop(devices):
    model, plain = build(), build()
    trainer = make(model, devices)
    run = trainer.fit(BATCHES, epochs=1, eval_data=BATCHES[:1], save_every=False)
    np.testing.assert_allclose(jobs.losses(trainer), stateless_loop(plain, BATCHES), rtol=1e-5)
    assert trainer.model is model
    for ours, theirs in zip(values(model), values(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    at_rest = loss_fn(plain, BATCHES[0])[0].mean()
    assert run.summary["eval/loss"] == pytest.approx(float(at_rest), rel=1e-5)
    predicted = trainer.predict(BATCHES[:1], lambda model, batch: model(batch["x"]))
    np.testing.assert_allclose(predicted, model.predict(BATCHES[0]["x"], verbose=0), atol=1e-5)


@pytest.mark.slow
def test_a_model_that_is_built_again_resumes_forks_and_loads_under_the_same_names():
    whole = make(name="whole")
    whole.fit(BATCHES, max_steps=6)
    make(name="split").fit(BATCHES, max_steps=3)
    resumed = make(build(seed=1), name="split", resume=True)
    resumed.fit(BATCHES, max_steps=6)
    np.testing.assert_equal(values(resumed.model), values(whole.model))
    assert nbtrain.diff(whole.run, resumed.run).same
    recipe = whole.run.recipe
    assert (recipe["model.dropout.rate"], recipe["model.dense_1.activation"]) == (0.25, "tanh")

    why = whole.explain(4)
    names = "batch_normalization.beta batch_normalization.gamma dense.kernel dense_1.bias"
    assert why.exact and list(why.layers.index[:4]) == names.split()
    fork = whole.fork(3)
    np.testing.assert_equal(values(fork.model), values(why.model))
    fork.fit(max_steps=6, data=BATCHES)
    assert fork.model is not whole.model
    np.testing.assert_equal(values(fork.model), values(whole.model))

    stored = safetensors.numpy.load_file(whole.export("weights.safetensors"))
    assert len(stored) == len(whole.model.weights) and "head.kernel" in stored
    nbtrain.load(other := build(seed=2), "weights.safetensors")
    np.testing.assert_equal(other.get_weights(), whole.model.get_weights())


def test_names_of_the_users_own_stay():
    keras.backend.clear_session(free_memory=False)
    layers = [keras.layers.Dense(4, name=f"dense_{i}") for i in (1, 2)]
    path = make(keras.Sequential([keras.Input((8,)), *layers])).export("w.safetensors")
    assert safetensors.numpy.load_file(path)["dense_1.kernel"].shape == (8, 4)


@pytest.mark.slow
def test_keras_own_flags_and_edits_count():
    model = build()
    model.layers[0].trainable = model.layers[1].trainable = False
    before, trainer = model.get_weights(), make(model)
    trainer.fit(BATCHES, steps=2)
    np.testing.assert_equal(model.get_weights()[:5], before[:5])
    model.trainable = True
    with pytest.raises(ValueError, match=r"trainer.update\(optimizer=trainer.optimizer\)"):
        trainer.fit(BATCHES, steps=2)
    trainer.update(optimizer=trainer.optimizer)
    model.get_layer("head").set_weights([np.zeros((16, 4)), np.zeros(4)])
    trainer.fit(BATCHES, steps=2)
    penalty = 0.01 * np.square(before[0]).sum()
    assert jobs.losses(trainer)[2] == pytest.approx(np.log(4) + penalty, rel=1e-5)
    assert (model.get_weights()[0] != before[0]).all()
    assert trainer.explain(2).exact


def test_what_cannot_train_is_refused():
    with pytest.raises(ValueError, match="no weights yet"):
        make(keras.Sequential([keras.layers.Dense(4)]))
    with pytest.raises(TypeError, match="Optax"):
        nbtrain.Trainer(build(), keras.optimizers.Adam(), loss_fn)
    with pytest.raises(TypeError, match="stateless_call"):
        nbtrain.Trainer.from_step(build(), loss_fn)
