"""Tags, notes, filters, renaming, deleting, and adding to a run that has ended."""

import contextlib
import json
import pickle
import shutil

import numpy as np
import pytest

import nbtrain
from nbtrain.cli import main
from tests import jobs
from tests.support import ROOT, eventually, files, output_of, read_until, script


@pytest.fixture(params=["local", "store", "drive"])
def place(request, tmp_path):
    if request.param == "drive":
        request.getfixturevalue("drive")
    return {"local": "runs", "store": f"memory://{tmp_path.name}/r", "drive": "drive/r"}[
        request.param
    ]


def logged(name="a", dir=None, **config):
    with nbtrain.track(name, dir=dir, config=config) as run:
        for loss in (3, 2, 1):
            run.log({"loss": loss})
    return run


def test_tags_and_notes_are_set_while_the_run_is_written(place):
    with nbtrain.track("a", dir=place) as run:
        run.tags = ["base", "é <b>", "base"]
        nbtrain.Run(run.path).notes = "line\nand more"
        run.tags += ["best"]
        run.log({"loss": 1})
    found = nbtrain.runs(place)["a"]
    assert (found.tags, found.notes) == (["base", "é <b>", "best"], "line\nand more")
    assert pickle.loads(pickle.dumps(found.tags)) == found.tags


def test_wrong_tags_change_nothing():
    (run := logged()).tags = "one"
    with pytest.raises(TypeError, match=r"\+="):
        run.tags.append("lost")
    for wrong in ([""], ["a,b"], [3], None, ["a\nb"], ["x" * 101], list(map(str, range(101)))):
        with pytest.raises(ValueError, match="tag"):
            run.tags = wrong
    with pytest.raises(ValueError, match="notes must be"):
        run.notes = ["a"]
    assert (run.tags, run.notes) == (["one"], "")


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 2}', '{"format": 1, "tags": [1]}'])
def test_unreadable_tags_are_not_overwritten(content):
    (path := (run := logged()).path / "nbtrain-tags.json").write_text(content)
    with pytest.warns(UserWarning, match="damaged|newer"):
        assert run.tags == []
    with pytest.raises(ValueError, match="damaged|newer"):
        run.notes = "new"
    assert path.read_text() == content


def test_filters(capsys):
    logged("a", width=256, opt={"lr": 0.1}, shape=(1, 2), act=np.tanh).tags = ["x", "y"]
    logged("b", width=128, opt={"lr": 0.001}).tags = ["x"]
    logged("c", width=None)
    with nbtrain.track("d"):

        def names(**filters):
            return "".join(run.name for run in nbtrain.runs(**filters))

        assert (names(tag="x"), names(tag=["x", "y"]), names(tag="z")) == ("ab", "a", "")
        assert (names(status="running"), names(status=["finished", "failed"])) == ("d", "abc")
    assert names(config={"width": 256.0, "shape": (1, 2), "act": np.tanh}) == "a"
    assert names(config={"opt": {"lr": 0.001}}) == names(config={"opt.lr": 0.001}) == "b"
    assert (names(config={"width": lambda x: x < 200}), names(config={"width": None})) == ("b", "c")
    with pytest.raises(ValueError, match="status must be one of"):
        names(status="done")
    assert main(["ls"]) == 0 and "x,y" in capsys.readouterr().out


def test_a_renamed_run_is_found_and_resumed_under_its_new_name(place):
    (run := logged("a", place)).tags = ["kept"]
    logged("b", place)
    with pytest.raises(FileExistsError, match="taken"):
        run.rename("b")
    run.rename("best/so far")
    assert [one.name for one in nbtrain.runs(place)] == [run.name, "b"] == ["best/so far", "b"]
    with pytest.raises(FileExistsError, match="taken"):
        nbtrain.runs(place)["b"].rename("best/so far")
    with nbtrain.track("best/so far", dir=place, resume=True) as again:
        again.log({"loss": 0})
    assert (again.history()["loss"].tolist(), again.tags) == ([3, 2, 1, 0], ["kept"])


def test_a_trainer_goes_on_in_its_renamed_run():
    trainer = jobs.counter_trainer(name="a")
    stale = nbtrain.Run(trainer.fit(jobs.numbered(3), epochs=1).path)
    nbtrain.runs()["a"].rename("b")
    run = trainer.fit(jobs.numbered(3), epochs=2)
    assert (run.name, run.step, [path.name for path in run.path.parent.iterdir()]) == (
        "b",
        6,
        ["b"],
    )
    assert trainer.fork(2).step == 2
    assert jobs.counter_trainer(name="b", resume=True).step == 6
    with pytest.raises(FileNotFoundError, match="renamed"):
        stale.history()


def test_a_run_that_another_process_writes_is_left_alone():
    code = """
        import sys, nbtrain
        nbtrain.track("a").log({"loss": 1})
        print("logged")
        sys.stdin.readline()
    """
    with script(code, stdin=-1) as child:
        read_until(child, "logged")
        run = nbtrain.runs()["a"]
        for change in (run.delete, lambda: run.rename("b"), lambda: run.log({"x": 1}), run.finish):
            with pytest.raises(RuntimeError, match="being written"):
                change()
        eventually(lambda: run.summary)
        child.kill()
        eventually(lambda: run.status == "crashed")
    run.log({"x": 2})
    run.rename("b")
    found = nbtrain.Run("runs/b")
    assert (found.status, found.summary) == ("crashed", {"loss": 1, "x": 2})


def test_a_delete_leaves_nothing(place):
    trainer = jobs.counter_trainer(name="a", dir=place)
    (run := trainer.fit(jobs.numbered(3), epochs=2, save_every=2)).tags = ["x"]
    logged("b", place)
    run.delete()
    assert list(nbtrain.tracking.storage.locations.at(place).listing()) == ["b"]
    assert repr(run) == "<Run 'a': gone>"
    for use in (
        run.history,
        run.delete,
        lambda: trainer.fit(jobs.numbered(3), steps=1),
        lambda: run.log({"x": 1}),
    ):
        with pytest.raises(FileNotFoundError, match="deleted"):
            use()
    with pytest.raises(FileNotFoundError, match="deleted"):
        run.tags = ["y"]
    assert list(nbtrain.tracking.storage.locations.at(place).listing()) == ["b"]


def test_a_delete_removes_only_what_is_nbtrains(tmp_path, capsys):
    trainer = jobs.counter_trainer(name="a")
    run = trainer.fit(jobs.numbered(3), epochs=1)
    own = [
        "plot.png",
        "data/2024-01.parquet",
        "state/3/notes.txt",
        "state/7/d/x",
        "replay/film.zip",
    ]
    own += ["state/unreadable-1/_METADATA", "events.out.tfevents.1.host"]
    for name in own:
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).write_text("mine")
    elsewhere = shutil.copytree(run.path / "state/3", tmp_path / "elsewhere")
    (run.path / "state/9").symlink_to(elsewhere)
    before = files(elsewhere)
    run.delete()
    left = [path for path in run.path.rglob("*") if path.is_file() and "9" not in path.parts]
    assert {path.relative_to(run.path).as_posix() for path in left} == set(own)
    assert files(elsewhere) == before and "stays" in "".join(capsys.readouterr())
    with pytest.raises(FileNotFoundError, match="deleted"):
        trainer.fit(jobs.numbered(3), steps=1)


def test_a_stale_run_does_not_delete_its_successor():
    stale = nbtrain.Run(logged().path)
    shutil.rmtree("runs")
    new = logged()
    for change in stale.delete, lambda: setattr(stale, "notes", "old"):
        with pytest.raises(FileNotFoundError, match="Another run"):
            change()
    assert (new.summary, new.notes) == ({"loss": 1}, "")


def test_another_tools_run_takes_tags_and_nothing_else():
    import tensorboardX

    with tensorboardX.SummaryWriter("runs/other") as writer:
        writer.add_scalar("x", 1, 1)
    (run := nbtrain.runs()[0]).tags = ["theirs"]
    for change in (run.delete, lambda: run.rename("b"), lambda: run.log({"x": 1})):
        with pytest.raises(ValueError, match="another tool"):
            change()
    assert nbtrain.runs(tag="theirs")[0].summary == {"x": 1}


def test_a_log_after_the_end(place):
    own = logged(dir=place)
    own.log({"test": {"acc": 0.5}})
    (run := nbtrain.Run(own.path)).log({"loss": 9}, step=1)
    for one in (run, nbtrain.Run(own.path)):
        assert (one.status, one.step, one.summary) == ("finished", 3, {"loss": 1, "test/acc": 0.5})
        assert one.history()["loss"].tolist() == [9, 2, 1]


def test_processes_take_turns_at_a_run_that_has_ended():
    run = logged()
    code = """
        import sys, nbtrain
        run = nbtrain.Run("runs/a")
        print("ready")
        sys.stdin.readline()
        for step in range(10):
            run.log({sys.argv[1]: step}, step=step)
    """
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(script(code, key, stdin=-1)) for key in "xyz"]
        for child in children:
            read_until(child, "ready")
        for child in children:
            child.stdin.close()
        assert [child.wait(120) for child in children] == [0] * 3
    assert (run.history(list("xyz")).to_numpy() == np.arange(10)[:, None]).all()
    assert run.summary == {"loss": 1, "x": 9, "y": 9, "z": 9}
    assert len(list((run.path / "data").iterdir())) < 10


def test_a_run_of_format_1_can_be_amended_and_renamed():
    run = nbtrain.Run(shutil.copytree(ROOT / "tests/fixtures/format-1/tracked", "runs/tracked"))
    run.log({"later": 1})
    run.rename("old")
    assert json.loads((run.path / "run.json").read_text())["format"] == 2
    assert nbtrain.Run("runs/old").history().loc[5, "later"] == 1


def test_a_later_evaluation_is_recorded_and_outlasts_a_resume():
    data = jobs.numbered(3)
    (trainer := jobs.counter_trainer(name="a")).fit(data, epochs=2, save_every=3, keep=2)
    trainer.evaluate(data)
    trainer.restore(3)
    result = trainer.evaluate(data, record="test")
    with pytest.raises(ValueError, match="record must be"):
        trainer.evaluate(data, record=True)
    with pytest.raises(ValueError, match="restored to step 3"):
        nbtrain.runs()["a"].log({"x": 1}, step=5)
    trainer.fit(data, epochs=2)
    run = jobs.counter_trainer(name="a", resume=True).run
    assert run.history()["test/loss"].dropna().to_dict() == {3: result.metrics["loss"]}
    assert "eval/loss" not in run.summary and list(run.replicas("test/loss").index) == [3]


def test_a_search_says_where_it_stopped():
    logged(dir="top/1/2/3")
    assert len(nbtrain.runs("top")) == 1
    logged(dir="top/1/2/3/4")
    with pytest.warns(UserWarning, match="4 folders deep, so it left out 1/2/3/4/a"):
        assert len(nbtrain.runs("top")) == 1


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_script_that_ends_uploads_what_it_added(drive, has_threads, tmp_path):
    code = f"""
        import threading, time, nbtrain
        from nbtrain.tracking.storage import remote
        remote.DRIVE_MOUNTS = ({str(drive)!r},)
        with nbtrain.track("a", dir="drive/r") as run:
            run.log({{"x": 1}})
        if not {has_threads}:  # as under Python 3.12, while it exits
            while threading.active_count() > 1:
                time.sleep(0.05)
            def refuse(self):
                raise RuntimeError("can't create new thread at interpreter shutdown")
            threading.Thread.start = refuse
            run._source.writer._queue.log("y", 2, 1)
        else:
            run.log({{"y": 2}})
    """
    (scratch := tmp_path / "scratch").mkdir()
    assert "Cannot" not in output_of(script(code, env={"TMPDIR": str(scratch)}))
    assert nbtrain.Run("drive/r/a").summary == {"x": 1, "y": 2} and not list(scratch.iterdir())
