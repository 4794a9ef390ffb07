"""A replay is called exact only if it is, and it touches nothing of the user's."""

import gc
import itertools
import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.cli import main
from nbtrain.engine.data import held
from tests import jobs
from tests.jobs import X, line_data, line_trainer, squared_error
from tests.replay import planted
from tests.support import files, need_module, output_of, script

DATA = line_data()


def with_an_average(settings, **options):
    def step(state, batch):
        loss, grad = jax.value_and_grad(lambda w: squared_error({"w": w}, batch).mean())(state["w"])
        w, decay = state["w"] - 0.05 * grad, settings["decay"]
        metrics = {"loss": loss} | ({"size": w.sum()} if settings.get("more") else {})
        return {"w": w, "ema": decay * state["ema"] + (1 - decay) * w}, metrics

    state = {"w": jnp.zeros(4), "ema": jnp.zeros(4)}
    return nbtrain.Trainer.from_step(state, step, mesh=jobs.mesh(1), **options)


def test_a_state_that_no_metric_shows_is_checked():
    trainer = with_an_average(settings := {"decay": 0.9})
    trainer.fit(DATA, steps=40)
    right = trainer.fork(20).model["ema"].tolist()
    settings["more"] = True
    assert trainer.explain(21).exact and trainer.fork(20).model["ema"].tolist() == right
    settings["decay"] = 0.999
    assert not (why := trainer.explain(21)).exact and "its state after step 40" in str(why)
    with pytest.warns(UserWarning, match="not exact"):
        trainer.fork(20)


def test_other_code_is_not_exact_where_no_later_state_can_tell():
    trainer = with_an_average(settings := {"decay": 0.9})
    trainer.fit(iter(DATA), steps=8)
    settings["decay"] = 0.5
    with pytest.warns(UserWarning, match="no later state within reach"):
        trainer.fork(4, data=iter(DATA))


@pytest.mark.slow
def test_a_new_process_knows_the_program_of_a_run_that_has_diverged():
    code = """
        import sys, warnings, numpy as np
        from tests import jobs
        rows = jobs.rows(64)
        rows["x"][60] = np.nan
        data = jobs.nbtrain.Arrays(rows, 8)
        job = jobs.net_trainer(2, noisy=True, name="a", resume=True)
        print(job.explain(5, data).exact if job.run.step else job.fit(data, steps=9).status)
    """
    jobs.mesh(2)
    assert output_of(script(code, env={"PYTHONHASHSEED": "1"})).endswith("diverged\n")
    assert output_of(script(code, env={"PYTHONHASHSEED": "2"})).endswith("True\n")


def test_a_replay_on_changed_arrays_is_not_exact():
    x, ids = X.copy(), np.arange(64)
    trainer = line_trainer()
    trainer.fit(line_data(x, id=ids), steps=8)
    assert trainer.explain(3).exact
    ids[20] = 0  # which no metric shows
    assert not (why := trainer.explain(3)).exact and "values in the Arrays have changed" in str(why)
    ids[20] = 20
    assert trainer.explain(3).exact


@pytest.mark.parametrize("source", ["checkpoint", "kept state", "nowhere"])
def test_a_fork_from_before_unfreezing_has_the_backbone_of_that_time(source):
    def loss_fn(params, batch):
        return squared_error({"w": params["body"][:, 0] * params["head"]}, batch)

    model = {"body": jnp.full((4, 600_000), 0.5), "head": jnp.ones(4)}
    trainer = line_trainer(None, loss_fn, model, trainable=lambda name: name == "head")
    trainer.fit(DATA, steps=8, save_every=None if source == "checkpoint" else False)
    if source != "kept state":
        trainer.model = trainer.model | {"body": model["body"] + 1}
    trainer.update(trainable=lambda name: True)
    trainer.fit(DATA, steps=8, save_every=False)
    if source == "nowhere":
        with pytest.raises(ValueError, match="cannot be reached"):
            trainer.fork(0)
    else:
        assert (trainer.fork(0).model["body"] == 0.5).all()


class Counting:
    def __init__(self):
        self.chunks = []

    def __call__(self, trainer, event):
        self.chunks += [event.step] * isinstance(event, nbtrain.events.Chunk)


def test_a_fork_has_its_own_callbacks():
    calls, counting, stopping = 0, Counting(), nbtrain.EarlyStopping("eval/loss", patience=9)

    def count(trainer):
        nonlocal calls
        calls += 1
        return {"calls": calls}

    trainer, callbacks = line_trainer(), [counting, stopping, nbtrain.Every(8, count)]
    trainer.fit(DATA, epochs=2, eval_data=DATA, callbacks=callbacks)
    before = list(counting.chunks), dict(vars(stopping)), calls
    assert "calls" in trainer.fork(8, lr_scale=5).fit().summary
    assert (counting.chunks, vars(stopping), calls) == before
    assert "calls" not in trainer.fork(8).fit(callbacks=()).summary


def test_a_callback_that_cannot_be_copied_is_asked_for():
    (counting := Counting()).generator = (x for x in ())
    (trainer := line_trainer()).fit(DATA, steps=4, callbacks=[counting])
    fork = trainer.fork(2)
    with pytest.raises(ValueError, match=r"cannot be copied.*callbacks=\(\)"):
        fork.fit()
    assert fork.fit(callbacks=()).step == 4


def test_a_fork_has_its_own_loader():
    torch = need_module("torch")
    generator, rows = torch.Generator().manual_seed(0), [{"x": x, "y": x.sum()} for x in X]
    trainer = line_trainer()
    run = trainer.fit(
        torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=generator), steps=20
    )
    before = generator.get_state().tolist()
    assert trainer.fork(3).fit().history().equals(run.history())
    trainer.fork(3).fit(callbacks=[nbtrain.Every(5, nbtrain.Trainer.stop)])
    assert generator.get_state().tolist() == before


def counting_loader():
    passes = itertools.count()

    def loader():
        order = np.random.default_rng(next(passes)).permutation(64).reshape(8, 8)
        return ({"x": X[i], "y": X[i].sum(1), "file": [f"{k}.png" for k in i]} for i in order)

    return loader, passes


@pytest.mark.parametrize("steps_per_chunk", ["auto", 1])
def test_a_replay_takes_the_batches_that_are_held(steps_per_chunk):
    (loader, passes), trainer = counting_loader(), line_trainer()
    run = trainer.fit(loader, epochs=3, steps_per_chunk=steps_per_chunk)
    why, fork = trainer.explain(10), trainer.fork(12)
    expected = np.random.default_rng(1).permutation(64)[8:16]
    assert why.exact and why.batch["file"].tolist() == [f"{k}.png" for k in expected]
    with pytest.raises(ValueError, match="does not share it"):
        fork.fit()
    assert next(passes) == 3
    loader, passes = counting_loader()
    next(passes)
    assert fork.fit(loader).history().equals(run.history())


def test_a_replay_asks_for_the_batches_that_are_no_longer_held(monkeypatch):
    monkeypatch.setattr(held, "MAX_BYTES", 1000)
    (loader, passes), trainer = counting_loader(), line_trainer()
    trainer.fit(loader, epochs=3)
    with pytest.raises(ValueError, match="no longer held.*data="):
        trainer.explain(3)
    assert next(passes) == 3 and trainer.explain(3, counting_loader()[0]).exact


def test_only_explain_puts_rows_and_source_into_the_run():
    def loss_fn(params, batch):
        return squared_error(params, batch) * jnp.log(batch["s"])  # private

    texts = [f"patient-{i}" for i in range(64)]
    data = line_data(
        s=np.where(np.arange(64) == 60, -1.0, 2), text=texts, image=np.ones((64, 8, 8))
    )
    trainer = line_trainer(loss_fn=loss_fn)
    with pytest.warns(UserWarning, match="row 60"):
        run = trainer.fit(data, steps=20)

    def leaks():
        stored = b"".join(files(run.path).values()) + run.report("run.html").read_bytes()
        note = run._source.reader().notes("explanation")[8]
        return [x in note or x.encode() in stored for x in ("patient-", "# private")], json.loads(
            note
        )["pictures"]

    assert leaks() == ([False, False], [])
    trainer.explain()
    assert leaks()[0] == [True, True] and leaks()[1]


@pytest.mark.parametrize("stops", [[184], [30, 184]])
def test_skipping_most_steps_is_a_divergence(stops):
    batches = [{"x": X[:2] * (1 if i % 3 == 0 else np.nan), "y": X[:2, 0]} for i in range(184)]
    with pytest.warns(UserWarning, match="diverged at step 77: 51 of the last 76 steps") as said:
        for stop in stops:
            run = line_trainer(name="a", resume=True).fit(
                batches, max_steps=stop, skip="non-finite"
            )
    assert run.status == "diverged" and "skip=" not in str(said[0].message)
    half = [batches[i % 2] for i in range(184)]
    assert line_trainer().fit(half, epochs=1, skip="non-finite").status == "finished"


def test_steps_that_outlast_a_divergence_are_in_the_history():
    def loss_fn(params, batch):
        return squared_error(params, batch) + batch["shift"]

    data, trainer = (
        line_data(shift=np.where(np.arange(64) == 20, np.inf, 0)),
        line_trainer(loss_fn=loss_fn),
    )
    with pytest.warns(UserWarning, match="diverged at step 3.*still finite"):
        run = trainer.fit(data, steps=40, steps_per_chunk=4)
    assert trainer.step == run.step > 3 and not jobs.checkpoints(trainer)
    trainer.fit(data, max_steps=40, stop_on_nan=False)
    assert run.history().equals(
        line_trainer(loss_fn=loss_fn).fit(data, steps=40, stop_on_nan=False).history()
    )


def test_the_advised_fork_has_no_update_from_the_bad_row(names):
    def loss_fn(params, batch):
        """Row 20 pushes `b` up at its first visit, and overflows at its second."""
        return (
            squared_error(params, batch)
            + jnp.exp(params["b"] * batch["odd"])
            - 9 * params["b"] * batch["odd"]
        )

    data = line_data(odd=np.where(np.arange(64) == 20, 100.0, 0))
    names |= {
        "data": data,
        "trainer": line_trainer(None, loss_fn, {"w": jnp.zeros(4), "b": jnp.zeros(())}),
    }
    with pytest.warns(UserWarning, match="diverged at step 11") as said:
        names["trainer"].fit(data, epochs=3)
    planted.follow(said[0].message, names)
    assert names["run"].parent[1] == 2 and names["fixed"].model["b"] == 0


def test_the_update_norm_is_how_far_narrow_weights_have_moved():
    def loss_fn(params, batch):
        return ((batch["x"].astype(jnp.bfloat16) @ params["w"]).sum(1) - batch["y"]) ** 2

    # In a large array, XLA takes the difference before it rounds the new weights.
    model = {"w": jax.random.normal(jax.random.key(0), (4, 16384), jnp.bfloat16)}
    trainer = line_trainer(optax.adam(1e-5), loss_fn, model, watch="layers", master_weights=False)
    run = trainer.fit(DATA, steps=1)
    moved = np.linalg.norm(np.float32(trainer.model["w"]) - np.float32(model["w"]))
    assert trainer.explain(1).layers["update_norm"]["w"] == pytest.approx(moved, rel=1e-4)
    assert run.tensor("layers/norms")[1, 0] == pytest.approx(moved, rel=1e-4)


def test_a_fork_shows_no_score_of_its_parents(capsys):
    trainer = line_trainer(name="a")
    trainer.fit(DATA, epochs=2, eval_data=DATA)
    fork = trainer.fork(16, lr_scale=0)
    fork.evaluate(DATA, record="test")
    fork.fit(DATA, steps=4)
    path = fork.run.path / "run.json"
    manifest = json.loads(path.read_text())
    for _ in range(2):
        runs = nbtrain.runs()
        assert runs.table()["eval/loss"].isna().tolist() == [False, True]
        assert runs.table(best=("eval/loss", "min"))["eval/loss"].isna().tolist() == [False, True]
        main(["ls", "--json"])
        assert "eval/loss" not in json.loads(capsys.readouterr().out)[1]["summary"]
        assert ("test/loss" in runs[1].summary) == ("own" in manifest["parent"])
        manifest["parent"].pop("own", None)  # as an earlier release has stored it
        path.write_text(json.dumps(manifest | {"summary": trainer.run.summary}))
    assert len(runs[1].history("eval/loss")) == 2


def test_a_list_that_was_changed_where_only_the_gradient_shows_it():
    batches, trainer = [{k: np.array(x) for k, x in b.items()} for b in DATA], line_trainer()
    trainer.fit(batches, steps=4, save_every=False)
    assert trainer.explain(1).exact
    batches[0]["x"] *= 1000  # the weights start at zero, so the first loss stays
    assert not trainer.explain(1).exact


def test_old_functions_are_let_go_with_the_arrays_that_they_hold():
    trainer, teachers = line_trainer(), []
    for number in range(6):
        teachers.append(weakref.ref(teacher := np.full(2**22, number, np.float32)))
        trainer.update(loss_fn=lambda p, b, t=teacher: squared_error(p, b) + jnp.asarray(t)[0])
        trainer.fit(DATA, steps=2, save_every=False)
    gc.collect()
    assert [one() is not None for one in teachers] == [False] * 4 + [True] * 2
    assert trainer.explain(10).exact and not trainer.explain(2).exact
