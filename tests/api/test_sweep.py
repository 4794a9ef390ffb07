"""A sweep equals the plain loop over its configs."""

import contextlib
import gc
import json
import os
import signal
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.cli import main
from nbtrain.tracking.format.orders import Order
from tests import jobs
from tests.support import output_of, script

DATA, HELD_OUT = nbtrain.Arrays(jobs.rows(40), 16, shuffle=True), [jobs.rows(16, seed=1)]
GRID = {"lr": [0.3, 0.001], "seed": [0, 1]}
LOWEST = ("eval/loss", "min")


def make(lr, seed, **options):
    model, optimizer = jobs.Net(noisy=True, seed=seed), optax.adam(lr)
    return nbtrain.Trainer(model, optimizer, jobs.classify, seed=seed, mesh=jobs.mesh(1), **options)


def make_line(lr, width=1):
    def squared(model, batch):
        return (model["w"].sum() - batch) ** 2

    return nbtrain.Trainer({"w": jnp.zeros(width)}, optax.sgd(lr), squared, mesh=jobs.mesh(1))


ONES = [np.ones(2, np.float32)] * 4


def assert_as_alone(runs):
    for run in runs:
        alone = make(**run.config, dir="alone")
        alone.fit(DATA, max_steps=run.step, eval_data=HELD_OUT, save_every=False)
        np.testing.assert_array_equal(run.history(), alone.run.history(), strict=True)
        nbtrain.load(model := jobs.Net(noisy=True), run)
        for name in "body", "head", "norm":
            jobs.assert_same_bits(getattr(model, name), getattr(alone.model, name))


@pytest.mark.slow
def test_members_compile_once_and_have_their_own_bits(compilations):
    order = []

    def note(trainer, event):
        order.append(trainer.run.name)

    options = {"epochs": 3, "eval_data": HELD_OUT, "callbacks": [note], "steps_per_chunk": 2}
    runs = nbtrain.sweep(make, GRID, DATA, name="grid", **options)
    compiled = list(compilations)
    assert [run.name for run in runs] == [
        f"grid-lr={lr},seed={seed}" for lr in GRID["lr"] for seed in (0, 1)
    ]
    assert order == sorted(order, key=[run.name for run in runs].index)
    assert {(run.status, run.step) for run in runs} == {("finished", 9)}
    assert [run.path for run in nbtrain.runs("runs/grid")] == [run.path for run in runs]
    assert_as_alone(runs)
    assert compiled.count("jit(_chunk)") == compilations.count("jit(_chunk)") > 0


def test_each_shape_compiles_once(compilations):
    nbtrain.sweep(make_line, {"width": [1, 2], "lr": [0.1, 0.2, 0.05]}, ONES, steps=2)
    assert compilations.count("jit(_chunk)") == 2


def test_pruning_halves_the_field_and_changes_no_bit():
    runs = nbtrain.sweep(make, GRID, DATA, epochs=8, eval_data=HELD_OUT, prune=LOWEST)
    assert sorted((run.step, run.status) for run in runs) == [
        *[(6, "stopped")] * 2,
        (12, "stopped"),
        (24, "finished"),
    ]
    losses = runs.history("eval/loss").set_index(["step", "run"])["eval/loss"]
    assert set(losses[6].nsmallest(2).index) == set(losses[12].index)
    assert losses[12].idxmin() == losses[24].index.item()
    assert_as_alone(runs)


@pytest.mark.slow
def test_a_killed_sweep_goes_on_to_the_same_bits():
    code = """
        import os, nbtrain
        from tests.api.test_sweep import *
        def kill(trainer, event):
            if trainer.step == 10:
                os.kill(os.getpid(), 9)
        nbtrain.sweep(make, GRID, DATA, epochs=8, eval_data=HELD_OUT, prune=LOWEST,
                      steps_per_chunk=1, callbacks=[kill])
    """
    output_of(script(code), -signal.SIGKILL)
    assert sorted(run.status for run in nbtrain.runs())[0] == "crashed"
    options = {"epochs": 8, "eval_data": HELD_OUT, "prune": LOWEST, "resume": True}
    runs = nbtrain.sweep(make, GRID, DATA, **options)
    assert sorted(run.step for run in runs) == [6, 6, 12, 24] and len(nbtrain.runs()) == 4
    assert_as_alone(runs)
    assert nbtrain.sweep(make, GRID, DATA, **options).table().equals(runs.table())


def test_one_that_diverges_or_fails_does_not_end_the_others():
    def maker(lr):
        def fail(trainer):
            assert lr != 0.2 or mended, "no luck"

        return make_line(lr), {"callbacks": [nbtrain.Every(4, fail)]}

    mended = False
    with pytest.warns(UserWarning) as caught:
        runs = nbtrain.sweep(maker, {"lr": [0.1, 1e30, 0.2, 0.3]}, ONES, steps=8)
    assert [run.status for run in runs] == ["finished", "diverged", "failed", "finished"]
    diverged, failed = (str(one.message) for one in caught)
    assert "1 of 4 members have diverged: sweep-lr=1e+30" in diverged and "no luck" in failed
    mended = True
    with pytest.warns(UserWarning, match="diverged"):
        runs = nbtrain.sweep(maker, {"lr": [0.1, 1e30, 0.2, 0.3, 0.4]}, ONES, steps=8, resume=True)
    assert [run.step for run in runs if run.status == "finished"] == [8] * 4


@pytest.mark.parametrize("how", ["interrupt", "order"])
def test_a_stop_ends_all_and_a_resume_goes_on(how, capsys):
    def stop(trainer):
        if trainer.step == 3 and not done.is_set():
            done.set()
            if how == "interrupt":
                os.kill(os.getpid(), signal.SIGINT)
            else:
                assert main(["control", "lines", "stop"]) == 0

    done, grid = threading.Event(), {"lr": [0.1, 0.2]}
    options = {"name": "lines", "steps": 30, "callbacks": [nbtrain.Every(1, stop)], "resume": True}
    try:
        nbtrain.sweep(make_line, grid, ONES, **options)
    except KeyboardInterrupt:
        assert how == "interrupt"
    assert "name='lines', resume=True" in capsys.readouterr().out
    assert [(run.status, run.step < 30) for run in nbtrain.runs()] == [("stopped", True)]
    assert nbtrain.sweep(make_line, grid, ONES, **options).table().step.tolist() == [30, 30]


def test_a_member_that_was_stopped_stays_so():
    def stop(trainer):
        if trainer.run.config["lr"] == 0.2:
            trainer.run._source.send(Order.new("stop"))

    options = {"steps": 9, "resume": True, "callbacks": [nbtrain.Every(4, stop)]}
    for _ in range(2):
        table = nbtrain.sweep(make_line, {"lr": [0.1, 0.2]}, ONES, **options).table()
        assert table[["status", "step"]].values.tolist() == [["finished", 9], ["stopped", 4]]
    assert json.loads(open("runs/sweep/sweep.json").read())["dropped"] == ["sweep-lr=0.2"]  # noqa: SIM115


def test_a_sweep_at_a_url_resumes(tmp_path):
    options = {"dir": f"memory://{tmp_path.name}", "resume": True}
    for steps in 2, 4:
        runs = nbtrain.sweep(make_line, {"lr": [0.1, 0.2]}, ONES, max_steps=steps, **options)
        assert runs.history("loss").step.tolist() == [*range(1, steps + 1)] * 2


@pytest.mark.parametrize(
    ("maker", "configs", "options", "message"),
    [
        (make_line, {"lr": 0.1}, {}, "lr needs a list"),
        (make_line, {"rate": [0.1]}, {}, "cannot be called with the config's keys"),
        (make_line, {"lr": [0.1, 0.1]}, {}, "2 members would have the config"),
        (make_line, {"lr": range(10**12)}, {}, "10,000 members at most"),
        (make_line, {"lr": [1]}, {"epoch": 1}, "There are: 'epochs'"),
        (make_line, {"lr": [1]}, {"epochs": 1}, "exactly one budget"),
        (make_line, {"lr": [1]}, {"eval_data": iter(ONES)}, "Have make build one for each"),
        (make_line, {"lr": [1]}, {"prune": "loss"}, '"min" or "max"'),
        (lambda lr: make_line(1 / lr), {"lr": [0, 1]}, {}, "division by zero"),
        (lambda lr: None, {"lr": [1]}, {}, "make must return a Trainer"),
    ],
)
def test_mistakes_are_found_before_any_training(maker, configs, options, message):
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=message):
        nbtrain.sweep(maker, configs, ONES, steps=1, **options)
    assert not nbtrain.runs()


TARGET = 0.0


@pytest.mark.parametrize("prune", [None, ("loss", "min")])
@pytest.mark.parametrize("holder", ["global", "closure", "object", "dict", "class", "array"])
def test_what_make_sets_outside_is_each_members_own(holder, prune, monkeypatch):
    monkeypatch.setitem(globals(), "TARGET", 0.0)
    array = np.zeros(1, np.float32)
    cell, settings, table = 0.0, types.SimpleNamespace(x=0.0), {"inner": {"x": 0.0}}

    class Settings:
        x = 0.0

    def loss_fn(model, batch):
        return 0 * model["w"] + batch * (
            TARGET + cell + settings.x + table["inner"]["x"] + Settings.x + array
        )

    def configure(x):
        global TARGET
        nonlocal cell
        if holder == "global":
            TARGET = x
        elif holder == "closure":
            cell = x
        elif holder == "array":
            array[:] = x
        elif holder == "dict":
            table["inner"].update(x=x)
        else:
            (settings if holder == "object" else Settings).x = x

    def make(x, seed):
        configure(x)
        return nbtrain.Trainer({"w": jnp.zeros(())}, optax.sgd(1.0), loss_fn, mesh=jobs.mesh(1))

    runs = nbtrain.sweep(make, {"x": [0.0, 2.0], "seed": [0, 1]}, ONES, epochs=2, prune=prune)
    assert [set(run.history()["loss"]) for run in runs] == [{0}, {0}, {2}, {2}]


def test_a_resume_knows_members_by_their_settings():
    def make(lr, act, width=1):
        return make_line(lr, width)

    def sweep(grid):
        return nbtrain.sweep(make, grid, ONES, epochs=1, resume=True)

    first = sweep({"lr": [1], "act": [jax.nn.relu, None, "None"]})
    again = sweep({"act": [jax.nn.relu, jax.nn.relu6], "lr": [1.0]})
    assert [run.config["act"] for run in again] == ["relu", "relu6"]
    assert again[0].path == first[0].path and len(nbtrain.runs()) == 4
    assert len(nbtrain.runs(config={"act": jax.nn.relu})) == 1


class Kill(BaseException):
    """Ends a sweep in `make`, between two members, where nothing is saved for it."""


SCALE = np.ones(1, np.float32)


def make_scaled(scale, seed, **options):
    def loss_fn(model, batch, key):
        return (SCALE * model["w"] - batch + jax.random.normal(key, batch.shape) / 9) ** 2

    SCALE[:] = scale
    weights, optimizer = {"w": jnp.zeros(())}, optax.adam(0.1)
    return nbtrain.Trainer(weights, optimizer, loss_fn, seed=seed, mesh=jobs.mesh(1), **options)


@pytest.mark.parametrize("seed", range(4))
def test_any_sweep_equals_the_plain_loop_across_pruning_and_kills(seed):
    def dying(**config):
        if next(calls) in kills:
            raise Kill
        return make_scaled(**config)

    rng, calls = np.random.default_rng(seed), iter(range(100))
    kills, steps = set(rng.choice(7, 3).tolist()), int(rng.integers(8, 30))
    grid = {"scale": rng.uniform(0.2, 3, 2).round(2).tolist(), "seed": [0, 1]}
    options = {"save_every": [None, False][seed // 2], "prune": [None, LOWEST][seed % 2]}
    for _ in range(4):
        with contextlib.suppress(Kill):
            runs = nbtrain.sweep(
                dying, grid, ONES, steps=steps, eval_data=ONES, resume=True, **options
            )
    quarter, half = -(-steps // 4), -(-steps // 2)
    wanted = [quarter, quarter, half, steps] if options["prune"] else [steps] * 4
    assert sorted(run.step for run in runs) == wanted and len(nbtrain.runs()) == 4
    for run in runs:
        alone = make_scaled(**run.config, dir="alone")
        alone.fit(ONES, steps=run.step, eval_data=ONES, save_every=False)
        np.testing.assert_array_equal(run.history("loss"), alone.run.history("loss"), strict=True)
        assert run.summary["eval/loss"] == alone.run.summary["eval/loss"]
        assert bool(list(run.path.glob("state/*"))) == (options["save_every"] is None)


def test_one_member_lives_at_a_time():
    def maker(lr):
        assert all(earlier() is None for earlier in models)
        models.append(weakref.ref((trainer := make(lr, 0)).model))
        return trainer

    models = []
    gc.disable()
    try:
        assert len(nbtrain.sweep(maker, {"lr": [0.1, 0.2, 0.3]}, DATA, steps=2)) == len(models) == 3
    finally:
        gc.enable()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_members_may_share_only_what_they_do_not_train(is_frozen):
    def maker(lr):
        model = nnx.Sequential(backbone, nnx.Linear(2, 1, rngs=nnx.Rngs(1)))
        trainable = nnx.PathContains(1) if is_frozen else nnx.Param
        return nbtrain.Trainer(
            model, optax.sgd(lr), lambda m, x: m(x)[:, 0] ** 2, trainable=trainable
        )

    backbone, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), [np.ones((8, 2), np.float32)]
    refused = pytest.raises(ValueError, match=r"share model\.layers\.0\.\w+, .*nnx\.clone")
    with contextlib.nullcontext() if is_frozen else refused:
        nbtrain.sweep(maker, {"lr": [0.1, 0.2]}, data, steps=2)
    assert len(nbtrain.runs()) == 1 + is_frozen
    assert len({run.history()["loss"][1] for run in nbtrain.runs()}) == 1


def test_a_resume_checks_the_config_and_a_members_dir_is_refused():
    def sweep(**options):
        maker = lambda seed: make_scaled(1, seed, **options)  # noqa: E731
        return nbtrain.sweep(maker, {"seed": [0, 1]}, ONES, steps=2, resume=True)

    with pytest.raises(ValueError, match="Pass that dir to sweep"):
        sweep(dir="elsewhere")
    sweep(config={"width": 1}, dir="runs")
    with pytest.raises(ValueError, match=r"width: was 1, is 2\nGive the sweep another name"):
        sweep(config={"width": 2})


def test_members_are_known_by_their_runs_ids(capsys):
    def maker(lr):
        if lr == 0.4 and nbtrain.runs().table().step.tolist() == [4] * 3:  # they await a round
            best, second, _ = nbtrain.runs()
            best.rename("favourite")
            second.delete()
        return make_line(lr)

    options = {"steps": 16, "eval_data": ONES, "prune": LOWEST, "resume": True}
    grid = {"lr": [0.45, 0.42, 0.01, 0.4]}
    runs = nbtrain.sweep(maker, grid, ONES, **options)
    assert [run.step for run in runs] == [16, 4, 8] and runs[0].name == "favourite"
    assert "sweep-lr=0.42 was deleted" in capsys.readouterr().out
    runs[1].rename("too slow")
    assert [run.step for run in nbtrain.sweep(maker, grid, ONES, **options)] == [16, 4, 8]


@pytest.mark.parametrize("change", ["trainable", "optimizer", "loss_fn"])
@pytest.mark.first_case
def test_what_a_callback_has_updated_carries_over_to_the_next_round(change, capsys):
    def maker(lr):
        return make(lr, 0, trainable=nnx.PathContains("head"))

    def update(trainer):
        if trainer.step == 2:
            trainer.update(**{change: new[change]})

    new = {"trainable": nnx.Param, "optimizer": optax.sgd(0.1, 0.9)}
    new["loss_fn"] = lambda model, batch: 2 * jobs.classify(model, batch)[0]
    options = {"steps": 8, "callbacks": [nbtrain.Every(2, update)], "save_every": False}
    runs = nbtrain.sweep(maker, {"lr": [0.01, 0.02]}, DATA, prune=("loss", "min"), **options)
    winner = next(run for run in runs if run.step == 8)
    assert "not stored" not in capsys.readouterr().out
    assert winner.history("loss").equals(
        maker(**winner.config).fit(DATA, **options).history("loss")
    )


def test_a_sweep_at_a_url_prunes_and_returns_current_runs(tmp_path):
    options = {"dir": f"memory://{tmp_path.name}", "eval_data": ONES, "prune": LOWEST}
    runs = nbtrain.sweep(make_line, {"lr": [0.01, 0.02, 0.03, 0.04]}, ONES, steps=16, **options)
    assert [run.step for run in runs] == [4, 4, 8, 16] and runs[3].status == "finished"
    assert runs.table().equals(nbtrain.runs(options["dir"]).table())


def test_a_make_that_fails_again_does_not_block_a_resume():
    for rates in [1, 0], [1, 0, 2]:
        with pytest.warns(UserWarning, match="failed: sweep-lr=0. .*ZeroDivision"):
            runs = nbtrain.sweep(
                lambda lr: make_line(0.1 / lr), {"lr": rates}, ONES, steps=2, resume=True
            )
    assert [run.status for run in runs] == ["finished", "failed", "finished"]


def test_a_sweep_is_found_under_a_name_that_the_search_skips():
    data = jobs.line_data()
    nbtrain.sweep(
        lambda seed: jobs.line_trainer(), {"seed": [0]}, data, name="node_modules", steps=1
    )
    assert [run.step for run in nbtrain.runs()] == [1]
