import json
import sys
import urllib.parse
import urllib.request

import numpy as np
import pytest

import nbtrain
from tests import support
from tests.support import ROOT, eventually, tensorboard_reader, tensorboard_values

SHARED = ROOT.parent / "shared" / "tfevents"


def test_long_runs_are_thinned_and_keep_their_extremes():
    values = np.random.default_rng(0).random(200_000)
    spikes = np.arange(3001, 200_000, 9973)
    values[spikes], values[spikes + 700], values[150_001] = 50, -50, np.nan
    with nbtrain.track() as run:
        for value in values.tolist():
            run.log({"loss": value})
    steps, found = map(np.array, tensorboard_values(run.path, "loss"))
    assert 2048 < len(steps) < 12_000
    assert {*spikes, *spikes + 700, 150_001, 199_999} <= set(steps - 1)
    np.testing.assert_array_equal(found, values[steps - 1].astype(np.float32))


def test_summary_protos_pass_through():
    from tensorboardX import summary

    with nbtrain.track() as run:
        run.log({"a": summary.scalar("theirs", 1.5)}, step=2**40)
        run.log({"a": summary.scalar("theirs", 2.5).SerializeToString(), "ours": 1}, step=2**41)
    assert tensorboard_values(run.path, "theirs") == ([2**40, 2**41], [1.5, 2.5])
    assert tensorboard_values(run.path, "ours") == ([2**41], [1])


def test_replicas_have_charts():
    from tests import jobs

    run = jobs.counter_trainer(2).fit([np.array([1.0, 5])], epochs=2)
    assert tensorboard_values(run.path, "replicas/loss/1") == ([1, 2], [5, 5])
    assert tensorboard_reader(run.path).SummaryMetadata("loss").plugin_data.plugin_name == "scalars"


@pytest.mark.parametrize("loader", ["false", pytest.param("true", marks=pytest.mark.heavy)])
def test_a_real_server_shows_everything(loader):
    support.need_module("tensorboard")
    for lr in (0.1, 0.2):
        with nbtrain.track("job", config={"lr": lr, "net": {"act": "relu"}, "none": None}) as run:
            for step in range(1, 6):
                image = nbtrain.Image(np.ones((4, 6, 3)))
                run.log({"loss": lr * step, "matrix": np.eye(3), "photo": image, "note": "hello"})
    with nbtrain.track("job", resume=True) as run:
        run.rewind(2)
        run.log({"loss": 9.0})
    port = support.free_port()

    def get(route, **query):
        url = f"http://127.0.0.1:{port}/data/plugin/{route}?{urllib.parse.urlencode(query)}"
        try:
            with urllib.request.urlopen(url, timeout=10) as response:
                return json.load(response)
        except OSError:
            return None

    server = [sys.executable, "-m", "tensorboard.main", "--logdir", "runs", "--host", "127.0.0.1"]
    # TensorBoard's fast loader looks for cloud credentials only for a gs:// folder.
    with support.process([*server, "--port", port, "--load_fast", loader], stdout=None):

        def points(run):
            return [point[1:] for point in get("scalars/scalars", run=run, tag="loss") or ()]

        eventually(lambda: len(points("job")) == 5 and points("job-2")[-1:] == [[3, 9.0]])
        assert [step for step, _ in points("job-2")] == [1, 2, 3]
        buckets = get("histograms/histograms", run="job", tag="matrix/histogram")[-1][2]
        assert (buckets[0][2], buckets[-1][2]) == (6, 3)
        assert set(get("images/tags")["job"]) == {"photo", "matrix/image"}
        assert "hello" in get("text/text", run="job", tag="note")[0]["text"]
        request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9})
        groups = get("hparams/session_groups", request=request)["sessionGroups"]
        assert sorted(group["hparams"]["lr"] for group in groups) == [0.1, 0.2]
        assert groups[0]["hparams"]["net.act"] == "relu"
        assert any(value["name"]["tag"] == "loss" for value in groups[0]["metricValues"])


def test_a_folder_that_tensorboardx_wrote():
    from tensorboardX import SummaryWriter

    for split in ("train", "validation"):
        with SummaryWriter(f"runs/old/version_0/{split}") as board:
            for step, value in ((0, 3.0), (1, 2.0), (1, 1.0)):
                board.add_scalar("loss", value, step)
            board.add_histogram("weights", np.arange(10.0), 1)
            board.add_image("photo", np.full((3, 2, 4), 255, np.uint8), 1)
            board.add_text("note", "hello", 1)
    nbtrain.track("new").finish()
    old, new = nbtrain.runs()
    assert (old.name, new.name, old.step) == ("old/version_0", "new", 1)
    assert old.history().to_dict("list") == {"train/loss": [3, 1], "validation/loss": [3, 1]}
    assert old.tensor("train/weights")[:, 2].sum() == 10
    assert (old.tensor("train/photo").shape, old.tensor("train/note/text_summary")) == (
        (2, 4, 3),
        "hello",
    )
    assert "train/photo" in old.report("old.html").read_text()


@pytest.mark.skipif(not SHARED.exists(), reason="needs real TensorBoard files beside the project")
def test_real_files_of_other_tools():
    expected = json.loads((SHARED / "expected.json").read_text())
    runs = nbtrain.runs(SHARED)
    assert {run.name for run in runs} == set(expected)
    for name, facts in expected.items():
        run = nbtrain.Run(SHARED / name)
        history = run.history()
        assert (run.config, set(history)) == (facts["config"], set(facts["scalars"]))
        for key, scalar in facts["scalars"].items():
            values = history[key].dropna()
            found = [len(values), values.index[-1], values.iloc[-1], values.sum()]
            assert found == pytest.approx(list(scalar.values()), rel=1e-12)
            assert run.summary[key] == scalar["last_value"]
        run.report(f"{name}.html")
    assert set(runs["tensorflow-1"].tensors()["kind"]) == {"histogram", "image"}


@pytest.mark.parametrize("same_name", [True, False])
def test_a_folder_that_is_written_anew_is_read_anew(same_name, tmp_path):
    from tensorboardX import SummaryWriter

    def write(values, name):
        with SummaryWriter("draft") as writer:
            for step, value in enumerate(values):
                writer.add_scalar("x", value, step + value)
        for old in (tmp_path / "logs").iterdir():
            old.unlink()
        next((tmp_path / "draft").iterdir()).rename(f"logs/events.out.tfevents.{name}")

    (tmp_path / "logs").mkdir()
    write([100, 100], 1)
    assert len((run := nbtrain.Run("logs")).history()) == 2
    write([1, 1, 1], 1 if same_name else 2)
    assert run.history()["x"].to_dict() == {1: 1, 2: 1, 3: 1}


@pytest.mark.slow
def test_a_slow_wide_run_is_thinned_as_a_fast_one_is():
    values = np.random.default_rng(0).random(3000)
    values[2345] = 50
    with nbtrain.track() as run:
        run.log({f"key {i}": 0 for i in range(100)}, step=0)
        for step, value in enumerate(values.tolist()):
            run.log({"loss": value}, step=step)
            run._source.writer.flush()
    steps, found = map(np.array, tensorboard_values(run.path, "loss"))
    assert 512 < len(steps) < 2000 and {2345, 2999} <= set(steps) and (np.diff(steps) > 0).all()
    np.testing.assert_array_equal(found, values[steps].astype(np.float32))


def test_large_tensors_are_thinned_and_end_with_the_newest():
    with nbtrain.track() as run:
        for step in range(100):
            run.log({"large": np.full(10_000, step), "small": np.full(10, step)}, step=step)
    steps, found = tensorboard_values(run.path, "large")
    assert steps == [one[0] for one in found] and len(steps) < 25 and steps[-1] == 99
    assert len(tensorboard_values(run.path, "small")[0]) == len(run.tensors()) // 2 == 100
