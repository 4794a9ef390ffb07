"""What several threads do to one writer."""

import gc
import sys
import threading
import types

import numpy as np
import pytest

import nbtrain
from nbtrain.tracking.storage import locations
from nbtrain.tracking.write import registry


def test_no_thread_undoes_anothers_change_to_the_manifest():
    def merge(name):
        for number in range(200):
            writer.merge_config({f"{name}{number}": number})
            writer.report(epoch=number)

    interval = sys.getswitchinterval()
    with nbtrain.track() as run:
        writer = run._source.writer
        threads = [threading.Thread(target=merge, args=(name,)) for name in "abc"]
        sys.setswitchinterval(1e-6)
        try:
            for thread in threads:
                thread.start()
            for step in range(1, 201):
                run.log({"loss": step})
                writer.flush()
            for thread in threads:
                thread.join()
        finally:
            sys.setswitchinterval(interval)
    stored = nbtrain.Run(run.path)
    assert (len(stored.config), stored.step, stored.summary) == (600, 200, {"loss": 200})


def test_a_slow_disk_holds_up_no_log_and_no_live_view():
    def go_on():
        run.log({"loss": 2})
        writer.report(epoch=1)
        writer.collect(wait=False)
        epochs.append(writer.manifest().progress.epoch)

    with nbtrain.track() as run:
        run.log({"loss": 1})
        writer, epochs = run._source.writer, []
        with writer._files.lock:
            (thread := threading.Thread(target=go_on)).start()
            thread.join(30)
            assert epochs == [1]


def test_a_writer_with_an_upload_to_make_outlives_its_run_object(tmp_path):
    (run := nbtrain.track(dir=f"memory://{tmp_path.name}")).finish()
    run.log({"late": 1})
    folder = locations.at(run.path)
    run._source.writer._thread.join()
    del run
    gc.collect()
    (writer,) = registry.writers_of(folder)
    writer.settle()
    assert nbtrain.Run(folder.location).summary == {"late": 1}


@pytest.mark.parametrize(
    "library", ["pandas", "torch", "torch.cuda", "jax", "matplotlib.figure", "multiprocessing"]
)
def test_a_library_that_another_thread_is_importing_is_not_read(library, monkeypatch):
    nbtrain.track().finish()  # so that nbtrain's own imports are done
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, library, types.ModuleType(library))
        run = nbtrain.track(display="none")
        run.log({"array": np.ones(3), "number": np.float32(2)})
    run.finish()
    assert (run.summary, run.tensor("array").tolist()) == ({"number": 2}, [1, 1, 1])
