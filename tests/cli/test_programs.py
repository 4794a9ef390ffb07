"""What a script or a coding agent can learn from text, JSON and exit codes alone."""

import json

import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.cli import main
from nbtrain.sweeps import rounds
from nbtrain.sweeps.configs import names
from tests import jobs


@pytest.fixture
def ask(capsys):
    def ask(*words):
        capsys.readouterr()
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return ask


def test_the_cause_of_a_divergence_and_the_way_on(ask, capsys):
    x = jobs.X.copy()
    x[42, 1] = np.nan
    data, say = jobs.line_data(x), nbtrain.Every(2, lambda one: {"sample": f"at {one.step}\x1b"})
    (trainer := jobs.line_trainer(name="job")).update(lr_scale=0.5)
    with pytest.warns(UserWarning, match="diverged"):
        trainer.fit(data, epochs=1, callbacks=[say], display="text")
    output = capsys.readouterr().out
    assert output.endswith("\nnbtrain: 'job' has diverged at step 6: loss is nan on replica 0.\n")
    assert "sample at step 2: at 2\\x1b\n" in output and "sample at step 4: at 4" in output
    shown = ask("show", "job")
    found = shown["divergence"]
    assert (found["step"], found["sign"]) == (6, "loss is nan on replica 0")
    assert found["cause"].startswith("Row 42 has NaN") and "resume=" in found["advice"]
    assert shown["changes"] == [{"step": 0, "name": "lr_scale", "value": 0.5}]
    assert shown["texts"]["sample"]["text"].startswith("at ") and shown["error"] is None
    assert main(["show", "job"]) == 0 and found["cause"] in capsys.readouterr().out
    again = jobs.line_trainer(resume=nbtrain.Run(shown["path"]))
    exec("\n".join(found["lines"]), {"trainer": again, "data": data})
    assert [run["step"] for run in ask("ls", "--filter", "finished")] == [8]


def test_the_best_run_of_a_sweep(ask, capsys):
    def make(lr):
        return jobs.line_trainer(optax.sgd(lr))

    rates = {"lr": [10**-3.5, 1e30, 0.1, 10**-1.5]}
    with pytest.warns(UserWarning, match="diverged"):
        runs = nbtrain.sweep(make, rates, jobs.line_data(), epochs=1, eval_data=jobs.line_data())
    order = ["sweep-lr=0.1", "sweep-lr=0.0316", "sweep-lr=0.000316", "sweep-lr=1e+30"]
    assert [run["name"] for run in ask("ls", "--sort", "eval/loss")] == order
    assert list(runs.table(best=("eval/loss", "min")).index) == order
    assert list(runs.table(best=("eval/loss", "max"), group_by="lr").index[:2]) == rates["lr"][::3]
    highest = ask("ls", "--sort", "lr", "--reverse", "--filter", "lr<1 -lr=0.1")
    assert [run["name"] for run in highest] == order[1:3]
    assert ask("show", order[3])["divergence"]["lines"] == ["trainer.explain(data=data)"]
    assert main(["ls", "--sort", "eval/los"]) == main(["ls", "--filter", "rate<1"]) == 1
    assert capsys.readouterr().err.count("No run has a setting or a metric named") == 2


def test_names_have_as_many_digits_as_tell_the_members_apart(monkeypatch):
    close = [{"lr": lr + 1e-9, "b": 0.999999} for lr in (0.12341, 0.12344)]
    assert names("a", close) == ["a-lr=0.12341,b=0.999999", "a-lr=0.12344,b=0.999999"]
    options = {"data": jobs.numbered(1), "resume": True, "configs": {"lr": [10**-3.5]}}
    with monkeypatch.context() as patch:  # as an earlier release has named it
        patch.setattr("nbtrain.api.sweep.Member", lambda _, x: rounds.Member(f"a-lr={x['lr']}", x))
        (first,) = nbtrain.sweep(lambda lr: jobs.counter_trainer(), steps=1, **options)
    (second,) = nbtrain.sweep(lambda lr: jobs.counter_trainer(), steps=2, **options)
    assert (second.path, second.step) == (first.path, 2)


def test_a_new_member_does_not_take_the_run_that_has_its_rounded_name():
    def sweep(steps, *rates):
        options = {"steps": steps, "resume": True}
        runs = nbtrain.sweep(lambda lr: jobs.counter_trainer(), {"lr": rates}, data, **options)
        return {run.config["lr"]: (run.path, run.step) for run in runs}

    data, computed, typed = jobs.numbered(1), 10**-3.5, 0.000316
    path, _ = sweep(1, computed)[computed]
    both = sweep(2, typed, computed)
    assert both[computed] == (path, 2) and both[typed][0] != path
    assert sweep(3, computed, typed) == {lr: (own, 3) for lr, (own, _) in both.items()}


def test_the_divergence_of_a_tracked_run(ask, capsys):
    with nbtrain.track("mine") as run:
        for step, loss in enumerate([1.0, np.inf, 0.5, np.inf, np.nan], 1):
            run.log({"val_loss": loss, "other": np.nan}, step=step)
    found = ask("show", "mine")["divergence"]
    assert (found["step"], found["sign"], found["lines"]) == (4, "val_loss is inf", [])
    assert main(["show", "mine"]) == 0 and "val_loss is inf" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["lr<", "finished lr>=", "<3", "lr<1 >"])
def test_a_filter_that_is_cut_short_is_refused(text, capsys):
    nbtrain.track("mine", config={"lr": 0.1}).finish()
    assert main(["ls", "--filter", text]) == 1 and "lr<0.01" in capsys.readouterr().err
