"""A restore never holds the optimizer's state twice."""

import jax
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.checkpoints import array_store, parking
from tests import jobs

DATA = nbtrain.Arrays(jobs.rows(32), 8)
WIDTH = 1031  # no other test's arrays have it


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(parking, "BULKY_BYTES", 0)
    monkeypatch.setattr(array_store, "_READ_ELEMENTS", 2**14)


def make(name="job", **options):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 4, rngs=rngs))
    options = {"name": name, "resume": True, "mesh": jobs.mesh(1)} | options
    return nbtrain.Trainer(model, optax.adam(0.01), jobs.classify, **options)


def test_nothing_old_is_held_while_a_checkpoint_is_read(monkeypatch):
    def read(*arguments, real=array_store.read):
        kernels = [x for x in jax.live_arrays() if x.shape == (8, WIDTH)]
        held.append(len({x.unsafe_buffer_pointer() for x in kernels}))
        return real(*arguments)

    held, trainer = [], make()
    trainer.fit(DATA, steps=4, save_every=2)
    monkeypatch.setattr(array_store, "read", read)
    trainer.restore(2)
    trainer.fit(DATA, max_steps=8)
    assert held == [0]
    (whole := make("whole")).fit(DATA, max_steps=8)
    jobs.assert_same_bits(trainer.optimizer, whole.optimizer)
    jobs.assert_same_bits(make().model, whole.model)


def test_a_restore_that_is_broken_off_keeps_a_bulky_state(monkeypatch):
    def read(*arguments):
        raise KeyboardInterrupt

    trainer = make()
    trainer.fit(DATA, steps=4)
    before = jobs.arrays_of(trainer.optimizer)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(array_store, "read", read)
        trainer.restore()
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a == b).all(), jobs.arrays_of(trainer.optimizer), before)
    )
    assert trainer.fit(DATA, steps=1).step == 5


def test_a_resumed_run_still_forks_before_its_first_checkpoint():
    (first := make()).fit(DATA, steps=4)
    for path in first.run.path.glob("replay/*"):
        path.unlink()
    fork = make().fork(2, data=DATA)
    fork.fit(DATA, max_steps=4)
    jobs.assert_same_bits(fork.model, first.model)
