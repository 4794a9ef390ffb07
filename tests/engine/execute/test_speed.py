"""The causes of speed, counted and never timed; and that none of them costs exactness."""

import collections
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.engine.execute import cache, program, program_set, results
from nbtrain.fit import pending, schedule
from tests import jobs
from tests.fit.test_loop import chunk_programs


@pytest.fixture
def dispatches(monkeypatch):
    """How often compiled programs were called, and how many tables came back."""
    counts = collections.Counter()

    def count(owner, name, label):
        real = getattr(owner, name)

        def counted(*arguments):
            counts[label] += 1
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(jax.stages.Compiled, "__call__", "calls")
    real_fetch = results.Dispatch.fetch

    def fetch(self):
        counts["transfers"] += not isinstance(self.table, np.ndarray)
        real_fetch(self)

    monkeypatch.setattr(results.Dispatch, "fetch", fetch)
    return counts


def test_a_short_epoch_and_its_evaluation_take_one_dispatch_for_each_shape(
    dispatches, compilations
):
    data, held_out = nbtrain.Arrays(jobs.rows(70), 8, shuffle=True), nbtrain.Arrays(jobs.rows(9), 4)
    jobs.net_trainer().fit(
        data, epochs=10, eval_data=held_out, steps_per_chunk=100, save_every=False
    )
    assert chunk_programs(compilations) == 4
    assert dispatches == {"calls": 40, "transfers": 40}


@pytest.mark.parametrize("room", [2**24, 100])
@pytest.mark.slow
def test_a_pass_with_a_short_batch_gives_the_same_bits_wherever_it_is_cut(room, monkeypatch):
    def loss_fn(model, batch, key, step):
        loss, metrics = jobs.classify(model, batch)
        return loss * (1 + jax.random.uniform(key)), metrics | {
            "at": nbtrain.Tensor(step, "each"),
            "sum": nbtrain.Tensor(batch["x"].sum(0), "sum"),
            "count": nbtrain.Tensor(jnp.int32(len(loss)), "sum"),
            "last": nbtrain.Tensor(jnp.int32(len(loss))),
        }

    def train(name, stops, **options):
        for stop in stops:
            trainer = jobs.net_trainer(noisy=True, loss_fn=loss_fn, name=name, resume=True)
            run = trainer.fit(data, max_steps=stop, **options)
        assert [run.tensor("at", step) for step in range(1, 15)] == [*range(14)]
        assert (run.tensor("count"), run.tensor("last")) == (51, 3)
        np.testing.assert_allclose(run.tensor("sum"), rows["x"].sum(0), atol=1e-4)
        return jobs.arrays_of(trainer.model), run.history().to_numpy(), run.tensor("sum")

    monkeypatch.setattr(
        program, "_MAX_OUTPUT_BYTES", room
    )  # at 100, a program takes 5 steps at most
    rows = jobs.rows(51)
    data = nbtrain.Arrays(rows, 8, shuffle=True)
    whole = train("whole", [14], steps_per_chunk=100)
    np.testing.assert_equal(train("cut", [6, 14], steps_per_chunk=4), whole)


def test_a_last_batch_that_cannot_be_traced_fails_only_when_it_is_reached():
    trainer = jobs.counter_trainer(loss_fn=lambda model, x: jobs.echo(model, x.reshape(4)))
    data = nbtrain.Arrays(np.arange(10.0), 4)
    assert trainer.fit(data, steps=1, save_every=False).status == "finished"
    with pytest.raises(TypeError, match="reshape"):
        trainer.fit(data, epochs=1, save_every=False)
    assert jobs.losses(trainer) == [1.5, 5.5]


def test_expected_programs_compile_on_another_thread_and_no_others(monkeypatch):
    def compile(self, real=jax.stages.Lowered.compile):
        threads.append(threading.current_thread().name)
        return real(self)

    threads = []
    cache.clear()
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    data = nbtrain.Arrays(jobs.rows(100), 32)
    jobs.net_trainer(2).fit(data, steps=3, eval_data=data, eval_batches=2)
    assert len(threads) == 2
    assert threads[0].startswith(program_set.THREAD)


def test_a_divergence_is_placed_right_while_the_host_reads_far_behind(monkeypatch):
    monkeypatch.setattr(pending, "_LAG_SECONDS", 100)
    trainer = jobs.counter_trainer(loss_fn=lambda m, x, step: jobs.echo(m, x) / (step != 19))
    data = nbtrain.Arrays(np.arange(1.0, 6), 2)
    with pytest.warns(UserWarning, match="diverged at step 20"):
        run = trainer.fit(data, epochs=40, eval_data=data, eval_every=300, steps_per_chunk=3)
    assert (run.status, trainer.step, trainer.epoch) == ("diverged", 20, 6)
    assert list(run.history().index) == [*range(1, 21)]


@pytest.mark.parametrize("resident", [True, False])
def test_a_quick_fit_does_not_make_a_slow_one_read_late(resident):
    def loss_fn(model, x):
        slowly = jax.pure_callback(
            lambda x: time.sleep(0.02) or x, jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )
        return jobs.echo(model, slowly)

    trainer = jobs.counter_trainer(loss_fn=loss_fn)
    trainer._session.sizers.default_factory = lambda: schedule.ChunkSizer(10**9, 1)
    values = np.where(np.arange(60) == 2, np.nan, 1).astype(np.float32)
    data = nbtrain.Arrays(values, 1) if resident else list(values[:, None])
    with pytest.warns(UserWarning, match="diverged at step 3"):
        trainer.fit(data, epochs=1, steps_per_chunk=1)
    assert jobs.updates(trainer) <= (40 if resident else 4)  # the queue's length, not all 60


def test_the_pace_is_true_when_chunks_are_read_together():
    pace = schedule.ChunkSizer()
    for seconds in [0.01, *[0.0] * 9] * 50:
        pace.observe(10, seconds)
    assert pace.duration(10_000) == pytest.approx(1, rel=0.05)


def test_predict_tells_functions_apart_that_read_weights_of_one_shape():
    model = jobs.Counter()
    model.a, model.b = nnx.Param(jnp.float32(1)), nnx.Param(jnp.float32(2))
    trainer = nbtrain.Trainer(model, optax.sgd(1.0), jobs.echo, mesh=jobs.mesh(1))
    data = nbtrain.Arrays({"x": np.ones(2), "y": np.full(2, 10.0)}, 2)
    found = [
        trainer.predict(data, lambda m, batch, w=w, k=k: getattr(m, w)[...] * batch[k])[0]
        for w in "ab"
        for k in "xy"
    ]
    assert found == [1, 10, 2, 20]


def test_predict_compiles_again_only_for_a_function_that_differs(compilations):
    def predict(offset):
        compilations.clear()
        found = trainer.predict(data, lambda model, x: jnp.stack([x, x], 1) + offset)
        return found[0].tolist(), chunk_programs(compilations)

    trainer, data = jobs.counter_trainer(), nbtrain.Arrays(np.zeros(4), 2)
    assert [predict(x) for x in (1.0, 1.0, 2.0)] == [([1, 1], 1), ([1, 1], 0), ([2, 2], 1)]
    for kind in (np.array, jnp.array):
        assert [predict(kind([0.0, x]))[0] for x in (3, 4)] == [[0, 3], [0, 4]]


def test_predict_tells_functions_apart_that_call_python():
    def predict(offset):
        def fn(model, x):
            return jax.pure_callback(lambda x: x + offset, jax.ShapeDtypeStruct((2,), x.dtype), x)

        return trainer.predict([np.zeros(2, np.float32)], fn).tolist()

    trainer = jobs.counter_trainer()
    assert [predict(1), predict(2)] == [[1, 1], [2, 2]]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_over_sequences_are_flat_products_and_right(accumulate, monkeypatch):
    def lower(self, real=program.ChunkProgram.lower):
        texts.append((lowered := real(self)).as_text())
        return lowered

    texts, reference = [], jobs.Net()
    cache.clear()
    monkeypatch.setattr(program.ChunkProgram, "lower", lower)
    batches = [{k: x.reshape(4, 3, 2, *x.shape[1:]) for k, x in jobs.rows(24).items()}] * 3
    jobs.plain_loop(reference, jobs.sgd(), jobs.classify, batches)
    trainer = jobs.net_trainer(accumulate=accumulate)
    trainer.fit(batches, epochs=1, save_every=False)
    jobs.assert_close(trainer.model, reference)
    assert "contracting_dims = [0] x [0]" in texts[0]
    assert "contracting_dims = [0, 1" not in texts[0]


@pytest.mark.parametrize("other", [np.ones(1), (np.ones(1), np.ones(2))])
def test_a_variable_that_a_callback_replaces_gets_the_later_updates(other):
    def replace(trainer):
        seen.append(jobs.updates(trainer))
        model.w = nnx.Param(jax.tree.leaves(model.w)[0])  # a new variable, and the same array

    model, seen = jobs.Counter(), []
    model.other = nnx.Variable(other)
    trainer = nbtrain.Trainer(model, optax.sgd(1.0), jobs.echo, mesh=jobs.mesh(1))
    trainer.fit(jobs.numbered(7), epochs=1, callbacks=[nbtrain.Every(2, replace)], save_every=False)
    assert (seen, jobs.updates(trainer)) == ([2, 4, 6], 7)
