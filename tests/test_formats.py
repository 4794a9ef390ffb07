"""What a release has stored opens in every later one."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest

import nbtrain
from tests import jobs
from tests.fixtures import make_format_1 as made
from tests.support import ROOT, files


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "stored")


def test_a_tracked_run_of_format_1(stored):
    run = nbtrain.runs(stored)["tracked"]
    assert (run.status, run.step, run.config) == ("finished", 5, {"x": {"$y": np.inf}})
    history = run.history()
    assert (list(history.index), history.loc[1].tolist()) == ([1, 5], [0.1, 2**63 - 1, 2**70])
    assert (run.tensor("text"), run.tensor("image").tolist()) == ("é", [[1, 0], [0, 1]])
    np.testing.assert_array_equal(
        run.tensor("half"), np.ones((1, 2), ml_dtypes.bfloat16), strict=True
    )


def test_a_run_of_format_2(tmp_path):
    from tests.fixtures.make_format_2 import TABLE

    folder = shutil.copytree(ROOT / "tests/fixtures/format-2/tracked", tmp_path / "runs/tracked")
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | {"heartbeat": 1}))
    before, run, loss = files(folder), nbtrain.Run(folder), {1: 1, 2: 1 / 2, 3: 1 / 3, 4: -4}
    assert (run.status, run.step, run.tags, run.notes) == ("crashed", 4, ["best"], "A note.")
    assert run.history()["loss"].to_dict() == read_scalar(folder, "loss") == loss
    assert run.summary == {"loss": -4, "half": 3, "int": 2**63 - 1}
    assert (run.tensor("text"), run.tensor("words")) == ("é", ["a"])
    assert run.tensor("table").equals(TABLE) and run.tensor("tensor").dtype == ml_dtypes.bfloat16
    assert files(folder) == before
    with nbtrain.track("tracked", resume=True) as resumed:
        resumed.log({"loss": 5.0})
    assert run.history()["loss"].to_dict() == read_scalar(folder, "loss") == loss | {5: 5}


def test_the_losses_of_rows_of_format_1(tmp_path):
    from tests.fixtures import make_examples_1 as made

    run = nbtrain.Run(
        shutil.copytree(ROOT / "tests/fixtures/format-2/watched", tmp_path / "watched")
    )
    assert run.examples().sort_index().values.T.tolist() == [
        [-1.5, -0.5, 1, 2, 2],
        [-3, -2, 1, 2, 2],
        [2, 2, 1, 1, 1],
    ]
    assert jobs.changes(run) == [[4, "backfill", "eval/loss"]] and run.recipe["ema"] == 0.5
    assert run.tensor("table")[0][0].range == (-1, 1) and (run.tensor("picture") == np.eye(2)).all()
    assert "never learned" in run.report("report.html").read_text()
    (trainer := made.trainer(tmp_path)).fit(made.DATA, epochs=2)
    assert set(run.examples()["visits"]) == {2} and trainer.eval_model == 5 + 1 / 64


def test_a_checkpoint_of_format_1_resumes_in_mid_epoch(stored):
    jobs.mesh(2)
    trainer = made.trainer(made.Model(), stored)
    assert (trainer.step, trainer.model.w[...].tolist(), trainer.model.frozen[...].tolist()) == (
        3,
        [3, 3],
        [7],
    )
    run = trainer.fit(made.DATA, epochs=1)
    assert sorted(run.replicas("loss").to_numpy().flat) == [*range(10)]
    assert (run.tensor("total").tolist(), run.history()["eval/loss"][3]) == ([45], 4.5)


def test_a_journal_and_a_kept_state_of_format_1(stored):
    jobs.mesh(2)
    run = nbtrain.Run(stored / "replayed")
    assert (run.parent, run.changes().name.tolist()) == (
        ("trained", 2),
        ["skip", "fork", "lr_scale"],
    )
    assert "at step 4" in run.report("report.html").read_text()
    trainer = made.trainer(made.Model(), stored, resume=run)
    assert trainer.fork(3, data=made.DATA).model.w[...].tolist() == [11.5, 11.5]


def test_an_export_of_format_1(stored):
    model = made.Model()
    nbtrain.load(model, stored / "weights.safetensors")
    assert (model.w[...].tolist(), model.frozen[...].tolist()) == ([3, 3], [7])


def read_scalar(folder, key):
    """The reader in the docs."""
    page, scope = (ROOT / "docs/reference/run-format.md").read_text(), {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], scope)
    return scope["read_scalar"](folder, key)


def test_the_reader_in_the_docs_agrees(stored):
    expected = nbtrain.Run(stored / "trained").history()["loss"].to_dict()
    assert read_scalar(stored / "trained", "loss") == expected
    assert list(expected) == [1, 2, 3]


def test_a_sweep_of_format_1_keeps_its_pruned_member_out(stored):
    grid, options = {"lr": [0.1, 0.2]}, {"name": "swept", "dir": stored, "resume": True}
    runs = nbtrain.sweep(
        lambda lr: jobs.counter_trainer(), grid, jobs.numbered(1), steps=1, **options
    )
    assert [run.path for run in runs] == [stored / "swept/swept-lr=0.1"]
