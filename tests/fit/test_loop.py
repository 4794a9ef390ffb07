import jax
import numpy as np
import pytest

import nbtrain
from tests import jobs
from tests.jobs import Log, counter_trainer, losses, numbered, updates


def chunk_programs(names):
    return sum("_chunk" in name for name in names)


@pytest.mark.parametrize("resident", [True, False])
def test_chunks_end_at_epochs_and_compile_once(compilations, resident):
    trainer, log = counter_trainer(), Log()
    data = nbtrain.Arrays(np.concatenate(numbered(10)), 2) if resident else numbered(10)
    trainer.fit(data, epochs=2, steps_per_chunk=4, callbacks=[log])
    assert [chunk.num_steps for chunk in log.of("Chunk")] == [4, 4, 2, 4, 4, 2]
    assert updates(trainer) == 20
    assert losses(trainer) == [*range(10)] * 2
    assert list(trainer.run.history().index) == [*range(1, 21)]
    assert list(trainer.run.history()) == ["loss"]
    assert chunk_programs(compilations) == 1


def test_checkpoints_hold_exactly_their_updates():
    trainer = counter_trainer()
    trainer.fit(numbered(50), steps=12, steps_per_chunk=4, save_every=6)
    assert jobs.checkpoints(trainer) == [6, 12]
    for step in (6, 12):
        model = jobs.Counter()
        nbtrain.load(model, trainer.run.path / "state" / str(step))
        assert model.w[...] == step


def test_steps_add_and_max_steps_is_a_total(capsys):
    trainer, data, reached = counter_trainer(), numbered(50), []
    for budget in ({"steps": 5}, {"max_steps": 8}, {"max_steps": 8}):
        trainer.fit(data, **budget)
        reached.append((trainer.step, updates(trainer)))
    assert reached == [(5, 5), (8, 8), (8, 8)]
    assert capsys.readouterr().out.count("already at step 8") == 1


def test_epochs_is_a_total(capsys):
    trainer, data, reached = counter_trainer(), numbered(3), []
    for epochs in (2, 2, 3):
        trainer.fit(data, epochs=epochs, save_every=False)
        reached.append((trainer.epoch, "steps=" in capsys.readouterr().out))
    assert reached == [(2, False), (2, True), (3, False)]


def test_a_generator_goes_on_where_it_was_and_is_not_read_past_the_budget():
    trainer, data = counter_trainer(), (batch for batch in numbered(11))
    trainer.fit(data, steps=4, save_every=False)
    trainer.fit(data, steps=6, save_every=False)
    assert losses(trainer) == [*range(10)]
    assert next(data)[0] == 10


def test_batches_read_ahead_wait_for_their_generator_across_other_data():
    trainer, data = counter_trainer(), iter(numbered(20))
    trainer.fit(
        data,
        steps=20,
        callbacks=[nbtrain.Every(3, lambda trainer: trainer.stop())],
        save_every=False,
    )
    trainer.fit(numbered(2, start=100), steps=2, save_every=False)
    trainer.fit(data, steps=3, save_every=False)
    assert losses(trainer) == [0, 1, 2, 100, 101, 3, 4, 5]


def test_other_data_starts_at_its_beginning_and_equal_arrays_go_on():
    trainer = counter_trainer()
    trainer.fit(numbered(10), steps=5, save_every=False)
    trainer.fit(numbered(10, start=100), steps=5, save_every=False)
    for _ in range(2):
        trainer.fit(nbtrain.Arrays(np.arange(200.0, 210), 1), steps=2, save_every=False)
    assert losses(trainer) == [*range(5), *range(100, 105), *range(200, 204)]


def test_a_generator_that_runs_dry():
    trainer, log = counter_trainer(), Log()
    with pytest.warns(UserWarning, match="step 7.*step 10"):
        run = trainer.fit(iter(numbered(7)), steps=10, eval_data=numbered(1), callbacks=[log])
    assert (updates(trainer), run.status) == (7, "finished")
    assert [event.step for event in log.of("Evaluation")] == [7]


def test_steps_per_epoch_runs_across_passes():
    trainer, log = counter_trainer(), Log()
    trainer.fit(numbered(3), epochs=2, steps_per_epoch=4, callbacks=[log])
    assert losses(trainer) == [0, 1, 2, 0, 1, 2, 0, 1]
    assert [(e.step, e.metrics["loss"]) for e in log.of("EpochEnd")] == [(4, 0.75), (8, 1.0)]
    assert log[0].total_steps == 8


def test_evaluation_reads_its_own_batches_and_changes_nothing():
    plain, trainer, log = jobs.net_trainer(noisy=True), jobs.net_trainer(noisy=True), Log()
    data, held_out = nbtrain.Arrays(jobs.rows(64), 8), nbtrain.Arrays(jobs.rows(80, 1), 8)
    plain.fit(data, steps=20)
    options = {"eval_data": held_out, "eval_every": 5, "eval_batches": 3, "callbacks": [log]}
    trainer.fit(data, steps=20, steps_per_chunk=100, **options)
    assert trainer.evaluate(held_out, batches=3).metrics == log.of("Evaluation")[-1].metrics
    assert [(e.step, e.num_examples) for e in log.of("Evaluation")] == [
        (s, 24) for s in (5, 10, 15, 20)
    ]
    assert trainer.step == 20
    jobs.assert_same_bits((trainer.model, trainer.optimizer), (plain.model, plain.optimizer))


def test_alternating_shapes_keep_their_order_and_compile_once_each(compilations):
    trainer = counter_trainer()
    data = [np.full((2, 32 if i % 2 else 16), i, np.float32) for i in range(12)]
    trainer.fit(data, epochs=2, steps_per_chunk=5)
    assert losses(trainer) == [*range(12)] * 2
    assert chunk_programs(compilations) == 2


def test_one_warning_names_the_input_that_keeps_changing(compilations):
    data = [{"tokens": np.zeros((2, length), np.float32)} for length in range(1, 10)]
    trainer = counter_trainer(loss_fn=lambda model, batch: jobs.echo(model, batch["tokens"]))
    with pytest.warns(UserWarning, match=r"batch\['tokens'\] changed from .*5\] to .*6\]") as seen:
        trainer.fit(data, epochs=1)
    assert len(seen) == 1


def test_second_calls_compile_nothing(compilations):
    trainer = jobs.net_trainer(8, noisy=True, watch=["weights", "grad_norm"])
    for _ in range(2):
        compilations.clear()
        data = nbtrain.Arrays(jobs.rows(100), 32, shuffle=True)
        trainer.fit(data, steps=9, eval_data=data, save_every=False)
        trainer.model.eval()
        trainer.evaluate(data)
        trainer.predict(data, lambda model, batch: model(batch["x"]))
    assert compilations == []


def test_a_chunk_is_one_dispatch_and_one_transfer(monkeypatch):
    from nbtrain.engine.execute.results import Dispatch

    def fetch(dispatch):
        if isinstance(dispatch.table, jax.Array):
            fetched.append((dispatch.count, *dispatch.table.shape[1:], *dispatch.tensors))
        real(dispatch)

    fetched, real = [], Dispatch.fetch
    monkeypatch.setattr(Dispatch, "fetch", fetch)
    jobs.net_trainer(8).fit(
        nbtrain.Arrays(jobs.rows(800), 8), steps=100, steps_per_chunk=25, save_every=False
    )
    assert fetched == [(25, 8, 2)] * 4


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (numbered(3), {}, "exactly one budget, and got none"),
        (numbered(3), {"epochs": 1, "steps": 1}, "got epochs and steps"),
        (numbered(3), {"steps": 1.5}, "steps must be a whole number"),
        (numbered(3), {"steps": 1, "steps_per_chunk": 0}, "steps_per_chunk must be"),
        (numbered(3), {"steps": 1, "save_every": True}, "save_every must be"),
        (numbered(3), {"steps": 1, "display": "tv"}, "display must be one of"),
        (numbered(3), {"steps": 1, "eval_every": 5}, "no eval_data"),
        (numbered(3), {"steps": 1, "callbacks": [lambda trainer: 0]}, "nbtrain.Every"),
        (numbered(3), {"steps": 1, "keep_best": "loss"}, '"min" or "max"'),
        (
            numbered(3),
            {"steps": 1, "keep_best": ("eval/los", "min"), "eval_data": numbered(1)},
            "'eval/loss'",
        ),
        (iter(numbered(3)), {"epochs": 2}, "a function that returns.*steps_per_epoch"),
        (
            numbered(3),
            {"steps": 1, "eval_data": iter(numbered(1))},
            "list, nbtrain.Arrays, or a function",
        ),
        (numbered(3), {"steps": 1, "eval_data": []}, "no batch"),
        ([], {"steps": 1}, "no batch"),
        (jobs.rows(5), {"steps": 1}, r"nbtrain.Arrays\(data, batch_size\)"),
        ((np.zeros((5, 2)), np.zeros(5)), {"steps": 1}, r"nbtrain.Arrays\(data, batch_size\)"),
        (
            [{"x": np.zeros(2), "y": np.zeros(3)}],
            {"steps": 1},
            r"differ in length.*\['y'\] has shape \(3,\)",
        ),
        ([{"name": ["a", "b"]}], {"steps": 1}, r"\['name'\] holds text"),
        ([1.0, 2.0], {"steps": 1}, "no rows"),
    ],
)
def test_bad_input_is_refused_before_the_first_update(data, options, message, tmp_path):
    trainer = counter_trainer()
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(data, **options)
    assert updates(trainer) == 0
    assert not (tmp_path / "runs").exists()
