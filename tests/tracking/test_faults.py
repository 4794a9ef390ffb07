import contextlib
import errno
import json
import os
import shutil
import threading
import time
import types
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.tracking.format import manifest, tfrecord
from nbtrain.tracking.storage import remote
from nbtrain.tracking.write import forecast, log_queue, segments, uploader, writer_thread
from tests.support import eventually, output_of, read_until, script, tensorboard_values


def killed_copy(run, target):
    """The run as a kill in the middle of a write leaves it: run.json has not heard of the bytes."""
    with run._source.writer._files.lock:
        copy = shutil.copytree(run.path, target)
    file = copy / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"sizes": {}}))
    return copy


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """A run whose records each hold one value, with the byte range of each."""
    with nbtrain.track(dir=tmp_path_factory.mktemp("intact"), display="none") as run:
        for step in range(1, 13):
            run.log({"ab"[step % 2]: float(step)}, step=step)
            run.history()
        copy = killed_copy(run, run.path.with_name("before-its-compaction"))
    path = copy / "data" / "000001.rec"
    with path.open("rb") as file:
        found = list(tfrecord.Scanner().scan(file, path.stat().st_size))
    spans = [(start, start + length + 16) for start, length, head in found if b"scalar/" in head]
    return path, path.read_bytes(), dict(enumerate(spans, 1))


def read_back(path, data):
    path.write_bytes(data)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        history = nbtrain.Run(path.parent.parent).history()
    assert history.sum(axis=1).tolist() == list(history.index)
    return set(history.index), len(seen)


def test_a_torn_tail_is_silent_wherever_it_is_cut(intact):
    path, data, spans = intact
    for cut in range(0, len(data), 3):
        assert read_back(path, data[:cut]) == (
            {s for s, (_, end) in spans.items() if end <= cut},
            0,
        )


@settings(max_examples=400)
@given(st.floats(0, 0.8), st.integers(0, 60), st.binary(max_size=60))
def test_damage_costs_only_the_records_that_it_touches(intact, where, removed, inserted):
    path, data, spans = intact
    at = int(where * len(data))
    damaged = data[:at] + inserted + data[at + removed :]
    steps, warned = read_back(path, damaged)
    assert steps == {step for step, (start, end) in spans.items() if data[start:end] in damaged}
    assert warned == 1 or (warned == 0 and steps == set(spans))


def test_a_length_field_decides_no_memory(intact):
    path, data, spans = intact
    for length in (2**29, 2**60):
        assert read_back(path, tfrecord.header(length) + data) == (set(spans), 1)


def test_a_damaged_manifest_loses_no_value():
    with nbtrain.track("a") as run:
        run.log({"loss": 1.0})
    for content in ('{"format": 1, "na', "[]", '{"format": 1, "config": 3}'):
        (run.path / "run.json").write_text(content)
        with pytest.warns(UserWarning, match="run.json is damaged"):
            assert nbtrain.runs()["a"].summary == {"loss": 1.0}


def test_a_newer_format_is_refused():
    (run := nbtrain.track("a")).finish()
    (run.path / "run.json").write_text(json.dumps({"format": 3}))
    for use in (lambda: nbtrain.Run(run.path), lambda: nbtrain.track("a", resume=True)):
        with pytest.raises(ValueError, match="newer release.*Upgrade"):
            use()
    with pytest.warns(UserWarning, match="newer release"):
        assert not nbtrain.runs()


def test_another_process_sees_values_and_a_kill_keeps_them():
    code = """
        import sys, nbtrain
        run = nbtrain.track("a")
        for step in range(100):
            run.log({"loss": step})
        print("logged")
        sys.stdin.readline()
    """
    with script(code, stdin=-1) as child:
        read_until(child, "logged")
        run = nbtrain.Run("runs/a")
        eventually(lambda: len(run.history()) == 100)
        assert run.status == "running"
        with pytest.raises(RuntimeError, match="being written"):
            nbtrain.track("a", resume=True)
        child.kill()
        eventually(lambda: run.status == "crashed")
        with nbtrain.track("a", resume=True) as resumed:
            resumed.log({"loss": 100})
    assert run.history()["loss"].tolist() == [*range(101)]


def test_the_heartbeat_decides_for_other_machines():
    (run := nbtrain.track()).finish()
    manifest = json.loads((run.path / "run.json").read_text())
    for age, status in ((5, "running"), (500, "crashed")):
        changes = {
            "status": "running",
            "heartbeat": time.time() - age,
            "writer": {"machine": "far"},
        }
        (run.path / "run.json").write_text(json.dumps(manifest | changes))
        assert nbtrain.Run(run.path).status == status


def test_eight_processes_start_one_name_at_once():
    code = """
        import sys, nbtrain
        nbtrain.track
        print("ready")
        sys.stdin.readline()
        with nbtrain.track("sweep", config={"n": int(sys.argv[1])}) as run:
            for _ in range(50):
                run.log({"n": int(sys.argv[1])})
    """
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(script(code, n, stdin=-1)) for n in range(8)]
        for child in children:
            read_until(child, "ready")
        for child in children:
            child.stdin.close()
        assert [child.wait(120) for child in children] == [0] * 8
    found = {run.config["n"]: run.history()["n"].tolist() for run in nbtrain.runs()}
    assert found == {n: [n] * 50 for n in range(8)}


def test_threads_may_log_together():
    def log(key):
        for step in range(2000):
            run.log({key: step}, step=step)

    with nbtrain.track() as run:
        threads = [threading.Thread(target=log, args=(key,)) for key in "abcd"]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (run.history().to_numpy() == np.arange(2000)[:, None]).all()


def test_a_disk_that_fills_up_and_is_cleared():
    """A limit on file size makes the kernel cut a write short, and refuse the next."""
    code = """
        import resource, signal, nbtrain
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        run = nbtrain.track("a")
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
        for step in range(1, 201):
            run.log({"loss": step})
            seen = len(run.history())
        assert 0 < seen < 200
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        run.log({"loss": 201})
        run.finish()
    """
    assert output_of(script(code)).count("Cannot write") == 1
    assert nbtrain.Run("runs/a").history()["loss"].tolist() == [*range(1, 202)]
    assert tensorboard_values("runs/a", "loss")[0] == [*range(1, 202)]


def test_a_backlog_is_bounded(monkeypatch):
    def full(self):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(segments, "MAX_BACKLOG_BYTES", 10_000)
    with pytest.warns(UserWarning) as seen, nbtrain.track() as run:
        with monkeypatch.context() as patch:
            patch.setattr(segments.Segments, "write", full)
            for _ in range(5):
                run.log({"big": np.zeros(1000)})
                run.history()
        eventually(lambda: len(run.tensors()))
    assert ["No space" in str(seen[0].message), "dropped" in str(seen[1].message)] == [True, True]


def test_a_folder_that_cannot_be_written(monkeypatch):
    (run := nbtrain.track()).finish()

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(OSError, match="Cannot start a run in .*runs: Read-only.*dir="):
        nbtrain.track()
    assert nbtrain.Run(run.path).status == "finished"


def test_one_warning_when_a_run_will_fill_its_disk(monkeypatch):
    monkeypatch.setattr(writer_thread, "_DISK_FORECAST_AFTER", 0.1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    with pytest.warns(UserWarning, match="fills its disk") as seen, nbtrain.track() as run:
        eventually(lambda: run.log({"big": np.zeros(1000)}) or len(seen))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("steps", "hours", "warns"), [(10**9, 20, True), (10**9, 30, False), (3600, 2, False)]
)
def test_the_disk_is_forecast_to_the_runs_end_and_a_day_at_most(monkeypatch, steps, hours, warns):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=hours * 3600))
    run = manifest.Manifest("a", progress=manifest.Progress(total_steps=steps, steps_per_second=1))
    assert bool(forecast.disk_warning(run, ".", bytes_per_second=1)) == warns


def test_a_network_fault_delays_the_upload_and_stops_nothing(monkeypatch, tmp_path):
    def down(*arguments, **options):
        raise ConnectionError("the network is down")

    monkeypatch.setattr(uploader, "PERIOD", 0.1)
    url, store = f"memory://{tmp_path.name}", type(fsspec.filesystem("memory"))
    with nbtrain.track("a", dir=url) as run:
        run.log({"loss": 1})
        assert eventually(lambda: nbtrain.Run(f"{url}/a").summary) == {"loss": 1}
        with (
            monkeypatch.context() as patch,
            pytest.warns(UserWarning, match="network is down") as seen,
        ):
            for method in ("put_file", "cat_file", "ls"):
                patch.setattr(store, method, down)
            eventually(lambda: run.log({"loss": 2}, step=2) or len(seen))
            assert run.history()["loss"].tolist() == [1, 2]
    assert nbtrain.Run(f"{url}/a").history()["loss"].tolist() == [1, 2]
    with nbtrain.track("a", dir=url, resume=True) as run:
        run.log({"loss": 20}, step=2)
    published = nbtrain.runs(url)["a"]
    assert (published.status, published.history()["loss"].tolist()) == ("finished", [1, 20])


def test_on_drive_no_file_of_records_is_appended_to(monkeypatch, drive):
    monkeypatch.setattr(uploader, "PERIOD", 0.1)
    seen = {}
    with nbtrain.track("a", dir="drive/runs") as run:
        for step in (1, 2, 3):
            run.log({"loss": step})
            with warnings.catch_warnings(action="ignore"):  # it may meet a file being emptied
                eventually(lambda step=step: len(nbtrain.Run(run.path).history()) == step)
            run._source.writer.settle()
            for path in run.path.glob("data/[0-9]*"):
                assert seen.setdefault(path, path.read_bytes()) == path.read_bytes()
    assert nbtrain.Run("drive/runs/a").history()["loss"].tolist() == [1, 2, 3]
    assert tensorboard_values(run.path, "loss")[0] == [1, 2, 3]


def test_a_new_run_in_a_deleted_runs_place_is_its_own():
    old = nbtrain.track("a", config={"n": 1})
    old.log({"loss": 1})
    reader = nbtrain.Run(old.path)
    reader.history()
    shutil.rmtree("runs")
    with nbtrain.track("a", config={"n": 2}) as new:
        new.log({"loss": 20, "other": 1})
    with pytest.warns(UserWarning, match="another writer"):
        old.log({"loss": 2})
        old.finish()
    assert (reader.config, reader.history()["loss"].tolist()) == ({"n": 2}, [20])


def test_an_interrupt_while_collecting_loses_nothing(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with nbtrain.track() as run, run._source.writer._files.lock, monkeypatch.context() as patch:
        run.log({"loss": 1})
        patch.setattr(log_queue, "_join", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run.history()
    assert run.summary == {"loss": 1}


def test_a_forked_child_is_told_that_it_cannot_log(monkeypatch):
    with nbtrain.track() as run, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(RuntimeError, match="forked"):
            run.log({"loss": 1})


def test_waiting_for_an_upload_ends_although_the_run_goes_on(monkeypatch, tmp_path):
    real = remote.RemoteFolder.publish

    def publish(self, *file):
        real(self, *file)
        writers[0]._files.uploader.nudge()  # as a heartbeat does during a slow upload

    with nbtrain.track(dir=f"memory://{tmp_path.name}") as run:
        writers = [run._source.writer]
        monkeypatch.setattr(remote.RemoteFolder, "publish", publish)
        run.log({"loss": 1})
        writers[0].settle()
        assert nbtrain.Run(run.path).summary == {"loss": 1}
        monkeypatch.setattr(remote.RemoteFolder, "publish", real)


def test_no_writer_is_at_work_when_python_shuts_down():
    code = """
    import atexit, threading
    atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
    import nbtrain
    nbtrain.track("left open", display="none").log({"x": 1})
    """
    assert output_of(script(code)).strip() == "['MainThread']"
    assert nbtrain.runs()["left open"].summary == {"x": 1}


def test_a_long_write_that_is_cut_counts_for_no_key():
    with nbtrain.track() as run:
        for step in (1, 2):
            with run._source.writer._files.lock:
                run.log({f"key {i}": step for i in range(200)})
            run.history()
        path = killed_copy(run, Path("copy")) / "data/000001.rec"
    os.truncate(path, os.path.getsize(path) - 3000)
    history = nbtrain.Run("copy").history()
    assert history.shape == (1, 200) and history.notna().all(axis=None)
