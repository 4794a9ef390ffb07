"""A fit within a time limit, and within a device's memory."""

import datetime
import time
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.engine.mesh import MeshConfig
from nbtrain.fit import deadline, loop, options
from nbtrain.tracking.storage.remote import DriveFolder
from tests import jobs
from tests.jobs import counter_trainer, numbered


@pytest.fixture
def clock(monkeypatch):
    """A fit's wall clock, which moves only when a test says so."""
    fake = types.SimpleNamespace(now=0.0, monotonic=lambda: fake.now)
    for module in deadline, loop, options:
        monkeypatch.setattr(module, "time", fake)
    return fake


def a_minute_for_each_step(clock):
    def tick(trainer):
        clock.now += 60

    return [nbtrain.Every(1, tick)]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (90, 90),
        ("8h30m", 30600),
        ("1.5 hours", 5400),
        ("1d 5s", 86405),
        (datetime.timedelta(0, 3), 3),
    ],
)
def test_the_forms_of_a_time(given, seconds):
    assert deadline.seconds_of(given) == seconds


@pytest.mark.parametrize("given", ["8", "8h30", "5ms", "", 0, -1, True, float("nan")])
def test_what_is_no_time_is_refused(given):
    with pytest.raises(ValueError, match="max_time must be"):
        counter_trainer().fit(numbered(1), max_time=given)


def test_max_time_stops_a_fit_that_a_resume_takes_up(clock, capsys):
    ticking = a_minute_for_each_step(clock)
    run = counter_trainer(name="job").fit(numbered(3), steps=15, max_time="10m", callbacks=ticking)
    assert (run.status, run.step) == ("stopped", 10) and "max_time is up" in capsys.readouterr().out
    counter_trainer(name="job", resume=True).fit(numbered(3), callbacks=ticking)
    assert (run.status, run.step) == ("finished", 15)
    assert counter_trainer().fit(numbered(3), max_time=300, callbacks=ticking).step == 5


def test_max_time_is_met_with_a_slow_upload_done(clock, drive, monkeypatch):
    def slow(folder, name, source, publish=DriveFolder.publish):
        clock.now += 600 * name.endswith("nbtrain.json")
        publish(folder, name, source)

    monkeypatch.setattr(DriveFolder, "publish", slow)
    trainer = counter_trainer(dir=drive / "MyDrive")
    run = trainer.fit(numbered(3), max_time="1h", callbacks=a_minute_for_each_step(clock))
    assert run.step > 20 and clock.now <= 3600
    assert (drive / f"MyDrive/run/state/{run.step}/nbtrain.json").exists()


def test_the_real_clock_ends_a_fit_also_while_it_is_paused():
    trainer, began = counter_trainer(), time.monotonic()
    run = trainer.fit(numbered(3), steps=10**9, max_time=2, background=True, save_every=False)
    trainer.pause()
    assert trainer.wait(90).status == "stopped" and time.monotonic() - began > 0.5
    assert run._source.manifest().progress.seconds_left == 0


WIDE = nbtrain.Arrays({"x": np.ones((24, 4), np.float32)}, 24)


def wide(**options):
    def loss_fn(params, batch):
        hidden = jnp.tanh(batch["x"][:, None] * jnp.arange(256.0)[:, None] @ params["a"])
        return (jnp.tanh(hidden @ params["b"]) ** 2).mean((1, 2))

    params = {"a": jnp.ones((4, 32)), "b": jnp.ones((32, 32))}
    return nbtrain.Trainer(params, optax.sgd(0.1), loss_fn, mesh=jobs.mesh(1), **options)


def test_auto_takes_the_fewest_parts_that_fit(monkeypatch):
    def chosen(limit, **options):
        monkeypatch.setattr(MeshConfig, "memory_limit", lambda mesh: limit)
        monkeypatch.setattr(MeshConfig, "room_for_data", lambda mesh: 2**20)
        monkeypatch.setattr(MeshConfig, "room_for_a_stack", lambda mesh: 2**20)
        return wide(accumulate="auto", **options).fit(WIDE, steps=1).recipe["accumulate"]

    needs = {n: wide(accumulate=n).dry_run(WIDE).memory_per_device for n in (1, 2, 3, 4)}
    assert chosen(None) == chosen(needs[1]) == 1
    assert chosen(needs[3], name="job") == 3 and needs[2] > needs[3] > needs[4]
    assert wide(accumulate="auto").dry_run(WIDE).memory_per_device == needs[3]
    assert chosen(needs[1], name="job", resume=True) == 3
    with pytest.raises(MemoryError, match="no number that fits.*fsdp=True"):
        chosen(1000)
    assert wide(accumulate="auto").dry_run(WIDE).fits is False
    assert len(nbtrain.runs()) == 3


def test_dry_run_shows_the_program_that_skips():
    assert "is-finite" in wide().dry_run(WIDE, skip="non-finite").hlo
    assert "is-finite" not in wide().dry_run(WIDE).hlo
