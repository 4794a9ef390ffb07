"""Drive, buckets and Windows, each through a stand-in."""

import ntpath
import os
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import nbtrain
from nbtrain import cli
from nbtrain.tracking.storage import locations, remote
from tests import bucket
from tests.support import output_of, script


class Buckets(MemoryFileSystem):
    """As on S3, making a folder makes its bucket."""

    protocol = "buckets"
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("buckets://"))


@pytest.fixture
def run():
    with nbtrain.track("a") as run:
        run.log({"loss": 0.5})
    return run


def test_a_mistyped_bucket_is_not_created(run):
    fsspec.register_implementation("buckets", Buckets, clobber=True)
    (store := Buckets()).mkdir("real")
    nbtrain.track(dir="buckets://real/runs").finish()
    for use in (
        lambda: nbtrain.track(dir="buckets://rael/runs"),
        lambda: run.report("buckets://rael/r"),
    ):
        with pytest.raises(FileNotFoundError, match="no bucket 'rael'"):
            use()
    assert store.ls("", detail=False) == ["/real"]


@pytest.mark.parametrize("is_connected", [True, False])
def test_a_script_without_finish_uploads_before_its_client_closes(is_connected):
    code = f"""
        import nbtrain.tracking.storage.shutdown
        from nbtrain.tracking.write import uploader
        from tests import bucket
        bucket.mount(bucket.Connected)
        uploader.PERIOD, uploader._PATIENCE = 3600, 0
        run = nbtrain.track("a", dir="bucket://b/runs")
        run.log({{"loss": 0.5}})
        bucket.Connected.is_connected = {is_connected}
    """
    assert "Cannot reach" not in output_of(script(code))
    bucket.mount()
    run = nbtrain.Run("bucket://b/runs/a")
    assert (run.status, run.history()["loss"].tolist()) == ("finished", [0.5])


def test_reports_and_tables_go_to_a_url(run, tmp_path):
    url, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    assert run.report(f"{url}/one.html") == f"{url}/one.html"
    nbtrain.runs().report(f"{url}/all.html")
    assert cli.main(["report", "a", "-o", f"{url}/cli.html"]) == 0
    assert cli.main(["export", "a", "-o", f"{url}/cli.csv"]) == 0
    assert store.cat_file(f"{url}/cli.csv").split() == [b"run,step,loss", b"a,1,0.5"]
    assert [store.cat_file(path)[:9] for path in store.glob(f"{url}/*.html")] == [b"<!doctype"] * 3
    with pytest.raises(ValueError, match=f'as a string: "{url}/r.html"'):
        run.report(Path(url) / "r.html")
    assert os.listdir() == ["runs"]


@pytest.mark.parametrize("left_over", [False, True])
def test_a_drive_that_is_not_mounted_is_not_made(left_over, run, drive, monkeypatch):
    if left_over:
        monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    else:
        (drive / "MyDrive").rmdir()
    for use in (
        lambda: nbtrain.track(dir=drive / "MyDrive/runs", resume=True),
        lambda: run.report(drive / "MyDrive/report.html"),
    ):
        with pytest.raises(FileNotFoundError, match=rf'drive.mount\("{drive}"\)'):
            use()
    assert len(list(drive.rglob("*"))) == left_over
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == drive)
    assert run.report(drive / "MyDrive/report.html").exists()


@pytest.mark.parametrize("mount", ["/content/drive", "/content/gdrive", "/gdrive"])
def test_colabs_usual_mounts_are_drive(mount):
    assert isinstance(locations.at(f"{mount}/MyDrive/runs"), remote.DriveFolder)
    assert not isinstance(locations.at(f"{mount}s/runs"), remote.RemoteFolder)


def test_a_windows_path_has_its_parent(monkeypatch):
    windows = type(sys)("os")
    vars(windows).update(vars(os), path=ntpath)
    monkeypatch.setattr(locations, "os", windows)
    assert locations.parent(locations.at(r"C:\runs\w.safetensors")).location == r"C:\runs"


def test_a_file_is_replaced_although_a_reader_had_it_open(monkeypatch):
    def replace(source, target, real=os.replace):
        attempts.append(target)
        if len(attempts) % 3:
            raise PermissionError(13, "Access is denied")
        real(source, target)

    attempts = []
    monkeypatch.setattr(os, "replace", replace)
    with nbtrain.track("a") as run:
        run.log({"loss": 0.5})
    assert (run.report("a.html").exists(), nbtrain.Run("runs/a").status) == (True, "finished")
