"""Every step stays in reach, within one budget on the disk."""

import errno
import os
import shutil
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.checkpoints import kept_states
from nbtrain.replay.replayer import Replay
from nbtrain.tracking.manage import replay_cache
from nbtrain.views.hosts import progress
from tests import jobs

SIZE = 25_000
NOISE = np.random.default_rng(0).normal(size=SIZE).astype(np.float32)  # Orbax compresses
DATA = jobs.line_data()


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(kept_states, "MAX_BYTES", 1000)
    monkeypatch.setattr(kept_states, "_FROZEN_BYTES", 1000)


def loss_fn(params, batch):
    return jobs.squared_error(params, batch) + (params["big"] * params["base"]).mean()


def make(name="job", start=0.0, **options):
    params = {"w": jnp.full(4, start), "big": jnp.asarray(NOISE), "base": jnp.asarray(NOISE[::-1])}
    options = {"name": name, "resume": True, "trainable": lambda name: name != "base"} | options
    return jobs.line_trainer(optax.adam(0.01), loss_fn, params, **options)


def retired(run):
    return sorted(int(path.name) for path in run.path.glob("replay/*") if path.name.isdecimal())


def size(run):
    return replay_cache.size_of(run.path / "replay")


def test_without_hard_links_they_are_moved(monkeypatch):
    def link(*paths):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "link", link)
    (trainer := make()).fit(DATA, steps=12, save_every=3, keep=1)
    assert (jobs.checkpoints(trainer), retired(trainer.run)) == ([12], [3, 6, 9])
    next(trainer.run.path.glob("replay/0-*")).unlink()
    assert make(start=5.0).explain(8, DATA).exact


def test_a_frozen_base_that_the_checkpoints_hold_takes_none_of_the_budget(monkeypatch):
    monkeypatch.setenv("NBTRAIN_REPLAY_GB", str(NOISE.nbytes / 2e9))
    run = make(trainable=lambda name: name == "w").fit(DATA, steps=9, save_every=3, keep=1)
    assert retired(run) == [3, 6] and size(run) < NOISE.nbytes / 2


def test_a_replay_starts_from_the_start_or_from_a_checkpoint_that_was_let_go(monkeypatch):
    def run(replay, last, real=Replay.run):
        firsts.append(replay.state.counts.step)
        return real(replay, last)

    (first := make()).fit(DATA, steps=12, save_every=3, keep=1)
    assert (jobs.checkpoints(first), retired(first.run)) == ([12], [3, 6, 9])
    assert next(first.run.path.glob("replay/0-*")).stat().st_size < 1.1 * NOISE.nbytes
    monkeypatch.setattr(Replay, "run", run)
    trainer = make(start=5.0)  # its own first weights are of no use
    for step, start in (2, 0), (8, 6):
        firsts = []
        assert trainer.explain(step, DATA).exact and min(firsts) == start
    fork = trainer.fork(7, data=DATA)
    trainer.run.delete()
    assert retired(fork.run) == [3, 6] and fork.explain(5, DATA).exact
    assert [run.name for run in nbtrain.runs()] == ["job-fork"] and not first.run.path.exists()


def test_rebuilt_weights_stand_in_for_the_start():
    run = make().fit(DATA, steps=4)
    shutil.rmtree(run.path / "replay")
    assert make().explain(2, DATA).exact and not make(start=5.0).explain(2, DATA).exact


def test_those_of_an_abandoned_attempt_go_with_it():
    trainer = make()
    trainer.fit(DATA, steps=2, save_every=2, keep=1, eval_data=DATA, keep_best=("eval/loss", "max"))
    trainer.fit(DATA, steps=6, save_every=2, eval_data=DATA, keep_best=("eval/loss", "max"))
    trainer.restore("best")
    trainer.update(lr_scale=0.5)
    trainer.fit(DATA, steps=5)
    assert retired(nbtrain.runs(tag="abandoned")[0]) == [4, 6] and retired(trainer.run) == []
    assert trainer.explain(6).exact


def test_the_runs_share_a_budget_and_the_oldest_give_way(monkeypatch):
    monkeypatch.setenv("NBTRAIN_REPLAY_GB", str((budget := 12 * NOISE.nbytes) / 1e9))
    old, used, newer = (make(name).fit(DATA, steps=1) for name in ("old", "used", "newer"))
    (old.path / "replay/mine.txt").write_text("")
    with replay_cache.using(used.path):
        run = make().fit(DATA, steps=24, save_every=2, keep=1)
    assert [size(one) > 0 for one in (old, used, newer)] == [False, True, False]
    assert size(run) + size(used) <= budget and (old.path / "replay/mine.txt").exists()
    assert len(steps := retired(run)) >= 2 and np.diff([0, *steps, 24]).max() <= 12


def test_a_run_that_cannot_keep_its_start_says_so(monkeypatch, capsys):
    monkeypatch.setenv("NBTRAIN_REPLAY_GB", "0")
    assert size(make().fit(DATA, steps=4, save_every=1, keep=1)) == 0
    assert capsys.readouterr().out.count("no room to keep this run's start") == 1
    monkeypatch.setenv("NBTRAIN_REPLAY_GB", "lots")
    with pytest.raises(ValueError, match="NBTRAIN_REPLAY_GB must be a number"):
        make().fit(DATA, steps=1)


def test_all_give_way_to_a_save(monkeypatch):
    other, trainer = make("other").fit(DATA, steps=1), make()
    trainer.fit(DATA, steps=1)

    def usage(path):
        return types.SimpleNamespace(
            free=2.5 * NOISE.nbytes + held - size(other) - size(trainer.run)
        )

    held = size(other) + size(trainer.run)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    trainer.save()
    assert size(other) == size(trainer.run) == 0


def test_a_long_replay_shows_its_progress_and_can_be_interrupted(monkeypatch, capsys):
    def interrupted(line, text, **options):
        if "step 4 of" in text:
            raise KeyboardInterrupt

    (trainer := make()).fit(DATA, steps=6)
    monkeypatch.setenv("NBTRAIN_DISPLAY", "text")
    monkeypatch.setattr(progress, "PATIENCE", 0)
    trainer.explain(6)
    assert "replaying: step 0 of 4" in (out := capsys.readouterr().out) and "looking into" in out
    monkeypatch.setattr(progress.ProgressLine, "say", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.explain(6)
    assert trainer.fit(DATA, steps=1).step == 7


@pytest.mark.parametrize(("noise", "is_rounding"), [(1e-6, True), (0.2, False)])
def test_a_replay_that_differs_by_rounding_still_names_the_row(noise, is_rounding, monkeypatch):
    """As on a GPU, the same program on the same data gives other bits."""
    from nbtrain.engine.execute.program import ChunkProgram

    def unpack(program, table, into, real=ChunkProgram.unpack):
        real(program, table * np.float32(1 + noise), into)

    x = jobs.X.copy()
    x[42] *= 300
    (trainer := make(start=0.1)).fit(jobs.line_data(x), steps=8)
    monkeypatch.setattr(ChunkProgram, "unpack", unpack)
    why = trainer.explain(6)
    assert (why.exact, why.equal_to_rounding) == (False, is_rounding)
    said = [text in repr(why) for text in ("Row 42 has", "fork(5", "xla_gpu_autotune_level=0")]
    assert said == [is_rounding] * 3, why
