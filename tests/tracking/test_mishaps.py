"""Interrupts, other processes and damaged folders, under `track`."""

import copy
import pickle
import shutil
import sys

import pytest

import nbtrain
from nbtrain.tracking.format import records
from tests.support import files, need_module, output_of, process, script


def logged(name, *values, **options):
    with nbtrain.track(name, **options) as run:
        for value in values:
            run.log({"loss": value})
    return run


@pytest.mark.filterwarnings("ignore:.*run.json is damaged")
@pytest.mark.parametrize("values", [(), (2,)])
def test_a_damaged_newest_run_is_not_passed_over(values):
    first, second = logged("job", 1), logged("job", *values)
    (second.path / "run.json").write_text("")
    before = files("runs")
    with pytest.raises(OSError, match="job-2/run.json is damaged.*under the name 'job-2'"):
        nbtrain.track("job", resume=True)
    assert files("runs") == before
    logged("job-2", 3, resume=True)
    assert logged("job", 4, resume=True).history()["loss"].tolist() == [*values, 3, 4]
    assert first.history()["loss"].tolist() == [1]


def test_a_damaged_older_run_is_in_nobodys_way():
    runs = [logged("job", value) for value in (1, 2, 3)]
    (runs[1].path / "run.json").write_text("")
    with pytest.warns(UserWarning, match="job-2/run.json"):
        assert logged("job", resume=True).name == "job-3"


def test_a_damaged_manifest_is_kept_when_the_run_goes_on():
    (logged("job", 1).path / "run.json").write_text('{"config": {"lr": 0.1')
    with pytest.warns(UserWarning, match="run.json is damaged"):
        run = logged("job", 2, resume=True)
    assert b'{"config": {"lr": 0.1' in files(run.path).values()


def test_a_resume_misses_a_file_of_records_and_leaves_its_name_free():
    logged("job", 1)
    path = max((logged("job", 2, resume=True).path / "data").iterdir())
    data = path.read_bytes()
    path.unlink()
    with (
        pytest.warns(UserWarning, match="000002.parquet is gone"),
        nbtrain.track("job", resume=True) as run,
    ):
        run.log({"loss": 3}, step=3)
    path.write_bytes(data)
    assert nbtrain.Run(run.path).history()["loss"].tolist() == [1, 2, 3]


def test_a_resumed_loop_that_fails_before_it_logs_leaves_the_status():
    logged("job", 1)
    with pytest.raises(ZeroDivisionError), nbtrain.track("job", resume=True) as run:
        run.log({"loss": 1 / 0})
    assert run.status == "finished"


@pytest.mark.parametrize("function", ["peek_tag", "decode"])
def test_an_interrupt_while_reading_costs_no_row(function, monkeypatch):
    def interrupted(data):
        seen.append(data)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return real(data)

    with nbtrain.track() as written:
        for step in range(6):
            written.log({"loss": step})
            written.history()
        shutil.copytree(written.path, "copy")  # before its compaction
    run, seen, real = nbtrain.Run("copy"), [], getattr(records, function)
    monkeypatch.setattr(records, function, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.history()
    assert run.history()["loss"].tolist() == [*range(6)]


@pytest.mark.parametrize("dir", ["runs", "memory://pickled"])
def test_a_run_can_be_pickled_once_it_has_been_read(dir):
    with nbtrain.track("a", dir=dir) as run:
        copy.copy(run).log({"loss": 1})
        run.history()
        assert pickle.loads(pickle.dumps(run)).name == run.name
    (runs := nbtrain.runs(dir)).history()
    for twin in (pickle.loads(pickle.dumps(run)), pickle.loads(pickle.dumps(runs))["a"]):
        assert twin.history()["loss"].tolist() == [1]
    twin.log({"later": 2})
    assert nbtrain.Run(run.path).summary == {"loss": 1, "later": 2}


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_process_that_never_calls_finish_loses_no_row(method, tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, nbtrain\n"
        "def work():\n"
        "    run = nbtrain.track('worker')\n"
        "    for step in range(1000):\n"
        "        run.log({'loss': step})\n"
        "if __name__ == '__main__':\n"
        "    nbtrain.track('parent').finish()\n"
        f"    (worker := multiprocessing.get_context({method!r}).Process(target=work)).start()\n"
        "    worker.join()\n"
    )
    output_of(process([sys.executable, "job.py"]))
    run = nbtrain.runs()["worker"]
    assert (run.status, run.history()["loss"].tolist()) == ("finished", [*range(1000)])


def test_a_cell_that_is_interrupted_stops_its_run_until_it_logs_again():
    need_module("IPython")
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        import nbtrain

        def cell(code, *statuses):
            InteractiveShell.instance().run_cell(code)
            assert tuple(run.status for run in nbtrain.runs()) == statuses, code

        cell("import nbtrain; idle, run = nbtrain.track(), nbtrain.track()", "running", "running")
        cell("run.log({'loss': 1}); raise KeyboardInterrupt", "running", "stopped")
        cell("run.history()", "running", "stopped")
        cell("run.log({'loss': 2})", "running", "running")
        cell("typo", "running", "running")
        cell("run.log({'loss': 3}); 1 / 0", "running", "failed")
        cell("run.log({'loss': 4}); raise KeyboardInterrupt", "running", "stopped")
    """
    output_of(script(code))
    assert [run.status for run in nbtrain.runs()] == ["finished", "stopped"]
    assert nbtrain.runs()[1].history()["loss"].to_dict() == {1: 1, 2: 2, 3: 3, 4: 4}
