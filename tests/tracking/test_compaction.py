import contextlib
import os
import shutil
import tempfile
import time
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import nbtrain
from nbtrain.tracking.format import records
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import (
    compaction,
    folder_writer,
    ownership,
    registry,
    segments,
    uploader,
)
from nbtrain.tracking.write.folder_writer import FolderWriter
from nbtrain.tracking.write.writer_thread import WriterThread
from nbtrain.views.model.follower import Follower
from tests.support import eventually, output_of, read_until, script, tensorboard_values

VALUES = st.integers(-9, 9) | st.floats(-9, 9) | st.just(2**60 + 1)
LOGS = st.dictionaries(st.sampled_from("abc"), VALUES, min_size=1)


class Killed(BaseException):
    pass


class AgainstADict(RuleBasedStateMachine):
    """Nothing here runs on a thread, so each interleaving that is found can be repeated."""

    def __init__(self):
        super().__init__()
        self.patches = [
            mock.patch.object(segments, "FULL_RECORDS", 4),
            mock.patch.object(segments, "_LEAST_WRITES", 1),
            mock.patch.object(compaction, "FULL_BYTES", 1500),
            mock.patch.object(compaction.Compactor, "start", lambda self: None),
            mock.patch.object(WriterThread, "wake", lambda self: None),
            mock.patch.object(os, "fsync", lambda file: None),
        ]
        [patch.start() for patch in self.patches]
        self.root = tempfile.mkdtemp()
        self.writer = FolderWriter(*ownership.new_run(Folder(self.root), "a", {}, "track", []))
        self.path = self.writer.folder.location
        self.reader, self.follower = (
            nbtrain.Run(self.path),
            Follower(nbtrain.Run(self.path)._source),
        )
        self.logged, self.limit, self.step = {}, None, 0

    def teardown(self):
        [patch.stop() for patch in self.patches]
        shutil.rmtree(self.root)

    def expected(self, keys):
        found = {key: {} for key in keys}
        for (key, step), value in sorted(self.logged.items()):
            if key in keys and (self.limit is None or step <= self.limit):
                found[key][step] = value
        return {key: values for key, values in found.items() if values}

    def write(self, values, step, with_tensor=False):
        self.writer.log(
            values | ({"t": np.array([step, len(self.logged)])} if with_tensor else {}), step
        )
        if with_tensor:
            self.logged["t", step] = [step, len(self.logged)]
        self.logged |= {(key, step): value for key, value in values.items()}
        self.writer.flush()

    @rule(logs=st.lists(LOGS, min_size=1, max_size=4), gap=st.integers(1, 2), tensor=st.booleans())
    def train(self, logs, gap, tensor):
        self.writer.go_on()
        if self.limit is not None:
            self.logged = {at: x for at, x in self.logged.items() if at[1] <= self.limit}
            self.step, self.limit = self.limit, None
        for values in logs:
            self.step += gap
            self.write(values, self.step, tensor)

    @rule(values=LOGS, back=st.integers(0, 6))
    def log_an_earlier_step(self, values, back):
        self.write(values, max(0, (self.step if self.limit is None else self.limit) - back))

    @rule(back=st.integers(0, 12))
    def rewind(self, back):
        self.limit = max(0, self.step - back)
        self.writer.rewind(self.limit)

    @rule()
    def compact(self):
        self.writer._files.compactor.run()

    @rule()
    def end_a_fit(self):
        self.writer.release("finished")

    @rule(calls=st.integers(0, 5), torn=st.booleans())
    def kill(self, calls, torn):
        """In a compaction, at any of its changes to the folder. Nothing is tidied afterwards."""
        left = iter(range(calls))

        def dying(real):
            def call(*arguments, **options):
                if next(left, None) is None:
                    raise Killed
                return real(*arguments, **options)

            return call

        names = {name: dying(getattr(os, name)) for name in ("fsync", "replace", "unlink")}
        with mock.patch.multiple(os, **names), contextlib.suppress(Killed):
            self.writer._files.compactor.run()
        if torn and (name := self.writer._files.segments._data):
            with open(f"{self.path}/{name}", "ab") as file:
                file.write(b"\x07\0\0")
        registry._writers.discard(self.writer)
        self.writer = folder_writer.resume(Folder(self.path), "track")
        last = {key: values[max(values)] for key, values in self.expected("abc").items()}
        assert self.writer.manifest().summary == last

    @rule()
    def read_on(self):
        self.check(self.reader)

    @precondition(lambda self: self.logged)
    @rule()
    def follow(self):
        self.follower.update()
        rows = {key: one.all for (_, key), one in self.follower.downsampled.rows.items()}
        found = {
            k: dict(zip(x.steps.tolist(), x.values.tolist(), strict=True)) for k, x in rows.items()
        }
        assert found == self.expected("abc")
        counts = {key: one.count for key, one in self.follower.downsampled.histories.items()}
        assert counts == {key: len(values) for key, values in self.expected("t").items()}

    @invariant()
    def a_new_reader_agrees(self):
        self.check(nbtrain.Run(self.path))

    def check(self, run):
        reader = run._source.reader()
        series = filter(None, (reader.series("scalar", key) for key in "abc"))
        found = {x.key: dict(zip(x.steps.tolist(), x.values.tolist(), strict=True)) for x in series}
        assert found == self.expected("abc")
        tensors = {
            at: reader.tensor("tensor", "t", at).tolist() for at in reader.outline("tensor", "t")
        }
        assert tensors == self.expected("t").get("t", {})


TestAgainstADict = AgainstADict.TestCase
TestAgainstADict.settings = settings(max_examples=60, stateful_step_count=30)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(segments, "FULL_RECORDS", 8)
    monkeypatch.setattr(segments, "_LEAST_WRITES", 1)


def names(run):
    return sorted(path.name for path in (run.path / "data").iterdir())


def test_every_kind_of_value_comes_back_as_it_was_logged():
    numbers = {
        "bool": True,
        "int": -(2**53),
        "wide": 2**63 - 1,
        "huge": 2**70,
        "float": 0.1,
        **{str(np.dtype(t)): np.array(3, t) for t in (np.float32, np.uint8, ml_dtypes.bfloat16)},
    }
    others = {"text": "é\ud800", "empty": np.zeros((0, 2)), "z": np.array(1j), "eye": np.eye(2)}
    with nbtrain.track() as run:
        for step in (1, 2, 7):
            run.log(numbers | others, step=step)
            before, tensors = run.history([*numbers, "text"]), run.tensors()
    assert names(run) == ["000001-000001.parquet"]
    run = nbtrain.Run(run.path)
    assert run.history([*numbers, "text"]).equals(before) and run.tensors().equals(tensors)
    for key, value in others.items():
        np.testing.assert_array_equal(run.tensor(key, 2), value, strict=True)


def test_other_tools_read_the_numbers_that_count():
    for first in (1, 3):
        with nbtrain.track("a", resume=True) as run:
            run.rewind(first - 1)
            for step in range(first, 7 - first // 2):
                run.log({"loss": first * step, "eye": np.eye(2)}, step=step)
    table = pq.read_table(run.path / "data").to_pandas().query("kind == 'scalar'")
    assert dict(zip(table.step, table.value, strict=True)) == {1: 1, 2: 2, 3: 9, 4: 12, 5: 15}
    assert len(table) == 5


def test_the_files_stay_few(eager):
    with nbtrain.track() as run:
        for _ in range(400):
            run.log(dict.fromkeys("abcd", 1.0))
            run._source.writer.flush()
    assert len(names(run)) <= 8 and run.history().shape == (400, 4)


def test_a_remote_run_keeps_few_files_too(tmp_path):
    for _ in range(2):
        with nbtrain.track("a", dir=f"memory://{tmp_path.name}", resume=True) as run:
            reader = nbtrain.Run(run.path)
            for _ in range(30):
                run.log({"loss": 1})
                run._source.writer.settle()
                assert len(reader.history()) == run.step
    folder = nbtrain.Run(run.path)._source.folder
    assert run.step == 60 and len(folder.listing("data")) <= 4
    assert sum("tfevents" in name for name in folder.listing()) == 2
    assert len(list((reader._source.folder.local / "data").iterdir())) <= 4


def test_tensorboard_gets_all_of_a_file_that_is_sent_in_parts(monkeypatch, drive):
    monkeypatch.setattr(uploader, "_FULL_BOARD_BYTES", 600)
    with nbtrain.track("a", dir="drive/runs") as run:
        for step in range(1, 31):
            run.log({"loss": step})
            run._source.writer.settle()
    assert 1 < len(list(run.path.glob("events.*"))) < 6
    assert tensorboard_values(run.path, "loss")[0] == [*range(1, 31)]


def test_a_follower_goes_on_through_compactions(eager):
    with nbtrain.track() as run:
        follower = Follower(nbtrain.Run(run.path)._source)
        follower.update()
        first = follower.downsampled
        for step in range(1, 61):
            run.log({"a": step, "b": -step, "eye": np.eye(2)})
            run._source.writer.flush()
            run._source.writer._files.compactor.wait()
            if step % 7 == 1:
                follower.update()
    follower.update()
    assert follower.downsampled is first and first.histories["eye"].count == 60
    assert first.rows["scalar", "a"].all.values.tolist() == [*range(1, 61)]


def test_a_query_outlasts_the_merge_of_more_files_than_it_holds_open(monkeypatch):
    monkeypatch.setattr(segments, "FULL_RECORDS", 1)
    monkeypatch.setattr(segments, "_LEAST_WRITES", 1)
    monkeypatch.setattr(compaction.Compactor, "start", lambda self: None)  # it lags behind
    run = nbtrain.track()
    for step in range(1, 101):
        run.log({"a": step, "b": -step}, step=step)
        run._source.writer.flush()
    assert len(names(run)) == 100
    decode = records.decode

    def merging_first(data):
        monkeypatch.setattr(records, "decode", decode)
        run.finish()
        return decode(data)

    reader = nbtrain.Run(run.path)
    assert reader.status == "running"
    monkeypatch.setattr(records, "decode", merging_first)
    assert reader.history().values.tolist() == [[step, -step] for step in range(1, 101)]
    assert len(names(run)) == 1


def test_a_reader_beside_a_writer_that_compacts_all_the_time_and_is_killed():
    code = """
        import itertools, nbtrain
        from nbtrain.tracking.write import segments
        segments.FULL_RECORDS = segments._LEAST_WRITES = 1
        run = nbtrain.track("a", resume=True)
        for step in itertools.count(run.step + 1):
            run.log({"a": step, "b": -step}, step=step)
            run._source.writer.flush()
            print(step, flush=True) if step % 50 == 0 else None
    """
    seen = 0
    for _ in range(3):
        with script(code) as child:
            read_until(child, "0")
            run, until = nbtrain.Run("runs/a"), time.monotonic() + 1
            while time.monotonic() < until:
                for reader in (run, nbtrain.Run("runs/a")):
                    values = reader.history()["a"].dropna().tolist()
                    assert values == [*range(1, len(values) + 1)] and len(values) >= seen
                    seen = len(values)
            child.kill()
            eventually(lambda run=run: run.status == "crashed")
    assert run.step >= seen > 100


@pytest.fixture(scope="module")
def compacted(tmp_path_factory):
    with nbtrain.track(dir=tmp_path_factory.mktemp("compacted"), display="none") as run:
        for step in range(1, 40):
            run.log({"a": step / 3, "text": f"step {step}"}, step=step * step)
    (path,) = (run.path / "data").iterdir()
    return path, path.read_bytes(), run.history(["a", "text"])


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_a_flipped_bit_never_changes_a_value(compacted, where, bit):
    path, data, expected = compacted
    damaged = bytearray(data)
    damaged[int(where * len(data))] ^= 1 << bit
    path.write_bytes(damaged)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = nbtrain.runs(path.parents[2])[0]._source.reader()
        series = [found.series(kind, key) for kind, key in (("scalar", "a"), ("text", "text"))]
    assert all(series) or "is damaged" in str(seen[0].message)
    for one in filter(None, series):
        assert dict(zip(one.steps, one.values, strict=True)) == expected[one.key].to_dict()


@pytest.mark.parametrize("damage", ["footer", "values", "cut"])
def test_a_damaged_file_is_never_merged_away(damage):
    with nbtrain.track("a") as run:
        run.log({"loss": 1 / 3})
    (path,) = (run.path / "data").iterdir()
    data = path.read_bytes()
    old = {"footer": b"pieces", "values": np.float64(1 / 3).tobytes(), "cut": data[-20:]}[damage]
    path.write_bytes(damaged := data.replace(old, b"x" * len(old) * (damage != "cut")))
    with pytest.warns(UserWarning, match="is damaged|cut short"):
        for _ in range(2):
            with nbtrain.track("a", resume=True) as run:
                run.log({"loss": 2.0, "more": np.zeros(999)}, step=2)
    assert path.read_bytes() == damaged
    path.write_bytes(data)
    assert nbtrain.Run(run.path).history()["loss"].tolist() == [1 / 3, 2]


def test_a_script_that_ends_without_finish_is_compacted_without_pandas():
    code = """
        import atexit, sys
        atexit.register(lambda: print("pandas" in sys.modules))
        import nbtrain
        nbtrain.track("a", display="none").log({"loss": 1})
    """
    assert output_of(script(code)).strip() == "False"
    assert names(nbtrain.Run("runs/a")) == ["000001-000001.parquet"]


def test_a_zoom_into_a_wide_run_reads_the_stored_values():
    from nbtrain.views.model.follower import Follower

    for part, size in enumerate((4000, 100, 5)):  # each is too small to be merged with the last
        with nbtrain.track("a", resume=True) as run:
            for step in range(9000 * part, 9000 * part + 2 * size, 2):
                run.log({f"key {i}": step + i / 32 for i in range(20)}, step=step)
    run.log({"key 3": -1.0}, step=7998)
    (follower := Follower(nbtrain.Run(run.path)._source)).update()
    stored = run.history()["key 3"]
    assert len(list(run.path.glob("data/*.parquet"))) == 3
    for first, last in (0, 3), (8500, 8501), (9000, 9000), (9198, 18000), (18004, 90000):
        found = follower.between(first, last).rows["scalar", "key 3"].all
        near = [stored.loc[: first - 1][-1:], stored.loc[first:last], stored.loc[last + 1 :][:1]]
        assert found.steps.tolist() == [step for one in near for step in one.index]
        assert found.values.tolist() == stored[found.steps].tolist()
