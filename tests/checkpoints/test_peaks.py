"""What trains can also resume, load and be explained: the bytes that are alive on the device."""

import contextlib
import gc
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.checkpoints import array_store, kept_states, parking, weights
from nbtrain.engine import live
from nbtrain.engine.execute import executor
from tests import jobs
from tests.support import eventually

WIDTH, DEPTH = 131, 10  # no other test's arrays have that width
KERNEL = 4 * WIDTH * WIDTH
ROWS = np.random.default_rng(0).normal(size=(24, WIDTH)).astype(np.float32)
WATCHED = tuple(
    os.path.join(os.path.dirname(nbtrain.__file__), part)
    for part in ("checkpoints", "replay", "explain", "engine/live", "engine/execute/executor")
)


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(parking, "BULKY_BYTES", KERNEL // 2)
    monkeypatch.setattr(live, "_COPY_BYTES", 0)
    monkeypatch.setattr(kept_states, "_FROZEN_BYTES", 0)
    monkeypatch.setattr(array_store, "_READ_ELEMENTS", WIDTH * WIDTH)


def alive(is_counted=lambda x: x.shape == (WIDTH, WIDTH)):
    arrays = (x for x in jax.live_arrays() if is_counted(x))
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())


@contextlib.contextmanager
def peak(measure=alive):
    """The most bytes at any return from a function that moves arrays about."""

    def look(frame, event, value):
        code = frame.f_code
        if event == "return" and code.co_filename.startswith(WATCHED) and code.co_name[0] != "<":
            found[0] = max(found[0], measure())

    gc.collect()
    found, before = [0], measure()
    sys.setprofile(look)
    try:
        yield found
    finally:
        sys.setprofile(None)
    found.append(before)


def model(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        *(nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs) for _ in range(DEPTH))
    )


def loss_fn(model, batch):
    return jnp.sqrt(jnp.abs(model(batch)).sum(1))


def make(is_frozen, seed=0):
    trainable = nnx.PathContains(0) if is_frozen else nnx.Param
    options = {"trainable": trainable, "resume": True, "mesh": jobs.mesh(1)}
    return nbtrain.Trainer(model(seed), optax.adam(1e-3), loss_fn, **options)


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "full"])
@pytest.mark.slow
def test_nothing_needs_much_more_than_training(is_frozen):
    state = KERNEL * (DEPTH + 2 if is_frozen else 3 * DEPTH)
    spoilt = ROWS.copy()
    spoilt[18] = 0  # the root has no gradient there
    data, found = nbtrain.Arrays(spoilt, 4), {}
    gc.collect()
    others = alive()
    run = make(is_frozen).fit(data, steps=6, save_every=2, skip="non-finite").path
    for seed in 1, 0:  # a base that the checkpoint replaces, and one that it has too
        trainer = None
        eventually(lambda: gc.collect() >= 0 and alive() == others)
        with peak() as found[f"resume {seed}"]:
            trainer = make(is_frozen, seed)
    with peak() as found["restore"]:
        trainer.restore(4), trainer.restore(6)
    expected = jobs.arrays_of(trainer.model)
    for step in 2, 5:
        with peak() as found[f"explain {step}"]:
            why = trainer.explain(step, data)
        assert why.exact and bool(why.origin) == (step == 5)
    np.testing.assert_equal(jobs.arrays_of(trainer.model), expected)
    with peak() as found["fork"]:
        fork = trainer.fork(4, data=data)
    found["fork"][0] -= alive() - found["fork"][1]  # its own state
    jobs.assert_same_bits(fork.model, why.model)
    del fork, why
    path = trainer.export("all.safetensors")
    for source, which in (run, 2), (path, "last"):
        with peak() as found[f"load {which}"]:
            nbtrain.load(trainer.model, source, which=which)
    np.testing.assert_equal(jobs.arrays_of(trainer.model), expected)
    ratios = {name: (most - others) / state for name, (most, _) in found.items()}
    assert all(0.9 < ratio <= 1.25 for ratio in ratios.values()), str(ratios)


def test_an_interrupt_waits_until_the_state_is_back(monkeypatch):
    def get(*arguments, real=parking.Parked.get):
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    before = jobs.arrays_of((trainer := make(False)).model)
    monkeypatch.setattr(parking.Parked, "get", get)
    with pytest.raises(KeyboardInterrupt), parking.making_room(trainer._session.live):
        pass
    np.testing.assert_equal(jobs.arrays_of(trainer.model), before)


def test_a_load_that_is_broken_off_changes_nothing(monkeypatch):
    def like(*arguments, real=weights._like):
        if len(calls) == 4:
            raise KeyboardInterrupt
        calls.append(1)
        return real(*arguments)

    path, calls = make(False, 1).export("other.safetensors"), []
    (trainer := make(False)).fit(nbtrain.Arrays(ROWS, 4), steps=1, save_every=False)
    before = jobs.arrays_of(trainer.model)
    monkeypatch.setattr(weights, "_like", like)
    with pytest.raises(KeyboardInterrupt):
        nbtrain.load(trainer.model, path)
    np.testing.assert_equal(jobs.arrays_of(trainer.model), before)


def test_sampling_under_jit_saves_the_frozen_base_no_second_time():
    sample = nbtrain.Every(1, lambda trainer: nnx.jit(loss_fn)(trainer.model, ROWS))
    data = nbtrain.Arrays(ROWS, 4)
    run = make(True).fit(data, steps=3, save_every=1, callbacks=[sample])
    assert [path.name for path in run.path.glob("state/frozen-*")] == ["frozen-1"]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_all_programs_share_a_closed_over_teacher(place):
    def with_a_teacher(params, batch):
        return ((batch @ teacher - batch * params["w"]) ** 2).sum(1)

    gc.collect()
    others, teacher = alive(), place(np.ones((WIDTH, WIDTH), np.float32))
    trainer, data = (
        jobs.line_trainer(None, with_a_teacher, {"w": jnp.ones(())}),
        nbtrain.Arrays(ROWS, 16),
    )
    with peak() as found:
        trainer.fit(data, epochs=1, eval_data=data, save_every=False)
    assert found[0] - others == KERNEL


def test_predict_holds_only_a_few_batches_outputs_on_the_device(monkeypatch):
    monkeypatch.setattr(executor, "_IN_FLIGHT_BYTES", 2 * KERNEL)
    batches = [np.ones((1, length), np.float32) for length in [1, 2] * 6]  # a dispatch for each
    with peak(lambda: alive(lambda x: x.shape[-2:] == (WIDTH, WIDTH))) as found:
        outputs = jobs.counter_trainer().predict(batches, lambda _, x: jnp.ones((1, WIDTH, WIDTH)))
    capacity = 16 * 2**20 // KERNEL * KERNEL
    assert len(outputs) == 12 and 0 < found[0] - found[1] <= 2 * capacity
