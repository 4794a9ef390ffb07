import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain import Tensor, Weighted
from tests import jobs
from tests.jobs import Log, counter_trainer, echo, numbered, updates


def weighted(model, batch):
    return Weighted(echo(model, batch["value"]), batch["weight"])


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("loss_fn", [echo, lambda model, batch: echo(model, batch).mean()])
def test_each_example_counts_once(devices, loss_fn):
    trainer, log = counter_trainer(devices, loss_fn=loss_fn), Log()
    data = nbtrain.Arrays(np.arange(10.0), 4)
    trainer.fit(data, epochs=1, eval_data=data, callbacks=[log])
    assert log.of("EpochEnd")[0].metrics == log.of("Evaluation")[0].metrics == {"loss": 4.5}
    assert log.of("Evaluation")[0].batches["loss"].tolist() == [1.5, 5.5, 8.5]


def test_uneven_replicas_give_the_one_device_mean():
    data = nbtrain.Arrays(jobs.rows(499), 64)
    one, eight = (jobs.net_trainer(devices).evaluate(data) for devices in (1, 8))
    assert one.num_examples == eight.num_examples == 499
    assert eight.metrics == pytest.approx(one.metrics, rel=1e-6)


def test_replicas_hold_consecutive_rows_and_nan_without_any():
    run = counter_trainer(8).fit([np.arange(19.0), np.arange(3.0)], epochs=1, save_every=False)
    nan = np.nan
    expected = [[1, 4, 7, 10, 13, 16, 18, nan], [0, 1, 2, nan, nan, nan, nan, nan]]
    np.testing.assert_array_equal(run.replicas("loss"), expected)
    assert run.history()["loss"].tolist() == [9, 1]


def test_a_replica_of_weight_zero_is_a_dash(capsys):
    trainer = counter_trainer(2, loss_fn=weighted)
    batch = {"value": np.array([np.nan, 7, 1, 4]), "weight": np.array([0, 0, 2, 1])}
    run = trainer.fit([batch], steps=1, display="text", save_every=False)
    np.testing.assert_array_equal(run.replicas("loss"), [[np.nan, 2]])
    assert (run.summary["loss"], updates(trainer)) == (2, 1)
    assert "cpu:0 –" in " ".join(capsys.readouterr().out.split())


def test_no_weight_at_all_is_no_divergence():
    trainer, log = counter_trainer(loss_fn=weighted), Log()
    data = [{"value": np.full(2, 3.0), "weight": np.full(2, weight)} for weight in (0.0, 1.0)]
    run = trainer.fit(data, epochs=1, callbacks=[log])
    np.testing.assert_array_equal(jobs.losses(trainer), [np.nan, 3])
    assert (run.status, updates(trainer), log.of("EpochEnd")[0].metrics) == (
        "finished",
        1,
        {"loss": 3},
    )


def test_weights_align_with_the_leading_axes():
    batch = {"value": np.array([[1.0, 3], [10, 30]]), "weight": np.array([3.0, 1])}
    assert counter_trainer(loss_fn=weighted).evaluate([batch]).metrics == {"loss": 6.5}


def test_sums_are_wider_than_bfloat16():
    trainer = counter_trainer(
        loss_fn=lambda model, x: (x.astype(jnp.bfloat16), {"n": Tensor(jnp.bfloat16(1), "sum")})
    )
    result = trainer.evaluate(nbtrain.Arrays(np.ones(300_000), 1000))
    assert (result.metrics["loss"], result.tensors["n"]) == (1, 300)


def with_tensors(model, x):
    tensors = {name: Tensor(jnp.stack([x.mean(), 1.0]), name) for name in ("last", "sum", "mean")}
    return echo(model, x), tensors | {
        "each": Tensor(x, "each"),
        "big": Tensor(jnp.int32(2**30), "sum"),
    }


@pytest.mark.parametrize("devices", [1, 8])
def test_tensors_are_reduced_as_asked(devices):
    data = nbtrain.Arrays(np.arange(10.0), 4)
    trainer = counter_trainer(devices, loss_fn=with_tensors)
    run = trainer.fit(data, epochs=2, steps_per_chunk=2, eval_data=data, save_every=False)
    for prefix in ("", "eval/"):
        for step in (3, 6):
            found = {
                k: run.tensor(prefix + k, step).tolist() for k in ("last", "sum", "mean", "big")
            }
            assert found == {"last": [8.5, 1], "sum": [15.5, 3], "mean": [4.5, 1], "big": 3 * 2**30}
    assert [run.tensor("each", step).tolist() for step in (2, 3)] == [[4, 5, 6, 7], [8, 9]]
    assert run.tensor("eval/each").tolist() == [*range(10)]
    assert run.tensors().query("key == 'sum'")["step"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda x: (x, jnp.zeros((2, 3))), r'return loss, \{"accuracy"'),
        (lambda x: None, "returned NoneType"),
        (lambda x: {"loss": x}, "returned dict"),
        (
            lambda x: (x, {"c": jnp.zeros((10, 10))}),
            r"'c' has shape \(10, 10\).*\(2\).*nbtrain.Tensor",
        ),
        (lambda x: jnp.zeros(5), r"The loss has shape \(5,\)"),
        (lambda x: Tensor(x), "cannot be a Tensor"),
        (lambda x: (x, {"note": "text"}), "'note' is a str"),
        (lambda x: (x, {"loss": x}), "Rename"),
        (lambda x: Weighted(x, jnp.ones(3)), r"weights of shape \(3,\)"),
        (lambda x: (x, {"t": Tensor(x, "max")}), "reduce must be one of"),
        (lambda x: (x, {"t": Tensor(jnp.zeros((2**14, 2**14)))}), "limit is 256 MiB"),
    ],
)
def test_bad_results_are_explained(returned, message):
    trainer = counter_trainer(loss_fn=lambda model, x: returned(x))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(numbered(1), steps=1)
    assert trainer.step == 0


@pytest.mark.parametrize("chunk", [1, 5, 100])
@pytest.mark.first_case
def test_divergence_names_the_step_and_the_replica(chunk):
    trainer, data = jobs.net_trainer(8), jobs.rows(320)
    data["x"][6 * 16 + 5] = np.nan
    data = nbtrain.Arrays(data, 16)
    with pytest.warns(UserWarning, match="step 7: loss is nan on replica 2"):
        run = trainer.fit(data, epochs=3, steps_per_chunk=chunk, eval_data=data)
    assert (run.status, run.step, trainer.step, trainer.epoch) == ("diverged", 7, 7, 0)
    assert list(run.history().index) == [*range(1, 8)]
    assert jobs.checkpoints(trainer) == []
    with pytest.raises(FloatingPointError, match="not finite"):
        trainer.fit(data, steps=1)


def test_other_losses_diverge_too_but_other_metrics_do_not():
    data = numbered(4)

    def fit(name, **options):
        trainer = counter_trainer(loss_fn=lambda model, x: (echo(model, x), {name: 1 / (x - 2)}))
        return trainer.fit(data, epochs=1, **options)

    with pytest.warns(UserWarning, match="step 3: aux_loss is inf"):
        assert fit("aux_loss").status == "diverged"
    assert fit("ratio").status == fit("aux_loss", stop_on_nan=False).status == "finished"


def test_accumulate_weighs_parts_by_their_tokens():
    def loss_fn(model, batch):
        return Weighted(batch["loss"] * (1 + model.w[...]), batch["mask"])

    batch = {"loss": np.array([[4.0, 9, 9], [0, 0, 0]]), "mask": np.array([[1, 0, 0], [1, 1, 1]])}
    trainer = counter_trainer(loss_fn=loss_fn, accumulate=2)
    assert trainer.fit([batch], steps=1, save_every=False).summary["loss"] == 1.0
    assert updates(trainer) == -1.0


def test_the_optimizer_gets_the_loss():
    by_value = optax.GradientTransformationExtraArgs(
        lambda params: (),
        lambda grads, state, params, *, value: (optax.tree.scale(-value, grads), state),
    )
    trainer = nbtrain.Trainer(jobs.Counter(), by_value, echo)
    trainer.fit(numbered(5), epochs=1, save_every=False)
    assert updates(trainer) == 10
