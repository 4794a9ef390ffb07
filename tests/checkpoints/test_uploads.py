"""Checkpoints on their way to Drive or a store, through copies that are slow, mixed or fail."""

import os
import random
import shutil
import threading
import time

import fsspec
import pytest
from flax import nnx

import nbtrain
from nbtrain.tracking.storage import remote
from nbtrain.tracking.write import uploader
from tests import bucket, jobs
from tests.jobs import counter_trainer, losses, numbered, updates
from tests.support import eventually, files, slow

HOUR = 3600


@pytest.mark.filterwarnings("ignore:Cannot reach")
@pytest.mark.parametrize("failures", [*slow(0), 0.02])
@pytest.mark.slow
def test_short_fits_on_a_slow_drive_each_leave_a_whole_run(failures, drive, monkeypatch):
    def slowly(source, target, real=shutil.copyfile, **options):
        if drive not in target.parents if hasattr(target, "parents") else str(drive) not in target:
            return real(source, target, **options)
        with open(source, "rb") as original, open(target, "wb", buffering=0) as copy:
            copy.write(original.read(10))
            time.sleep(dice.random() * 0.004)
            if dice.random() < failures and threading.current_thread().name == "nbtrain-upload":
                raise OSError(5, "Input/output error")
            copy.write(original.read())

    dice, data = random.Random(0), numbered(100)
    monkeypatch.setattr(shutil, "copyfile", slowly)
    monkeypatch.setattr(uploader, "PERIOD", 0.01)
    monkeypatch.setattr(remote, "DRIVE_GRACE", -HOUR)
    for fit in range(12):
        trainer = counter_trainer(dir=drive / "runs", resume=True)
        assert (trainer.step, updates(trainer)) == (4 * fit, 104 * fit)
        trainer.fit(data, steps=4, save_every=1, keep=1)
        trainer.model.w[...] += 100
        assert trainer.save() == drive / f"runs/run/state/{trainer.step}"
        eventually(lambda: not any(one.name == "nbtrain-upload" for one in threading.enumerate()))
    assert losses(trainer) == [*range(48)]
    assert sorted(path.name for path in drive.glob("runs/run/state/*")) == ["47", "48"]


@pytest.mark.filterwarnings("ignore:Missing or damaged")
def test_a_kill_at_any_point_of_the_uploads_leaves_a_run_that_resumes(monkeypatch, tmp_path):
    """Each upload or removal is a point, at which the store's files are kept."""

    def noting(real):
        def method(self, *arguments, **options):
            with lock:
                real(self, *arguments, **options)
                prefix = f"/{tmp_path.name}/"
                own = {k: v for k, v in self.store.copy().items() if k.startswith(prefix)}
                points.append({k.removeprefix(prefix): v.getvalue() for k, v in own.items()})

        return method

    points, lock, store = [], threading.RLock(), type(fsspec.filesystem("memory"))
    with monkeypatch.context() as patch:
        for name in ("put_file", "rm", "cp_file"):
            patch.setattr(store, name, noting(getattr(store, name)))
        trainer = counter_trainer(dir=f"memory://{tmp_path.name}")
        for _ in range(2):
            trainer.fit(numbered(9), steps=2, keep=1)
        trainer.save()
    steps = []
    monkeypatch.setattr(nbtrain.tracking.format.manifest.Manifest, "may_go_on", lambda self: False)
    for number, point in enumerate(points):
        for name, data in point.items():
            (path := tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        resumed = counter_trainer(dir=tmp_path / str(number), resume=True)
        steps.append(resumed.step)
        assert updates(resumed) == resumed.step <= len(resumed.run.history())
    assert steps == sorted(steps) and set(steps) == {0, 2, 4}


def test_checkpoints_are_emptied_before_drive_moves_them_to_its_trash(drive, monkeypatch):
    def to_the_trash(self, path, recursive=False):
        shutil.move(path, trash / str(len(list(trash.iterdir()))))

    (trash := drive / ".Trash").mkdir()
    monkeypatch.setattr(type(fsspec.filesystem("file")), "rm", to_the_trash)
    monkeypatch.setattr(remote, "DRIVE_GRACE", -HOUR)
    trainer = counter_trainer(dir=drive / "runs")
    for _ in range(3):
        trainer.fit(numbered(9), steps=2, keep=1)
    assert set(files(trash).values()) == {b""}


@pytest.fixture
def let_arrive(drive, monkeypatch):
    """A checkpoint's grace ends only when this is called with its step."""
    monkeypatch.setattr(remote, "DRIVE_GRACE", HOUR)
    monkeypatch.setattr(uploader, "PERIOD", HOUR)
    return lambda step: os.utime(drive / f"runs/run/state/{step}/nbtrain.json", (0, 0))


def test_drive_keeps_two_checkpoints_and_each_until_a_later_one_has_arrived(drive, let_arrive):
    def fit(**options):
        trainer = counter_trainer(dir=drive / "runs", resume=True)
        trainer.fit(numbered(9), **options)
        assert updates(trainer) == trainer.step
        return jobs.checkpoints(trainer)

    assert fit(max_steps=4, save_every=1, keep=1) == [3, 4]  # the others never went to Drive
    assert fit(max_steps=5) == [3, 4, 5]
    assert fit(max_steps=6) == [3, 4, 5, 6]
    let_arrive(4)
    assert fit(max_steps=7) == [4, 5, 6, 7]
    let_arrive(7)
    assert fit(max_steps=8) == [7, 8]


def test_a_checkpoint_on_its_way_to_drive_is_spared(drive, let_arrive, monkeypatch):
    def publish(self, name, source, real=remote.DriveFolder.publish):
        if name.startswith("state/1/"):
            begun.set()
            assert saved.wait(90)
        real(self, name, source)

    def callback(trainer):
        if trainer.step == 2:
            eventually((trainer.run._source.writer.folder.local / "state/1").exists)
            trainer.run._source.writer._files.uploader._lanes[1].ask(0)
            assert begun.wait(90)
        elif trainer.step == 8:
            saved.set()

    begun, saved = threading.Event(), threading.Event()
    monkeypatch.setattr(remote.DriveFolder, "publish", publish)
    trainer = counter_trainer(dir=drive / "runs")
    trainer.fit(numbered(9), steps=8, save_every=1, keep=1, callbacks=[nbtrain.Every(1, callback)])
    assert 1 in jobs.checkpoints(trainer) and 4 not in jobs.checkpoints(trainer)


@pytest.mark.filterwarnings("ignore:.*is gone, although")
def test_a_spared_checkpoint_resumes_if_the_later_ones_never_arrive(drive, let_arrive):
    options, data = {"dir": drive / "runs", "resume": True}, [jobs.rows(8)]
    trainer = jobs.net_trainer(trainable=nnx.PathContains("head"), **options)
    for _ in range(3):
        trainer.fit(data, steps=1, keep=1)
        trainer.model.body.bias[...] += 1  # so each has a frozen folder of its own
    for step in 2, 3:
        shutil.rmtree(drive / f"runs/run/state/{step}")
    resumed = jobs.net_trainer(trainable=nnx.PathContains("head"), **options)
    assert resumed.step == 1 and not resumed.model.body.bias[...].any()


def test_spared_checkpoints_leave_with_an_abandoned_attempt(drive, let_arrive):
    trainer = counter_trainer(dir=drive / "runs")
    for _ in range(4):
        trainer.fit(numbered(9), steps=2, keep=1)
    trainer.restore(2)
    trainer.fit(numbered(9), steps=1)
    assert jobs.checkpoints(trainer) == [2, 3]
    assert counter_trainer(dir=drive / "runs", resume=True).step == 3


def test_a_run_with_gcsfuses_markers_resumes_goes_back_and_is_deleted_by_its_url():
    store, url = bucket.mount(bucket.Marked), "bucket://b/runs"
    mounted = counter_trainer().fit(numbered(9), steps=4, save_every=2)
    store.copy_in(mounted.path, f"{url}/run")
    trainer = counter_trainer(dir=url, resume=True)
    assert (trainer.step, updates(trainer)) == (4, 4)
    trainer.restore(2)
    trainer.fit(numbered(9), steps=1)
    assert counter_trainer(dir=url, name="run-abandoned", resume=True).step == 4
    for run in nbtrain.runs(url):
        run.delete()
    assert store.keys() == []


def test_an_export_goes_to_a_url_and_loads_from_there(tmp_path):
    trainer, url = jobs.net_trainer(), f"memory://{tmp_path.name}/deep/w.safetensors"
    assert trainer.export(url) == url
    nbtrain.load(model := jobs.Net(seed=1), url)
    jobs.assert_same_bits(model, trainer.model)
    assert list(tmp_path.iterdir()) == []


def test_a_late_upload_does_not_undo_the_next_writers(tmp_path):
    options = {"name": "a", "dir": f"memory://{tmp_path.name}", "resume": True}
    first = jobs.counter_trainer(**options).fit(jobs.numbered(9), steps=2)
    jobs.counter_trainer(**options).fit(jobs.numbered(9), steps=2)
    first._source.writer._files.uploader.settle()
    assert nbtrain.runs(options["dir"])["a"].step == 4
