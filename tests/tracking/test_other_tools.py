"""What other tools' folders hold beside plain values."""

import json

import numpy as np
import pytest
from tensorboardX import SummaryWriter

import nbtrain
from nbtrain.cli import main
from nbtrain.tracking.interop import foreign
from tests.support import ROOT, eventually

KERAS = ROOT.parent / "shared" / "keras-two-fits"


def test_values_that_share_a_step_are_named(capsys):
    with SummaryWriter("runs/a") as board:
        for step in (0, 1, 0, 1, 2):
            board.add_scalar("loss", step, step)
        for _ in range(3):
            board.add_histogram("bias", np.arange(3.0), 4)
        board.add_scalar("late", 0, 5)
        board.add_scalar("late", 0, 4)
    main(["show", "a"])
    shown = capsys.readouterr().out
    assert "2 of 3 in bias (step 4); 2 of 5 in loss (steps 0–1)." in shown


@pytest.mark.skipif(not KERAS.exists(), reason="needs a real Keras folder beside the project")
def test_two_real_keras_fits():
    page = nbtrain.Run(KERAS).report("report.html").read_text()
    assert "in train/epoch_loss" in page and "in train/bias/histogram" in page


def test_hugging_faces_args_are_the_config():
    for name, text in ("json", json.dumps({"learning_rate": 5e-5})), ("list", "[1]"), ("text", "a"):
        with SummaryWriter(f"runs/{name}") as board:
            board.add_text("args", text)
    configs = {run.name: run.config for run in nbtrain.runs()}
    assert configs == {"json": {"learning_rate": 5e-5}, "list": {}, "text": {}}


def test_a_git_lfs_pointer_is_called_that(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (tmp_path / "events.out.tfevents.1.host").write_text(pointer)
    with nbtrain.track() as run:
        run.log({"loss": 1})
    next((run.path / "data").iterdir()).write_text(pointer)
    for path in tmp_path, run.path:
        with pytest.warns(UserWarning, match="Git LFS pointer.*git lfs pull"):
            nbtrain.Run(path).history()


def test_a_folder_that_grows_is_running(monkeypatch, tmp_path):
    with SummaryWriter("runs/a") as board:
        board.add_scalar("loss", 1, 1)
        board.flush()
        run = nbtrain.Run("runs/a")
        eventually(lambda: board.flush() or run.summary)
        assert run.status == "running"
    assert run.status == "finished"
    next(run.path.iterdir()).rename(run.path / "events.out.tfevents.1.another-machine")
    assert run.status == "running"
    monkeypatch.setattr(foreign, "_QUIET", 0)
    assert run.status == "finished"
