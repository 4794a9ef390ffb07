"""Inputs that would give a wrong number without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nbtrain
from tests import jobs
from tests.jobs import counter_trainer, echo, numbered


@pytest.mark.parametrize("rows", [8, 2**23 + 8])
def test_ids_in_a_mapped_file_are_not_wrapped(rows):
    np.save("ids.npy", 2**32 + np.arange(rows))
    trainer = counter_trainer()
    with pytest.raises(ValueError, match="does not fit int32"):
        trainer.fit(nbtrain.Arrays(np.load("ids.npy", mmap_mode="r"), 4), steps=1)
    assert trainer.step == 0


def test_ids_in_a_model_or_in_its_weights_are_not_wrapped():
    model, ids = jobs.Counter(), np.array([2**32 + 1])
    model.ids = nnx.Variable(ids)
    with pytest.raises(ValueError, match="ids holds 4294967297"):
        nbtrain.Trainer(model, optax.sgd(1.0), echo)
    model.ids = nnx.Variable(jnp.zeros(1, jnp.int32))
    safetensors.numpy.save_file({"ids": ids, "w": np.zeros((), "f")}, "ids.safetensors")
    with pytest.raises(ValueError, match="ids holds 4294967297"):
        nbtrain.load(model, "ids.safetensors")


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(0.1), optax.adam(optax.linear_schedule(0, 0.3, 3))]
)
def test_complex_weights_are_conjugated_once(optimizer):
    def make(optimizer):
        model = jobs.Counter()
        model.w = nnx.Param(jnp.zeros((), jnp.complex64))
        return nbtrain.Trainer(model, optimizer, lambda m, x: abs(m.w[...] * x - (1 + 2j)) ** 2)

    data = [np.ones(2, np.float32)]
    assert make(optimizer).fit(data, steps=9, save_every=False).summary["loss"] < 0.5
    with pytest.raises(ValueError, match="Remove part 1"):
        make(optax.chain(optax.stateless(lambda g, _: jax.tree.map(jnp.conj, g)), optimizer))


def flops(apply, devices=1):
    def loss_fn(model, x):
        return apply(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w), model.kernel[...], x).sum(1)

    model, mesh = nnx.Linear(16, 16, rngs=nnx.Rngs(0)), jobs.mesh(devices)
    trainer = nbtrain.Trainer(model, optax.sgd(0.1), loss_fn, mesh=mesh)
    return trainer.dry_run([np.ones((32, 16), np.float32)]).flops_per_step


@pytest.mark.parametrize(
    ("devices", "apply"),
    [
        (1, lambda f, w, x: f(w, x)),
        (4, lambda f, w, x: jax.shard_map(f, in_specs=(P(), P("data")), out_specs=P("data"))(w, x)),
        (1, lambda f, w, x: jax.lax.cond(x[0, 0] > 0, lambda: f(w, x), lambda: -f(w, x))),
        (1, lambda f, w, x: jax.checkpoint(f)(w, x)),
        (1, lambda f, w, x: jax.checkpoint(jax.jit(f))(w, x)),
    ],
    ids=["plain", "shard_map", "cond", "remat", "remat of jit"],
)
def test_flops_are_those_of_the_model(devices, apply):
    """Two products forward, two for the weights' gradient, and one for the hidden layer's."""
    assert flops(apply, devices) == 5 * 2 * 32 * 16 * 16


def own_update(name):
    def step_fn(model, x):
        return {name: jnp.log(1 - x)}

    return nbtrain.Trainer.from_step(jobs.Counter(), step_fn)


@pytest.mark.parametrize("name", ["loss/d", "loss_g", "d/loss", "G_Loss", "lossD", "losses/kl"])
def test_from_step_watches_any_metric_that_is_called_a_loss(name):
    with pytest.warns(UserWarning, match=f"diverged at step 2: {name} is -inf"):
        assert own_update(name).fit(numbered(4), steps=4).status == "diverged"


def test_from_step_says_when_it_watches_nothing(capsys):
    assert own_update("glossary").fit(numbered(4), steps=4, save_every=False).status == "finished"
    assert "none is watched for NaN" in capsys.readouterr().out


def test_beside_a_loss_function_other_metrics_may_still_be_nan():
    trainer = counter_trainer(loss_fn=lambda m, x: (echo(m, x), {"loss/rare": x * jnp.nan}))
    assert trainer.fit(numbered(4), steps=4, save_every=False).status == "finished"


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict", "dry_run", "Trainer"])
def test_running_out_of_memory_as_a_value_error_names_the_ways_out(call, monkeypatch, compilations):
    def full(*arguments, **options):
        raise ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer: 8.00G is too much.")

    trainer, data = counter_trainer(), numbered(2)
    calls = {
        "fit": lambda: trainer.fit(data, steps=1, save_every=False),
        "evaluate": lambda: trainer.evaluate(data),
        "predict": lambda: trainer.predict(data, echo),
        "dry_run": lambda: trainer.dry_run(data),
        "Trainer": counter_trainer,
    }
    monkeypatch.setattr(jax, "device_put", full)
    monkeypatch.setattr(jax.stages.Lowered, "compile", full)
    with pytest.raises(MemoryError, match="accumulate=4.*fsdp=True"):
        calls[call]()


def test_a_loaders_quota_is_not_the_devices_memory():
    def data():
        raise ValueError("RESOURCE_EXHAUSTED: Quota exceeded for reads")

    with pytest.raises(ValueError, match="Quota"):
        counter_trainer().fit(data, steps=1, save_every=False)


@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.heavy)]
)
@pytest.mark.parametrize("given", [True, False])
@pytest.mark.first_case
def test_everything_works_under_the_users_own_mesh(axis_type, given):
    def job(name, mesh):
        def make():
            options = {"name": name, "resume": True, "watch": "weights", "fsdp": not given}
            return jobs.net_trainer(noisy=given, mesh=mesh, **options)

        every = nbtrain.Every(2, lambda trainer: {"bias": trainer.model.head.bias[...]})
        make().fit(data, steps=3, eval_data=data, callbacks=[every])
        run = (trainer := make()).fit(data, steps=3, eval_data=data)
        if name == "under":
            trainer.debug(data), trainer.dry_run(data)
        for source in (run, trainer.export(f"{name}.safetensors")):
            nbtrain.load(trainer.model, source)
        logits = trainer.predict(data, lambda model, batch: model(batch["x"]))
        if given:
            called = trainer.eval_model(jobs.rows(64)["x"])
            np.testing.assert_allclose(called, logits, atol=1e-5)
        return logits, run.history().to_numpy(), run.tensor("bias")

    jobs.mesh(8)
    data = nbtrain.Arrays(jobs.rows(64), 32, shuffle=True)
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    other = mesh if given else jobs.mesh(8)
    expected = job("plain", other)
    with jax.set_mesh(mesh):
        np.testing.assert_equal(job("under", None if given else other), expected)


def test_a_sharded_model_stays_on_its_mesh():
    jobs.mesh(8)
    mesh = jobs.mesh(2, 2, names=("data", "model"))
    for given in (mesh, None):
        model = jobs.Net()
        sharding = NamedSharding(mesh, P(None, "model"))
        model.body.kernel = nnx.Param(jax.device_put(model.body.kernel[...], sharding))
        nbtrain.Trainer(model, jobs.sgd(), jobs.classify, mesh=given)
        assert model.body.kernel[...].sharding == sharding
