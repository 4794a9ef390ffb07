"""What a resume refuses, what it records, and what it remembers of the last fit."""

import gc
import json
import logging
import os

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from tests import jobs
from tests.jobs import line_data, mesh
from tests.support import ROOT, files, need, output_of, process

DATA = line_data()


def with_tanh(params, batch):
    return (jnp.tanh(batch["x"]) @ params["w"] - batch["y"]) ** 2


def with_sine(params, batch):
    return (jnp.sin(batch["x"]) @ params["w"] - batch["y"]) ** 2


def with_a_metric(params, batch):
    return with_tanh(params, batch), {"norm": jnp.abs(params["w"]).sum()}


def job(loss_fn=with_tanh, rate=0.01, devices=1, **options):
    options = {"name": "job", "resume": True, "mesh": mesh(devices)} | options
    return nbtrain.Trainer({"w": jnp.zeros(4)}, optax.sgd(rate), loss_fn, **options)


def rows(run):
    return run.changes().values.tolist()


@pytest.fixture
def run():
    return job().fit(DATA, steps=3)


def test_another_objective_is_refused_with_the_diff(run):
    before, trainer = files(run.path), job(with_sine)
    other_size = nbtrain.Arrays({"x": jobs.X, "y": jobs.X.sum(1)}, 5)
    for call in (
        lambda: trainer.fit(DATA, steps=1),
        lambda: trainer.evaluate(other_size, record="t"),
    ):
        with pytest.raises(ValueError, match='(?s)objective.*-def with_tanh.*resume="force"'):
            call()
    assert trainer.evaluate(DATA).metrics["loss"] > 0 and files(run.path) == before
    job().evaluate(other_size, record="test")
    assert "test/loss" in run.summary


@pytest.mark.parametrize("kind", [dict, tuple])
def test_so_is_a_recorded_evaluation_on_data_that_lacks_a_column_of_the_loss(kind):
    def columns(*arrays):
        return nbtrain.Arrays(dict(zip("xyz", arrays)) if kind is dict else arrays, 8)  # noqa: B905

    def made(activation):
        def error(params, batch):
            x, y = (batch["x"], batch["y"]) if kind is dict else batch[:2]
            return (activation(x) @ params["w"] - y) ** 2

        def weighted(params, batch):
            return error(params, batch) * batch["z" if kind is dict else 2]

        return job(weighted, eval_fn=lambda params, batch: {"error": error(params, batch)})

    test = columns(jobs.X, jobs.X[:, 0])
    run = made(jnp.tanh).fit(columns(jobs.X, jobs.X[:, 0], jobs.X[:, 1] ** 2), steps=2)
    with pytest.raises(ValueError, match="another objective"):
        made(jnp.sin).evaluate(test, record="test")
    assert "test/error" not in run.summary
    made(jnp.tanh).evaluate(test, record="test")
    assert "test/error" in run.summary


@pytest.mark.parametrize("way", ["force", "update"])
def test_the_ways_on_keep_the_earlier_code(run, way):
    trainer = job(with_sine, resume="force") if way == "force" else job()
    if way == "update":
        trainer.update(loss_fn=with_sine)
    trainer.fit(DATA, steps=1)
    assert list(run.code) == ["with_sine"]
    if way == "force":
        made = {name: value for _, name, value in rows(run)}
        assert "jnp.tanh" in made["recipe.code.with_tanh"][0] and "recipe.objective" in made
        assert "jnp.tanh" not in run.report("run.html").read_text()
    assert list(trainer.fork(3).run.code) == ["with_tanh"]
    assert job().fit(DATA, steps=1).step == 5  # it is one that the run has had


@pytest.mark.filterwarnings("ignore:The checkpoint was trained on")
def test_other_differences_are_changes(run, capsys):
    larger = nbtrain.Arrays({"x": jobs.X, "y": jobs.X.sum(1)}, 16)
    job(rate=0.02).fit(DATA, steps=1)
    assert "optimizer.learning_rate 0.01 → 0.02" in capsys.readouterr().out
    job(rate=0.02, devices=2).fit(larger, steps=1)
    job(with_a_metric, rate=0.02, devices=2, accumulate=2).fit(larger, steps=1)
    assert [row for row in rows(run) if "code" not in row[1]] == [
        [3, "recipe.optimizer.learning_rate", [0.01, 0.02]],
        [4, "recipe.data.batch_size", [8, 16]],
        [4, "recipe.devices", [1, 2]],
        [5, "accumulate", 2],
    ]
    assert run.recipe["optimizer.learning_rate"] == 0.02


@pytest.mark.parametrize("kind", ["arrays", "list"])
def test_a_resume_at_a_short_batch_changes_nothing(kind, capsys):
    data = nbtrain.Arrays({"x": jobs.X[:20], "y": jobs.X[:20, 0]}, 8)
    data = data if kind == "arrays" else list(data)
    recipe = job().fit(data, steps=2).recipe
    run = job().fit(data, steps=3)
    assert (rows(run), run.recipe, capsys.readouterr().out) == ([], recipe, "")


def test_a_trace_that_differs_for_no_reason_in_the_code_is_not_refused():
    def loss_fn(params, batch):
        return with_tanh(params, batch) * len(os.environ["WORD"])

    with pytest.MonkeyPatch.context() as patch:
        for word in "a", "bb":
            patch.setenv("WORD", word)
            run = job(loss_fn).fit(DATA, steps=1)
    assert run.changes()["name"].tolist() == ["recipe.objective"]


def test_a_change_within_a_fit_has_both_values():
    def slow_down(trainer):
        trainer.update(optimizer=optax.sgd(0.001))

    run = job().fit(DATA, steps=3, callbacks=[nbtrain.Every(2, slow_down)], save_every=False)
    assert rows(run)[1:] == [[2, "recipe.optimizer.learning_rate", [0.01, 0.001]]]
    other = job(name="other", rate=0.001).fit(DATA, steps=3, save_every=False)
    assert "optimizer.learning_rate is 0.01 in job" in repr(diff := nbtrain.diff(run, other))
    assert diff.settings["job"].to_dict() == {
        "recipe.earlier.optimizer.learning_rate": "0.01 up to step 2"
    }
    assert not diff.same


def scaled(loss, settings):
    return loss * settings.get("scale")


@pytest.mark.parametrize("edit", ["whole config", "text", "function"])
def test_an_edit_outside_the_function_is_refused_too(edit):
    def loss_fn(params, batch):
        loss = criterion(batch["x"] @ params["w"], batch["y"])
        return scaled(loss if kind == "plain" else jnp.log1p(loss), settings)

    settings, kind, criterion = {"scale": 1.0}, "plain", optax.l2_loss
    job(loss_fn).fit(DATA, steps=1)
    settings = {"scale": 2.0} if edit == "whole config" else settings
    kind = "log" if edit == "text" else kind
    criterion = optax.huber_loss if edit == "function" else criterion
    with pytest.raises(ValueError, match="settings.scale is 1.0|in kind|in criterion"):
        job(loss_fn).fit(DATA, steps=1)


@pytest.mark.filterwarnings("ignore:The checkpoint was trained on")
def test_a_script_that_restarts_is_not_refused_for_its_stages_or_its_batch_size():
    def script(stages, size):
        def loss_fn(params, batch):
            return with_tanh(params, batch).sum() / size + beta * params["w"].sum()

        trainer = job(loss_fn, name=f"job {stages % 2}")
        for beta in range(stages):
            trainer.fit(
                nbtrain.Arrays({"x": jobs.X, "y": jobs.X[:, 0]}, size), max_steps=size + beta
            )
        return trainer.step

    assert [script(2, 8), script(4, 8), script(1, 8), script(1, 16)] == [9, 11, 8, 16]


def test_a_sweep_is_refused_too():
    def sweep(loss_fn, steps):
        make = lambda rate: job(loss_fn, rate, resume=False)  # noqa: E731
        return nbtrain.sweep(make, {"rate": [0.01]}, DATA, max_steps=steps, resume=True)

    sweep(with_tanh, 1)
    with pytest.raises(ValueError, match="(?s)another objective.*Give the sweep another name"):
        sweep(with_sine, 2)


STOP = nbtrain.Every(4, lambda trainer: trainer.stop())


@pytest.mark.parametrize("budget", [{"steps": 10}, {"epochs": 2}])
def test_after_a_restart_fit_takes_the_last_one_up(budget):
    spoilt = jobs.X.copy()
    spoilt[50] = np.nan
    data, options = line_data(spoilt), {"skip": [2, 6, "non-finite"], **budget}
    (whole := job(name="whole")).fit(data, **options)
    with job().events(data, **options, steps_per_chunk=2) as events:
        next(event for event in events if event.step == 4)
    run = (trainer := job()).fit(data)
    assert run.history().equals(whole.run.history()) and rows(run) == rows(whole.run)
    assert trainer.model["w"].tolist() == whole.model["w"].tolist()
    with pytest.raises(ValueError, match="exactly one budget"):
        job().fit(data)


def test_what_is_not_stored_must_be_named():
    job().fit(DATA, steps=9, eval_data=DATA, eval_every=2, callbacks=[STOP])
    with pytest.raises(ValueError, match=r"call fit\(data\)"):
        job().fit()
    with pytest.raises(ValueError, match=r"callbacks=\(\), eval_data=None"):
        job().fit(DATA)
    run = job().fit(DATA, eval_data=DATA, callbacks=[STOP])
    assert run.history()["eval/loss"].dropna().index.tolist() == [2, 4, 6, 8]
    with pytest.raises(ValueError, match="had eval_data,"):
        job().fit(DATA, callbacks=())
    assert job().fit(DATA, callbacks=(), eval_data=None).step == 9


def test_a_repaired_fork_keeps_its_skips_also_under_a_new_budget(capsys):
    parent = job()
    parent.fit(DATA, steps=8)
    parent.fork(2, name="fixed").fit(skip=[3, 7], callbacks=[STOP])
    run = job(name="fixed").fit(DATA, max_steps=8)
    assert [row[0] for row in rows(run) if row[1] == "skip"] == [3, 7]
    assert "skip=[7]" in capsys.readouterr().out
    parent.fork(2, name="later")
    assert job(name="later").fit(DATA).step == 8


OTHER_VERSION = """
import sys, jax, nbtrain
from tests.recipe.test_resuming import DATA, job, with_a_metric
run = job(with_a_metric, dir=sys.argv[1]).fit(DATA, steps=1)
print(jax.__version__)
"""


@pytest.mark.parametrize("environment", [".venv-colab", ".venv-newest"])
@pytest.mark.slow
def test_a_resume_under_another_jax_is_not_refused(run, environment):
    need((python := ROOT / environment / "bin/python").exists(), environment)
    version = output_of(process([python, "-c", OTHER_VERSION, run.path.parent])).split()[-1]
    made = {name: value for _, name, value in rows(run)}
    assert made["recipe.packages.jax"] == [run.provenance["packages"]["jax"], version]
    assert job().fit(DATA, steps=1).step == 5


def test_a_run_without_a_recipe_resumes_as_before(tmp_path):
    import shutil

    from tests.fixtures import make_format_1 as made

    mesh(2)
    stored = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "stored")
    run = nbtrain.Run(stored / "trained")
    assert run.recipe == run.code == {} and "recipe" not in json.loads(
        files(stored)[run.path / "run.json"]
    )
    made.trainer(made.Model(), stored).fit(made.DATA, epochs=1)
    assert run.changes().empty and "objective" in run.recipe and "model.init" not in run.recipe


def test_listeners_and_finalizers_that_run_during_a_trace_are_not_the_step():
    class Handler(logging.Handler):
        def emit(self, record):
            pass

    class Garbage:
        def __del__(self):
            pass

    def loss_fn(model, batch):
        logger.error("traced")
        cycles.clear()
        gc.collect()
        return jobs.echo(model, batch)

    (logger := logging.Logger("mine")).addHandler(Handler())
    trainer, cycles = jobs.counter_trainer(loss_fn=loss_fn), [Garbage()]
    cycles[0].itself = cycles[0]
    run = trainer.fit(jobs.numbered(1), steps=1, save_every=False)
    assert [name.rpartition(".")[2] for name in run.code] == ["loss_fn", "echo"]
