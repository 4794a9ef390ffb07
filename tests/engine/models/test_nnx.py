import sys

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from tests import jobs
from tests.jobs import Log, counter_trainer, echo, numbered, updates

DATA = nbtrain.Arrays(jobs.rows(96), 32)


def test_trainable_freezes_the_rest():
    trainer = jobs.net_trainer(trainable=nnx.PathContains("head"), optimizer=optax.adamw(0.1))
    trainer.fit(DATA, epochs=2, save_every=False)
    jobs.assert_same_bits(trainer.model.body, jobs.Net().body)
    assert trainer.model.head.bias[...].any()
    assert not any("body" in name for name in jobs.arrays_of(trainer.optimizer))


def test_an_nnx_optimizer_is_the_users_own():
    model = jobs.Net()
    optimizer = nnx.Optimizer(model, jobs.sgd(), wrt=nnx.Param)
    nbtrain.Trainer(model, optimizer, jobs.classify).fit(DATA, epochs=1, save_every=False)
    reference = jobs.Net()
    jobs.plain_loop(reference, jobs.sgd(), jobs.classify, DATA)
    assert optimizer.step[...] == 3
    jobs.assert_close(model, reference)


@pytest.mark.slow
def test_watch_records_the_gradient_norm_and_histograms():
    trainer = jobs.net_trainer(8, watch=("grad_norm", "weights"))
    run = trainer.fit(DATA, epochs=2, save_every=False)
    grads = nnx.grad(lambda model: jobs.classify(model, next(iter(DATA)))[0].mean())(jobs.Net())
    assert run.history()["grad_norm"][1] == pytest.approx(float(optax.tree.norm(grads)), rel=1e-5)
    counts, edges = np.histogram(np.asarray(trainer.model.body.kernel[...]), 32)
    np.testing.assert_allclose(
        run.tensor("weights/body.kernel"), np.c_[edges[:-1], edges[1:], counts], atol=1e-6
    )
    assert run.tensors().query("key == 'weights/head.bias'")["step"].tolist() == [3, 6]


def test_injected_hyperparameters_are_recorded_as_used():
    sgd = optax.inject_hyperparams(optax.sgd)(lambda n: 1.0 + n, momentum=lambda n: 0.0 * n)
    trainer = nbtrain.Trainer(jobs.Counter(), optax.chain(optax.clip(9.0), sgd), echo)
    history = trainer.fit(numbered(3), epochs=1, save_every=False).history()
    assert history["learning_rate"].tolist() == [1, 2, 3]
    assert (set(history), updates(trainer)) == ({"loss", "learning_rate", "momentum"}, 6)


@pytest.mark.parametrize("style", ["variable", "optax"])
def test_assignments_in_a_callback_count_from_the_next_step(style):
    def assign(trainer):
        if trainer.step == 2:
            trainer.model.w[...] = 100.0
            hyperparams = trainer.optimizer.opt_state.hyperparams
            if style == "optax":
                hyperparams["learning_rate"] = 10.0
            else:
                hyperparams["learning_rate"][...] = 10.0

    trainer = nbtrain.Trainer(jobs.Counter(), optax.inject_hyperparams(optax.sgd)(1.0), echo)
    run = trainer.fit(numbered(5), epochs=1, callbacks=[nbtrain.Every(2, assign)], save_every=False)
    assert run.history()["learning_rate"].tolist() == [1, 1, 10, 10, 10]
    assert updates(trainer) == 130
    trainer.model.w = nnx.Param(jnp.float32(-50))
    trainer.fit(numbered(5), steps=1, save_every=False)
    assert updates(trainer) == -40


def test_a_loss_function_can_ask_for_more():
    def loss_fn(model, x, step, key, *, rngs, training, scale=2):
        draws = {"key": jax.random.uniform(key), "rngs": jax.random.uniform(rngs.noise())}
        return echo(model, x), {"at": step * scale, "training": training, **draws}

    def train(seed, size):
        trainer = counter_trainer(loss_fn=loss_fn, seed=seed)
        run = trainer.fit(
            numbered(4), epochs=1, steps_per_chunk=size, eval_data=numbered(3), save_every=False
        )
        return run.history(), trainer

    history, trainer = train(0, 1)
    assert (history["at"].tolist(), history["eval/at"][4]) == ([0, 2, 4, 6], 8)
    assert (history["training"].tolist(), history["eval/training"][4]) == ([1] * 4, 0)
    assert len({*history["key"], *history["rngs"]}) == 8
    assert history.equals(train(0, 9)[0])
    assert not history["key"].equals(train(1, 1)[0]["key"])
    before = trainer.evaluate(numbered(3)).batches["key"].tolist()
    trainer.fit(numbered(4), steps=1, save_every=False)
    assert len(set(before)) == 3
    assert trainer.evaluate(numbered(3)).batches["key"].tolist() == before


def test_bfloat16_trains_and_resumes():
    def make():
        model = nnx.Linear(8, 4, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return nbtrain.Trainer(model, optax.adam(0.05), jobs.classify, resume=True)

    trainer = make()
    loss = trainer.fit(DATA, epochs=10).history()["loss"]
    assert loss.iloc[-1] < loss.iloc[0] / 2
    assert trainer.model.kernel[...].dtype == jnp.bfloat16
    jobs.assert_same_bits(make().model, trainer.model)
    other = nnx.Linear(8, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(1))
    nbtrain.load(other, trainer.export("bf16.safetensors"))
    jobs.assert_same_bits(other, trainer.model)


@pytest.mark.parametrize("devices", [1, 8])
def test_tied_and_cloned_weights(devices):
    class Tied(nnx.Module):
        def __init__(self):
            self.a, self.b, self.c = (nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(3))
            self.b.kernel = self.a.kernel
            self.c.kernel = nnx.Param(self.a.kernel[...])  # another variable, in the same buffer

        def __call__(self, x):
            return self.c(self.b(self.a(x)))

    original, reference = Tied(), Tied()
    model = nnx.clone(original)
    trainer = nbtrain.Trainer(model, jobs.sgd(), jobs.classify, mesh=jobs.mesh(devices))
    trainer.fit(DATA, steps=1, save_every=False)
    held = model.a.kernel[...]
    value = np.array(held)
    trainer.fit(DATA, steps=2, save_every=False)
    jobs.plain_loop(reference, jobs.sgd(), jobs.classify, DATA)
    assert model.a.kernel is model.b.kernel
    jobs.assert_close(model, reference)
    jobs.assert_same_bits(original, Tied())
    np.testing.assert_array_equal(held, value)


def test_own_variables_are_kept_and_new_ones_are_not():
    class Seen(nnx.Variable):
        pass

    def loss_fn(model, x):
        nnx.update(model, {"seen": model.seen + x.sum() / 4})
        model.inputs = nnx.Intermediate(x)
        return echo(model, x)

    def make():
        model = jobs.Counter()
        model.seen = Seen(0)
        return nbtrain.Trainer(model, optax.sgd(1.0), loss_fn, resume=True)

    trainer = make()
    trainer.fit(numbered(3), epochs=1, eval_data=numbered(3))
    assert trainer.model.seen[...] == make().model.seen[...] == 1.5
    assert not hasattr(trainer.model, "inputs")


@pytest.mark.slow
def test_a_linen_model_through_the_bridge():
    class Linen(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x, training):
            x = flax.linen.BatchNorm(use_running_average=not training)(flax.linen.Dense(16)(x))
            return flax.linen.Dense(4)(flax.linen.Dropout(0.1, deterministic=not training)(x))

    def loss_fn(model, batch, training):
        logits = model(batch["x"], training, mutable=["batch_stats"] if training else False)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])

    with pytest.raises(TypeError, match="For Linen, pass"):
        nbtrain.Trainer(Linen(), optax.adam(0.05), loss_fn)
    model = nnx.bridge.ToNNX(Linen(), rngs=nnx.Rngs(0, dropout=1)).lazy_init(
        jnp.zeros((2, 8)), True
    )
    before = jobs.arrays_of(model)
    run = nbtrain.Trainer(model, optax.adam(0.05), loss_fn).fit(
        DATA, epochs=10, eval_data=DATA, save_every=False
    )
    assert run.summary["loss"] < 0.4
    (mean,) = (name for name in before if "mean" in name)
    assert (jobs.arrays_of(model)[mean] != before[mean]).all()


def test_training_keeps_the_modes_that_the_trainer_was_made_with():
    trainer, reference = jobs.net_trainer(noisy=True), jobs.net_trainer(noisy=True)
    trainer.model.eval()
    for one in (trainer, reference):
        one.fit(DATA, epochs=1)
    jobs.assert_same_bits(trainer.model, reference.model)
    assert trainer.model.dropout.deterministic


def test_eval_model_is_a_lasting_copy():
    trainer, copies = jobs.net_trainer(noisy=True), []
    trainer.fit(
        DATA,
        steps=6,
        callbacks=[nbtrain.Every(3, lambda t: copies.append(t.eval_model))],
        save_every=False,
    )
    x = jobs.rows(4)["x"]
    np.testing.assert_array_equal(copies[0](x), copies[0](x))
    assert (copies[0](x) != copies[1](x)).any()
    assert not trainer.model.dropout.deterministic


def test_notices_for_notebook_traps(capsys, monkeypatch):
    trainer = jobs.net_trainer(noisy=True)
    trainer.fit(DATA, steps=1, save_every=False)
    assert capsys.readouterr().out == ""
    trainer.model.eval()
    monkeypatch.setitem(sys.modules, "google.colab", object())
    assert nbtrain.Trainer(trainer.model, jobs.sgd(), jobs.classify).run.status == "created"
    trained, in_eval, colab = capsys.readouterr().out.splitlines()
    assert "trained already" in trained and "eval mode" in in_eval and "Drive" in colab


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((optax.adam, echo), {}, r"optax.adam\(1e-3\)"),
        ((optax.sgd(1.0), lambda model, x, y: 0), {}, "missing a required argument: 'y'"),
        ((optax.sgd(1.0), echo), {"trainable": nnx.LoRAParam}, "selects no float variable"),
        ((optax.sgd(1.0), echo), {"watch": "grads"}, "'grad_norm'"),
        ((optax.sgd(1.0), echo), {"mesh": 8}, "jax.make_mesh"),
        ((optax.sgd(1.0), echo), {"config": [1]}, "config must be a dict"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbtrain.Trainer(jobs.Counter(), *arguments, **options)


@pytest.mark.slow
def test_a_gan_through_from_step():
    class Gan(nnx.Module):
        def __init__(self, rngs):
            self.generator = nnx.Linear(1, 1, rngs=rngs)
            self.critic = nnx.Sequential(
                nnx.Linear(1, 16, rngs=rngs), jnp.tanh, nnx.Linear(16, 1, rngs=rngs)
            )
            adam = optax.inject_hyperparams(optax.adam)(0.01, b1=0.5)
            self.g = nnx.Optimizer(self.generator, adam, wrt=nnx.Param)
            self.d = nnx.Optimizer(self.critic, adam, wrt=nnx.Param)

    def step_fn(gan, real, key):
        noise = jax.random.normal(key, real.shape)
        fake = gan.generator(noise)
        d_loss, grads = nnx.value_and_grad(
            lambda critic: (jax.nn.softplus(-critic(real)) + jax.nn.softplus(critic(fake))).mean()
        )(gan.critic)
        gan.d.update(gan.critic, grads)
        g_loss, grads = nnx.value_and_grad(
            lambda generator, critic: jax.nn.softplus(-critic(generator(noise))).mean()
        )(gan.generator, gan.critic)
        gan.g.update(gan.generator, grads)
        return {"d_loss": d_loss, "g_loss": g_loss, "fake": fake}

    def make():
        return nbtrain.Trainer.from_step(Gan(nnx.Rngs(0)), step_fn, resume=True, mesh=jobs.mesh(2))

    real = np.random.default_rng(0).normal(3, 0.5, (1024, 1))
    trainer = make()
    history = trainer.fit(nbtrain.Arrays(real, 64, shuffle=True), steps=1200).history()
    assert history["fake"].iloc[-300:].mean() == pytest.approx(3, abs=0.3)
    assert {"g/learning_rate", "d/learning_rate"} < set(history)
    jobs.assert_same_bits(make().model, trainer.model)


@pytest.mark.slow
def test_a_masked_token_model_through_weighted():
    class Filler(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(9, 16, rngs=nnx.Rngs(0))

        def __call__(self, tokens):
            return self.embed.attend(self.embed(tokens).mean(1, keepdims=True) + self.embed(tokens))

    def loss_fn(model, batch):
        logits = model(jnp.where(batch["mask"], 8, batch["tokens"]))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"])
        right = logits.argmax(-1) == batch["tokens"]
        return nbtrain.Weighted(loss, batch["mask"]), {
            "accuracy": nbtrain.Weighted(right, batch["mask"])
        }

    random = np.random.default_rng(0)
    rows = {
        "tokens": random.integers(0, 8, (200, 1)).repeat(12, 1),
        "mask": random.random((200, 12)) < 0.2,
    }
    trainer = nbtrain.Trainer(Filler(), optax.adam(0.05), loss_fn, mesh=jobs.mesh(8))
    run = trainer.fit(nbtrain.Arrays(rows, 48), epochs=15, eval_data=nbtrain.Arrays(rows, 48))
    per_token = np.asarray(loss_fn(trainer.model, rows)[0].values)
    assert run.summary["eval/loss"] == pytest.approx(per_token[rows["mask"]].mean(), rel=1e-3)
    assert run.summary["eval/accuracy"] > 0.95


def test_auc_through_summarize():
    def eval_fn(model, batch):
        score, label = model(batch["x"])[:, 1], batch["y"] == 1
        return {"score": nbtrain.Tensor(score, "each"), "label": nbtrain.Tensor(label, "each")}

    def auc(values):
        score, label = values["score"], values["label"]
        return {"auc": (score[label][:, None] > score[~label]).mean()}

    held_out, log = jobs.rows(101, 1), Log()
    trainer = jobs.net_trainer(8, eval_fn=eval_fn, summarize=auc)
    sets = {"val": nbtrain.Arrays(held_out, 32), "seen": DATA}
    run = trainer.fit(
        DATA, epochs=10, eval_data=sets, keep_best=("val/auc", "max"), callbacks=[log]
    )
    whole = {"score": np.asarray(trainer.model(held_out["x"]))[:, 1], "label": held_out["y"] == 1}
    assert run.summary["val/auc"] == pytest.approx(auc(whole)["auc"], abs=1e-3)
    assert run.summary["val/auc"] > 0.9
    assert [event.name for event in log.of("Evaluation")[:2]] == ["val", "seen"]


def test_predict_keeps_every_row_in_order():
    trainer, rows = jobs.net_trainer(8, noisy=True), jobs.rows(75)
    data = nbtrain.Arrays(rows, 32, shuffle=True, drop_remainder=True)
    found = trainer.predict(
        data, lambda model, batch: {"logits": model(batch["x"]), "y": [batch["y"]]}
    )
    np.testing.assert_array_equal(found["y"][0], rows["y"])
    np.testing.assert_allclose(found["logits"], trainer.eval_model(rows["x"]), atol=1e-5)
    with pytest.raises(ValueError, match="one row per input row"):
        trainer.predict(data, lambda model, batch: batch["x"].sum())


@pytest.mark.slow
def test_debug_sees_values_and_changes_nothing(tmp_path):
    seen = []

    def loss_fn(model, batch):
        seen.append(batch["y"])
        return jobs.classify(model, batch)

    trainer, data = jobs.net_trainer(8, noisy=True, loss_fn=loss_fn), iter(DATA)
    loss, _ = trainer.debug(data)
    assert seen[0].tolist() == next(iter(DATA))["y"].tolist()
    jobs.assert_same_bits(trainer.model, jobs.Net(noisy=True))
    assert not (tmp_path / "runs").exists()
    assert trainer.fit(data, epochs=1, save_every=False).history()["loss"][1] == pytest.approx(
        float(loss.mean()), rel=1e-5
    )
    assert trainer.step == 3


def test_a_callback_may_copy_trained_weights_to_frozen_ones():
    model = jobs.Counter()
    model.target = nnx.Variable(jnp.zeros(()))
    sync = nbtrain.Every(
        4, lambda trainer: nnx.update(model, {"target": nnx.pure(nnx.state(model))["w"]})
    )
    nbtrain.Trainer(model, optax.sgd(1.0), echo).fit(
        numbered(10), epochs=1, callbacks=[sync], save_every=False
    )
    assert (model.w[...], model.target[...]) == (10, 8)


def test_a_models_own_noise_differs_between_evaluation_batches():
    model = jobs.Counter()
    model.rngs = nnx.Rngs(0)
    trainer = nbtrain.Trainer(model, optax.sgd(1.0), echo)
    noise = trainer.predict(numbered(3), lambda model, x: jax.random.normal(model.rngs(), x.shape))
    assert len(set(noise)) == 6


@pytest.mark.parametrize("name", ["head", "extra"])
def test_changing_the_layers_asks_for_a_new_trainer(name):
    trainer = jobs.net_trainer()
    setattr(trainer.model, name, nnx.Linear(16, 5, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="make a new Trainer"):
        trainer.fit(DATA, steps=1, save_every=False)
