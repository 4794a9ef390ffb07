"""The state is one value, and the loop needs no Trainer and no run to move it on."""

import gc
import types

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain import events
from nbtrain.checkpoints import contents
from nbtrain.engine.data.position import TrainingFeeds
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.models.nnx_model import NnxAdapter
from nbtrain.engine.models.nnx_optimizer import make_optimizer
from nbtrain.engine.step.steps import EvalStep, Steps, TrainStep, UserFunction
from nbtrain.fit.commands import CommandQueue, Fail, Save, Stop
from nbtrain.fit.loop import Loop
from nbtrain.fit.options import FitOptions
from nbtrain.fit.reports import ReadyToSave
from nbtrain.fit.schedule import ChunkSizer, Schedule, Sizers
from nbtrain.session.run_handle import RunHandle
from nbtrain.session.runners.driver import FitDriver
from nbtrain.tracking.format import metadata
from nbtrain.tracking.write.writer import RunWriter
from tests import jobs
from tests.support import files


def live_state(model, optimizer, devices=1, seed=0):
    mesh = MeshConfig(jobs.mesh(devices), False)
    return LiveState(
        NnxAdapter(model, make_optimizer(model, optimizer, nnx.Param, mesh)), mesh, seed
    )


def loop_over(live, loss_fn, data, last_step, commands=None, **options):
    function = UserFunction(loss_fn, "loss_fn")
    options = FitOptions(
        Steps(TrainStep(function), EvalStep(function)),
        schedule=Schedule(last_step),
        feed=TrainingFeeds(live).find(data),
        **options,
    )
    return Loop(
        Executor(live),
        options,
        CommandQueue() if commands is None else commands,
        Sizers(ChunkSizer),
    )


def test_a_checkpoint_is_read_into_a_state_and_advanced_to_the_recorded_bits(tmp_path):
    def loss_fn(model, batch, key):
        return jobs.classify(model, batch | {"x": batch["x"] + jax.random.normal(key, (8,))})

    data, log = nbtrain.Arrays(jobs.rows(80), 16, shuffle=True), jobs.Log()
    trainer = jobs.net_trainer(2, noisy=True, loss_fn=loss_fn, seed=7)
    run = trainer.fit(data, steps=12, save_every=7, callbacks=[log])
    path, before = run.path / "state/7", files(tmp_path)

    live = live_state(jobs.Net(noisy=True, seed=1), jobs.sgd(), devices=2, seed=7)
    stored = metadata.loads((path / metadata.FILE).read_bytes(), path)
    live.assign(contents.read_state(path, stored, like=live.value))
    replayed = jobs.Log(loop_over(live, loss_fn, data, 12).run())
    live.push()

    losses = np.concatenate([chunk.metrics["loss"] for chunk in replayed.of("Chunk")])
    np.testing.assert_array_equal(losses, run.history()["loss"].loc[8:])
    assert replayed.of("EpochEnd") == log.of("EpochEnd")[1:]
    adapter = live.adapter
    jobs.assert_same_bits((adapter.model, adapter.optimizer), (trainer.model, trainer.optimizer))
    assert (live.value.counts, live.value.examples) == ((12, 2, 2), 12 * 16)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "saves", "end"),
    [
        (Save(), [4], (9, "finished")),
        (Stop(), [], (4, "stopped")),
        (Fail(KeyError()), [], (4, "failed")),
    ],
)
def test_the_loop_takes_commands_between_chunks(command, saves, end):
    live, commands, ready = live_state(jobs.Counter(), optax.sgd(1.0)), CommandQueue(), []
    loop = loop_over(
        live, jobs.echo, jobs.numbered(9), 9, commands, steps_per_chunk=2, synchronous=True
    )
    for report in loop.run():
        if isinstance(report, events.Chunk) and report.step == 4:
            commands.append(command)
        elif isinstance(report, ReadyToSave):
            ready.append(live.value.counts.step)
    assert (ready, (report.step, report.status)) == (saves, end)


def test_the_loop_holds_nothing_that_is_above_it():
    def look(trainer):
        waiting, seen = [trainer._driver._loop], set()
        while waiting:
            if id(thing := waiting.pop()) not in seen and not isinstance(thing, opaque):
                seen.add(id(thing))
                found.add(type(thing))
                waiting += gc.get_referents(thing)

    found, opaque = set(), (type, types.ModuleType, types.FunctionType)
    jobs.counter_trainer().fit(jobs.numbered(3), steps=2, callbacks=[nbtrain.Every(1, look)])
    assert Executor in found
    above = nbtrain.Trainer, nbtrain.Every, FitDriver, RunHandle, RunWriter
    assert [kind for kind in found if issubclass(kind, above)] == []
