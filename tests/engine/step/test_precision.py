"""Master weights, the loss scale and the average, each against a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import nbtrain
from nbtrain.engine.step import precision
from tests import jobs
from tests.support import slow

RANDOM = np.random.default_rng(0)
ROWS = {"x": RANDOM.normal(size=(96, 8)), "y": RANDOM.normal(size=(96, 8))}
DATA = nbtrain.Arrays({key: x.astype(np.float32) for key, x in ROWS.items()}, 16)
FIRST = RANDOM.uniform(0.5, 1, 8)
EMA = 0.75


class Scale(nnx.Module):
    def __init__(self, dtype):
        self.w = nnx.Param(jnp.asarray(FIRST, dtype))


def weight(model):
    return model["w"] if isinstance(model, dict) else model.w[...]


def loss_fn(model, batch):
    """The gradient's only rounding to 16 bits comes at its end, so a plain loop has the same."""
    return ((batch["x"] * weight(model).astype(jnp.float32) - batch["y"]) ** 2).sum(1)


def make(dtype, kind="nnx", devices=1, rate=1e-3, **options):
    model = Scale(dtype) if kind == "nnx" else {"w": jnp.asarray(FIRST, dtype)}
    options = {"ema": EMA, "resume": True, "mesh": jobs.mesh(devices)} | options
    return nbtrain.Trainer(model, optax.sgd(rate, 0.5), loss_fn, **options)


class PlainLoop:
    def __init__(self, dtype, parts=1, replicas=1):
        self.replicas = replicas  # each splits its own rows into the parts
        self.dtype, self.parts, self.rate, self.trace = dtype, parts, 1e-3, 0
        self.average = self.master = np.asarray(jnp.asarray(FIRST, dtype), np.float32)
        self.scale, self.streak, self.overflows = 2.0**15 if dtype == jnp.float16 else 1.0, 0, []

    def run(self, steps, skip=()):
        for step in steps:
            if step not in skip:
                self._step(step, list(DATA)[(step - 1) % len(DATA)])

    def _step(self, step, batch):
        w = self.master.astype(self.dtype).astype(np.float32)
        each = 2 * batch["x"] * (batch["x"] * w - batch["y"]) * self.scale
        by_part = each.reshape(self.replicas, self.parts, -1, 8).sum((0, 2))
        sums = [each.mean(0)] if self.parts == 1 else by_part
        with np.errstate(all="ignore"):
            grads = np.sum([x.astype(self.dtype).astype(np.float32) for x in sums], 0) / self.scale
        if not np.isfinite(grads).all():
            self.scale, self.streak, self.overflows = self.scale / 2, 0, [*self.overflows, step]
            return
        self.streak += 1
        if self.streak == precision.GROWTH_STEPS and self.dtype == jnp.float16:
            self.scale, self.streak = self.scale * 2, 0
        self.trace = grads / (1 if self.parts == 1 else 16) + 0.5 * self.trace
        self.master = (self.master - self.rate * self.trace).astype(np.float32)
        self.average = EMA * self.average + (1 - EMA) * self.master


def stored(trainer):
    """The master and the average, as `load` gives them to a float32 model, and as they are held."""
    arrays = trainer._session.live.value.arrays()
    return np.asarray(arrays.get("master.w", arrays["model.w"])), np.asarray(arrays["average.w"])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, *slow(jnp.float32)])
@pytest.mark.parametrize(
    ("kind", "devices", "options"),
    [
        ("nnx", 1, {}),
        ("pytree", 1, {"accumulate": 2}),
        ("pytree", 8, {"fsdp": True}),
        pytest.param("nnx", 8, {"fsdp": True, "accumulate": 2}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.first_case
def test_all_three_equal_a_plain_loop(dtype, kind, devices, options, monkeypatch):
    def agree(tolerance=2e-5 if devices == 1 else 2e-4):  # replicas add in another order
        np.testing.assert_allclose(stored(trainer), [plain.master, plain.average], atol=tolerance)
        assert weight(trainer.model).tolist() == stored(trainer)[0].astype(dtype).tolist()

    monkeypatch.setattr(precision, "GROWTH_STEPS", 4)
    plain, guard = (
        PlainLoop(dtype, options.get("accumulate", 1), devices),
        ["non-finite"] * (devices > 1),
    )
    make(dtype, kind, devices, **options).fit(DATA, steps=9, skip=[8, *guard])
    plain.run(range(1, 10), skip=[8])
    trainer = make(dtype, kind, devices, **options)
    agree()

    trainer.update(optimizer=optax.sgd(2e-3, 0.5), lr_scale=2)
    if kind == "nnx":
        trainer.model.w[...] = jnp.ones(8, dtype)
    else:
        trainer.model = {"w": jnp.ones(8, dtype)}
    plain.rate, plain.master = 4e-3, np.ones(8, np.float32)
    run = trainer.fit(DATA, steps=12, skip=guard)
    plain.run(range(10, 22))
    agree()
    listed = run.changes().query("value == 'overflow'")["step"].tolist()
    assert run.status == "finished" and bool(listed) == (dtype == jnp.float16)
    assert listed == plain.overflows
    assert trainer.fork(15).fit().history().equals(run.history())


@pytest.mark.parametrize("kind", ["nnx", "pytree"])
def test_all_that_reads_the_model_gets_the_average(kind):
    trainer = make(jnp.float32, kind, rate=0.02)
    run = trainer.fit(DATA, steps=4, eval_data=DATA, keep_best=("eval/loss", "min"))
    trained, average = stored(trainer)
    assert np.abs(trained - average).min() > 1e-3
    expected = np.mean([loss_fn({"w": average}, batch) for batch in DATA])
    assert run.summary["eval/loss"] == pytest.approx(expected, 1e-6)
    found = [
        weight(trainer.eval_model),
        trainer.predict(DATA, lambda model, batch: weight(model) + 0 * batch["x"])[0],
        safetensors.numpy.load_file(trainer.export("w.safetensors"))["w"],
        nbtrain.load({"w": jnp.zeros(8)}, run, which="best")["w"],
        *stored(make(jnp.float32, kind, name="warm", warm_start=run)),
    ]
    assert [x.tolist() for x in found] == [average.tolist()] * 6
    safetensors.numpy.save_file({"w": np.full(8, 3, np.float32)}, "three.safetensors")
    loaded = nbtrain.load(trainer.model, "three.safetensors")
    if kind == "pytree":
        trainer.model = loaded
    assert weight(trainer.eval_model).tolist() == [3] * 8


@pytest.mark.parametrize("donate", [(), 0])
def test_sampling_under_jit_changes_nothing(donate):
    def sample(trainer):
        nnx.jit(lambda model: model.w[...].sum(), donate_argnums=donate)(trainer.model)

    quiet, sampled = make(jnp.bfloat16, name="quiet"), make(jnp.bfloat16)
    quiet.fit(DATA, steps=6, save_every=False)
    sampled.fit(DATA, steps=6, save_every=False, callbacks=[nbtrain.Every(2, sample)])
    np.testing.assert_array_equal(stored(sampled), stored(quiet))


@pytest.mark.slow
def test_a_small_rate_moves_bfloat16_weights_as_it_moves_float32_ones():
    def fall(dtype, **options):
        model = jobs.Net()
        nnx.update(
            model, jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(dtype), nnx.state(model))
        )
        options |= {"mesh": jobs.mesh(1)}
        trainer = nbtrain.Trainer(model, optax.adam(1e-5), jobs.classify, **options)
        before = trainer.evaluate(data).metrics["loss"]
        trainer.fit(data, steps=3000, save_every=False)
        return before - trainer.evaluate(data).metrics["loss"]

    data = nbtrain.Arrays(jobs.rows(256), 32)
    assert fall(jnp.bfloat16) == pytest.approx(full := fall(jnp.float32), rel=0.02)
    assert fall(jnp.bfloat16, master_weights=False) < full / 2


def test_a_resume_keeps_the_stored_choice_and_takes_a_new_one(capsys):
    def state_of(trainer):
        arrays = trainer._session.live.value.arrays()
        return {str(x.dtype) for name, x in arrays.items() if "trace" in name}, "master.w" in arrays

    options = {"ema": None, "kind": "pytree"}
    jobs.as_first_release(make(jnp.bfloat16, master_weights=False, **options).fit(DATA, steps=1))
    (trainer := make(jnp.bfloat16, **options)).fit(DATA, steps=1)
    assert state_of(trainer) == ({"bfloat16"}, False) and trainer.run.changes().empty
    (trainer := make(jnp.bfloat16, "pytree", master_weights=True)).fit(DATA, steps=1)
    assert state_of(trainer) == ({"float32"}, True)
    assert trainer.run.changes().values.tolist() == [[2, "master_weights", True], [2, "ema", EMA]]
    assert make(jnp.bfloat16, **options).fit(DATA, steps=1).step == 4
    assert "ema was 0.75 up to this checkpoint" in capsys.readouterr().out


def test_what_is_due_to_a_setting_is_put_down_to_it(capsys):
    run = make(jnp.float16, ema=0.99).fit(DATA, steps=3)
    assert "the first weights are still 97% of the average" in capsys.readouterr().out
    assert jobs.changes(run)[0] == [2, "skip", "overflow"]
    why = make(jnp.float16, ema=0.99).explain(2, DATA)
    assert why.exact and repr(why).startswith("The scaled gradient overflowed float16 at step 2")
    (trainer := make(jnp.float16, ema=None)).fit(DATA, steps=2)
    assert "The run changed ema at step 3" in repr(trainer.explain(1, DATA))


def test_a_loss_that_is_not_finite_diverges_under_a_loss_scale():
    spoilt = [*list(DATA)[:4], {key: np.full((16, 8), np.nan, np.float32) for key in "xy"}]
    with pytest.warns(UserWarning, match="(?s)diverged at step 5.*NaN or infinity in batch"):
        assert make(jnp.float16).fit(spoilt, epochs=1).status == "diverged"


def test_from_step_has_an_average_and_no_masters():
    def step_fn(state, batch):
        return {"w": state["w"] + 1}, {"loss": 0.0}

    state, mesh = {"w": jnp.zeros(2, jnp.bfloat16)}, jobs.mesh(1)
    (trainer := nbtrain.Trainer.from_step(state, step_fn, ema=0.5, mesh=mesh)).fit(DATA, steps=2)
    assert (trainer.model["w"].tolist(), trainer.eval_model["w"].tolist()) == ([2, 2], [1.25, 1.25])
    with pytest.raises(ValueError, match="master_weights does not apply"):
        nbtrain.Trainer.from_step(state, step_fn, master_weights=True)
    with pytest.raises(ValueError, match="ema must be a decay"):
        make(jnp.float32, ema=1)
