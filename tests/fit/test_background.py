"""A fit on its own thread, and all that may happen beside it."""

import random
import re
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import nbtrain
from nbtrain.checkpoints.manager import CheckpointManager
from nbtrain.cli import main
from nbtrain.session.runners import signals
from nbtrain.tracking.format import orders
from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.write.folder_writer import FolderWriter
from tests import jobs
from tests.jobs import counter_trainer, numbered
from tests.kernel import kernel
from tests.replay.planted import arrays
from tests.support import eventually, need_module, output_of, read_until, script

ENDLESS = {"steps": 10**9, "background": True}
LOWEST = ("eval/loss", "min")
DATA = nbtrain.Arrays(np.arange(2000.0), 2)


@pytest.fixture
def running():
    trainer = counter_trainer(name="job")
    trainer.fit(DATA, steps_per_chunk=5, eval_data=numbered(1), eval_every=10**9, **ENDLESS)
    yield trainer
    trainer.stop()
    trainer.wait(90)


@pytest.mark.slow
def test_random_orders_and_reads_from_several_threads_change_no_bit(tmp_path):
    data, probe = nbtrain.Arrays(jobs.rows(160), 16, shuffle=True), [jobs.rows(8, seed=1)]
    trainer, seen = jobs.net_trainer(8, noisy=True), []
    sharded = jax.device_put(np.ones((8, 4)), jax.NamedSharding(jobs.mesh(8), jax.P("data")))

    def bias(model):
        return np.asarray(model.head.bias[...]).tobytes()

    def exported(choice):
        with safetensors.safe_open(trainer.export(tmp_path / f"{choice.random()}"), "np") as file:
            seen.append(
                (int(file.metadata()["nbtrain_step"]), file.get_tensor("head.bias").tobytes())
            )

    def evaluated(choice):
        found = trainer.evaluate(probe)
        seen.append((found.step, found.metrics["loss"]))

    def forked(choice):
        fork = trainer.fork()
        seen.append((fork.step, bias(fork.model)))

    def paused(choice):
        trainer.pause()
        time.sleep(0.02)
        trainer.unpause()

    deeds = [
        exported,
        evaluated,
        forked,
        paused,
        lambda choice: seen.append((None, bias(trainer.eval_model))),
        lambda choice: seen.append(
            (None, trainer.predict(probe, lambda m, b: m(b["x"])).tobytes())
        ),
        lambda choice: trainer.update(lr_scale=choice.uniform(0.1, 1)),
        lambda choice: trainer.save(),
        lambda choice: main(["control", "run", "lr-scale", str(choice.uniform(0.1, 1))]),
        lambda choice: main(["control", "run", choice.choice(["save", "evaluate"])]),
        lambda choice: np.testing.assert_equal(float(jax.jit(jnp.sum)(sharded)), 32),
    ]

    def act(seed):
        for deed in (choice := random.Random(seed)).sample(deeds, len(deeds)):
            deed(choice)

    slowly = nbtrain.Every(3, lambda trainer: time.sleep(0.05))
    run = trainer.fit(data, eval_data=probe, eval_every=10**9, callbacks=[slowly], **ENDLESS)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(act, range(3)))
    finally:
        trainer.stop()
    assert trainer.wait(90).status == "stopped" and len(run.changes()) >= 2

    truth, rates = {}, dict(run.changes()[["step", "value"]].values)
    forward = jax.jit(lambda model: model(probe[0]["x"]))

    def repeat(plain, event):
        if isinstance(event, nbtrain.events.Chunk | nbtrain.events.Start):
            if event.step in rates:
                plain.update(lr_scale=rates[event.step])
            truth[event.step] = {bias(plain.model)}
            kept[event.step] = plain.eval_model

    kept, plain = {}, jobs.net_trainer(8, noisy=True)
    plain.fit(data, steps=trainer.step, steps_per_chunk=1, callbacks=[repeat])
    np.testing.assert_equal(arrays(trainer), arrays(plain))
    outputs = np.stack([forward(model) for model in kept.values()])
    for step, value in seen:
        if isinstance(value, float):
            np.testing.assert_allclose(value, jobs.classify(kept[step], probe[0])[0].mean(), 1e-5)
        elif len(value) == outputs[0].nbytes:
            distance = np.abs(outputs - np.frombuffer(value, np.float32).reshape(8, 4)).max((1, 2))
            assert distance.min() < 1e-5
        else:
            assert value in (truth[step] if step is not None else set().union(*truth.values()))
    assert len(seen) == 15


def test_the_users_own_collectives_go_on_beside_a_fit_at_full_speed():
    mesh, trainer = jobs.mesh(8), jobs.net_trainer(8)
    x = jax.device_put(np.ones((8, 4)), jax.NamedSharding(mesh, jax.P("data")))
    trainer.fit(nbtrain.Arrays(jobs.rows(160), 16), **ENDLESS)
    eventually(lambda: trainer.step > 20)
    totals = [float(jax.jit(jnp.sum)(x)) for _ in range(30)]
    steps = [trainer.evaluate([jobs.rows(16)]).step for _ in range(3)]
    trainer.stop()
    assert totals == [32] * 30 and steps == sorted(steps) and trainer.wait(90).status == "stopped"


def test_a_paused_fit_rests_and_takes_what_is_assigned(running):
    running.pause()
    step = running.step
    running.model.w[...] += 0.5
    assert float(running.eval_model.w[...]) == step + 0.5 and running.run.status == "running"
    with pytest.raises(TimeoutError, match="still running"):
        running.wait(0.3)
    assert running.step == step
    running.model.w[...] += 0.25
    running.unpause()
    eventually(lambda: running.step > step)
    running.pause()
    assert jobs.updates(running) == running.step + 0.75


def test_in_a_callback_pause_comes_afterwards_and_wait_is_an_error():
    def callback(trainer):
        trainer.pause()
        with pytest.raises(RuntimeError, match="cannot wait for itself"):
            trainer.wait()

    run = (trainer := counter_trainer()).fit(
        DATA, steps=9, callbacks=[nbtrain.Every(6, callback)], background=True
    )
    eventually(lambda: run._source.manifest().progress.phase == "paused")
    assert trainer.step == 6
    trainer.unpause()
    assert trainer.wait().step == 9 and trainer.wait() is run


def test_a_loaders_own_thread_may_read_the_model():
    def data():
        with ThreadPoolExecutor(1) as pool:
            for _ in range(3):
                yield np.full(2, pool.submit(lambda: trainer.eval_model.w[...]).result(60))

    (trainer := counter_trainer()).fit(data, steps=3, steps_per_chunk=1)
    assert jobs.losses(trainer)[0] == 0 and jobs.losses(trainer) == sorted(jobs.losses(trainer))


def test_a_pytree_that_is_taken_beside_a_fit_lasts():
    trainer = nbtrain.Trainer({"w": jnp.zeros(())}, optax.sgd(1.0), lambda m, x: x - m["w"])
    trainer.fit(DATA, steps_per_chunk=2, **ENDLESS)
    models = [(time.sleep(0.02), trainer.model)[1] for _ in range(10)]
    trainer.stop()
    trainer.wait()
    weights = [round(float(model["w"])) for model in models]
    assert weights == sorted(weights) and weights[-1] <= trainer.step


def test_a_failure_is_on_the_dashboard_and_wait_raises_it(capsys):
    trainer = counter_trainer()
    with pytest.raises(ValueError, match="exactly one budget"):
        trainer.fit(DATA, background=True)
    with pytest.raises(ValueError, match="takes no background"):
        trainer.events(DATA, **ENDLESS)
    run = trainer.fit(DATA, callbacks=[nbtrain.Every(4, lambda trainer: 1 / 0)], **ENDLESS)
    with pytest.raises(ZeroDivisionError):
        trainer.wait()
    assert (run.status, run.step) == ("failed", 4)
    assert "wait() raises ZeroDivisionError" in capsys.readouterr().err
    assert "ZeroDivisionError: division by zero" in run.report("report.html").read_text()
    assert trainer.fit(max_steps=6, data=DATA)._source.manifest().progress.error == ""


def test_the_thread_has_the_callers_mesh_and_settings():
    def look(trainer):
        mesh = jax.sharding.get_abstract_mesh()
        seen.append(
            (
                jax.config.jax_default_matmul_precision,
                jax.config.jax_numpy_rank_promotion,
                mesh.axis_names,
            )
        )

    seen, trainer, go = [], counter_trainer(), threading.Event()
    with jax.default_matmul_precision("highest"), jax.set_mesh(jobs.mesh(1)):
        trainer.fit(
            DATA, steps=1, background=True, callbacks=[lambda *_: go.wait(), nbtrain.Every(1, look)]
        )
    jax.config.update("jax_numpy_rank_promotion", "warn")
    try:
        go.set()
        trainer.wait()
    finally:
        jax.config.update("jax_numpy_rank_promotion", "allow")
    assert seen == [("highest", "allow", ("data",))]


def test_running_the_cell_again_says_how_to_stop_the_earlier_fit(running, capsys):
    with pytest.raises(RuntimeError, match=r"still running in the background.*trainer.stop\(\)"):
        running.fit(DATA, steps=1)
    with pytest.raises(RuntimeError, match="still training this very model"):
        nbtrain.Trainer(running.model, optax.sgd(1.0), jobs.echo)
    with pytest.raises(RuntimeError, match="still training this run"):
        counter_trainer(name="job", resume=True)
    counter_trainer(name="job")
    line = re.search(r"still running in the background.*\n  (.*)", capsys.readouterr().out)[1]
    subprocess.run(line, shell=True, check=True, timeout=120)
    assert running.wait(90).status == "stopped"
    assert running.fit(DATA, steps=1).status == "finished"


def test_the_command_line_steers_and_says_what_came_of_it(running, capsys):
    def control(*words):
        code = main(["control", "job", *words])
        return code, "".join(capsys.readouterr()).strip()

    assert control("pause") == (0, f"Paused at step {(step := running.step):,}.")
    assert control("lr-scale", "0.5") == (0, f"Set lr_scale to 0.5 at step {step:,}.")
    assert control("evaluate")[0] == control("save")[0] == 0
    assert list(running.run.history("eval/loss").index) == jobs.checkpoints(running) == [step]
    assert control("lr-scale", "nan")[0] == control("lr-scale")[0] == control("save", "1")[0] == 1
    running.model.w[...] = np.nan
    assert "save was not applied: The weights are not finite" in control("save")[1]
    running.model.w[...] = 0.0
    assert control("unpause")[0] == control("stop")[0] == 0
    assert running.run.changes().values.tolist() == [[step, "lr_scale", 0.5]]
    assert running.wait(90).status == "stopped"
    capsys.readouterr()  # the fit's last words
    assert control("pause") == (1, "nbtrain: 'job' is not running: its status is stopped.")


def test_an_order_of_another_fit_or_of_another_form_does_nothing(running):
    folder, fit = running.run.path, running.run._source.manifest().progress.fit
    orders.leave(folder, "0" * 8, orders.Order.new("pause"))
    for rest in "lr-scale_-1", "lr-scale_1e99", "lr-scale_", "exec_", "pause_1":
        (folder / f"order_{fit}_{'0' * 20}_{rest}").touch()
    orders.leave(folder, fit, order := orders.Order.new("save"))
    receipts = eventually(lambda: running.run._source.manifest().progress.receipts)
    assert [one["id"] for one in receipts] == [order.id] and not list(folder.glob("order_*"))


def test_what_a_fit_cannot_do_is_refused_at_once(capsys):
    trainer = nbtrain.Trainer.from_step(jnp.zeros(1), lambda w, x: (w, {"loss": x}), name="own")
    trainer.fit(DATA, **ENDLESS)
    with nbtrain.track("loop"):
        codes = [
            main(["control", *words.split()])
            for words in ("own evaluate", "own lr-scale 1", "loop stop")
        ]
    trainer.stop()
    trainer.wait()
    assert codes == [1, 1, 1]
    assert re.search("no eval_data.*\n.*from_step.*\n.*loop of your own", capsys.readouterr().err)


SCRIPT = """
    import sys, time
    import numpy as np, nbtrain
    from tests import jobs
    trainer = jobs.counter_trainer()
    trainer.fit(nbtrain.Arrays(np.arange(20.0), 2), steps=10**9, background=True)
    while not trainer.step:
        time.sleep(0.05)
    print("training")
    sys.stdin.readline() if sys.argv[1] == "end" else trainer.wait()
"""


@pytest.mark.parametrize("end", ["end", "sigterm"])
@pytest.mark.first_case
def test_the_end_of_the_process_stops_it_and_saves(end):
    with script(SCRIPT, end, stdin=-1) as child:
        read_until(child, "training")
        if end == "sigterm":
            child.send_signal(signal.SIGTERM)
        output = child.communicate("\n", timeout=120)[0]
    run = nbtrain.Run("runs/run")
    said = (0, "") if end == "end" else (-signal.SIGTERM, f"nbtrain: stopped at step {run.step:,}")
    assert (child.returncode, output.partition(", and saved. To go on")[0]) == said
    assert run.status == "stopped" and (run.path / f"state/{run.step}").is_dir()


@pytest.mark.slow
def test_in_a_kernel_it_outlives_interrupts_keeps_its_output_and_saves_at_shutdown(tmp_path):
    start = """
        import time, warnings, numpy as np, nbtrain
        from IPython.display import display
        from tests import jobs

        def chatter(trainer):
            print("from the fit", flush=True), warnings.warn(f"at {trainer.step}"), display("shown")
            time.sleep(0.1)

        trainer = jobs.counter_trainer()
        callbacks = [nbtrain.Every(5, chatter)]
        run = trainer.fit(jobs.numbered(9), steps=10**9, background=True, callbacks=callbacks)
    """
    with kernel(tmp_path) as notebook:

        def interrupted(code):
            def on_text(text):
                return "now" in text and threading.Timer(0.5, notebook.interrupt).start()

            return notebook.run(f"print('now', flush=True); {code}", fails=True, on_text=on_text)

        notebook.run(start)
        waiting = "step = trainer.step\nwhile trainer.step < step + 20: time.sleep(0.05)"
        assert (notebook.run(waiting), notebook.displayed) == ("", [])
        assert "KeyboardInterrupt" in interrupted("time.sleep(60)")
        assert "The fit is still running. To end it, run: trainer.stop()" in interrupted(
            "trainer.wait()"
        )
        notebook.run(waiting)
        notebook.shut_down()
    run = nbtrain.Run(tmp_path / "runs/run")
    assert run.status == "stopped" and (run.path / f"state/{run.step}").is_dir()


@pytest.mark.parametrize("call", ["save()", "evaluate(numbered(1))", "update(lr_scale=0.5)"])
def test_a_stop_right_after_a_call_on_a_paused_fit_is_not_lost(running, call):
    running.pause()
    eval(f"running.{call}")
    running.stop()
    assert running.wait(90).status == "stopped"


def test_each_order_to_evaluate_sees_the_model_as_it_is(capsys):
    trainer = counter_trainer(eval_fn=lambda model, x: x + model.w[...])
    run = trainer.fit(DATA, eval_data=numbered(1), eval_every=10**9, keep_best=LOWEST, **ENDLESS)
    eventually(lambda: trainer.step)
    trainer.pause()
    for weight in 7.0, 3.0:
        trainer.model.w[...] = weight
        assert main(["control", "run", "evaluate"]) == 0
        assert run.history("eval/loss")["eval/loss"].tolist() == [weight]
    trainer.stop()
    trainer.wait(90)
    trainer.restore("best")
    assert jobs.updates(trainer) == 3


@pytest.mark.parametrize("action", ["evaluate", "unpause"])
def test_an_edit_during_a_paused_fits_save_is_seen(monkeypatch, action):
    saving, sent, save = threading.Event(), threading.Event(), CheckpointManager.save

    def held_save(*arguments, **options):
        saving.set()
        assert sent.wait(90)
        return save(*arguments, **options)

    trainer = counter_trainer(eval_fn=lambda model, x: x + model.w[...])
    run = trainer.fit(DATA, eval_data=numbered(1), eval_every=10**9, keep_best=LOWEST, **ENDLESS)
    trainer.pause()
    monkeypatch.setattr(CheckpointManager, "save", held_save)
    assert main(["control", "run", "evaluate"]) == 0
    assert saving.wait(90)
    trainer.model.w[...] = np.float32(-1e9)
    run._source.send(Order.new(action))
    step = trainer.step
    sent.set()
    if action == "evaluate":
        eventually(lambda: run.summary["eval/loss"] < 0)
    else:
        eventually(lambda: trainer.step > step)
    trainer.stop()
    trainer.wait(90)
    assert trainer.model.w[...] < 0


def test_load_wants_a_pause(running):
    export = counter_trainer().export("zero.safetensors")
    with pytest.raises(RuntimeError, match=r"trainer.pause\(\) before"):
        nbtrain.load(running.model, export)
    running.pause()
    nbtrain.load(running.model, export)
    assert float(running.eval_model.w[...]) == 0


def test_a_stop_leaves_a_stalled_loader_behind_and_loses_no_batch(monkeypatch):
    def data():
        for batch in numbered(60):
            if batch[0] == 50 and not stalled.is_set():
                stalled.set()
                released.wait()
            yield batch

    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.2)
    trainer, stalled, released = counter_trainer(), threading.Event(), threading.Event()
    trainer.fit(data, epochs=1, steps_per_chunk=7, background=True)
    assert stalled.wait(90)
    trainer.stop()
    assert trainer.wait(90).status == "stopped"
    assert jobs.checkpoints(trainer) == [trainer.step] and trainer.step >= 42
    released.set()
    trainer.fit()
    assert jobs.losses(trainer) == list(range(60))


@pytest.mark.slow
def test_a_loaders_workers_outlive_an_interrupt():
    need_module("torch")
    code = """
        import os, signal, time, numpy as np, torch
        from tests import jobs
        loader = torch.utils.data.DataLoader(np.arange(40, dtype="f4"), 2, num_workers=1)
        trainer = jobs.counter_trainer()
        trainer.fit(loader, epochs=10**6, background=True)
        for step in 0, 30, 60:
            try:
                os.killpg(0, signal.SIGINT)
                time.sleep(60)
            except KeyboardInterrupt:
                while trainer.step <= step + 30 and trainer.run.status == "running":
                    time.sleep(0.05)
        trainer.stop()
        assert trainer.wait().status == "stopped"
    """
    output_of(script(code, start_new_session=True))


def test_a_divergence_after_an_order_names_it_and_offers_the_earlier_rate():
    def squared(model, batch):
        return (model.w[...] - batch) ** 2

    trainer = nbtrain.Trainer(jobs.Counter(), optax.sgd(0.1), squared, mesh=jobs.mesh(1))
    data = nbtrain.Arrays(np.linspace(0, 1, 40), 4, shuffle=True)
    trainer.fit(data, steps=50)
    trainer.update(lr_scale=1e30)
    with pytest.warns(UserWarning, match="rose from 1 to 1e") as caught:
        trainer.fit(data, steps=50, background=True)
        trainer.wait(90)
    warning = caught.pop(UserWarning)
    assert re.search(r"fork\(50, .*lr_scale=1.0\)", str(warning.message))
    assert warning.filename == "<nbtrain>"


def test_calls_in_a_row_leave_the_fit_room_to_train_and_to_stop():
    def call():
        for _ in range(6):
            trainer.save()
            steps.append(trainer.step)

    trainer, steps = jobs.counter_trainer(), []
    trainer.fit(jobs.numbered(9), steps=10**9, steps_per_chunk=1, background=True)
    threads = [threading.Thread(target=call) for _ in range(2)]
    for method in threading.Thread.start, threading.Thread.join:
        list(map(method, threads))
    trainer.stop()
    assert trainer.wait(60).status == "stopped" and len(set(steps)) >= 5


def test_a_half_imported_library_does_not_end_a_fit(monkeypatch):
    trainer = jobs.counter_trainer()
    for name in "pandas", "torch", "equinox":
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    trainer.fit(lambda: iter(jobs.numbered(3)), steps=5, background=True, save_every=False)
    assert trainer.wait(60).status == "finished"


def test_an_interrupt_while_it_begins_lands_once_it_runs(monkeypatch):
    def interrupted(writer, **options):
        hold(writer, **options)
        signal.raise_signal(signal.SIGINT)

    trainer, hold = counter_trainer(), FolderWriter.hold
    monkeypatch.setattr(FolderWriter, "hold", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(DATA, steps=5, background=True)
    assert (trainer.wait(90).status, trainer.step) == ("finished", 5)
