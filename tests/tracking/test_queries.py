import math

import numpy as np
import pytest

import nbtrain
from nbtrain.tracking.format import records
from tests.support import output_of, script


@pytest.fixture
def sweep():
    for lr, values in ((0.1, [3.0, 1.0, 2.0]), (0.2, [math.nan, 5.0, 4.0])):
        with nbtrain.track("sweep", config={"lr": lr}) as run:
            for step, value in enumerate(values, 1):
                run.log({"eval/loss": value, "other": 10 * step}, step=step)
    with nbtrain.track("empty") as run:
        run.log({"matrix": np.eye(2)}, step=4)
    return nbtrain.runs()


def test_runs_is_a_sequence_with_names(sweep):
    assert [run.name for run in sweep] == ["sweep", "sweep-2", "empty"]
    assert sweep["sweep"].config == sweep["sweep-2"].config == {"lr": 0.2}
    assert (len(sweep[:2]), len(nbtrain.runs(name="sw*")), len(nbtrain.runs("missing"))) == (
        2,
        2,
        0,
    )
    assert nbtrain.runs("missing").table().empty and nbtrain.runs("missing").history().empty


def test_the_table_at_the_end_and_at_the_best_step(sweep):
    assert sweep.table()["eval/loss"].tolist()[:2] == [2, 4]
    best = sweep.table(best=("eval/loss", "min"))
    assert best[["step", "eval/loss", "other"]].iloc[:2].to_numpy().tolist() == [
        [2, 1, 20],
        [3, 4, 30],
    ]
    assert math.isnan(best["step"]["empty"])


def test_history_in_long_form(sweep):
    assert sweep.history("other").to_dict("list") == {
        "run": ["sweep"] * 3 + ["sweep-2"] * 3,
        "step": [1, 2, 3] * 2,
        "other": [10, 20, 30] * 2,
    }


def test_unknown_names_say_what_there_is(sweep):
    for query, message in [
        (lambda: sweep["swep"], "'sweep'"),
        (lambda: sweep[0].history(["loss"]), "'eval/loss'"),
        (lambda: sweep.history(["loss"]), "'eval/loss'"),
        (lambda: sweep.table(best=("loss", "min")), "'eval/loss'"),
        (lambda: sweep[0].replicas("other"), "one value per example"),
        (lambda: sweep[0].tensor("other"), "run.history"),
        (lambda: sweep[2].history("matrix"), "run.tensor"),
        (lambda: sweep[2].tensor("matrix", 5), r"nearest are \[4\]"),
    ]:
        with pytest.raises(KeyError, match=message):
            query()
    with pytest.raises(FileNotFoundError, match=r"nbtrain.runs\(\)"):
        nbtrain.Run("runs")


def test_changing_a_result_does_not_change_the_run(sweep):
    run = sweep[0]
    history = run.history()
    history.iloc[0] = 99
    assert run.history().iloc[0].tolist() == [3, 10]


def test_only_what_is_asked_for_and_new_is_decoded(monkeypatch):
    decoded, real = [], records.decode
    monkeypatch.setattr(records, "decode", lambda data: decoded.append(real(data)) or decoded[-1])
    with nbtrain.track() as live:
        live.log({"a": 0, "b": 0})
        reader = nbtrain.Run(live.path)
        reader.history("a")
        for step in (2, 3):
            decoded.clear()
            live.log({"a": step, "b": step})
            assert len(reader.history("a")) == step
            assert [(one.key, one.steps.tolist()) for one in decoded] == [("a", [step])]


def test_reading_and_tracking_never_import_jax():
    code = """
        import sys, nbtrain, numpy as np
        from nbtrain import cli
        with nbtrain.track("a", display="text") as run:
            run.log({"loss": 1.0, "matrix": np.eye(2)})
        run = nbtrain.Run("runs/a")
        run.history(), run.tensor("matrix"), run.summary, run.report("a.html"), run.widget()
        nbtrain.runs().table(), nbtrain.datasets.digits()
        for words in ("ls", "show a", "watch a", "report a -o a.html", "export a -o a.csv"):
            assert cli.main(words.split()) == 0
        assert not {"jax", "flax", "torch", "boto3"} & set(sys.modules)
    """
    output_of(script(code))


def test_namesakes_can_be_told_apart(sweep):
    assert sweep["sweep-1"].config == {"lr": 0.1}
    for place in ("nested/a", "nested/b"):
        nbtrain.track(dir=place).finish()
    assert list(nbtrain.runs("nested").table().index) == ["a/run", "b/run"]


def test_a_group_counts_only_the_runs_that_have_the_metric_or_have_diverged():
    logs = [(1, {"score": 1.0}), (1, {"score": 3.0}), (1, {"loss": 1.0}), (1, {"loss": math.nan})]
    for lr, values in [*logs, (2, {"loss": 1.0})]:
        with nbtrain.track(config={"lr": lr}) as run:
            run.log(values)
    table = nbtrain.runs().table(best=("score", "max"), group_by="lr")
    assert table[["runs", "diverged"]].values.tolist() == [[3, 1], [0, 0]]
    assert table["score"][1] == 2
    assert nbtrain.runs().table(group_by="lr")["runs"].tolist() == [4, 1]
