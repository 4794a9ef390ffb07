"""Planted causes, which `explain` must find with no foresight."""

import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from tests import jobs
from tests.engine.models.libraries import Equinox, Linen, TrainState
from tests.replay import planted
from tests.replay.planted import ROW
from tests.support import files, output_of, script

BAD_STEPS = planted.steps_with_the_row(3)
QUICK = {("label", 1), ("outlier", 8), ("sqrt", 1)}


def fit(trainer, data, **options):
    """What the fit warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        trainer.fit(data, **options)
    return "".join(str(one.message) for one in caught if one.category is UserWarning)


def assert_finds(why, cause, devices):
    worst, order = (
        why.examples.iloc[0],
        np.stack([*map(planted.data()._order, range(3))]).reshape(-1, 32)[why.step - 1],
    )
    assert why.exact and why.step in BAD_STEPS[: 3 if cause in ("label", "outlier") else 1]
    assert (worst.row, worst.id, worst.replica) == (
        ROW,
        "a777",
        list(order).index(ROW) * devices // 32,
    )
    assert "ow 777 (id a777)" in str(why).splitlines()[0]
    assert why.batch["id"].tolist() == [f"a{row}" for row in order]
    if cause == "sqrt":
        found = why.origin.file, why.origin.line, why.origin.operation, why.origin.backward
        assert found == (planted.__file__, planted.SQRT_LINE, "sqrt", True)
        assert np.isfinite(why.examples.loss).all() and "jnp.sqrt(" in str(why)
    else:
        assert (why.origin and why.origin.column) == ("batch['x']" if cause == "nan" else None)


@pytest.mark.parametrize(
    ("cause", "devices"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.heavy)
        for case in ((cause, devices) for cause in planted.CAUSES for devices in (1, 8))
    ],
)
@pytest.mark.first_case
def test_it_finds_the_cause_and_its_lines_finish_the_training(cause, devices, names):
    devices = min(devices, jax.device_count())
    names |= {
        "trainer": (trainer := planted.trainer(devices)),
        "data": (data := planted.data(cause)),
    }
    message = fit(trainer, data, epochs=3)
    assert bool(message) == (cause in ("nan", "sqrt"))
    history, saved, arrays = trainer.run.history(), files("runs/run/state"), planted.arrays(trainer)
    if message:
        assert "ow 777" in message and ("jnp.sqrt(" in message) == (cause == "sqrt")
    else:
        message = names["why"] = trainer.explain()
    planted.follow(message, names)
    assert_finds(names["why"], cause, devices)
    assert names["run"].step == 300 and names["why"].step in names["run"].changes().step.tolist()
    np.testing.assert_equal(planted.arrays(trainer), arrays)
    assert trainer.run.history().equals(history) and files("runs/run/state") == saved

    names["trainer"] = resumed = planted.trainer(devices, resume=trainer.run)
    assert resumed.run.spikes().step[0] - names["why"].step == (cause == "sqrt")
    assert_finds(why := resumed.explain(data=data), cause, devices)
    planted.follow(why, names)


@pytest.mark.heavy
@pytest.mark.parametrize("cause", planted.CAUSES)
def test_a_new_process_finds_it_too(cause):
    message = fit(planted.trainer(name="job"), planted.data(cause), epochs=3)
    code = f"""
        from tests.replay import planted, test_explain
        trainer, data = planted.trainer(name="job", resume=True), planted.data({cause!r})
        why = trainer.explain(data=data)
        test_explain.assert_finds(why, {cause!r}, 1)
        planted.follow({message!r} or why, globals())
    """
    output_of(script(code))
    assert nbtrain.runs()["job-fork"].step == 300


def spoilt(row=37, value=np.nan):
    rows = jobs.rows(64)
    rows["x"][row, 0] = value
    return nbtrain.Arrays(rows, 16)


@pytest.mark.heavy
@pytest.mark.parametrize("library", [Linen, Equinox, TrainState])
def test_every_kind_of_model(library, names):
    options = {} if library is TrainState else {"accumulate": 2, "fsdp": True}
    names["trainer"] = trainer = library().trainer(mesh=jobs.mesh(2), **options)
    planted.follow(fit(trainer, spoilt(), epochs=2), names)
    why = names["why"]
    assert (why.step, why.exact, why.examples.row[0], why.origin.column) == (
        3,
        True,
        37,
        "batch['x']",
    )
    (plain := library().trainer(mesh=jobs.mesh(2), **options)).fit(spoilt(), steps=2)
    for ours, theirs in zip(*map(jax.tree.leaves, (why.model, plain.model)), strict=True):
        assert not hasattr(ours, "dtype") or (ours == theirs).all()


def mean_loss(model, batch):
    decay = 0.1 * (model.head.kernel[...] ** 2).sum()  # its first axis is as long as the batch
    return jobs.classify(model, batch)[0].mean() + decay


def token_loss(model, batch):
    return nbtrain.Weighted((model(batch["x"]) - 1) ** 2, jnp.arange(4) <= batch["y"][:, None])


def masked_mean(model, batch):
    loss = token_loss(model, batch)
    return (loss.values * loss.weights).reshape(-1).sum() / loss.weights.sum()


@pytest.mark.parametrize(
    ("loss_fn", "accumulate"), [(mean_loss, 1), (token_loss, 3), (masked_mean, 1)]
)
@pytest.mark.first_case
def test_examples_and_layers_equal_what_plain_jax_gives(loss_fn, accumulate):
    data = nbtrain.Arrays(jobs.rows(48), 16)
    trainer = jobs.net_trainer(
        2, loss_fn=loss_fn, optimizer=optax.sgd(0.1), accumulate=accumulate, watch="layers"
    )
    run, why, batch = trainer.fit(data, epochs=1), trainer.explain(3), list(data)[2]
    tokens = token_loss(why.model, batch)
    sums, counts = (tokens.values * tokens.weights).sum(1), tokens.weights.sum(1)
    expected = {
        mean_loss: jobs.classify(why.model, batch)[0],
        token_loss: sums / counts,
        masked_mean: sums / counts.mean(),
    }
    np.testing.assert_allclose(why.examples.sort_values("row").loss, expected[loss_fn], 1e-5)
    grads = nnx.grad(mean_loss if loss_fn is mean_loss else masked_mean)(why.model, batch)
    norms = [np.linalg.norm(leaf) for leaf in jax.tree.leaves(grads)]
    weights = [np.linalg.norm(leaf) for leaf in jax.tree.leaves(nnx.state(why.model))]
    watched = run.tensor("layers/norms", 3)
    np.testing.assert_allclose(watched, [norms, np.multiply(norms, 0.1), weights], 1e-3)
    np.testing.assert_allclose(
        why.layers[["grad_norm", "update_norm", "weight_norm"]].T, watched, 1e-3
    )
    np.testing.assert_allclose(
        why.layers.grad_ratio, watched[0] / run.tensor("layers/norms", 2)[0], 1e-3
    )
    assert list(why.layers.index) == ["body.bias", "body.kernel", "head.bias", "head.kernel"]


def in_a_scan(w, x):
    def turn(carry, column):
        return carry + jnp.log(column * w[0]), None  # the culprit

    return jax.lax.scan(turn, jnp.zeros(len(x)), x.T)[0]


def in_a_branch(w, x):
    def taken():
        return 1 / (x * w).min(1)  # the culprit

    return jax.lax.cond(w[0] > 0, taken, lambda: jnp.log(-x.sum(1)))


def in_a_library(w, x):
    jnp.linalg.norm(x[:, 1:2], axis=1)
    return jax.checkpoint(lambda w: jnp.linalg.norm(x[:, 1:2] * w[1], axis=1))(w)  # the culprit


def behind_a_mask(w, x):
    scores = jnp.where(jnp.arange(3) < 2, x * w, -jnp.inf)
    unused = jnp.log(x - 5)[:, 0]
    scores = scores + x / x  # the culprit
    return jax.nn.softmax(scores)[:, 0] + jnp.stack([unused, x[:, 0]])[jnp.ones((), int)]


@pytest.mark.parametrize(
    ("function", "operation", "backward", "accumulate"),
    [
        (in_a_scan, "log", False, 1),
        (in_a_branch, "div", False, 1),
        (in_a_library, "sqrt", True, 3),
        (behind_a_mask, "div", False, 2),
    ],
)
@pytest.mark.first_case
def test_the_origin_is_found_through_control_flow_and_beside_harmless_values(
    function, operation, backward, accumulate
):
    x = np.ones((8, 3), np.float32)
    x[5, 1] = 0
    trainer = nbtrain.Trainer(
        jnp.ones(3), optax.adam(0.1), function, mesh=jobs.mesh(2), accumulate=accumulate
    )
    trainer.fit([x + 1, x], epochs=1, stop_on_nan=False, save_every=False)
    why = trainer.explain()
    assert (why.step, why.origin.operation, why.origin.backward) == (2, operation, backward)
    assert "# the culprit" in str(why) and "for row 5 of the batch" in str(why)


def test_a_weight_that_no_loss_reads_for_a_while_is_traced_to_its_step():
    def loss_fn(w, batch):
        return jnp.sqrt(w[batch["token"]] * batch["size"])

    data = [
        {"token": np.array([i == 3 or i == 14, 0], int), "size": np.array([i != 3, 1.0])}
        for i in range(20)
    ]
    trainer = nbtrain.Trainer(jnp.ones(2), optax.sgd(0.01), loss_fn, mesh=jobs.mesh(1))
    message = fit(trainer, data, epochs=1)
    assert "diverged at step 15" in message and "gradient not finite at step 4" in message
    assert trainer.fork().step == 3


def squared(w, batch):
    return (batch["x"] @ w - batch["y"]) ** 2


@pytest.mark.parametrize("rate", [3.0, 1e4])
def test_a_rate_that_is_too_high_gets_a_lower_one_that_was_tried(rate, names):
    names["trainer"] = trainer = nbtrain.Trainer(
        jnp.zeros(8), optax.sgd(rate), squared, mesh=jobs.mesh(1)
    )
    message = fit(trainer, nbtrain.Arrays(jobs.rows(320), 32), epochs=40)
    assert "learning rate is likely too high" in message and "skip" not in message
    planted.follow(message, names)
    assert names["run"].summary["loss"] < 5


def test_a_runaway_that_one_row_began_is_no_case_for_the_rate(names):
    rows = jobs.rows(320)
    rows["x"][150] *= 1e4
    names["trainer"] = trainer = nbtrain.Trainer(
        jnp.zeros(8), optax.sgd(0.01), lambda w, b: squared(w, b) ** 2, mesh=jobs.mesh(1)
    )
    message = fit(trainer, nbtrain.Arrays(rows, 32), epochs=3)
    assert "Row 150 has values" in message and "skip=[5, 15, 25]" in message
    planted.follow(message, names)


def test_faulty_code_is_no_case_for_skipping(names):
    def loss_fn(w, batch):
        return jnp.sqrt(squared(w, batch | {"y": 0}))

    names |= {"trainer": nbtrain.Trainer(jnp.zeros(8), optax.sgd(0.1), loss_fn), "loss_fn": loss_fn}
    message = fit(names["trainer"], nbtrain.Arrays(jobs.rows(64), 32), epochs=2)
    assert "Mend the code" in message and "sqrt" in message
    planted.follow(message, names | {"loss_fn": squared})


@pytest.mark.slow
def test_a_fork_of_an_iterator_needs_a_fresh_one_and_the_lines_say_so(names):
    names |= {"trainer": jobs.net_trainer(), "data": iter(spoilt())}
    message = fit(names["trainer"], names["data"], steps=4)
    assert "Make `data` anew" in message
    assert all(names["trainer"].explain(data=given).exact for given in (None, names["data"]))
    for line in planted.lines_of(message):
        names |= {"data": iter(spoilt())} if "data=" in line else {}
        exec(line, names)
    assert (names["why"].step, names["why"].exact, names["why"].examples.row[0]) == (3, True, 5)
    assert names["run"].history().loss.isna().tolist() == [False, False, True, False]


def test_what_is_not_as_it_was_is_never_called_exact():
    scale, data = [1.0], nbtrain.Arrays(jobs.rows(64), 16)

    def make(devices=1, **options):
        loss_fn = lambda w, batch: scale[0] * squared(w, batch)  # noqa: E731
        return nbtrain.Trainer(
            jnp.zeros(8),
            options.pop("tx", optax.sgd(0.01)),
            loss_fn,
            mesh=jobs.mesh(devices),
            name="job",
            resume=True,
        )

    def check(why, said):
        assert not why.exact and str(why).startswith("This replay is not exact")
        assert said in str(why) and not planted.lines_of(why)

    (trainer := make()).fit(data, epochs=2)
    assert trainer.explain(6).exact
    other = jobs.rows(64)
    other["y"][40] += 1
    check(trainer.explain(6, nbtrain.Arrays(other, 16)), "part from the recorded ones at step 3")
    check(trainer.explain(1, nbtrain.Arrays(jobs.rows(64), 16, seed=1)), "were trained on Arrays(")
    check(make(tx=optax.sgd(0.02)).explain(1, data), "at step 2")
    check(make(2).explain(1, data), "It was trained on 1 cpu, and this is 2 cpu")
    scale[0] = 2.0
    check(make().explain(6, data), "at step 1")
    with pytest.warns(UserWarning, match="may not start from the state that the run had"):
        assert make().fork(5, data=data).run.changes().value.tolist() == ["job (not exact)"]


def transposed(w, x):
    return ((w - jnp.log(x.T.reshape(-1))) ** 2).mean()


def shuffled(w, x, key):
    return ((w - jnp.log(jax.random.permutation(key, x))) ** 2).mean(1)


@pytest.mark.parametrize(
    ("loss_fn", "value"), [(transposed, 0), (transposed, 1e-9), (shuffled, 1e-9)]
)
def test_rows_that_the_function_moves_about_are_not_mistaken(loss_fn, value):
    x = np.full((400, 4), 2, np.float32)
    x[83, 3] = value
    trainer = nbtrain.Trainer(jnp.zeros(()), optax.sgd(1e-4), loss_fn, mesh=jobs.mesh(1))
    fit(trainer, nbtrain.Arrays(x, 8), epochs=1)
    why = trainer.explain()
    assert why.examples.row[0] == 83 and "ow 83" in str(why).splitlines()[0]
    assert why.examples.loss.isna().all()


def test_an_outlier_that_the_loss_never_reads_is_not_blamed():
    views, x = np.ones((2, 80), np.float32)
    views[41], x[45] = 5000, 9
    (trainer := jobs.counter_trainer(loss_fn=lambda m, b: jobs.echo(m, b["x"]))).fit(
        nbtrain.Arrays({"views": views, "x": x}, 8), epochs=1
    )
    assert str(trainer.explain(6)).startswith("Row 45 gave 56% of the loss")


@pytest.mark.parametrize("factor", [300, np.nan])
def test_an_edit_of_the_weights_is_named_and_no_row_is_skipped_for_it(factor, names):
    def spoil(trainer):
        trainer.model *= factor

    names["trainer"] = trainer = nbtrain.Trainer(
        jnp.zeros(8), optax.sgd(0.01), squared, mesh=jobs.mesh(1)
    )
    message = fit(
        trainer, nbtrain.Arrays(jobs.rows(320), 32), steps=60, callbacks=[nbtrain.Every(40, spoil)]
    )
    message = message or str(trainer.explain())
    assert "right after step 40" in message and "skip" not in message
    planted.follow(message, names)
    assert names["run"].summary["loss"] < 5


def test_a_fault_of_the_schedule_is_no_case_for_the_rate(names):
    tx = optax.sgd(lambda count: 0.01 * jnp.sqrt(1 - count / 20))
    names |= {"trainer": nbtrain.Trainer(jnp.zeros(8), tx, squared, mesh=jobs.mesh(1))}
    message = fit(names["trainer"], nbtrain.Arrays(jobs.rows(320), 32), steps=30)
    assert "sqrt" in message and "lr_scale" not in message
    planted.follow(message, names | {"optimizer": optax.sgd(0.01)})


def test_the_last_steps_update_is_checked_too_and_so_is_mended_data():
    scale, rows = [0.01], jobs.rows(64)
    tx = optax.stateless(lambda g, _: -scale[0] * g)
    trainer = nbtrain.Trainer(jnp.zeros(8), tx, squared, mesh=jobs.mesh(1))
    trainer.fit(nbtrain.Arrays(rows, 16), steps=4, save_every=3)
    rows = rows | {"y": np.where(np.arange(64) == 40, 9, rows["y"]).astype(np.int32)}
    assert trainer.fork(3, data=nbtrain.Arrays(rows, 16)).run.changes().value[0] == "run"
    with pytest.warns(UserWarning, match="values in the Arrays have changed"):
        trainer.fork(2, data=nbtrain.Arrays(rows, 16))
    scale[0] = 1.0
    assert not trainer.explain(4).exact


def test_a_question_without_an_answer_is_a_clear_error():
    trainer = jobs.counter_trainer(name="job")
    with pytest.raises(ValueError, match="no step to explain yet"):
        trainer.explain()
    trainer.fit([np.ones(2)], epochs=3)
    for call, message in [
        (trainer.explain, r"no spike. Name a step: trainer.explain\(3\)"),
        (lambda: trainer.explain(0), "at least 1"),
        (lambda: trainer.fork(4), "no step 4: its last is 3"),
        (lambda: trainer.fork(lr=1), "cannot change 'lr'.*'lr_scale'"),
        (lambda: trainer.fork(lr_scale=-1), "lr_scale must be"),
        (
            lambda: jobs.counter_trainer(name="job", resume=True).explain(2),
            "Pass the data as data=",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert len(nbtrain.runs()) == 1


def test_a_batch_of_fewer_rows_than_devices():
    def loss_fn(model, batch):
        return model(jnp.log(batch))[:, 0] ** 2

    data = [np.full((2, 4), 2, np.float32) for _ in range(3)]
    data[2][1, 2] = -1
    trainer = nbtrain.Trainer(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), optax.sgd(0.01), loss_fn)
    said = fit(trainer, data, epochs=1)
    assert "The operation log" in said and "at step 3, for row 1 of the batch" in said


def test_it_works_where_the_output_can_only_be_written_to(monkeypatch):
    trainer = jobs.line_trainer()
    trainer.fit(jobs.line_data(), steps=2)
    monkeypatch.setattr("sys.stdout", types.SimpleNamespace(write=len, flush=bool))
    assert trainer.explain(2).exact
