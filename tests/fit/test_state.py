"""The state is one value, and the loop needs no Trainer and no run to move it on."""

import gc
import inspect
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
from nbtrain.engine.step.calling import UserFunction
from nbtrain.engine.step.steps import EvalStep, Steps, TrainStep
from nbtrain.fit.args import FitArgs
from nbtrain.fit.hooks import Hooks
from nbtrain.fit.loop import Fit
from nbtrain.fit.options import FitOptions
from nbtrain.fit.schedule import ChunkSizer, Schedule, Sizers
from nbtrain.tracking.format import metadata
from tests import jobs
from tests.support import files


def live_state(model, optimizer, devices=1, seed=0):
    mesh = MeshConfig(jobs.mesh(devices), False)
    return LiveState(
        NnxAdapter(model, make_optimizer(model, optimizer, nnx.Param, mesh, is_wide=False)),
        mesh,
        seed,
    )


def loop_over(live, loss_fn, data, last_step, hooks=None, **options):
    function = UserFunction(loss_fn, "loss_fn")
    options = FitOptions(
        Steps(TrainStep(function), EvalStep(function)),
        schedule=Schedule(last_step),
        feed=TrainingFeeds(live).find(data),
        **options,
    )
    return Fit(Executor(live), options, Sizers(ChunkSizer), hooks)


def test_a_checkpoint_is_read_into_a_state_and_advanced_to_the_recorded_bits(tmp_path):
    def loss_fn(model, batch, key):
        return jobs.classify(model, batch | {"x": batch["x"] + jax.random.normal(key, (8,))})

    data, log = nbtrain.Arrays(jobs.rows(80), 16, shuffle=True), jobs.Log()
    trainer = jobs.net_trainer(2, noisy=True, loss_fn=loss_fn, seed=7)
    run = trainer.fit(data, steps=12, save_every=7, callbacks=[log])
    path, before = run.path / "state/7", files(tmp_path)

    live = live_state(jobs.Net(noisy=True, seed=1), jobs.sgd(), devices=2, seed=7)
    stored = metadata.loads((path / metadata.FILE).read_bytes(), path)
    live.assign(contents.read_state(path, stored, like=live.value, at_hand={}))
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
    ("wish", "saves", "end"),
    [("save", [4], (9, "finished")), ("stop", [], (4, "stopped")), ("fail", [], (4, "failed"))],
)
def test_a_fit_saves_stops_and_fails_between_chunks(wish, saves, end):
    class Saver(Hooks):
        def save(self):
            saved.append(live.value.counts.step)

    live, saved = live_state(jobs.Counter(), optax.sgd(1.0)), []
    fit = loop_over(
        live, jobs.echo, jobs.numbered(9), 9, Saver(), steps_per_chunk=2, synchronous=True
    )
    for event in fit.run():
        if isinstance(event, events.Chunk) and event.step == 4:
            with fit.status:
                assert wish != "fail"
                setattr(fit.status, wish, True)
    assert (saved, (live.value.counts.step, fit.outcome())) == (saves, end)


def test_fit_args_tell_a_default_from_one_that_was_given():
    parameters = list(inspect.signature(nbtrain.Trainer.fit).parameters.values())[1:]
    assert all(repr(getattr(FitArgs(), x.name)) == repr(x.default) for x in parameters)
    assert FitArgs.of(**{x.name: x.default for x in parameters}).given == {"background"}
    earlier = FitArgs.of(epochs=2, stop_on_nan=False, keep=5)
    merged = FitArgs.of(steps=1, stop_on_nan=True).over(earlier)
    assert (merged.budgets, merged.stop_on_nan, merged.keep) == (["steps"], True, 5)


def test_a_session_holds_no_trainer_between_fits():
    trainer = jobs.counter_trainer()
    trainer.fit(jobs.numbered(3), steps=2, callbacks=[nbtrain.Every(1, lambda trainer: None)])
    waiting, seen, found = [trainer._session], set(), set()
    opaque = type, types.ModuleType, types.FunctionType
    while waiting:
        if id(thing := waiting.pop()) not in seen and not isinstance(thing, opaque):
            seen.add(id(thing))
            found.add(type(thing))
            waiting += gc.get_referents(thing)
    assert Executor in found and nbtrain.Trainer not in found
