"""Models that are pytrees, against the plain loops of the libraries that they come from."""

import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
from flax import nnx

import nbtrain
from tests import jobs
from tests.engine.models.libraries import Equinox, Linen, Nnx, TrainState, linen_loss
from tests.support import slow

BATCHES, HELD_OUT = list(nbtrain.Arrays(jobs.rows(43), 16)) * 2, jobs.rows(16, seed=1)
X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
LINE = [{"x": X, "y": X @ np.float32([1, -2, 3]) + 0.5 + np.sin(np.arange(32, dtype=np.float32))}]


def each(*kinds):
    return pytest.mark.parametrize(
        "library", [kind() for kind in kinds], ids=lambda x: type(x).__name__
    )


def arrays(tree):
    leaves = [x for x in jax.tree.leaves(tree) if hasattr(x, "dtype")]
    keys = (jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves)
    return [np.array(jax.random.key_data(x) if k else x) for x, k in zip(leaves, keys, strict=True)]


def assert_close(a, b):
    for x, y in zip(arrays(a), arrays(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-5)


def line():
    return {"w": jnp.zeros(3), "b": jnp.zeros(())}


def squared(params, batch):
    return (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2


@each(Nnx, Linen, Equinox, TrainState)
@pytest.mark.parametrize("devices", [*slow(1), 8])
@pytest.mark.first_case
def test_it_matches_the_librarys_own_loop_and_resumes_to_the_same_bits(library, devices):
    options = {"mesh": jobs.mesh(devices), "resume": True}
    whole = library.trainer(name="whole", **options)
    run = whole.fit(BATCHES, steps=6, eval_data=[HELD_OUT])
    weights, losses, held_out = library.loop(BATCHES, HELD_OUT)
    assert_close(library.result(whole), weights)
    np.testing.assert_allclose(jobs.losses(whole), losses, rtol=1e-4)
    np.testing.assert_allclose(run.summary["eval/loss"], held_out, rtol=1e-4)
    assert run.replicas("loss").shape == (6, devices)

    library.trainer(name="broken", **options).fit(BATCHES, steps=2, steps_per_chunk=1)
    resumed = library.trainer(name="broken", **options)
    resumed.fit(BATCHES, max_steps=6)
    np.testing.assert_equal(arrays(library.result(resumed)), arrays(library.result(whole)))
    assert jobs.losses(resumed) == jobs.losses(whole)


@each(Linen, Equinox)
@pytest.mark.slow
def test_sharding_microbatches_watching_and_unfreezing_together(library):
    options = {"accumulate": 2, "trainable": lambda name: library.head in name}
    watch = ["grad_norm", "weights"]
    trainer = library.trainer(mesh=jobs.mesh(4), fsdp=True, watch=watch, **options)
    run = trainer.fit(BATCHES[:2], steps=2, save_every=False)
    assert not all(x.is_fully_replicated for x in jax.tree.leaves(trainer.optimizer.opt_state))
    assert all(library.head in key for key in run.tensors()["key"]) and len(run.tensors()) == 2
    trainer.update(trainable=lambda name: True, lr_scale=0.5)
    trainer.fit(BATCHES[:2], steps=1, save_every=False)

    (model, state), norms = library.make(), []
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    momentum = jax.tree.map(jnp.zeros_like, params)

    @jax.jit
    def gradient(params, state, batch, step):
        loss, _, state = library.loss_fn(eqx.combine(params, rest), batch, state, step, True)
        return loss.sum() / 16, state

    for step, batch in enumerate([*BATCHES[:2], BATCHES[0]]):
        grads = jax.tree.map(jnp.zeros_like, params)
        for rows in np.arange(16).reshape(4, 2, 2).swapaxes(0, 1).reshape(2, 8):
            part = {key: x[rows] for key, x in batch.items()}
            more, state = jax.grad(gradient, has_aux=True)(params, state, part, step)
            grads = jax.tree.map(jnp.add, grads, more)
        if step < 2:
            grads = jax.tree.map_with_path(lambda p, g: g * (library.head in str(p)), grads)
        norms.append(optax.tree.norm(grads))
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
        rate = (0.2 - 0.005 * step) * (0.5 if step == 2 else 1)
        params = jax.tree.map(lambda x, m, rate=rate: x - rate * m, params, momentum)
    assert_close(library.result(trainer), (params, state))
    np.testing.assert_allclose(run.history("grad_norm")["grad_norm"], norms, rtol=1e-4)


@each(Linen, Equinox)
def test_export_load_and_warm_start_carry_the_state(library):
    trainer = library.trainer(config={"lr": 0.2, "odd": float("inf")}, mesh=jobs.mesh(1))
    run, trained = trainer.fit(BATCHES, steps=2), arrays(library.result(trainer))
    trainer.update(config={"more": 1})
    path, (model, state) = trainer.export("weights.safetensors"), library.make()
    for source in path, run:
        np.testing.assert_equal(arrays(nbtrain.load(model, source, state=state)), trained)
    np.testing.assert_equal(arrays(library.result(library.trainer(warm_start=path))), trained)
    np.testing.assert_equal(arrays((model, state)), arrays(library.make()))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["nbtrain_step"] == "2"
        config = json.loads(file.metadata()["nbtrain_config"])
        assert config == {"lr": 0.2, "odd": {"$float": "inf"}, "more": 1}
    with pytest.raises(ValueError, match="pass state="):
        nbtrain.load(model, path)
    head = nbtrain.load(model, path, only=lambda name: library.head in name)
    changed = [not np.array_equal(*pair) for pair in zip(arrays(head), arrays(model), strict=True)]
    assert sum(changed) == 2


def test_a_train_states_export_holds_its_weights_and_not_its_optimizer():
    trainer = TrainState().trainer(mesh=jobs.mesh(4), fsdp=True, watch="weights")
    run = trainer.fit(BATCHES[:2], steps=2)
    assert all(key.startswith("weights/params.") for key in run.tensors()["key"])
    fresh, trained = TrainState().make(), trainer.model
    for source in trainer.export("weights.safetensors"), run:
        expected = fresh.replace(params=trained.params, batch_stats=trained.batch_stats)
        np.testing.assert_equal(arrays(nbtrain.load(fresh, source)), arrays(expected))
    abstract = jax.eval_shape(lambda: {"params": fresh.params})
    loaded = nbtrain.load(abstract, run, only=lambda name: name.startswith("params."))
    np.testing.assert_equal(arrays(loaded), arrays(trained.params))


def test_what_a_callback_keeps_stays_valid_and_what_it_assigns_counts():
    def callback(trainer):
        kept.append(trainer.model)
        if trainer.step == 2:
            trainer.model = {"w": trainer.model["w"] + 100}
        if trainer.step == 3:
            trainer.state = {"seen": trainer.state["seen"] * 0}

    def loss_fn(model, batch, state):
        return batch - model["w"], {}, {"seen": state["seen"] + len(batch)}

    given, kept = {"w": jnp.zeros(())}, []
    trainer = nbtrain.Trainer(given, optax.sgd(1.0), loss_fn, state={"seen": 0})
    trainer.fit(jobs.numbered(4), epochs=1, callbacks=[nbtrain.Every(1, callback)])
    assert [float(model["w"]) for model in [given, *kept]] == [0, 1, 2, 103, 104]
    assert (trainer.eval_model, trainer.state) == ({"w": 104}, {"seen": 2})
    seen = trainer.predict(jobs.numbered(1), lambda model, batch, state: batch + state["seen"])
    assert seen.tolist() == [2, 2] and trainer.debug(jobs.numbered(1))[2] == {"seen": 4}
    with pytest.raises(ValueError, match=r"trains w of shape \(\), and the model now has \(2,\)"):
        trainer.model = {"w": jnp.zeros(2)}
    assert trainer.model == {"w": 104}


@pytest.mark.slow
def test_a_static_leaf_may_be_edited_and_equinoxs_state_may_be_used():
    trainer = Equinox().trainer(mesh=jobs.mesh(1))
    trainer.fit(BATCHES, steps=1, save_every=False)
    for _ in range(2):  # a call uses its State up
        Equinox.loss_fn(trainer.model, HELD_OUT, trainer.state, 0, True)
    trainer.model = eqx.tree_at(lambda model: model.activation, trainer.model, jnp.zeros_like)
    expected = Equinox.loss_fn(trainer.model, BATCHES[1], trainer.state, 1, True)[0].mean()
    assert trainer.fit(BATCHES, steps=1, save_every=False).summary["loss"] == pytest.approx(
        float(expected), rel=1e-5
    )


@pytest.mark.parametrize(
    "trainable",
    [{"w": True, "b": False, "inner": False}, lambda name: name == "w"],
    ids=["bools", "function"],
)
def test_trainable_and_the_optimizers_own_masks(trainable):
    model = line() | {"inner": {"ids": jnp.arange(3), "name": "x", "v": jnp.ones(2)}}
    labels = {"w": "fast", "b": "slow", "inner": "slow"}
    tx = optax.multi_transform({"fast": optax.sgd(0.1), "slow": optax.adam(1.0)}, labels)
    trainer = nbtrain.Trainer(model, tx, squared, trainable=trainable)
    trainer.fit(LINE, steps=1, save_every=False)
    assert_close(trainer.model, model | {"w": 0.2 * X.T @ LINE[0]["y"] / 32})
    assert trainer.model["inner"]["name"] == "x"


def test_a_tree_of_bools_may_be_a_callable_equinox_module():
    mask = jax.tree.map(lambda _: False, (model := Equinox().make()[0]))
    trainer = Equinox().trainer(trainable=eqx.tree_at(lambda m: m.head.bias, mask, True))
    trainer.fit(BATCHES, steps=1, save_every=False)
    pairs = zip(arrays(trainer.model), arrays(model), strict=True)
    assert [x.shape for x, y in pairs if not np.array_equal(x, y)] == [(4,)]


def test_linens_partitioning_is_followed():
    dense = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    params, mesh = dense.init(jax.random.key(0), X), jobs.mesh(2, 2, names=("data", "model"))
    loss_fn = lambda params, batch: dense.apply(params, batch["x"]) ** 2  # noqa: E731
    trainer = nbtrain.Trainer(params, optax.adam(0.1), loss_fn, mesh=mesh)
    trainer.fit(LINE, steps=2, save_every=False)
    for tree in trainer.model, trainer.optimizer.opt_state[0].mu:
        assert tree["params"]["kernel"].value.addressable_shards[0].data.shape == (3, 2)


@pytest.mark.parametrize("kind", ["nnx", "dict", "microbatches"])
@pytest.mark.first_case
def test_lbfgs_reaches_the_least_squares_solution(kind):
    model, loss_fn = line(), squared
    if kind == "nnx":
        model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        loss_fn = lambda model, batch: (model(batch["x"])[:, 0] - batch["y"]) ** 2  # noqa: E731
    options = {"accumulate": 3, "mesh": jobs.mesh(2)} if kind == "microbatches" else {}
    trainer = nbtrain.Trainer(model, optax.lbfgs(), loss_fn, **options)
    assert trainer.fit(LINE, epochs=15, save_every=False).status == "finished"
    weights = nnx.state(model) if kind == "nnx" else trainer.model
    expected = np.linalg.lstsq(np.c_[np.ones(32), X], LINE[0]["y"])[0]
    np.testing.assert_allclose(
        np.concatenate([x.ravel() for x in arrays(weights)]), expected, atol=1e-3
    )


def test_an_optimizer_gets_only_what_it_asks_for_and_the_steps_own_dropout():
    def only_value(grads, state, params, *, value):
        return grads, state

    def check(grads, state, params, *, value, value_fn, **others):
        return jax.tree.map(jnp.zeros_like, grads), (value_fn(params) - value,)

    def other(grads, state, params, *, hessian, **others):
        return grads, state

    def train(update):
        tx = optax.GradientTransformationExtraArgs(lambda _: (jnp.ones(()),), update)
        (trainer := jobs.net_trainer(noisy=True, optimizer=tx)).fit(
            BATCHES, steps=2, save_every=False
        )
        return float(trainer.optimizer.opt_state[0][...])

    assert (train(only_value), train(check)) == (1, pytest.approx(0, abs=1e-6))
    with pytest.raises(ValueError, match="(?s)'hessian'.*use Trainer.from_step"):
        train(other)


def test_an_assigned_python_number_is_said_not_to_be_saved(capsys):
    trainer = nbtrain.Trainer({"w": jnp.zeros(3), "n": 1}, optax.sgd(1), lambda m, b: m["w"].sum())
    for n in (1, 2, 3):
        trainer.model = trainer.model | {"n": n}
    assert capsys.readouterr().out.count("n is a Python number, which no checkpoint holds") == 1


def test_surprises_are_told(capsys):
    nbtrain.Trainer({"w": jnp.zeros(3), "b": 0.0}, optax.sgd(0.1), squared)
    Equinox().trainer()
    assert capsys.readouterr().out.count("a Python float is not trained") == 1
    variables = dict(zip(("params", "batch_stats"), Linen().make(), strict=True))
    with pytest.raises(ValueError, match="holds batch_stats"):
        nbtrain.Trainer(variables, optax.sgd(0.1), squared)


def whole_collection(params, batch, state, step, training):
    *scores, stats = linen_loss(params, batch, state, step, training)
    return *scores, {"batch_stats": stats}


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"model": {"net": jobs.Net()}}, "holds an nnx.Module"),
        ({"model": jobs.Net()}, "Leave state= out"),
        ({"model": "resnet"}, "finds no array"),
        ({"model": {"ids": np.arange(3)}}, "no array of floats"),
        ({"model": {"state": np.ones(3)}}, "Rename that entry"),
        ({"state": None}, "for state if the Trainer has state="),
        ({"loss_fn": squared}, "must name it"),
        ({"loss_fn": lambda params, batch, state: (batch["x"], {})}, "three things"),
        ({"loss_fn": whole_collection}, r"batch_stats.BatchNorm_0.\w+ is new"),
        ({"eval_fn": linen_loss}, "only in loss_fn"),
        ({"trainable": nnx.PathContains("head")}, "a function of a name"),
        ({"trainable": lambda name: "head" in name}, "selects none.*'Dense_0.bias'"),
        ({"trainable": {"Dense_0": True, "Dense_7": False}}, "has no Dense_7.*no bool for"),
    ],
)
def test_a_mistake_is_named_before_training(changed, message, tmp_path):
    params, stats = Linen().make()
    options = {"model": params, "optimizer": jobs.sgd(), "loss_fn": linen_loss, "state": stats}
    with pytest.raises((TypeError, ValueError), match=message):
        nbtrain.Trainer(**options | changed).fit(
            BATCHES, steps=1, eval_data=BATCHES, save_every=False
        )
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("step_fn", "message"),
    [
        (lambda state, batch: {"loss": batch}, "the new state and a dict"),
        (lambda state, batch: (state, batch), "the new state and a dict"),
        (lambda state, batch: (state | {"more": batch}, {}), "more is new"),
        (lambda state, batch: (state | {"mode": "b"}, {}), "changed mode"),
        (lambda state, batch: (state | {"w": batch}, {}), "changes the shape"),
    ],
)
def test_a_step_fn_must_return_the_same_tree(step_fn, message):
    trainer = nbtrain.Trainer.from_step({"w": 0.0, "mode": "a"}, step_fn)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(jobs.numbered(1), steps=1, save_every=False)


def test_a_train_state_is_not_given_a_second_optimizer():
    with pytest.raises(TypeError, match="from_step"):
        nbtrain.Trainer(TrainState().make(), jobs.sgd(), squared)
