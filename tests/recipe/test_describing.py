"""What a recipe holds, for each kind of model and of optimizer."""

import cProfile
import functools
import importlib
import json
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.engine.models import optimizer_parts
from nbtrain.engine.user_code import UserCode
from nbtrain.tracking.format import recipe as recipes
from tests import jobs
from tests.jobs import line_data, line_trainer, mesh, squared_error

DATA = line_data()


def trained(trainer, data=DATA):
    return trainer.fit(data, steps=1, save_every=False)


def assert_has(recipe, **expected):
    expected = {key.replace("__", "."): value for key, value in expected.items()}
    assert {key: recipe.get(key) for key in expected} == expected, recipe


def test_an_nnx_job():
    data = nbtrain.Arrays(jobs.rows(20), 8, shuffle=True, seed=3)
    trainer = jobs.net_trainer(2, noisy=True, optimizer=optax.adamw(1e-3, weight_decay=0.1), seed=5)
    assert trainer.run.recipe == trainer.run.code == {}
    run = trained(trainer, data)
    assert_has(
        run.recipe,
        optimizer="adam+add_decayed_weights",
        optimizer__learning_rate=1e-3,
        optimizer__weight_decay=0.1,
        model="Net",
        model__parameters=8 * 16 + 16 + 16 * 4 + 4 + 2 * 16,
        model__body="Linear",
        model__body__kernel="float32[8, 16]",
        model__dropout__rate=0.25,
        model__noisy=True,
        data__batch_size=8,
        data__rows=20,
        data__seed=3,
        data__columns__x="float32[8]",
        seed=5,
        devices=2,
    )
    assert list(run.code) == ["classify", "Net"] and "def __init__" in run.code["Net"]


class Mlp(linen.Module):
    act: object = linen.relu

    @linen.compact
    def __call__(self, x):
        hidden = self.act(linen.Dense(3)(x))
        return linen.Dense(1, use_bias=False)(hidden)[:, 0]


def test_a_linen_module_and_a_train_state():
    module = Mlp(linen.tanh)
    params = module.init(jax.random.key(0), jobs.X)["params"]

    def loss_fn(params, batch):
        return (module.apply({"params": params}, batch["x"]) - batch["y"]) ** 2

    def step_fn(state, batch):
        loss, grads = jax.value_and_grad(lambda p: loss_fn(p, batch).mean())(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}

    def from_step(rate):
        state = TrainState.create(apply_fn=module.apply, params=params, tx=optax.sgd(rate))
        return trained(nbtrain.Trainer.from_step(state, step_fn, mesh=mesh(1))).recipe

    layers = {
        "model__act": "tanh",
        "model__Dense_0__features": 3,
        "model__Dense_1__use_bias": False,
    }
    assert_has(trained(line_trainer(loss_fn=loss_fn, model=params)).recipe, **layers)
    slow, fast = from_step(0.1), from_step(0.2)
    assert_has(fast, optimizer__learning_rate=0.2, **layers)
    assert slow["objective"] == fast["objective"] and slow["update"] != fast["update"]


def test_an_equinox_module():
    model = eqx.nn.MLP(4, "scalar", 5, 1, jax.nn.silu, key=jax.random.key(0))
    run = trained(line_trainer(model=model, loss_fn=lambda m, b: jax.vmap(m)(b["x"]) ** 2))
    assert_has(run.recipe, model="MLP", model__activation="silu", model__width_size=5)
    assert list(run.code.values()) == ['lambda m, b: jax.vmap(m)(b["x"]) ** 2']


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.sgd(0.1, 0.9), {"": "momentum", "learning_rate": 0.1, "momentum": 0.9}),
        (optax.rmsprop(0.1, 0.8, momentum=0.5), {"decay": 0.8, "momentum": 0.5}),
        (optax.adafactor(0.1), {"learning_rate": 0.1}),
        (
            optax.inject_hyperparams(optax.adam)(0.1),
            {"learning_rate": 0.1, "inner_factory": "adam"},
        ),
        (optax.MultiSteps(optax.sgd(0.1), 4), {"learning_rate": 0.1, "every_k_schedule": 4}),
        (optax.apply_if_finite(optax.sgd(0.1), 3), {"learning_rate": 0.1}),
        (optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1)), {"max_norm": 2.0}),
        (optax.partition({"a": optax.sgd(0.1)}, "a"), {"transforms.a.learning_rate": 0.1}),
        (
            optax.sgd(optax.cosine_decay_schedule(0.1, 70)),
            {"learning_rate": "cosine_decay_schedule", "learning_rate.decay_steps": 70},
        ),
        (optax.sgd(jnp.float32(0.1)), {"learning_rate": 0.1}),
    ],
)
def test_an_optimizers_parts(tx, expected):
    found = optimizer_parts.describe(optax.with_extra_args_support(tx), "", UserCode())
    assert {key: found.get(f".{key}".rstrip(".")) for key in expected} == expected, found


class Settings:
    smoothing, secret = 0.25, "hunter2"


OPTIONS = {"power": 2, "key": "hunter2"}


def test_a_dicts_key_is_named_only_if_the_code_spells_it():
    def pick(table):
        return table["scale"] * sum(table["people"].values()) * len(table)

    def loss_fn(params, batch):
        return pick(table) * (batch["x"] @ params["w"] - batch["y"]) ** 2

    table = {"scale": 0.5, "people": {"jones": 3.0}, "smith": "ill"}
    run = trained(line_trainer(loss_fn=loss_fn))
    read = {key: x for key, x in run.recipe.items() if key.startswith("globals.")}
    assert read.pop("globals.table.scale") == 0.5 and list(read.values()) == [3.0]
    stored = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert b"table.people" in stored and b"jones" not in stored and b"smith" not in stored


def test_numbers_come_from_globals_and_closures_and_texts_never():
    def make(weight, password):
        def loss_fn(params, batch, shift=0.0, word="w"):
            calls[0] += bool(password and Settings.secret and OPTIONS["key"])
            error = (batch["x"] @ params[word] - batch["y"] + shift) ** OPTIONS["power"]
            return weight * error * Settings.smoothing * cfg.inner.scale * np.pi

        return loss_fn

    calls, cfg = [0], types.SimpleNamespace(inner=types.SimpleNamespace(scale=np.float32(0.1)))
    model = {"w": jnp.zeros(4), "token": Settings.secret, "kind": "gelu"}
    loss_fn = functools.partial(make(3.0, "hunter2"), shift=1.5)
    run = trained(line_trainer(loss_fn=loss_fn, model=model))
    read = {k.removeprefix("globals."): x for k, x in run.recipe.items() if "globals." in k}
    assert read.pop("calls") == [0] and calls == [1]
    assert read == {
        "shift": 1.5,
        "OPTIONS.power": 2,
        "weight": 3.0,
        "Settings.smoothing": 0.25,
        "cfg.inner.scale": 0.1,
    }
    assert (
        "hunter2" not in json.dumps([run.recipe, run.code]) and run.recipe["model.kind"] == "gelu"
    )


def test_which_weights_train_and_how_they_are_labelled_counts():
    def train(tx=None, **options):
        model = {"w": jnp.zeros(4), "v": jnp.zeros(4)}
        return trained(line_trainer(tx, lambda p, b: b["x"] @ (p["w"] + p["v"]), model, **options))

    one, other = (train(trainable={"w": flag, "v": not flag}) for flag in (True, False))
    assert "trainable is w in run and v in run-2" in repr(nbtrain.diff(one, other))
    parts = {"a": optax.sgd(0.1), "b": optax.sgd(0.2)}
    one, other = (train(optax.partition(parts, {"w": w, "v": v})) for w, v in ("ab", "ba"))
    assert not nbtrain.diff(one, other).same


def test_only_a_lambda_is_taken_from_its_line():
    _, chosen = (lambda p, b: p["w"].sum() + 1, "hunter2"), lambda p, b: p["w"].sum()
    assert list(trained(line_trainer(loss_fn=chosen)).code.values()) == [
        'lambda p, b: p["w"].sum()'
    ]


def test_source_that_is_gone_or_was_edited_is_missing(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = "def loss_fn(p, b):\n    return p['w'].sum() * 2\n"
    (file := tmp_path / "edited_job.py").write_text(text)
    loss_fn = importlib.import_module("edited_job").loss_fn
    file.write_text(f"# moved down\n\n{text}")
    assert trained(line_trainer(loss_fn=loss_fn)).code == {"loss_fn": text.strip()}
    file.write_text(text.replace("2", "30"))
    exec(text, scope := {})
    for function in loss_fn, scope["loss_fn"]:
        assert "is missing" in trained(line_trainer(loss_fn=function)).code["loss_fn"]


def test_code_is_found_under_a_debugger_or_a_profiler():
    before, tracer = sys.gettrace(), lambda *arguments: None
    sys.settrace(tracer)
    try:
        assert list(trained(line_trainer()).code) == ["squared_error"]
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert list(cProfile.Profile().runcall(trained, line_trainer()).code) == ["squared_error"]


def test_a_rule_that_closes_over_the_batch_trains_and_is_in_the_recipe():
    def loss_fn(params, batch):
        same = jax.custom_vjp(lambda w: w)
        same.defvjp(lambda w: (w, None), lambda _, g: (g * factor * batch["x"].shape[0] * on,))
        on = (batch["y"] < np.inf).all()
        return same(params["w"]).sum()

    found = []
    for factor in 1.0, 2.0:
        found.append(trained(trainer := line_trainer(optax.sgd(1.0), loss_fn)))
        assert trainer.model["w"].tolist() == [-8 * factor] * 4
    assert not nbtrain.diff(*found).same
    assert found[0].recipe["objective"] == found[1].recipe["objective"]


def test_the_objective_does_not_depend_on_wrappers_metrics_or_closed_over_values():
    def scanned(params, batch, more=False):
        def body(x, _):
            return jnp.tanh(x) * table, x.max() if more else None

        x, largest = jax.lax.scan(body, batch["x"], length=2)
        return squared_error(params, batch | {"x": x}), {"m": largest[0]} if more else {}

    def objective(loss_fn, devices=1):
        trainer = nbtrain.Trainer({"w": jnp.zeros(4)}, optax.sgd(0.1), loss_fn, mesh=mesh(devices))
        return trained(trainer).recipe["objective"]

    table = np.ones(4)
    first, table = objective(scanned), np.zeros(4)
    wrapped = jax.jit(scanned), jax.checkpoint(scanned), functools.partial(scanned, more=True)
    assert {objective(scanned, 2), *map(objective, wrapped)} == {first}
    assert objective(lambda p, b: scanned(p, b | {"y": b["x"][:, 0]})) != first


class Deep(nnx.Module):
    def __init__(self, odd=None):
        self.w = nnx.Param(jnp.zeros(4))
        self.blocks = nnx.Sequential(*(nnx.Dropout(0.5 if i == odd else 0.0) for i in range(200)))


def test_a_deep_model_stays_readable():
    def run(model):
        loss_fn = lambda model, batch: batch["x"] @ model.w[...]  # noqa: E731
        return trained(nbtrain.Trainer(model, optax.sgd(0.1), loss_fn, mesh=mesh(1)))

    plain, odd = run(Deep()), run(Deep(77))
    assert len(plain.recipe) < 40 and plain.recipe["model.blocks.layers.{0..199}"] == "Dropout"
    assert list(nbtrain.diff(plain, odd).settings.index) == ["recipe.model.blocks.layers.77.rate"]
    assert len(nbtrain.runs(config={"recipe.model.blocks.layers.77.rate": 0.0})) == 1


@settings(max_examples=200)
@given(
    st.dictionaries(st.tuples(st.integers(0, 12), st.integers(0, 5)), st.booleans(), max_size=70)
)
def test_folding_loses_nothing(cells):
    values = {f"model.block_{i}.layers.{j}.bias": x for (i, j), x in cells.items()}
    assert recipes.unfold(recipes.fold(values)) == values


def test_a_recipe_that_cannot_be_taken_fails_no_fit():
    class Rude(dict):
        def __iter__(self):
            raise RuntimeError("no")

        keys = __iter__

    model = jobs.Counter()
    model.odd = type("Hashable", (Rude,), {"__hash__": lambda self: 1})()
    trainer = nbtrain.Trainer(model, optax.sgd(1.0), jobs.echo, mesh=mesh(1))
    with pytest.warns(UserWarning, match="recipe could not be taken"):
        run = trained(trainer, jobs.numbered(1))
    assert (run.status, run.recipe) == ("finished", {})


class Schedule:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, count):
        return self.rate / (1 + count)


def with_a_slope(slope):
    tanh = jax.custom_jvp(jnp.tanh)
    tanh.defjvps(lambda tangent, answer, x: slope * tangent)
    return {"loss_fn": lambda params, batch: tanh(jobs.squared_error(params, batch))}


HIDDEN = {
    "an object": lambda rate: {"optimizer": optax.sgd(Schedule(rate))},
    "under jit": lambda rate: {"optimizer": optax.sgd(jax.jit(lambda count: rate / (1 + count)))},
    "a table": lambda rate: {"optimizer": optax.sgd(lambda i, t=jnp.full(9, rate): t[i])},  # noqa: B008
    "defjvps": with_a_slope,
}


@pytest.mark.parametrize("job", HIDDEN.values(), ids=HIDDEN)
def test_a_number_that_only_the_update_shows(job):
    a, b, c = (trained(line_trainer(**job(number))) for number in (0.1, 0.1, 0.2))
    assert a.recipe["update"] == b.recipe["update"] != c.recipe["update"]


def test_injected_schedules_keep_their_names():
    schedules = {k: optax.linear_schedule(x, 0, 4) for k, x in [("learning_rate", 1), ("b1", 0.5)]}
    recipe = trained(line_trainer(optax.inject_hyperparams(optax.adam)(**schedules))).recipe
    assert_has(recipe, optimizer__learning_rate__init_value=1, optimizer__b1__init_value=0.5)
