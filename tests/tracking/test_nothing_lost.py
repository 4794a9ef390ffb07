"""Under `track`, and in looking after runs, only what is asked for goes."""

import array
import collections
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain import _metric_names
from nbtrain.tracking.format.config import flatten, merged
from nbtrain.tracking.storage.remote import RemoteFolder
from tests.support import ROOT, files, output_of, script


def logged(first, last, **options):
    run = nbtrain.track("job", resume=True, **options)
    for step in range(first, last + 1):
        run.log({"loss": step / first, "val": 0.0}, step=step)
    return run


def test_a_resumed_loop_drops_nothing():
    logged(1, 100).finish()
    with nbtrain.track("job", resume=True) as run:
        run.log({"val": 2.0}, step=0)
        run.log({"loss": -1.0}, step=50)
        run.log({"loss": 101.0})
    assert run.history()["loss"].dropna().to_dict() == {k: k for k in range(1, 102)} | {50: -1}


@pytest.mark.parametrize("root", ["runs", "memory://rewound"])
def test_rewind_drops_the_later_steps(root):
    logged(1, 100, dir=root).finish()
    with nbtrain.track("job", resume=True, dir=root) as run:
        run.rewind(80)
        assert (run.step, run.summary["loss"]) == (80, 80)
    with nbtrain.track("job", resume=True, dir=root) as run:
        run.rewind(90)  # a checkpoint may be ahead of the history
        run.log({"loss": -1.0})
    assert nbtrain.runs(root)[0].history()["loss"].to_dict() == {k: k for k in range(1, 81)} | {
        91: -1
    }
    with pytest.raises(RuntimeError, match=r"nbtrain.track\('job', resume=True\)"):
        run.rewind(3)
    with pytest.raises(ValueError, match="whole number"):
        nbtrain.track().rewind(-1)


@pytest.mark.parametrize("step", [0.25, -1])
def test_a_summary_writer_refuses_a_step_that_would_collide(step):
    with nbtrain.track().summary_writer() as writer:
        for add in writer.add_scalar, writer.add_histogram:
            with pytest.raises(ValueError, match="whole number"):
                add("loss", np.ones(1), step)


@pytest.mark.parametrize("name", ["20240101-20240630.parquet", "20240101.rec"])
def test_a_users_file_makes_no_run_and_is_never_deleted(name, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    pd.DataFrame({"sales": [1, 2]}).to_parquet(tmp_path / "data" / name)
    (run := logged(1, 2)).finish()
    assert [one.name for one in nbtrain.runs(tmp_path)] == ["job"]
    shutil.copy(tmp_path / "data" / name, run.path / "data")
    run.delete()
    assert [path.name for path in files(run.path)] == [name] and "stays" in capsys.readouterr().out


def test_records_alone_still_make_a_run():
    (run := logged(1, 2)).finish()
    for path in filter(os.path.isfile, run.path.iterdir()):
        path.unlink()
    with pytest.warns(UserWarning, match="damaged or missing"):
        assert nbtrain.runs()[0].history()["loss"].tolist() == [1, 2]


@pytest.mark.parametrize("root", ["runs", "local://{}/store"])
def test_the_summary_agrees_with_the_history_wherever_a_later_log_is_killed(
    root, monkeypatch, tmp_path
):
    (run := logged(1, 2, dir=root.format(tmp_path))).finish()
    folder, kills = next(tmp_path.glob("*/job")), []

    def killed_before(real):
        def call(*arguments):
            kills.append(shutil.copytree(folder, tmp_path / f"killed/{len(kills)}"))
            return real(*arguments)

        return call

    with monkeypatch.context() as patch:
        owner, name = (os, "replace") if root == "runs" else (RemoteFolder, "publish")
        patch.setattr(owner, name, killed_before(getattr(owner, name)))
        nbtrain.Run(run.path).log({"bleu": 31.2})
    found = {("bleu" in x.history(), "bleu" in x.summary) for x in map(nbtrain.Run, kills)}
    assert found == {(False, False), (True, True)}


def test_a_worker_that_exits_with_an_error_has_failed():
    output_of(
        script("""
        import multiprocessing, sys, nbtrain
        def work(code):
            nbtrain.track(f"code{code}").log({"loss": 1.0})
            sys.exit(code)
        for code in 0, 3:
            worker = multiprocessing.get_context("fork").Process(target=work, args=[code])
            worker.start()
            worker.join()
    """)
    )
    assert [run.status for run in nbtrain.runs()] == ["finished", "failed"]


@pytest.mark.parametrize("write", ["resume", "log"])
def test_a_run_of_format_1_is_migrated_when_it_is_written(write):
    path = shutil.copytree(ROOT / "tests/fixtures/format-1/tracked", "runs/tracked")
    before = nbtrain.Run(path).history()
    with nbtrain.track("tracked", resume=True) if write == "resume" else nbtrain.Run(path) as run:
        run.log({"new": 1.0}, step=5)
    assert json.loads((run.path / "run.json").read_text())["format"] == 2
    assert list(run.path.glob("data/*.parquet")) and run.history()[list(before)].equals(before)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"opt": {"lr": 1, "b": 2}}, {"opt.lr": 5}, {"opt": {"lr": 5, "b": 2}}),
        ({"opt": {"lr": 1}}, {"opt.b": 2}, {"opt": {"lr": 1, "b": 2}}),
        ({"opt.lr": 1}, {"opt": {"lr": 5}}, {"opt.lr": 5}),
        ({"a": {"b.c": 1}}, {"a.b": {"c": 5}}, {"a": {"b.c": 5}}),
        ({"b": 2}, {"opt.lr": 5}, {"b": 2, "opt.lr": 5}),
        ({"opt.lr": 1, "opt": {"b": 2}}, {"opt": {"lr": 5}}, {"opt.lr": 5, "opt": {"b": 2}}),
        ({"opt": "adam"}, {"opt.lr": 5}, {"opt": "adam", "opt.lr": 5}),
        ({"opt": "adam"}, {"opt": {"lr": 5}}, {"opt": {"lr": 5}}),
        ({"opt": {"lr": 1}}, {"opt": {}, "x": {}}, {"opt": {"lr": 1}, "x": {}}),
    ],
)
def test_a_dotted_key_is_the_nested_one(old, new, expected):
    assert merged(old, new) == expected and not any("'" in key for key in flatten(expected))
    with nbtrain.track(config=old) as run:
        run.summary_writer().add_hparams(new, {})
    assert run.config == expected


def test_a_config_keeps_sequences_and_the_names_of_wrapped_functions():
    class Wrapped:
        __name__, __call__ = "relu", abs

    values = (
        range(2),
        collections.deque([0, 1]),
        collections.UserList([0, 1]),
        array.array("i", [0, 1]),
    )
    config = dict(enumerate([*values, {0: 0, 1: 1}.values()])) | {"act": Wrapped(), "raw": b"x"}
    expected = dict.fromkeys("01234", [0, 1]) | {"act": "relu", "raw": "b'x'"}  # noqa: RUF024
    assert nbtrain.track(config=config).config == expected
    with pytest.raises(ValueError, match="more than 100,000 values"):
        nbtrain.track(config={"steps": range(10**12)})


def test_which_way_is_better_is_guessed_from_whole_words():
    lower = "eval/loss", "valLoss", "top1_error", "logloss", "RMSE", "accuracy_loss"
    higher = "preferred_accuracy", "acc@1", "top5Acc", "F1", "mAP", "mean_returns", "mIoU"
    unknown = "interrupts", "accumulated", "glossary_size", "loss/weight"
    for names, expected in (lower, True), (higher, False), (unknown, None):
        assert {name: _metric_names.lower_is_better(name) for name in names} == dict.fromkeys(
            names, expected
        )


@pytest.mark.parametrize(("key", "count"), [("G_Loss", 1), ("mseloss", 1), ("glossary_hits", 0)])
def test_only_a_loss_that_is_not_finite_makes_a_tracked_run_diverged(key, count):
    with nbtrain.track(config={"lr": 1}) as run:
        run.log({key: float("nan")})
    assert nbtrain.runs().table(group_by="lr")["diverged"].tolist() == [count]


def test_a_config_keeps_its_spelling_and_matches_the_other():
    given, nested = {"o.lr": 1, "o": {"b": 2}}, {"o": {"lr": 1, "b": 2}}
    nbtrain.track("a", config=given).finish()
    nbtrain.track("a", config=nested, resume=True).finish()
    assert [run.config for run in nbtrain.runs(config=nested)] == [given]
