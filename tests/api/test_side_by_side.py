"""A sweep with `devices=`: its members train at one time, each with the bits that it has alone."""

import signal
import threading

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.engine.mesh import MeshConfig
from nbtrain.fit.loop import Fit
from nbtrain.sweeps import slots
from nbtrain.tracking.write.folder_writer import FolderWriter
from tests import jobs
from tests.support import eventually, slow

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
DATA, HELD_OUT = nbtrain.Arrays(jobs.rows(40), 16, shuffle=True), nbtrain.Arrays(jobs.rows(8, 1), 8)
scale = 1.0


def loss_fn(model, batch):
    return scale * jobs.classify(model, batch)[0]


def make(seed, **options):
    global scale
    scale = np.float32([1 + seed])  # the earlier members must not see it
    return nbtrain.Trainer(jobs.Net(seed=seed), optax.adam(0.01), loss_fn, **options)


@pytest.mark.parametrize("case", [(1, None), *slow((1, ("eval/loss", "min")), (2, None))])
def test_each_has_the_bits_that_it_has_alone(case):
    devices, prune = case
    options = {"eval_data": HELD_OUT, "devices": devices, "prune": prune}
    runs = nbtrain.sweep(make, {"seed": range(3)}, DATA, epochs=4, **options)
    assert sorted(run.step for run in runs) == [6 if prune else 12, 12, 12]
    for run in runs:
        alone = make(**run.config, mesh=jobs.mesh(devices), dir="alone")
        alone.fit(DATA, max_steps=run.step, eval_data=HELD_OUT, save_every=False)
        np.testing.assert_array_equal(run.history(), alone.run.history(), strict=True)


def test_they_train_at_one_time_and_an_interrupt_stops_and_saves_all(capsys):
    def interrupt():
        try:
            eventually(lambda: [x.step > 0 for x in nbtrain.runs(status="running")] == [True] * 2)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        nbtrain.sweep(make, {"seed": range(2)}, DATA, steps=10**9, devices=1)
    runs = nbtrain.runs()
    assert [run.status for run in runs] == ["stopped"] * 2
    assert all((run.path / f"state/{run.step}").is_dir() for run in runs)
    assert len({run._source.known.progress.devices[0] for run in runs}) == 2


@pytest.mark.parametrize(("cores", "at_once"), [(1, 2), (4, 4), (64, 8)])
def test_no_more_virtual_devices_are_used_than_there_are_cores(cores, at_once, monkeypatch):
    jobs.mesh(8)
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    assert len({mesh.devices[0] for mesh in slots.meshes(1)}) == at_once


def test_members_with_callbacks_go_one_at_a_time():
    seen = []
    note = nbtrain.Every(3, lambda trainer: seen.append(float(scale[0])))
    nbtrain.sweep(make, {"seed": range(2)}, DATA, steps=6, callbacks=[note], devices=1)
    assert seen == [1, 1, 2, 2]


def test_so_do_those_whose_arrays_are_read_as_the_fit_goes(monkeypatch):
    def refilling(value):
        numbers[:] = value
        return nbtrain.Trainer(jobs.Counter(), optax.sgd(1.0), jobs.echo)

    monkeypatch.setattr(MeshConfig, "room_for_data", lambda mesh: 0)
    data = nbtrain.Arrays(numbers := np.zeros(2000, np.float32), 2)
    runs = nbtrain.sweep(refilling, {"value": [1, 2]}, data, epochs=3, devices=1, save_every=False)
    assert [set(run.history()["loss"]) for run in runs] == [{1}, {2}]


def test_what_is_refused():
    def sweep(make, devices=1):
        nbtrain.sweep(make, {"seed": range(2)}, DATA, steps=10**9, devices=devices)

    def sharing(seed):
        (model := jobs.Net()).body = body
        return nbtrain.Trainer(model, optax.adam(0.01), loss_fn, trainable=nnx.PathContains("head"))

    body = jobs.Net().body
    with pytest.raises(ValueError, match="there are only"):
        sweep(make, 99)
    with pytest.raises(ValueError, match="no mesh="):
        sweep(lambda seed: make(seed, mesh=jobs.mesh(2)))
    with pytest.raises(ValueError, match="share model.body.*nnx.clone"):
        sweep(sharing)
    assert [run.status for run in nbtrain.runs()] == ["stopped"]


def test_an_interrupt_while_a_member_begins_leaves_it_stopped(monkeypatch):
    def interrupted(writer, **options):
        monkeypatch.setattr(FolderWriter, "hold", hold)
        hold(writer, **options)
        signal.raise_signal(signal.SIGINT)

    def sweep():
        return nbtrain.sweep(make, {"seed": range(2)}, DATA, steps=900, devices=1, resume=True)

    hold = FolderWriter.hold
    monkeypatch.setattr(FolderWriter, "hold", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep()
    assert [run.status for run in nbtrain.runs()] == ["stopped"]
    assert [(run.status, run.step) for run in sweep()] == [("finished", 900)] * 2


def test_the_recipe_has_the_arrays_of_its_own_make(monkeypatch):
    def filling(value):
        table[:] = value
        return nbtrain.Trainer(jobs.Net(), jobs.sgd(), lambda *x: jobs.classify(*x)[0] * table)

    def late(fit):
        eventually(lambda: table[0] == 2)
        return start(fit)

    spare, start = np.zeros(32, np.float32), Fit.start
    table = spare[-spare.ctypes.data % 64 // 4 :][:16]  # JAX takes an aligned one without a copy
    alone = filling(1).fit(DATA, steps=1, save_every=False).recipe["constants"]
    monkeypatch.setattr(Fit, "start", late)
    runs = nbtrain.sweep(filling, {"value": [1, 2]}, DATA, steps=1, devices=1, save_every=False)
    assert runs[0].recipe["constants"] == alone != runs[1].recipe["constants"]
