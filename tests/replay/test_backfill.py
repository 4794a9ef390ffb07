"""A backfill records what a twin has that was asked from the start, and changes nothing else."""

import importlib
import random
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nbtrain
from nbtrain.engine.execute.executor import Executor
from nbtrain.replay.backfill import filling, ledger, observer
from nbtrain.tracking.format.metadata import checksums
from nbtrain.views.hosts.display import Display
from tests import jobs
from tests.support import ROOT, slow

TRAIN = nbtrain.Arrays(jobs.rows(44), 8, shuffle=True)
TEST = {"test": nbtrain.Arrays(jobs.rows(16, seed=1), 16)}
LINE, HELD_OUT = jobs.line_data(), {"test": jobs.line_data(jobs.X[::-1])}


def richer(model, batch):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    picks = nbtrain.Tensor(jax.nn.softmax(logits).sum(0), "sum", labels=list("abcd"))
    return loss, {
        "accuracy": logits.argmax(-1) == batch["y"],
        "top": logits.max(-1),
        "picks": picks,
    }


def weight(trainer):
    return {"weight": float(trainer.model.head.kernel[0, 0]), "at": trainer.step + trainer.epoch}


def live_through(seed, name, loss_fn=jobs.classify, watch=(), **fitting):
    """A run with resumes, updates and skips, which the seed picks."""
    pick = random.Random(seed)
    options = {"noisy": True, "name": name, "resume": True, "loss_fn": loss_fn, "watch": watch}
    options |= {"devices": pick.choice([1, 8]), "accumulate": pick.choice([1, 2])}
    trainer = jobs.net_trainer(**options)
    for event in pick.sample(["resume", "rate", "optimizer", "edit"], 3):
        skip, steps = [trainer.step + pick.randint(1, 9)], pick.randint(4, 11)
        trainer.fit(
            TRAIN, steps=steps, skip=[x for x in skip if x <= trainer.step + steps], **fitting
        )
        if event == "resume":
            trainer = jobs.net_trainer(**options)
        elif event == "rate":
            trainer.update(lr_scale=0.5)
        elif event == "optimizer":
            trainer.update(optimizer=jobs.sgd(), reset=True)
        else:
            trainer.model.head.bias[...] += 0.25
    trainer.fit(TRAIN, steps=5, **fitting)
    return trainer, options


def assert_equal_runs(run, twin):
    own, wanted = run.history().sort_index(axis=1), twin.history().sort_index(axis=1)
    pd.testing.assert_frame_equal(own, wanted, rtol=1e-4, atol=1e-6)
    exact = [key for key in own if key in ("loss", "weight") or key.startswith("test/")]
    pd.testing.assert_frame_equal(own[exact], wanted[exact], check_exact=True)
    listed = [x.tensors().sort_values(["key", "step"], ignore_index=True) for x in (run, twin)]
    pd.testing.assert_frame_equal(*listed)
    for key, step in listed[0][["key", "step"]].values:
        np.testing.assert_allclose(run.tensor(key, step), twin.tensor(key, step), 1e-3, 1e-5)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
@pytest.mark.first_case
def test_it_gives_a_twins_values_and_changes_nothing(seed):
    watch, every = ["grad_norm", "layers", "examples", "weights"], [None, 4][seed % 2]
    wish = {"eval_data": TEST, "eval_every": every, "callbacks": [nbtrain.Every(3, weight)]}
    twin, _ = live_through(seed, "twin", richer, watch, **wish)
    trainer, options = live_through(seed, "plain")
    if seed % 4 < 2:  # as in a new process
        trainer = jobs.net_trainer(**options)
    run, weights = trainer.run, jobs.arrays_of(trainer.model)
    before = run.history(), checksums(run.path / "state"), run.status, jobs.changes(run)

    assert trainer.backfill(TRAIN, loss_fn=richer, watch=watch, **wish) is run
    assert_equal_runs(run, twin.run)
    pd.testing.assert_frame_equal(run.examples(), twin.run.examples(), rtol=1e-4)
    pd.testing.assert_frame_equal(run.history(list(before[0])), before[0], check_exact=True)
    *earlier, (step, name, added) = jobs.changes(nbtrain.Run(run.path))
    assert (checksums(run.path / "state"), run.status, earlier) == before[1:]
    assert (step, name) == (run.step, "backfill") and {"top", "examples"} < {*added.split(", ")}
    np.testing.assert_equal(jobs.arrays_of(trainer.model), weights)
    trainer.fit(TRAIN, steps=2), twin.fit(TRAIN, steps=2)
    jobs.assert_close(trainer.model, twin.model)


@pytest.fixture
def trained(monkeypatch):
    """The steps that training programs make from here on."""

    def call(executor, program, batches, *others, real=Executor._call):
        before, dispatch = (
            executor.live.value.counts.step,
            real(executor, program, batches, *others),
        )
        if program.training and not isinstance(executor, observer.Observer):
            steps.extend(range(before + 1, before + dispatch.count + 1))
        return dispatch

    steps = []
    monkeypatch.setattr(Executor, "_call", call)
    return steps


def line(name="job", **options):
    return jobs.line_trainer(name=name, resume=True, **options)


def with_size(params, batch):
    return jobs.squared_error(params, batch), {"size": jnp.abs(params["w"]).sum()}


@pytest.mark.parametrize("kind", slow("Linen", "Equinox", "TrainState", "Keras"))
def test_each_kind_of_model(kind):
    def make(name, **options):
        if kind == "Keras":
            keras = importlib.import_module("tests.engine.models.test_keras")
            return keras.make(name=name, **options)
        libraries = importlib.import_module("tests.engine.models.libraries")
        return getattr(libraries, kind)().trainer(name=name, mesh=jobs.mesh(1), **options)

    watch = {} if kind == "TrainState" else {"watch": "grad_norm"}  # it takes its own gradient
    twin = make("twin", **watch).fit(TRAIN, epochs=2, eval_data=TEST, eval_every=4)
    (trainer := make("plain")).fit(TRAIN, epochs=2)
    assert_equal_runs(trainer.backfill(eval_data=TEST, eval_every=4, **watch), twin)


def test_it_shows_its_progress_and_its_curves_grow(monkeypatch):
    class Watching(Display):
        def say(self, text):
            seen.append((text, nbtrain.Run(run.path).history()["test/loss"].count()))

    seen, run = [], (trainer := line()).fit(LINE, epochs=3)
    monkeypatch.setattr(ledger.environment, "display_mode", lambda mode: "widget")
    monkeypatch.setattr(ledger, "open_display", lambda mode, source: Watching())
    trainer.backfill(eval_data=HELD_OUT, eval_every=2)
    texts, points = zip(*seen, strict=True)
    assert texts[0].startswith("Backfilling: step ") and " of 24 " in texts[0], seen
    assert 0 < points[0] < 12 and list(points) == sorted(points) and len(set(points)) > 1, seen


def test_it_is_one_pass_and_replays_nothing_for_a_checkpoint(trained):
    twin = line("twin").fit(LINE, epochs=3, eval_data=HELD_OUT)
    line().fit(LINE, epochs=3, save_every=8, keep=None)
    (unsaved := line("unsaved")).fit(LINE, steps=5, save_every=False)
    trained.clear()
    run = line().backfill(eval_data=HELD_OUT)  # it needs no training data
    assert list(unsaved.backfill(eval_data=HELD_OUT).history("test/loss").index) == [5]
    assert not trained and run.history().equals(twin.history())
    line().backfill(LINE, eval_data=HELD_OUT, eval_every=3, loss_fn=with_size, watch="grad_norm")
    assert trained == list(range(1, 25))
    assert list(run.history("test/loss").index) == sorted({*range(3, 25, 3), 8, 16})


KILLED = """
import os, signal, nbtrain
from nbtrain.replay.backfill import filling
from tests.replay.test_backfill import *
filling._FIRST_LEG, filling._LEG_SECONDS = 3, 0
kill = nbtrain.HostCall(lambda step: step == 29 and os.kill(os.getpid(), signal.SIGKILL), "step")
line().backfill(LINE, **wish_with(kill))
"""


def summed(params, batch):
    return jobs.squared_error(params, batch), {"seen": nbtrain.Tensor(params["w"], "sum")}


def wish_with(call):
    every = nbtrain.Every(5, lambda trainer: {"weight": trainer.model["w"][0]})
    return {
        "eval_data": HELD_OUT,
        "loss_fn": summed,
        "watch": "examples",
        "callbacks": [every, call],
    }


@pytest.mark.slow
def test_after_a_kill_or_an_interrupt_the_same_call_goes_on(trained, monkeypatch):
    def interrupt(step):
        heard.append(step)
        if heard[-1:] == [45] and heard.count(45) == 1:
            raise KeyboardInterrupt

    wish, heard = wish_with(nbtrain.HostCall(lambda step: None, "step")), []
    twin = line("twin", loss_fn=wish.pop("loss_fn"), watch=wish.pop("watch"))
    twin.fit(LINE, steps=50, **wish)
    run = line().fit(LINE, steps=50)
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r})" + KILLED
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert (run.status, run.step, list(run.history("test/loss").index)) == (
        "finished",
        50,
        [8, 16, 24],
    )
    monkeypatch.setattr(filling, "_LEG_SECONDS", 0)
    wish = wish_with(nbtrain.HostCall(interrupt, "step"))
    with pytest.raises(KeyboardInterrupt):
        line().backfill(LINE, **wish)
    assert set(run.examples()["visits"]) == {5, 6}
    monkeypatch.setattr(filling.Rerun, "go_to", counted(trained, filling.Rerun.go_to))
    line().backfill(LINE, **wish)
    assert heard == [*range(29, 46), *range(45, 51)] and trained == list(range(33, 51))
    assert_equal_runs(run, twin.run)
    pd.testing.assert_frame_equal(run.examples(), twin.run.examples())


def counted(trained, real):
    """Steps count from the first arrival on."""

    def go_to(rerun, step):
        real(rerun, step)
        if not arrived:
            arrived.append(trained.clear())

    arrived = []
    return go_to


def test_a_call_that_only_looks_the_same_starts_over(monkeypatch):
    def first(trainer):
        if trainer.step == 12:
            raise KeyboardInterrupt
        return {"a": 1}

    monkeypatch.setattr(filling, "_LEG_SECONDS", 0), monkeypatch.setattr(filling, "_FIRST_LEG", 1)
    (trainer := line()).fit(LINE, steps=16)
    with pytest.raises(KeyboardInterrupt):
        trainer.backfill(callbacks=nbtrain.Every(4, first))
    run = trainer.backfill(callbacks=nbtrain.Every(4, lambda trainer: {"b": trainer.step}))
    assert list(run.history("a").index) == [4, 8] and list(run.history("b")["b"]) == [4, 8, 12, 16]


def doubled(params, batch):
    return 2 * jobs.squared_error(params, batch)


@pytest.mark.parametrize(
    ("building", "wish", "message"),
    [
        ({}, {"loss_fn": doubled}, "another loss than the run's"),
        ({"loss_fn": doubled}, {}, "part from the recorded ones at step 1"),
        ({"optimizer": optax.sgd(0.02)}, {"watch": "layers"}, "at step 2"),
        ({}, {"data": jobs.line_data(-jobs.X), "watch": "layers"}, "Arrays have changed"),
        ({}, {"data": None, "eval_every": 100, "watch": "layers"}, "Pass the data as data="),
        ({}, {"eval_data": HELD_OUT["test"], "eval_every": 3}, "has 'eval/loss' already"),
        ({}, {"eval_data": LINE, "eval_fn": doubled, "watch": "layers"}, "'eval/loss' already"),
        ({}, {"eval_data": jobs.line_data(jobs.X * 1.0001)}, "has 'eval/loss' already"),
        ({}, {"callbacks": [print]}, "takes nbtrain.Every and nbtrain.HostCall"),
        ({}, {"eval_data": None}, "nothing to add"),
        ({}, {"eval_data": None, "eval_every": 2}, "Pass eval_data too"),
        ({}, {"data": list(LINE), "watch": "examples"}, "needs nbtrain.Arrays"),
        ({}, {"callbacks": nbtrain.Every(1, lambda x: x.save())}, "Cannot save during a backfill"),
        ({}, {"callbacks": nbtrain.Every(1, lambda x: x.fit(LINE))}, "Cannot fit during"),
        ({}, {"callbacks": nbtrain.Every(1, lambda x: {"loss": 0.0})}, "has 'loss' already"),
    ],
)
def test_what_would_be_wrong_is_refused_with_nothing_recorded(building, wish, message):
    run = line().fit(LINE, epochs=2, eval_data=LINE, save_every=8, keep=None)
    before, trainer = run.history(), line(**building)
    weights = np.array(trainer.model["w"])
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        trainer.backfill(**{"data": LINE, "eval_data": HELD_OUT} | wish)
    assert run.history().equals(before) and run.tensors().empty and not jobs.changes(run)
    assert trainer.step == 16 and (trainer.model["w"] == weights).all()


def test_a_metric_that_is_defined_anew_is_refused():
    def halved(params, batch):
        loss, metrics = with_size(params, batch)
        return loss, {"size": metrics["size"] / 2, "new": loss}

    (trainer := line(loss_fn=with_size)).fit(LINE, steps=4)
    with pytest.raises(ValueError, match="has 'size' already, and loss_fn computes it in another"):
        trainer.backfill(loss_fn=halved)
    assert "new" not in trainer.run.summary


def test_it_stops_where_a_loader_has_changed():
    batches = list(LINE)
    twin = line("twin", watch="grad_norm").fit(batches, steps=8, eval_data=HELD_OUT, eval_every=1)
    (trainer := line()).fit(batches, steps=8)
    batches[5]["y"] += 1
    with pytest.warns(
        UserWarning, match="5 to 8: Its values part from the recorded ones at step 6"
    ):
        run = trainer.backfill(eval_data=HELD_OUT, eval_every=1, watch="grad_norm")
    keys = ["grad_norm", "test/loss"]
    pd.testing.assert_frame_equal(run.history(keys), twin.history(keys).loc[:4])


def test_an_iterator_is_read_once():
    twin = line("twin", watch="grad_norm").fit(iter(LINE), steps=7)
    line().fit(iter(LINE), steps=7)
    assert line().backfill(iter(LINE), watch="grad_norm").history().equals(twin.history())


def test_a_new_process_fills_the_stretches_whose_functions_it_has(capsys):
    (trainer := line()).fit(LINE, steps=8)
    trainer.update(loss_fn=doubled)
    run = trainer.fit(LINE, steps=8)
    assert list(trainer.backfill(loss_fn=with_size).history("size").index) == list(range(1, 9))
    assert "between steps 9 and 16, the run had another objective" in capsys.readouterr().out
    with pytest.warns(UserWarning, match=r"1 to 8: .* The run changed loss_fn at step 8"):
        line(loss_fn=doubled).backfill(LINE, watch="grad_norm", eval_data=HELD_OUT)
    assert list(run.history("grad_norm").index) == list(range(9, 17))
    assert list(run.history("test/loss").index) == [16]
    (both := line()).update(loss_fn=doubled)
    both.backfill(LINE, watch="grad_norm", eval_data=HELD_OUT)
    assert list(run.history("test/loss").index) == [8, 16] and len(run.history("grad_norm")) == 16


def test_a_copy_that_drifts_is_taken_anew(monkeypatch):
    """As if further outputs had changed the step's rounding, and much more so."""

    def look(self, program, batches, carry, skip, real=observer.Observer._look):
        scale = self.live.value.lr_scale
        self.live.update(lr_scale=1.001 * scale)
        try:
            return real(self, program, batches, carry, skip)
        finally:
            self.live.update(lr_scale=scale)

    twin = line("twin", loss_fn=summed, watch="grad_norm").fit(LINE, epochs=4)
    (trainer := line()).fit(LINE, epochs=4)
    monkeypatch.setattr(observer.Observer, "_look", look)
    assert_equal_runs(trainer.backfill(loss_fn=summed, watch="grad_norm"), twin)


def test_callbacks_see_the_users_own_model_as_it_was():
    def sample(_):
        trainer.evaluate(TEST["test"], record="probe")
        outputs = trainer.predict(TEST["test"], lambda model, batch: model(batch["x"]))
        return {"weight": model.head.bias[0], "out": outputs[0, 0], "text": f"{trainer.step}"}

    runs = []
    for is_twin in True, False:
        model, every = (trainer := jobs.net_trainer()).model, nbtrain.Every(2, sample)
        runs.append(trainer.fit(TRAIN, steps=5, callbacks=[every] * is_twin))
    assert trainer.backfill(callbacks=[every]).history().equals(runs[0].history())
    assert runs[1].tensor("text", 4) == "4" and trainer.step == 5


def test_an_evaluation_comes_after_the_callbacks_of_its_step():
    def edit(trainer):
        if trainer.step == 8:
            trainer.update(optimizer=optax.adam(0.1))
        elif trainer.step == 12:
            trainer.update(eval_fn=doubled)
        else:
            trainer.model = {"w": trainer.model["w"] / 2}

    options = {"steps": 16, "callbacks": nbtrain.Every(4, edit)}
    twin = line("twin").fit(LINE, eval_data=HELD_OUT, eval_every=2, **options)
    (trainer := line()).fit(LINE, **options)
    with pytest.warns(UserWarning, match="evaluation at 1 of its steps, from 12 on"):
        run = trainer.backfill(eval_data=HELD_OUT, eval_every=2)
    assert run.history("test/loss").equals(twin.history("test/loss").drop(12))


def test_callbacks_get_the_attributes_and_the_optimizer_of_their_step():
    def look(trainer):
        moments = len(jax.tree.leaves(trainer.optimizer.opt_state))
        seen, trainer.model.heat = {"heat": trainer.model.heat, "moments": moments}, -1
        return seen

    (model := jobs.Counter()).heat = 1
    trainer = nbtrain.Trainer(model, optax.adam(0.1), jobs.echo)
    trainer.fit(data := jobs.numbered(8), steps=2)
    model.heat = 2
    trainer.update(optimizer=optax.sgd(0.1))
    trainer.fit(data, steps=2)
    run = trainer.backfill(callbacks=nbtrain.Every(2, look))
    assert run.history(["heat", "moments"]).values.tolist() == [[1, 3], [2, 0]]
    assert trainer.model is model and model.heat == 2
    trainer.backfill(callbacks=nbtrain.Every(2, lambda trainer: {"more": 1}))
    assert jobs.changes(run)[-1] == [4, "backfill", "heat, moments, more"]


def test_a_loader_that_changes_only_the_state_gives_nothing(monkeypatch):
    def loss_fn(params, batch, state):
        return jobs.squared_error(params, batch), {}, state + batch["z"].sum()

    monkeypatch.setattr(filling, "_LEG_SECONDS", 0)
    batches = [batch | {"z": np.ones(8, np.float32)} for batch in LINE]
    trainer = line(loss_fn=loss_fn, state=jnp.zeros(()))
    run, batches[0]["z"][0] = trainer.fit(batches, epochs=3), 2
    with pytest.raises(ValueError, match="its state after step 24 is not the run's"):
        trainer.backfill(callbacks=nbtrain.Every(2, lambda one: {"z": one.state}))
    assert "z" not in run.summary


def test_its_evaluations_do_not_count_for_early_stopping():
    (trainer := line()).fit(LINE, steps=8)
    trainer.backfill(eval_data=LINE, eval_every=1)
    stopping = nbtrain.EarlyStopping("eval/loss", patience=2, mode="max")
    assert trainer.fit(LINE, steps=8, eval_data=LINE, eval_every=1, callbacks=[stopping]).step == 11


def test_a_loss_that_was_averaged_can_come_by_row():
    def by_row(params, batch, mean=lambda x: x):
        return mean(jobs.squared_error(params, batch)) + (params["w"] ** 2).sum()

    (trainer := line(loss_fn=lambda *given: by_row(*given, jnp.mean))).fit(LINE, epochs=2)
    with pytest.raises(ValueError, match="needs a loss for each row"):
        trainer.backfill(watch="examples")
    with pytest.raises(ValueError, match="another loss than the run's"):
        trainer.backfill(watch="examples", loss_fn=jobs.squared_error)
    run = trainer.backfill(watch="examples", loss_fn=by_row)
    twin = line("twin", loss_fn=by_row, watch="examples").fit(LINE, epochs=2)
    pd.testing.assert_frame_equal(run.examples(), twin.examples(), rtol=1e-5)


def test_from_step_and_a_restored_run():
    def step(params, batch):
        losses, pull = jax.vjp(lambda p: jobs.squared_error(p, batch), params)
        return {"w": params["w"] - pull(jnp.ones(8))[0]["w"] / 800}, {"loss": losses}

    def make(name, **options):
        return nbtrain.Trainer.from_step({"w": jnp.zeros(4)}, step, name=name, **options)

    twin = make("twin", watch=["layers", "examples"]).fit(LINE, steps=8)
    (trainer := make("job")).fit(LINE, steps=12, save_every=4)
    trainer.restore(8)
    shutil.rmtree(twin.path / "replay")
    assert_equal_runs(run := trainer.backfill(watch=["layers", "examples"]), twin)
    pd.testing.assert_frame_equal(run.examples(), twin.examples())
    trainer.restore(12)
    assert len(run.history()) == 12
