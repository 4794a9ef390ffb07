"""Jobs that draw their own examples: a physics-informed network, and PPO."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from tests import jobs
from tests.fit import drawn


def pinn(lr=0.01, devices=1, loss_fn=drawn.poisson, **options):
    options.setdefault("mesh", jobs.mesh(devices))
    return nbtrain.Trainer(drawn.layers((1, 16, 1)), optax.adam(lr), loss_fn, **options)


def ppo(lr=3e-3, **options):
    return nbtrain.Trainer.from_step(*drawn.ppo(lr), mesh=jobs.mesh(1), **options)


def leaves(tree):
    return list(map(np.asarray, jax.tree.leaves(tree)))


def assert_close(a, b):
    for x, y in zip(leaves(a), leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.first_case
def test_a_pinn_equals_its_scan_and_splits_its_points(devices):
    trainer, log = pinn(devices=devices, eval_fn=drawn.error), jobs.Log()
    run = trainer.fit(steps=30, eval_every=10, callbacks=[log], save_every=False)
    params, losses = drawn.pinn_scan(30, optax.adam(0.01))
    assert_close((trainer.model, np.array(jobs.losses(trainer))), (params, losses))
    assert run.history("eval/error").index.tolist() == [10, 20, 30]
    assert run.summary["eval/error"] == pytest.approx(float(drawn.error(params)["error"]), 1e-3)
    assert trainer.evaluate().metrics["error"] == run.summary["eval/error"]
    first = drawn.poisson(drawn.layers((1, 16, 1)), drawn.keys(1)[0])[0]
    assert_close(run.replicas("loss").iloc[0].to_numpy(), first.reshape(devices, -1).mean(1))
    assert sum(chunk.num_examples for chunk in log.of("Chunk")) == 30 * 64
    assert trainer.debug()[0].shape == (64,)
    if devices > 1:  # each computes its own points alone
        report = trainer.dry_run()
        assert set(report.collectives) == {"all-reduce"} and "f32[64,16]" not in report.hlo


@pytest.mark.slow
def test_ppo_equals_its_scan_and_has_the_mean_return_of_the_ended_episodes():
    trainer, (first, update) = ppo(), drawn.ppo()
    history = trainer.fit(steps=8, save_every=False).history()
    last, metrics = jax.lax.scan(update, first, drawn.keys(8))
    assert_close((trainer.model, history["loss"].to_numpy()), (last, metrics["loss"]))
    returns, done = np.asarray(metrics["return"].values), np.asarray(metrics["return"].weights)
    expected = [
        x[ended].mean() if ended.any() else np.nan for x, ended in zip(returns, done, strict=True)
    ]
    assert done.any()
    assert_close(history["return"].to_numpy(), np.array(expected))


@pytest.mark.parametrize("make", [pinn, ppo])
@pytest.mark.slow
def test_a_resume_a_fork_an_explanation_and_a_sweep_need_no_data(make):
    whole = make(name="whole")
    whole.fit(steps=8)
    stop = nbtrain.Every(3, lambda trainer: trainer.stop())
    make(name="split").fit(steps=8, callbacks=[stop])
    resumed = make(name="split", resume=True)
    resumed.fit(callbacks=())
    fork = make(name="whole", resume=True).fork(4)
    fork.fit()
    for other in resumed, fork:
        np.testing.assert_equal(leaves(other.model), leaves(whole.model))

    why = resumed.explain(5)
    assert why.exact and why.batch is None and len(why.examples) == (64 if make is pinn else 0)
    assert "batch" not in str(why) and "nan" not in str(why).lower()
    if make is pinn:
        assert why.examples["loss"].mean() == pytest.approx(jobs.losses(whole)[4], 1e-5)

    members = nbtrain.sweep(make, {"lr": [1e-3, 0.01 if make is pinn else 3e-3]}, steps=8)
    assert members[1].history("loss").equals(whole.run.history("loss"))
    assert not members[0].history("loss").equals(whole.run.history("loss"))


def test_a_stopped_fit_keeps_its_evaluations_and_a_backfill_adds_the_same():
    stop = nbtrain.Every(6, lambda trainer: trainer.stop())
    pinn(name="a", eval_fn=drawn.error).fit(steps=12, eval_every=4, callbacks=[stop])
    evaluated = pinn(name="a", resume=True, eval_fn=drawn.error).fit(callbacks=())
    assert pinn(name="b").fit(steps=12).history().columns.tolist() == ["loss", "x", "ends"]
    filled = pinn(name="b", resume=True).backfill(eval_fn=drawn.error, eval_every=4)
    assert len(filled.history("eval/error")) == 3
    assert filled.history("eval/error").equals(evaluated.history("eval/error"))


@pytest.mark.slow
def test_the_point_behind_a_nan_is_named_and_the_advice_works():
    def risky(params, key):
        loss, metrics = drawn.poisson(params, key)
        return loss + 0 * jnp.log(metrics["x"] - 0.004), metrics

    trainer = pinn(loss_fn=risky)
    with pytest.warns(UserWarning, match="diverged") as caught:
        trainer.fit(steps=60)
    why = trainer.explain()
    assert why.origin.operation == "log" and why.examples["x"][0] < 0.004
    assert np.isnan(why.examples["loss"]).sum() == 1
    assert f"row {why.examples['row'][0]}" in str(why) and "data=" not in str(caught[0].message)
    scope = {"trainer": trainer}
    exec("\n".join(why._summary.lines), scope)
    assert (scope["run"].status, scope["run"].step) == ("finished", 60)


def test_the_first_fit_decides():
    def either(params, key):
        return (params["w"] * (key if key.ndim else jax.random.normal(key, (2,))).sum()).sum()

    jobs.line_trainer(loss_fn=either, name="with").fit(jobs.numbered(2), steps=2)
    jobs.line_trainer(loss_fn=either, name="without").fit(steps=2)
    with pytest.raises(TypeError, match="trains on data"):
        jobs.line_trainer(loss_fn=either, name="with", resume=True).fit(steps=1)
    with pytest.raises(ValueError, match="trains without data"):
        jobs.line_trainer(loss_fn=either, name="without", resume=True).fit([1], steps=1)


def test_a_resume_with_another_objective_is_refused():
    pinn(name="job").fit(steps=2)
    other = pinn(name="job", resume=True, loss_fn=lambda p, key: 2 * drawn.poisson(p, key)[0])
    with pytest.raises(ValueError, match="another objective"):
        other.fit(steps=2)


def test_data_may_still_be_evaluated_on_and_predicted():
    grid = nbtrain.Arrays(np.linspace(0, 3, 8, dtype=np.float32)[:, None], 8)
    trainer = pinn(eval_fn=lambda params, x: {"u": drawn.mlp(params, x)})
    run = trainer.fit(steps=2, eval_data=grid, save_every=False)
    assert run.summary["eval/u"] == pytest.approx(trainer.predict(grid, drawn.mlp).mean(), 1e-5)


def test_a_fit_on_data_may_evaluate_without():
    trainer = jobs.line_trainer(eval_fn=lambda params: {"size": jnp.abs(params["w"]).sum()})
    sizes = trainer.fit(jobs.line_data(), epochs=2, save_every=False).history("eval/size")
    assert sizes.index.tolist() == [8, 16]
    assert sizes.iloc[-1, 0] == pytest.approx(float(jnp.abs(trainer.model["w"]).sum()))


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"accumulate": 2}, {"steps": 1}, "accumulate splits a batch"),
        ({}, {"epochs": 1}, "no pass to make an epoch"),
        ({"watch": "examples"}, {"steps": 1}, "there is no data"),
        ({}, {"steps": 1, "eval_data": [np.ones(2)]}, r"eval_fn\(model, batch\)"),
        ({"loss_fn": lambda params, unused: 0.0}, {"steps": 1}, "takes a batch"),
        ({"loss_fn": lambda params: 0.0}, {"data": [np.ones(2)], "steps": 1}, "cannot be called"),
        ({"loss_fn": lambda params: (0.0, {"a": jnp.ones(3)})}, {"steps": 1}, "Take its mean"),
    ],
)
def test_a_mistake_is_named_before_training(options, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pinn(**options).fit(**arguments)
    assert not nbtrain.runs()


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 2), (1, 3)])
def test_weighted_values_of_any_shape_are_a_weighted_mean(devices, accumulate):
    def loss_fn(model, batch):
        flat = batch.reshape(-1)
        three = nbtrain.Weighted(jnp.arange(3.0), jnp.array([0, 1, 3]))
        return nbtrain.Weighted(jobs.echo(model, flat), flat > 3), {"three": three}

    batch = np.arange(16, dtype=np.float32).reshape(8, 2)
    trainer = jobs.counter_trainer(devices, loss_fn=loss_fn, accumulate=accumulate)
    summary = trainer.fit([batch], steps=1, save_every=False).summary
    assert (summary["loss"], summary["three"]) == (batch[batch > 3].mean(), 1.75)
    assert jobs.updates(trainer) == pytest.approx(1)
    assert trainer.examples([batch])["loss"].dropna().tolist() == batch.mean(1)[:1:-1].tolist()


def test_a_metric_without_weight_has_no_value_at_that_step():
    def update(state, step):
        ended = jnp.arange(2) == step % 4
        return state + 1, {
            "loss": state + jnp.zeros(2),
            "return": nbtrain.Weighted(jnp.ones(2) * step, ended),
        }

    trainer = nbtrain.Trainer.from_step(jnp.zeros(()), update, mesh=jobs.mesh(2))
    run = trainer.fit(steps=8, steps_per_chunk=3)
    assert run.history("return")["return"].to_dict() == {1: 0, 2: 1, 5: 4, 6: 5}
    assert (run.summary["return"], len(run.replicas("return"))) == (5, 4)
    assert trainer.explain(7).exact


def test_data_for_a_function_without_a_batch_is_named_as_the_cause():
    trainer = nbtrain.Trainer(drawn.layers((1, 4, 1)), optax.sgd(0.1), drawn.poisson)
    with pytest.raises(TypeError) as caught:
        trainer.fit([{"x": np.ones(8)}], steps=1)
    assert "its parameter key has got the batch" in caught.value.__notes__[0]
