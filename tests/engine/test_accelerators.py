"""The choices that nbtrain makes for a real chip, with that chip's figures made up."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.engine import chips
from nbtrain.engine.data import pools, staging
from nbtrain.engine.data.device_feed import DeviceFeed
from nbtrain.engine.execute import program
from nbtrain.engine.mesh import MeshConfig
from tests import jobs

MIB = 2**20


@pytest.fixture
def memory(monkeypatch):
    def limit(size):
        monkeypatch.setattr(MeshConfig, "_memory_stats", lambda *_: {"bytes_limit": size})

    return limit


@pytest.fixture
def calls(monkeypatch):
    """Those of chunk programs."""
    made, real = [], jax.stages.Compiled.__call__
    monkeypatch.setattr(jax.stages.Compiled, "__call__", lambda *x: (made.append(1), real(*x))[1])
    return made


def mean_of_rows(model, batch):
    return jobs.echo(model, batch.reshape(len(batch), -1).mean(1))


def images(count):
    """Of 3 MiB each, from one buffer that is used again."""
    batch = np.empty((16, 128, 128, 3), np.float32)
    for number in range(count):
        batch[:] = number
        yield batch


@pytest.mark.parametrize(
    ("devices", "limit", "chunk", "dispatches"),
    [(1, 2**34, 20, 2), (1, 2**34, 3, 14), (8, 2**34, 20, 2), (1, 2**30, 20, 8), (8, 2**30, 20, 2)],
)
def test_large_batches_share_dispatches_as_far_as_a_device_has_room(
    devices, limit, chunk, dispatches, memory, calls, monkeypatch
):
    memory(limit)
    monkeypatch.setattr(staging, "_is_copied", lambda mesh: True)
    trainer = jobs.counter_trainer(devices, loss_fn=mean_of_rows)
    trainer.fit(images(40), steps=40, steps_per_chunk=chunk, save_every=False)
    assert (len(calls), jobs.losses(trainer)) == (dispatches, [*range(40)])


def test_one_cpu_device_takes_large_batches_one_by_one(calls):
    trainer = jobs.counter_trainer(loss_fn=mean_of_rows)
    trainer.fit(images(40), steps=40, steps_per_chunk=20, save_every=False)
    assert (len(calls), jobs.losses(trainer)) == (40, [*range(40)])


def test_only_the_filled_part_of_a_large_stack_travels(monkeypatch):
    sent, real = [], staging.put
    monkeypatch.setattr(staging, "put", lambda x, to: (sent.append(len(x)), real(x, to))[1])
    jobs.counter_trainer(8, loss_fn=mean_of_rows).fit(
        images(7), steps=7, steps_per_chunk=3, save_every=False
    )
    assert sent == [4, 4, 1]


def test_all_arrays_share_one_budget(memory):
    def resident():
        return sum(x.nbytes for pool in pools._placed for own in pool._arrays.values() for x in own)

    memory(40 * MIB)  # so 10 MiB for data
    sets = [nbtrain.Arrays(np.full((1024, 32, 32), i, np.float32), 512) for i in range(4)]
    trainer = jobs.counter_trainer(loss_fn=mean_of_rows)
    evaluations = {"same": sets[0], "fits": sets[1], "does not": sets[2]}
    run = trainer.fit(sets[0], epochs=2, eval_data=evaluations, save_every=False)
    feeds = trainer._session.runner.options.eval_feeds.values()
    assert [isinstance(feed, DeviceFeed) for feed in feeds] == [True, True, False]
    assert [run.summary[f"{name}/loss"] for name in evaluations] == [0, 1, 2]
    for number in 3, 2, 0, 1:
        assert trainer.evaluate(sets[number]).metrics["loss"] == number
        assert 8 * MIB <= resident() <= 10 * MIB


def test_a_tpus_padding_counts():
    def size(shape, dtype):
        return chips.matrix_bytes("tpu", shape, np.dtype(dtype))

    assert size((50_000, 32, 32, 3), "float32") == 50_000 * 3072 * 4
    assert size((50_000, 32, 32, 3), "uint8") == 50_016 * 3072
    assert size((60_000, 28, 28, 1), "float32") == 60_000 * 896 * 4
    assert size((1000, 3), "float32") == 1000 * 128 * 4
    assert size((1000,), "int32") == 4096


def test_a_tpus_memory_includes_what_programs_reserve():
    stats = {"peak_bytes_in_use": 3, "peak_bytes_reserved": 27, "bytes_limit": 31}
    assert [chips.peak_bytes(platform, stats) for platform in ("tpu", "gpu")] == [30, 3]
    assert chips.peak_bytes("tpu", stats | {"peak_bytes_in_use": 9}) == 31


@pytest.mark.parametrize(
    ("kind", "tera"),
    [
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", None),
        ("cpu", None),
    ],
)
def test_a_chips_peak_is_known_by_its_whole_name(kind, tera):
    assert chips.peak_flops(kind) == (tera and tera * 1e12)


@pytest.mark.parametrize(("rows", "loops"), [(16, False), (1, True)])
def test_on_a_gpu_large_batches_are_not_run_in_a_loop(rows, loops, calls):
    trainer = jobs.counter_trainer(loss_fn=mean_of_rows)
    trainer._session.live.mesh.platform = "gpu"
    trainer.fit((batch[:rows] for batch in images(6)), steps=6, steps_per_chunk=6, save_every=False)
    assert (len(calls), jobs.losses(trainer)) == (1 if loops else 6, [*range(6)])


OPTIONS = {
    "plain": ({}, {}),
    "guarded": ({}, {"skip": "non-finite"}),
    "watched": ({"watch": ["layers", "grad_norm"]}, {}),
    "sharded": ({"fsdp": True, "accumulate": 2, "trainable": nnx.PathContains("head")}, {}),
}


@pytest.mark.parametrize("options", OPTIONS)
def test_programs_lower_for_a_tpu_without_a_call_of_the_host(options):
    """Short of the TPU's compiler, which tests/heavy/test_tpu.py runs."""
    building, fitting = OPTIONS[options]
    trainer = jobs.net_trainer(8, noisy=True, optimizer=optax.adamw(1e-3), **building)
    trainer.update(lr_scale=0.5)
    data = nbtrain.Arrays(jobs.rows(64), 32)
    trainer.fit(data, steps=1, eval_data=[jobs.rows(32)], **fitting)
    programs = list(trainer._session.runner.fit.executor.programs._programs.values())
    assert len(programs) == 2 and all(isinstance(one, program.ChunkProgram) for one in programs)
    for one in programs:
        with jax.set_mesh(trainer._session.live.mesh.jax_mesh):
            traced = jax.jit(one._chunk).trace(*one._inputs())
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
        assert "stablehlo.while" in text
        assert not any(word in text for word in ("callback", "feed", "stablehlo.send", "host"))
