"""The update is the one that the optimizer and the model's author mean, or it is refused."""

import contextlib
import json
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import nbtrain
from tests import jobs
from tests.jobs import X, line_data, line_trainer, squared_error

DATA = line_data()


class Average(NamedTuple):
    weights: dict


def averaging(init):
    def update(updates, state, params):
        new = optax.apply_updates(params, updates)
        return updates, Average(optax.incremental_update(new, state.weights, 0.5))

    return optax.chain(
        optax.sgd(0.01), optax.GradientTransformation(lambda x: Average(init(x)), update)
    )


@pytest.mark.parametrize(
    "tx",
    [
        averaging(lambda x: x),
        averaging(optax.tree.zeros_like),
        optax.contrib.schedule_free_sgd(0.01),
        optax.contrib.madgrad(0.01),
        optax.apply_if_finite(optax.contrib.schedule_free_adamw(0.01), 3),
    ],
)
@pytest.mark.parametrize(
    "make", [line_trainer, lambda tx: jobs.net_trainer(optimizer=tx)], ids=["pytree", "nnx"]
)
def test_lr_scale_is_refused_where_the_optimizer_tracks_the_weights(tx, make):
    trainer, scaled = make(tx), make(optax.sgd(0.1))
    scaled.update(lr_scale=0.5)
    for call in lambda: trainer.update(lr_scale=0.1), lambda: scaled.update(optimizer=tx):
        with pytest.raises(ValueError, match="lr_scale must be 1"):
            call()
    assert (trainer.lr_scale, scaled.lr_scale) == (1, 0.5)
    scaled.update(optimizer=tx, lr_scale=1)


def test_other_optimizers_take_lr_scale():
    decayed = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))
    plain = (
        optax.adamw,
        optax.adafactor,
        optax.lamb,
        optax.lion,
        optax.rmsprop,
        optax.contrib.prodigy,
    )
    wrapped = optax.MultiSteps(decayed, 2), optax.apply_if_finite(decayed, 3), optax.lbfgs()
    for tx in (
        decayed,
        optax.chain(optax.adamw(0.1), optax.ema(0.9)),
        *wrapped,
        *(x(0.1) for x in plain),
    ):
        (trainer := line_trainer(tx)).update(lr_scale=0.5)
        assert trainer.lr_scale == 0.5


def two_parts(params, batch):
    """The gradient of each part does not depend on the other."""
    return sum(squared_error({"w": w}, batch) for w in params.values())


@pytest.mark.parametrize(
    "make",
    [
        optax.adam,
        optax.adafactor,
        lambda lr: optax.chain(optax.clip(9), optax.inject_hyperparams(optax.adamw)(lr)),
    ],
)
@pytest.mark.first_case
def test_an_unfrozen_layer_makes_the_steps_of_a_fresh_optimizer(make):
    def trainer_of(names, **options):
        model = dict.fromkeys("abc", jnp.full(4, 0.5))
        return line_trainer(make(0.01), two_parts, model, trainable=lambda k: k in names, **options)

    def alone(steps):
        (plain := trainer_of("a")).fit(DATA, steps=steps, save_every=False)
        return plain.model["a"]

    trainer = trainer_of("a", name="job")
    for names, steps in ("ab", 400), ("abc", 8):
        trainer.fit(DATA, steps=steps)
        trainer.update(trainable=lambda k, names=names: k in names)
    trainer.fit(DATA, steps=3)
    assert trainer.explain(410).exact
    trainer = trainer_of("abc", name="job", resume=True)
    trainer.fit(DATA, steps=5)
    for name, steps in ("a", 416), ("b", 16), ("c", 8):
        np.testing.assert_allclose(trainer.model[name], alone(steps), rtol=1e-5)


@pytest.mark.slow
def test_an_unfrozen_layer_of_an_nnx_model_keeps_its_count_under_another_chain():
    trainer = jobs.net_trainer(optimizer=optax.adam(1e-3), trainable=nnx.PathContains("head"))
    trainer.fit([jobs.rows(16)], steps=2000)
    trainer.update(trainable=nnx.Param)
    trainer.update(optimizer=optax.chain(optax.clip(9), optax.adam(1e-3)))
    before = np.array(trainer.model.body.kernel[...])
    trainer.fit([jobs.rows(16)], steps=1)
    assert np.median(np.abs(trainer.model.body.kernel[...] - before)) == pytest.approx(
        1e-3, rel=0.01
    )


CONJUGATE = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))


def complex_trainer(tx, **options):
    def loss_fn(params, batch):
        return jnp.abs(params["z"] - (1 + 2j)) ** 2 + 0 * batch["y"]

    return line_trainer(tx, loss_fn, {"z": jnp.zeros((), complex)}, **options)


@pytest.mark.parametrize(
    ("tx", "steps"),
    [(optax.adam(0.2), 150), (optax.lbfgs(), 2), (optax.noisy_sgd(0.2, 1e-6, key=0), 50)],
)
@pytest.mark.first_case
def test_complex_weights_go_downhill(tx, steps):
    (trainer := complex_trainer(tx)).fit(DATA, steps=steps, save_every=False)
    assert complex(trainer.model["z"]) == pytest.approx(1 + 2j, abs=0.01)


@pytest.mark.parametrize("last", [optax.adam(0.1), optax.lbfgs()])
def test_a_chain_that_conjugates_again_is_refused(last):
    with pytest.raises(ValueError, match="Remove part 2 of its chain, stateless"):
        complex_trainer(optax.chain(optax.zero_nans(), CONJUGATE, last))


@pytest.mark.slow
def test_fp8_scales_are_replaced_by_their_gradients():
    batch = {"x": 1000 * X[:16], "y": X[:16]}
    net, tx = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp), optax.adamw(0.03)
    variables = net.init(jax.random.key(0), batch["x"])

    def loss_fn(variables, batch):
        return ((net.apply(variables, batch["x"]) - batch["y"]) ** 2).mean(1)

    state = TrainState.create(apply_fn=None, params=variables, tx=tx)
    step = jax.jit(
        lambda x: x.apply_gradients(grads=jax.grad(lambda v: loss_fn(v, batch).mean())(x.params))
    )
    for _ in range(4):
        state = step(state)
    for trainable in None, lambda name: name.startswith("params"):
        trainer = line_trainer(tx, loss_fn, variables, trainable=trainable)
        trainer.fit([batch], steps=4, save_every=False)
        for ours, theirs in zip(*map(jax.tree.leaves, (trainer.model, state.params)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    with pytest.raises(ValueError, match="Leave accumulate out"):
        line_trainer(tx, loss_fn, variables, accumulate=2).fit([batch], steps=1, save_every=False)


def ring(shape, names, kind=AxisType.Auto):
    """In the order that `jax.make_mesh` gives a v5e-8."""
    devices = jobs.mesh(8).devices[[0, 1, 2, 3, 7, 6, 5, 4]]
    return Mesh(devices.reshape(shape), names, axis_types=(kind,) * len(names))


@pytest.mark.parametrize(
    ("shape", "names", "replicas"),
    [
        ((8,), ("data",), 8),
        ((8,), ("x",), 8),
        ((2, 4), ("model", "batch"), 4),
        ((4, 2), ("model", "data"), 2),
    ],
)
@pytest.mark.first_case
def test_the_mesh_that_is_set_is_used(shape, names, replicas):
    with jax.set_mesh(mesh := ring(shape, names)):
        axes = ("model" if "model" in names else None, None)
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)
        model = nnx.Linear(8, 4, kernel_init=init, rngs=nnx.Rngs(0))
        run = nbtrain.Trainer(model, optax.adam(0.1), jobs.classify).fit(
            [jobs.rows(16)], steps=2, save_every=False
        )
        assert model(jnp.ones((8, 8))).shape == (8, 4)
    assert run.replicas("loss").shape[1] == replicas and model.kernel[...].sharding.mesh == mesh


def test_a_mesh_whose_axes_all_split_weights_is_asked_about():
    mesh = ring((2, 4), ("a", "b"))
    model = {"w": jax.device_put(jnp.zeros((4, 4)), NamedSharding(mesh, PartitionSpec("a", "b")))}
    with pytest.raises(ValueError, match="pass mesh="):
        nbtrain.Trainer(model, optax.sgd(0.1), squared_error)


@pytest.mark.parametrize(
    ("rules", "placed", "shard"),
    [
        ([("mlp", "model")], None, (4, 4)),
        ([], (None, "model"), (4, 4)),
        ([("mlp", "model")], ("model",), (2, 8)),
    ],
)
def test_logical_axes_follow_their_rules_unless_the_weights_are_split(rules, placed, shard):
    init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp"))
    net, mesh = nn.Dense(8, use_bias=False, kernel_init=init), ring((4, 2), ("data", "model"))
    params = net.init(jax.random.key(0), X)
    params = (
        jax.device_put(params, NamedSharding(mesh, PartitionSpec(*placed))) if placed else params
    )
    with nn.logical_axis_rules(rules) if rules else contextlib.nullcontext():
        trainer = nbtrain.Trainer(
            params, optax.adam(0.1), lambda p, b: net.apply(p, b["x"]), mesh=mesh
        )
        trainer.fit(DATA, steps=2, save_every=False)
    for tree in trainer.model, trainer.optimizer.opt_state[0].mu:
        assert jax.tree.leaves(tree)[0].addressable_shards[0].data.shape == shard


offloads = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="its CPU backend cannot")


@offloads
def test_an_array_stays_in_its_kind_of_memory():
    host = NamedSharding(jobs.mesh(1), PartitionSpec(), memory_kind="pinned_host")

    def make(place, **options):
        def loss_fn(params, batch):
            return squared_error(params, batch) * params["base"][0]

        model = {"w": jnp.zeros(4), "base": place(jnp.full(3, 2.0))}
        return line_trainer(None, loss_fn, model, trainable=lambda name: name == "w", **options)

    expected = make(lambda x: x).fit(DATA, steps=4).history()
    for steps in 2, 4:
        trainer = make(lambda x: jax.device_put(x, host), name="a", resume=True)
        trainer.fit(DATA, max_steps=steps)
        assert trainer.model["base"].sharding.memory_kind == "pinned_host"
    assert trainer.run.history().equals(expected)


def test_lookaheads_weights_are_exported_and_loaded():
    tx = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    params = optax.LookaheadParams.init_synced({"w": jnp.zeros(4)})
    start = {"params": params, "opt_state": tx.init(params)}

    def step(state, batch):
        loss, grads = jax.value_and_grad(lambda p: squared_error(p, batch).mean())(
            state["params"].fast
        )
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, {
            "loss": loss
        }

    trainer = nbtrain.Trainer.from_step(start, step, mesh=jobs.mesh(1))
    run, slow = trainer.fit(DATA, steps=4), trainer.model["params"].slow["w"].tolist()
    assert load_file(trainer.export("w.safetensors"))["params.slow.w"].tolist() == slow != [0] * 4
    assert nbtrain.load(start, run)["params"].slow["w"].tolist() == slow
    jobs.as_first_release(run)  # which did not mark them as weights
    fields = json.loads((path := run.path / "state/4/nbtrain.json").read_text())
    path.write_text(json.dumps(fields).replace('"weight": true', '"weight": false'))
    assert nbtrain.load(start, run)["params"].slow["w"].tolist() == slow
    for model in params, params.fast:
        with pytest.raises(TypeError, match="from_step"):
            line_trainer(tx, model=model)


def test_weights_that_are_not_finite_are_not_exported(tmp_path):
    model = {"w": jnp.zeros(4), "mask": jnp.full(2, -jnp.inf)}
    trainer = line_trainer(model=model, trainable=lambda name: name == "w")
    good = trainer.export("w.safetensors").read_bytes()
    with pytest.warns(UserWarning, match="diverged"):
        trainer.fit(line_data(X * np.nan), steps=2)
    with pytest.raises(FloatingPointError, match=r"not finite \(w\)"):
        trainer.export("w.safetensors")
    assert (tmp_path / "w.safetensors").read_bytes() == good


@pytest.mark.parametrize("how", ["warm_start", "load"])
def test_an_optimizer_that_copies_the_weights_starts_from_those_that_were_loaded(how):
    source = jobs.net_trainer().fit(rows := [jobs.rows(16)], steps=1)
    model, tx = jobs.Net(seed=5), optax.contrib.schedule_free_adamw(1e-4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    start = source if how == "warm_start" else None
    trainer = nbtrain.Trainer(model, optimizer, jobs.classify, warm_start=start, mesh=jobs.mesh(1))
    if how == "load":
        nbtrain.load(model, source)
    before = np.array(model.head.kernel[...])
    trainer.fit(rows, steps=2, save_every=False)
    assert 0 < abs(model.head.kernel[...] - before).max() < 1e-3 and trainer.optimizer is optimizer


def test_a_restore_builds_a_later_optimizer_from_the_restored_weights():
    (trainer := line_trainer()).fit(DATA, steps=5)
    trainer.update(optimizer=optax.contrib.schedule_free_adamw(0.05))
    first = trainer.fit(DATA, steps=20).history()["loss"].tolist()
    trainer.restore(5)
    assert trainer.fit(DATA, steps=20).history()["loss"].tolist() == first


def test_an_optimizer_that_refuses_the_loss_trains_as_in_a_plain_loop():
    tx = optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.01))
    (trainer := line_trainer(tx)).fit([batch := next(iter(DATA))], steps=4, save_every=False)
    state = tx.init(params := {"w": jnp.zeros(4)})
    for _ in range(4):
        grads = jax.grad(lambda p: squared_error(p, batch).mean())(params)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(trainer.model["w"], params["w"], rtol=1e-5)


def test_flat_moments_that_start_anew_take_their_count_along():
    weights, tx = {"v": jnp.zeros(2), "w": jnp.zeros(4)}, optax.flatten(optax.adam(0.01))
    options = {"trainable": lambda name: name == "v", "mesh": jobs.mesh(1)}
    trainer = nbtrain.Trainer(weights, tx, squared_error, **options)
    trainer.fit(DATA, steps=500, save_every=False)
    trainer.update(trainable=lambda name: True)
    trainer.fit(DATA, steps=1, save_every=False)
    np.testing.assert_allclose(abs(trainer.model["w"]), 0.01, rtol=1e-3)


@offloads
def test_weights_in_the_hosts_memory_can_be_watched_debugged_and_explained():
    there = NamedSharding(mesh := jobs.mesh(1), PartitionSpec(), memory_kind="pinned_host")
    weights = jax.device_put({"w": jnp.zeros(4)}, there)
    trainer = nbtrain.Trainer(weights, optax.sgd(0.1), squared_error, mesh=mesh, watch="weights")
    run = trainer.fit(DATA, steps=3, save_every=False)
    assert len(run.tensor("weights/w"))
    if jax.__version_info__ >= (0, 11):
        pytest.skip("its CPU backend cannot copy a step's result there")
    assert trainer.debug(DATA).shape == (8,)
    why = trainer.explain(2)
    assert why.exact and why.examples["loss"].mean() == pytest.approx(run.history()["loss"][2])
