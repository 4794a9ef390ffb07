"""Recipes in tables, groups, lists and pages; and a config that can be corrected."""

import copy
import json
import pickle

import jax.numpy as jnp
import optax
import pytest

import nbtrain
from nbtrain.cli import main
from nbtrain.server import filters
from nbtrain.server.entries import Entry, rows
from nbtrain.tracking.read import recipes
from tests.browser import HOSTILE
from tests.jobs import line_data, line_trainer, squared_error

DATA = line_data()


def train(rate=0.01, start=0.0, loss_fn=squared_error, data=DATA, **options):
    trainer = line_trainer(optax.sgd(rate), loss_fn, {"w": jnp.full(4, start)}, **options)
    return trainer.fit(data, steps=3, save_every=False)


def marked_up(params, batch):
    # <img src=x onerror=f()></script>
    return 2 * squared_error(params, batch)


def test_a_stale_config_averages_no_two_rates(capsys):
    for rate, seed in (0.01, 0), (0.01, 1), (0.02, 2), (0.02, 3):
        train(rate, start=float(seed), config={"lr": 0.01, "seed": seed})
    runs, key = nbtrain.runs(), "recipe.optimizer.learning_rate"
    assert list(runs.table()) == ["status", "step", "lr", "seed", key, "loss"]
    assert runs.table(group_by="auto")["runs"].to_dict() == {0.01: 2, 0.02: 2}
    assert "recipes" not in runs.table(group_by=key)
    assert runs.table(group_by="lr")["recipes"].tolist() == [2]
    assert "mixes 2 recipes" in runs.report("runs.html", group_by="lr").read_text()
    assert "4 runs of 2 recipes" in runs.plot("loss", "lr").get_legend().texts[0].get_text()
    assert len(nbtrain.runs(config={key: lambda rate: rate > 0.015})) == 2
    entries = [Entry(run._source, run.name) for run in runs]
    for term in f"{key}>0.015", "learning_rate=0.02":
        assert [one.name for one in filters.matching(entries, term)[0]] == ["run-3", "run-4"]
    assert rows(entries)[3]["settings"] == "seed=3 optimizer.learning_rate=0.02"
    assert main(["ls"]) == 0
    assert capsys.readouterr().out.endswith("seed=3 optimizer.learning_rate=0.02\n")


def test_of_keys_that_change_together_one_is_shown():
    def recipe(width, act, rate):
        shapes = {"model.a.kernel": f"float32[4, {width}]", "model.parameters": 4 * width}
        digests = {"objective": f"{width}{act}", "model.init": f"{width}"}
        sizes = {"model.a.out_features": width, "model.b.in_features": width, "globals.W": width}
        return {"optimizer.learning_rate": rate, "model.act": act} | sizes | shapes | digests

    runs = [recipe(8, "relu", 0.1), recipe(16, "gelu", 0.2)]
    assert list(recipes.telling(runs)) == [
        "optimizer.learning_rate",
        "model.act",
        "model.a.out_features",
    ]
    assert list(recipes.telling(runs, {"lr": (0.1, 0.2), "size": (8, 16)})) == ["model.act"]
    other_loss = runs[0] | {"objective": "other"}
    assert list(recipes.telling([*runs, other_loss]))[-1] == "objective"


def test_runs_with_one_recipe_that_part_are_told_so():
    batches = list(DATA)
    a, b = train(data=batches), train(data=batches[:2] + batches[:1:-1])
    diff = nbtrain.diff(a, b)
    assert (diff.same, diff.first_step, diff.code, diff.settings.empty) == (True, 3, "", True)
    assert repr(diff).startswith("They have the same recipe, and still part at step 3.\nTheir data")
    assert repr(nbtrain.diff(a, a)).startswith("They have the same recipe, and agree up to step 3")


def test_a_fork_parts_where_it_was_changed():
    (trainer := line_trainer()).fit(DATA, steps=6, eval_data=DATA, eval_every=2)
    fork = trainer.fork(2, name="slow", lr_scale=0.5).fit(eval_data=[next(iter(DATA))])
    assert repr(nbtrain.diff(trainer.run, fork)).startswith(
        "They part at step 4: slow set lr_scale to 0.5 after step 2."
    )


def test_runs_without_a_recipe_are_compared_by_their_configs(capsys):
    for rate in 1, 2:
        with nbtrain.track("loop", config={"lr": rate}) as run:
            run.log({"loss": 1.0}), run.log({"loss": rate})
    diff = nbtrain.diff("loop", "loop-2")
    assert repr(diff).startswith("They part at step 2: lr is 1 in loop and 2 in loop-2.")
    assert diff.settings.to_dict() == {"loop": {"lr": 1}, "loop-2": {"lr": 2}} and not diff.same
    assert main(["diff", "runs/loop", "loop-2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["settings"] == {"lr": [1, 2]}
    with pytest.raises(KeyError, match="No run is named 'lop'.*'loop'"):
        nbtrain.diff("lop", "loop")


def test_code_is_text_and_enters_a_report_only_on_request(page):
    train(), (run := train(loss_fn=marked_up))
    for subject, selector in (nbtrain.runs(), ".nbtrain-live .diff pre"), (run, ".code pre"):
        page.goto(subject.report("plain.html").absolute().as_uri())
        page.locator(".dashboard").wait_for()
        assert "marked_up(" not in page.locator(".dashboard").text_content() + page.content()
        page.goto(subject.report("code.html", code=True).absolute().as_uri())
        assert HOSTILE in page.locator(selector).inner_text()
    assert "optimizer.learning_rate" in page.locator(".settings").inner_text()
    page.set_content(nbtrain.diff(*nbtrain.runs())._repr_html_())
    assert HOSTILE in page.locator("pre").inner_text()
    assert page.locator("b").first.inner_text().startswith("They part at step 1: the loss is")


@pytest.mark.parametrize("kind", ["trainer", "track", "ended"])
def test_a_config_writes_through(kind):
    config = {"lr": 1, "data": {"size": 2, "old": 0}}
    run = nbtrain.track(config=config) if kind == "track" else train(config=config)
    run = nbtrain.Run(run.path) if kind == "ended" else run
    held = run.config
    run.config["data"]["size"] = 3
    del run.config["data"]["old"]
    held["lr"] = jnp.float32(0.5)
    run.config |= {"note": "a"}
    run.finish()
    expected = {"lr": 0.5, "data": {"size": 3}, "note": "a"}
    assert nbtrain.Run(run.path).config == json.loads(json.dumps(run.config)) == expected
    for plain in copy.deepcopy(held), pickle.loads(pickle.dumps(held)), held.copy():
        assert type(plain) is dict
    run.config = {"only": 1}
    assert nbtrain.Run(run.path).config == {"only": 1}
    with pytest.raises(TypeError, match="config must be a dict"):
        run.config = 3


def test_a_corrected_config_resumes_under_either_and_reaches_a_fork():
    (trainer := line_trainer(config={"lr": 1})).fit(DATA, steps=3)
    trainer.update(config={"phase": 2})
    trainer.fit(DATA, steps=1).config["lr"] = 2
    assert trainer.fork(1).run.config == {"lr": 2}
    for config in {"lr": 1}, {"lr": 2, "phase": 2}:
        assert line_trainer(config=config, resume=True).step == 4
