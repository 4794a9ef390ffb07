"""These fail when Orbax or TensorStore no longer does what nbtrain relies on."""

import errno
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

from nbtrain.checkpoints import orbax_internals
from nbtrain.tracking.format import metadata
from tests.jobs import counter_trainer, mesh


def write(folder, tree):
    folder.mkdir()
    for future in orbax_internals.start_writing(folder, tree):
        future.result()
    orbax_internals.finish(folder)


def test_the_handler_writes_only_known_files_which_orbax_reads_back(tmp_path):
    write(folder := tmp_path / "saved", {"w": jnp.arange(3)})
    names = set(os.listdir(folder))
    assert [name for name in names if not metadata.ORBAX_FILES.fullmatch(name)] == []
    assert metadata.ORBAX_SHARED_FOLDER in names
    assert ocp.PyTreeCheckpointer().restore(folder, {"w": jnp.zeros(3, int)})["w"].tolist() == [
        0,
        1,
        2,
    ]


def test_a_save_on_one_host_compiles_nothing_and_leaves_orbax_as_it_was(compilations, tmp_path):
    everywhere, values = jax.NamedSharding(mesh(8), jax.P()), np.arange(56 * 3.0).reshape(56, 3)
    array, usual = jax.device_put(values, everywhere), ocp.type_handlers.get_type_handler(jax.Array)
    compilations.clear()
    write(tmp_path / "saved", {"w": array})
    assert compilations == []
    assert ocp.type_handlers.get_type_handler(jax.Array) is usual
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "saved")["w"].tolist() == values.tolist()


def test_a_save_on_a_gpu_takes_no_pinned_memory(monkeypatch, tmp_path):
    from orbax.checkpoint._src.serialization import replica_slices

    def transfer(*arguments, real=replica_slices.transfer_arrays_to_host, **options):
        pinned.append(options["enable_pinned_host_transfer"])
        return real(*arguments, **options)

    pinned = []
    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", transfer)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    write(tmp_path / "saved", {"w": jnp.arange(3)})
    assert pinned == [False]


def test_orbax_marks_a_whole_checkpoint_as_nbtrain_does():
    from orbax.checkpoint._src.path import atomicity_types

    assert atomicity_types.COMMIT_SUCCESS_FILE == metadata.ORBAX_COMMIT_FILE


def test_tensorstore_tells_the_systems_error(tmp_path):
    store = tensorstore.KvStore.open({"driver": "file", "path": f"{tmp_path}/"}).result()
    with pytest.raises(ValueError) as raised:
        store.write("x" * 300, b"").result()
    assert orbax_internals.reason(raised.value) == os.strerror(errno.ENAMETOOLONG)


def test_a_save_leaves_the_hook_for_unraisable_errors_as_it_was():
    before = sys.unraisablehook
    counter_trainer().save()
    assert sys.unraisablehook is before


def test_the_hook_outlasts_other_saves_and_a_failure_until_the_next_success():
    before = sys.unraisablehook
    with pytest.raises(OSError), orbax_internals.quietly():
        with orbax_internals.quietly():
            pass
        assert sys.unraisablehook is not before
        raise OSError
    assert sys.unraisablehook is not before
    with orbax_internals.quietly():
        pass
    assert sys.unraisablehook is before
