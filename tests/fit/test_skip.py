"""`skip`, against a plain loop that discards those updates."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from tests import jobs
from tests.engine.models.libraries import TrainState, train_step

BAD = [3, 4, 8]


def batches(spoilt):
    found = list(nbtrain.Arrays(jobs.rows(160), 16))
    for step in BAD if spoilt else ():
        found[step - 1]["x"][1, 2] = np.nan
    return found


def loss_fn(model, batch):
    loss, metrics = jobs.classify(model, batch)
    sums = {"count": (batch["y"].sum(), "sum"), "x": (batch["x"].mean(), "mean")}
    return loss, metrics | {name: nbtrain.Tensor(*how) for name, how in sums.items()}


@pytest.mark.parametrize("skip", [BAD, "non-finite", [4, "non-finite"]])
@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.first_case
def test_it_equals_a_plain_loop_that_discards_those_updates(skip, devices):
    model, data = jobs.Net(noisy=True), batches(spoilt=skip != BAD)
    optimizer, losses = nnx.Optimizer(model, jobs.sgd(), wrt=nnx.Param), []

    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda m: jobs.classify(m, batch)[0].mean())(model)
        optimizer.update(model, grads)
        return loss

    for number, batch in enumerate(data, 1):
        before = nnx.clone(nnx.state((model, optimizer), nnx.Not(nnx.RngState)))
        losses.append(step(model, optimizer, batch))
        if number in BAD:
            nnx.update((model, optimizer), before)

    trainer = jobs.net_trainer(devices, noisy=True, loss_fn=loss_fn)
    run = trainer.fit(data, epochs=1, skip=skip, callbacks=[log := jobs.Log()])
    jobs.assert_close((trainer.model, trainer.optimizer), (model, optimizer))
    np.testing.assert_allclose(jobs.losses(trainer), losses, 1e-4)
    assert (run.status, run.step) == ("finished", 10)
    assert run.changes()[["step", "name"]].values.tolist() == [[step, "skip"] for step in BAD]
    taken = [i for i in range(10) if i + 1 not in BAD]
    np.testing.assert_allclose(
        log.of("EpochEnd")[0].metrics["loss"], np.mean(np.take(losses, taken)), 1e-4
    )
    assert run.tensor("count") == sum(data[i]["y"].sum() for i in taken)
    np.testing.assert_allclose(run.tensor("x"), np.mean([data[i]["x"] for i in taken]), 1e-4)


@pytest.mark.parametrize("skip", [BAD, "non-finite"])
def test_under_from_step_only_the_keys_move_on(skip):
    state, data = TrainState().make(), batches(spoilt=True)
    for number, batch in enumerate(data, 1):
        new = train_step(state, batch)[0]
        state = state.replace(key=new.key) if number in BAD else new
    (trainer := TrainState().trainer()).fit(data, epochs=1, skip=skip, save_every=False)
    assert trainer.model.key == state.key and trainer.model.step == 7
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-5),
        trainer.model.params,
        state.params,
    )


def test_the_guard_is_no_edit_and_a_run_without_a_finite_step_is_told():
    (trainer := jobs.counter_trainer()).fit(jobs.numbered(3), steps=3)
    trainer.update(optimizer=optax.sgd(np.inf))
    with pytest.warns(UserWarning, match="diverged at step 54"):
        run = trainer.fit(jobs.numbered(3), steps=120, skip="non-finite")
    assert (jobs.updates(trainer), set(run.changes().name)) == (
        3,
        {"optimizer", "recipe.optimizer.learning_rate", "skip"},
    )


def test_what_skip_takes():
    trainer, data = jobs.counter_trainer(), jobs.numbered(9)
    for skip in "nan", [0], [1.5], True:
        with pytest.raises(ValueError, match="skip"):
            trainer.fit(data, steps=2, skip=skip)
    for skip in 2, np.array([2, 4]), {2, 6}, (step for step in [8]):
        trainer.fit(data, steps=2, skip=skip)
    assert jobs.updates(trainer) == 4
    with pytest.warns(UserWarning, match=r"step 3, whose update is made already.*fork\(2\)"):
        trainer.fit(data, steps=1, skip=[2, 3])
