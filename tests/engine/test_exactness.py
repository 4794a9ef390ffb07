import functools
import itertools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.engine.data import device_feed
from nbtrain.engine.mesh import MeshConfig
from tests import jobs
from tests.support import slow, tensorboard_values


class ConvNet(nnx.Module):
    def __init__(self, groups=1):
        self.conv = nnx.Conv(2, 4, 3, feature_group_count=groups, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(1))

    def __call__(self, x):
        x = nnx.max_pool(self.conv(x.reshape(-1, 4, 2)), (2,), (2,))
        return self.dropout(x).mean(1)


MODELS = {"dense": functools.partial(jobs.Net, noisy=True), "conv": ConvNet}
MODELS["grouped"] = functools.partial(ConvNet, groups=2)  # it stays outside the loop


@pytest.mark.parametrize("model", ["dense", *slow("conv")])
def test_eight_devices_match_a_plain_loop(model):
    data, reference = nbtrain.Arrays(jobs.rows(115), 32, shuffle=True), MODELS[model]()
    expected = jobs.plain_loop(reference, jobs.sgd(), jobs.classify, data)
    trainer = nbtrain.Trainer(MODELS[model](), jobs.sgd(), jobs.classify, mesh=jobs.mesh(8))
    run = trainer.fit(data, epochs=1, save_every=False)
    np.testing.assert_allclose(run.history()["loss"], [x.mean() for x in expected], rtol=1e-5)
    for loss, found in zip(expected, run.replicas("loss").to_numpy(), strict=True):
        each = -(-len(loss) // 8)
        parts = [loss[r * each : (r + 1) * each] for r in range(8)]
        np.testing.assert_allclose(
            found, [p.mean() if len(p) else np.nan for p in parts], rtol=1e-4
        )
    jobs.assert_close(trainer.model, reference)


def test_xlas_own_convolution_runs_outside_any_loop_on_a_cpu():
    def loops(model):
        model.eval()
        trainer = nbtrain.Trainer(model, jobs.sgd(), jobs.classify, mesh=jobs.mesh(1))
        return trainer.dry_run(nbtrain.Arrays(jobs.rows(64), 8)).hlo.count(" while(")

    assert [loops(one) for one in (jobs.Net(), ConvNet(), ConvNet(groups=2))] == [1, 1, 0]


@pytest.mark.parametrize(
    ("model", "devices"), [("dense", 8), ("dense", 1), ("conv", 1), ("grouped", 8)]
)
@pytest.mark.first_case
def test_chunk_sizes_give_the_same_bits(model, devices):
    def loss_fn(model, batch):
        loss, metrics = jobs.classify(model, batch)
        return loss, metrics | {"total": nbtrain.Tensor(loss.sum()[None], "sum")}

    def train(size):
        trainer = nbtrain.Trainer(MODELS[model](), jobs.sgd(), loss_fn, mesh=jobs.mesh(devices))
        data, log = nbtrain.Arrays(jobs.rows(307), 32, shuffle=True), jobs.Log()
        run = trainer.fit(data, epochs=3, steps_per_chunk=size, callbacks=[log] * (size != "auto"))
        recorded = run.history().to_numpy(), run.replicas("loss").to_numpy(), run.tensor("total")
        return (jobs.arrays_of(trainer.model), *recorded), [e.metrics for e in log.of("EpochEnd")]

    small, large, auto = map(train, (3, 1000, "auto"))
    np.testing.assert_equal(small, large)
    np.testing.assert_equal(small[0], auto[0])


@pytest.mark.parametrize("place", ["dealt", "gathered", "host"])
def test_arrays_give_the_same_rows_wherever_they_live(place, monkeypatch):
    if place == "gathered":
        monkeypatch.setattr(device_feed, "_DEALT_BYTES", 0)
    if place == "host":
        monkeypatch.setattr(MeshConfig, "room_for_data", lambda self: 0)
    data = nbtrain.Arrays(np.arange(29.0), 12, shuffle=True, seed=3)
    trainer = jobs.counter_trainer(8, loss_fn=lambda m, x: (x, {"x": nbtrain.Tensor(x, "each")}))
    trainer.fit(data, steps=2, save_every=False)
    assert trainer.debug(data)[0].tolist() == list(data)[2].tolist()
    run = trainer.fit(data, epochs=2, save_every=False)
    first, second = np.concatenate([run.tensor("x", step) for step in range(1, 7)]).reshape(2, 29)
    assert first.tolist() == np.concatenate(list(data)).tolist()
    assert sorted(first) == sorted(second) == [*range(29)]
    assert second[:6].tolist() == [3, 24, 16, 28, 14, 26]  # stored positions rely on this order


period = st.none() | st.integers(1, 9)


@settings(max_examples=60)
@given(
    rows=st.integers(1, 15),
    resident=st.booleans(),
    budget=st.sampled_from(["epochs", "max_steps", "steps"]),
    amount=st.integers(1, 20),
    chunk=st.just("auto") | st.integers(1, 12),
    per_epoch=period,
    eval_every=period,
    save_every=st.none() | st.integers(4, 12),
    stop_at=st.none() | st.integers(1, 25),
    listening=st.booleans(),
)
def test_any_schedule_matches_a_plain_loop(
    rows, resident, budget, amount, chunk, per_epoch, eval_every, save_every, stop_at, listening
):
    values = np.arange(rows, dtype=np.float32)
    batches = [values[i : i + 2] for i in range(0, rows, 2)]
    length = per_epoch or len(batches)
    amount = amount % 3 + 1 if budget == "epochs" else amount
    total = amount * length if budget == "epochs" else amount
    last = min(total, stop_at or total)

    w, expected, history, evaluations, epoch = np.float32(0), [], [], {}, []
    for step, batch in enumerate(itertools.islice(itertools.cycle(batches), last), 1):
        history.append(np.mean((batch - w) ** 2))
        epoch += list((batch - w) ** 2)
        w += 0.2 * np.mean(batch - w)
        if step % (eval_every or length) == 0 or step == total:
            expected.append(("Evaluation", step, step // length))
            evaluations[step] = np.mean((values - w) ** 2)
        if step % length == 0:
            expected.append(
                ("EpochEnd", step, step // length, pytest.approx(np.mean(epoch), abs=1e-3))
            )
            epoch = []
        if step == last or (save_every and step % save_every == 0):
            expected.append(("Checkpoint", step, step // length))

    def describe(event):
        mean = [event.metrics["loss"]] if isinstance(event, nbtrain.events.EpochEnd) else []
        return (type(event).__name__, event.step, event.epoch, *mean)

    with tempfile.TemporaryDirectory() as folder:
        model, log = jobs.Counter(), jobs.Log()
        trainer = nbtrain.Trainer(
            model, optax.sgd(0.1), lambda m, x: (x - m.w[...]) ** 2, dir=folder, mesh=jobs.mesh(1)
        )
        data = nbtrain.Arrays(values, 2) if resident else batches
        stopper = [nbtrain.Every(stop_at, lambda trainer: trainer.stop())] if stop_at else []
        run = trainer.fit(
            data,
            **{budget: amount},
            steps_per_chunk=chunk,
            steps_per_epoch=per_epoch,
            eval_data=data,
            eval_every=eval_every,
            save_every=save_every,
            keep=None,
            callbacks=[log] * listening + stopper,
        )
        assert (run.status, trainer.step) == ("finished" if last == total else "stopped", last)
        assert model.w[...] == pytest.approx(w, abs=1e-4)
        table = run.history()
        assert list(table.index) == [*range(1, last + 1)]
        np.testing.assert_allclose(table["loss"], history, atol=1e-3)
        found = table["eval/loss"].dropna().to_dict() if "eval/loss" in table else {}
        assert found == pytest.approx(evaluations, abs=1e-3)
        assert jobs.checkpoints(trainer) == [e[1] for e in expected if e[0] == "Checkpoint"]
    if listening:
        chunks = log.of("Chunk")
        assert [describe(e) for e in log[1:-1] if not any(e is c for c in chunks)] == expected
        assert [c.step for c in chunks] == list(np.cumsum([c.num_steps for c in chunks]))
        assert [event.step for event in log] == sorted(event.step for event in log)
        assert (log[0].total_steps, log[-1].status) == (
            total,
            "finished" if last == total else "stopped",
        )


@pytest.mark.slow
def test_fashion_mnist_end_to_end(fashion_mnist):
    train, test = fashion_mnist
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(784, 256, rngs=rngs), jax.nn.relu, nnx.Linear(256, 10, rngs=rngs)
    )

    def loss_fn(model, batch):
        logits, labels = model(batch["image"].reshape(-1, 784)), batch["label"]
        confusion = jnp.zeros((10, 10), jnp.int32).at[labels, logits.argmax(-1)].add(1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels), {
            "accuracy": logits.argmax(-1) == labels,
            "confusion": nbtrain.Tensor(confusion, "sum"),
        }

    trainer = nbtrain.Trainer(model, optax.adam(1e-3), loss_fn, mesh=jobs.mesh(4))
    data = nbtrain.Arrays(train, 128, shuffle=True)
    run = trainer.fit(data, epochs=3, eval_data=nbtrain.Arrays(test, 1000))
    print("accuracy", run.summary["eval/accuracy"])
    assert trainer.optimizer.step[...] == len(run.history()) == 1407
    assert run.summary["eval/accuracy"] > 0.84
    confusion = run.tensor("eval/confusion")
    assert confusion.sum() == 10_000
    np.testing.assert_array_equal(tensorboard_values(run.path, "eval/confusion")[1][-1], confusion)
    assert tensorboard_values(run.path, "loss")[1] == run.history()["loss"].tolist()
