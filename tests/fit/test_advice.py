"""After a stop or a failure, the message gives a line. Each test runs that line."""

import re
import traceback

import pytest

import nbtrain
from tests import jobs
from tests.jobs import counter_trainer, losses, numbered
from tests.kernel import kernel

START = """
    import pathlib, time, jax, numpy as np, nbtrain
    from tests import jobs

    def loss_fn(model, batch):
        return jobs.echo(model, batch)

    def batches(fails_at=None):
        for i in range(20):
            if i == fails_at:
                raise OSError("a bad file")
            yield np.full(2 + (i > 14), i, np.float32)

    data, held_out = list(batches()), jobs.numbered(1)
    def watch(trainer, event): pass
"""
FIT = """
    trainer = jobs.counter_trainer(loss_fn=loss_fn)
    run = trainer.fit(data, steps=20, steps_per_chunk=5, save_every=5, eval_data=held_out,
                      eval_every=10, callbacks=[watch])
"""
AT_10 = "def watch(trainer, event):\n if event.step == 10 and type(event).__name__ == 'Chunk': "
FAULTS = {
    "loader": (
        "def data(): return batches(12)",
        "def data(): return batches()",
        "the data, at batch 13",
    ),
    "iterator": ("data = batches(12)", "data = batches()", "make `data` anew"),
    "first batch": (
        "def data(): return batches(0)",
        "def data(): return batches()",
        "the data, at batch 1 ",
    ),
    "first trace": (
        "def loss_fn(model, batch): return 1 / 0",
        "def loss_fn(model, batch): return jobs.echo(model, batch)",
        "loss_fn, on batch 1 of pass 1, after step 0.",
    ),
    "loss_fn": (
        "def loss_fn(model, batch): return jobs.echo(model, batch.reshape(2))",
        "def loss_fn(model, batch): return jobs.echo(model, batch)",
        "loss_fn, on batch 16 of pass 1, after step 15, which is saved",
    ),
    "callback": (AT_10 + "1 / 0", "def watch(trainer, event): pass", "a callback, after step 10"),
    "evaluation": (
        "def held_out(): return batches(3)",
        "def held_out(): return batches()",
        "an evaluation",
    ),
    "device": (
        "def check(x): assert x[0] != 12\n"
        "def loss_fn(model, x): jax.debug.callback(check, x); return jobs.echo(model, x)",
        "def check(x): pass",
        "back at step 10, which is saved",
    ),
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with kernel(tmp_path_factory.mktemp("kernel")) as running:
        yield running


def follow(notebook, message):
    notebook.run(re.search(r"in a new cell:\n +(.*)", message)[1])
    check = "print(run.status, jobs.updates(trainer), jobs.losses(trainer) == list(range(20)))"
    assert notebook.run(check) == "finished 20.0 True\n"


@pytest.mark.parametrize("kind", FAULTS)
def test_after_a_failure_the_line_finishes_the_fit(notebook, kind):
    fault, fix, named = FAULTS[kind]
    notebook.run(START)
    notebook.run(fault)
    message = notebook.run(FIT, fails=True)
    assert named in message
    assert len(re.findall(r"^File .*nbtrain/", message, re.MULTILINE)) <= 1
    notebook.run(fix)
    follow(notebook, message)


@pytest.mark.parametrize(
    "other", ["nbtrain.Every(10, sample)", "lambda t, e: e.step == 10 and sample(t)"]
)
def test_the_line_loses_no_callback(notebook, other):
    notebook.run(
        START
        + "    seen = []\n    def sample(trainer): 1 / 0\n    def keep(loss): seen.append(loss)"
    )
    callbacks = f"[nbtrain.HostCall(keep, 'loss'), {other}]"
    message = notebook.run(FIT.replace("[watch]", callbacks), fails=True)
    notebook.run("def sample(trainer): pass")
    follow(notebook, message)
    assert notebook.run("print(len(seen))") == "20\n"


def test_after_stop_the_line_finishes_the_fit(notebook):
    notebook.run(START)
    notebook.run(AT_10 + "(trainer.run.path / 'stop').touch(); time.sleep(1)")
    message = notebook.run(FIT)
    assert "stopped at step 10, and saved" in message
    follow(notebook, message)


def test_after_interrupt_the_line_finishes_the_fit(notebook):
    notebook.run(START)
    notebook.run(AT_10 + "print('now', flush=True); time.sleep(2)")
    message = notebook.run(FIT, fails=True, on_text=lambda x: "now" in x and notebook.interrupt())
    assert "Interrupted at step 10, and saved" in message
    follow(notebook, message)


def test_a_finished_fits_cell_keeps_its_dashboard(notebook):
    notebook.run(START)
    notebook.run("trainer = jobs.counter_trainer(); trainer.fit(data, epochs=1);")
    assert "already at step 20" in notebook.run("trainer.fit(data, epochs=1, display='widget')")
    assert ["nbtrain-output" in bundle["text/html"] for bundle in notebook.displayed] == [True]


def stopped_at_2(**options):
    trainer = counter_trainer(name="job", **options)
    trainer.fit(numbered(9), steps=6, callbacks=[nbtrain.Every(2, lambda trainer: trainer.stop())])
    return trainer


def test_a_cell_that_starts_anew_says_how_to_go_on_with_the_stopped_run(capsys):
    stopped_at_2()
    counter_trainer(name="job").fit(numbered(9), steps=1)
    said = capsys.readouterr().out
    assert "a new run, 'job-2', from step 0. 'job' has stopped" in said
    trainer = eval(f"counter_trainer(name='job', {re.search(r'resume=.[0-9a-f]+.', said)[0]})")
    assert trainer.fit(numbered(9), steps=1).name == "job" and losses(trainer) == [0, 1, 2]
    counter_trainer(name="job").fit(numbered(9), steps=1)
    assert capsys.readouterr().out == ""


def test_a_script_is_told_to_resume():
    def data():
        yield from numbered(3)
        raise OSError

    with pytest.raises(OSError) as caught:
        counter_trainer(name="job").fit(data, steps=5)
    options, budget = re.search(
        r"as it was, with (.*), and fit with (.*)\.", caught.value.__notes__[0]
    ).groups()
    assert eval(f"counter_trainer({options}).fit(numbered(9), {budget})").history()[
        "loss"
    ].tolist() == [*range(5)]


def test_only_an_unfinished_fit_is_taken_up():
    trainer = stopped_at_2()
    assert trainer.fit().step == 4
    assert trainer.fit(callbacks=[]).step == 6
    for one in trainer, counter_trainer():
        with pytest.raises(ValueError, match="exactly one budget"):
            one.fit(numbered(9))


def test_an_error_shows_the_users_frames_and_a_fault_of_ours_all(monkeypatch):
    def frames(kind, trainer, **budget):
        with pytest.raises(kind) as caught:
            trainer.fit(numbered(1), **budget)
        return [frame.name for frame in traceback.extract_tb(caught.tb)][1:]

    def loss_fn(model, batch):
        return jobs.echo(model, batch) + 1 / 0

    assert frames(ZeroDivisionError, counter_trainer(loss_fn=loss_fn), steps=1) == ["loss_fn"]
    assert frames(ValueError, counter_trainer(), steps=-1) == []
    monkeypatch.setattr("nbtrain.session.preflight.Outline", None)
    assert "preflight" in frames(TypeError, counter_trainer(), steps=1)


def test_the_time_spent_is_split_by_cause():
    trainer = counter_trainer()
    run = trainer.fit(numbered(4), steps=4, eval_data=numbered(1), callbacks=[jobs.Log()])
    progress = nbtrain.Run(run.path)._source.known.progress
    assert progress.other_seconds.keys() == {"compiling", "evaluating", "saving", "callbacks"}
    assert sum(progress.other_seconds.values()) + progress.device_seconds <= progress.seconds


def test_a_helpers_name_does_not_move_the_blame():
    def _evaluate(trainer):
        raise KeyError

    def batches():
        yield from jobs.numbered(2)
        _evaluate(None)

    with pytest.raises(KeyError) as caught:
        jobs.counter_trainer().fit(batches, steps=5, eval_data=jobs.numbered(1))
    assert "this came from the data, at batch 3" in caught.value.__notes__[-1]
