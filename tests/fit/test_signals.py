"""Real processes, hit by real signals."""

import signal
import time

import pytest

import nbtrain
from tests import jobs
from tests.support import eventually, output_of, read_until, script, slow, tensorboard_values

JOB = """
    import os, sys, time
    import nbtrain
    from nbtrain.checkpoints.directory import CheckpointDirectory
    from tests import jobs

    def pause(trainer):
        if trainer.step == 130:
            print("at 130")
            sys.stdin.readline()

    def die(self, name, note=None, commit=CheckpointDirectory.commit):
        if name == 200:
            os.kill(os.getpid(), 9)
        commit(self, name, note)

    if sys.argv[1] == "in a save":
        CheckpointDirectory.commit = die
    jobs.net_trainer(8, noisy=True, name="job").fit(
        nbtrain.Arrays(jobs.rows(499), 64, shuffle=True),
        max_steps=200,
        save_every=100,
        callbacks=[nbtrain.Every(10, pause)] * (sys.argv[1] != "in a save"),
    )
"""


def finish(name, **options):
    trainer = jobs.net_trainer(8, noisy=True, name=name, resume=True, **options)
    resumed_at = trainer.step
    trainer.fit(nbtrain.Arrays(jobs.rows(499), 64, shuffle=True), max_steps=200)
    return trainer, resumed_at


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return finish("whole", dir=tmp_path_factory.mktemp("whole"))[0]


@pytest.mark.parametrize("blow", ["SIGTERM", "in a save", *slow("SIGKILL", "SIGINT")])
@pytest.mark.first_case
def test_a_hit_process_resumes_to_the_same_bits(blow, whole):
    number = getattr(signal, blow, signal.SIGKILL)
    with script(JOB, blow, stdin=-1) as child:
        if blow != "in a save":
            read_until(child, "at 130")
            run = nbtrain.Run("runs/job")
            eventually(lambda: len(run.history()) == 130 and (run.path / "state/100").exists())
            with pytest.raises(RuntimeError, match=f"being written by process {child.pid}"):
                jobs.net_trainer(8, noisy=True, name="job", resume=True)
            child.send_signal(number)
            time.sleep(0.2)
        output = child.communicate("\n", timeout=120)[0]
    assert child.returncode == -number, output
    killed = number == signal.SIGKILL
    assert nbtrain.Run("runs/job").status == ("crashed" if killed else "stopped")

    trainer, resumed_at = finish("job")
    assert resumed_at == (100 if killed else 130)
    jobs.assert_same_bits((trainer.model, trainer.optimizer), (whole.model, whole.optimizer))
    assert trainer.run.history().equals(whole.run.history())
    assert trainer.run.replicas("loss").equals(whole.run.replicas("loss"))
    assert tensorboard_values(trainer.run.path, "loss")[0] == [*range(1, 201)]
    assert not list(trainer.run.path.glob("state/.*"))


def test_a_second_interrupt_ends_a_fit_that_hangs_in_the_loader():
    code = """
        import time
        from tests import jobs

        def data():
            yield from jobs.numbered(5)
            print("hanging")
            time.sleep(600)

        jobs.counter_trainer().fit(data(), steps=10, steps_per_chunk=5)
    """
    with script(code) as child:
        read_until(child, "hanging")
        child.send_signal(signal.SIGINT)
        time.sleep(0.5)
        assert child.poll() is None
        child.send_signal(signal.SIGINT)
        assert child.wait(120) == -signal.SIGINT
    trainer = jobs.counter_trainer(resume=True)
    assert (trainer.run.status, jobs.losses(trainer), trainer.step) == ("stopped", [*range(5)], 5)


@pytest.mark.parametrize("culprit", ["data", *slow("eval_data", "callback")])
def test_one_sigterm_saves_and_ends_a_fit_that_hangs(culprit):
    code = """
        import queue, sys
        import nbtrain
        from tests import jobs

        def hang(name):
            if name == sys.argv[1] and (name == "data" or trainer.step):
                print("hanging")
                queue.Queue().get()

        def data(name, count):
            yield from jobs.numbered(count)
            hang(name)

        trainer = jobs.counter_trainer()
        trainer.fit(
            data("data", 5 if sys.argv[1] == "data" else 10),
            steps=10,
            steps_per_chunk=5,
            eval_data=lambda: data("eval_data", 1),
            eval_every=5,
            callbacks=[nbtrain.Every(5, lambda trainer: hang("callback"))],
        )
    """
    with script(code, culprit) as child:
        read_until(child, "hanging")
        child.send_signal(signal.SIGTERM)
        assert child.wait(60) == -signal.SIGTERM
    trainer = jobs.counter_trainer(resume=True)
    assert (trainer.run.status, jobs.losses(trainer), trainer.step) == ("stopped", [*range(5)], 5)


def test_importing_and_training_change_no_setting():
    code = """
        import logging, os, jax, flax.nnx, optax, orbax.checkpoint
        root = logging.root
        before = dict(jax.config.values), dict(os.environ), root.level, root.handlers[:]
        import nbtrain
        [getattr(nbtrain, name) for name in nbtrain.__all__]
        assert before == (jax.config.values, os.environ, root.level, root.handlers)
        from tests import jobs
        jobs.counter_trainer().fit(jobs.numbered(2), steps=2)
        assert before[0] == jax.config.values
    """
    assert output_of(script(code)) == ""


@pytest.mark.slow
def test_a_worker_forked_during_a_fit_can_be_terminated():
    code = """
        import multiprocessing, time, warnings, nbtrain
        from tests import jobs

        def work(trainer):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            worker.start()
            time.sleep(0.5)
            worker.terminate()
            worker.join(60)
            print("exit code", worker.exitcode)
            worker.kill()

        jobs.counter_trainer().fit(jobs.numbered(1), steps=1, callbacks=[nbtrain.Every(1, work)])
    """
    assert "exit code -15" in output_of(script(code))


@pytest.mark.parametrize(("then", "code"), [("", 0), ("os.kill(os.getpid(), 15); sleep(60)", -15)])
@pytest.mark.first_case
def test_events_that_are_still_held_at_the_end_are_stopped_and_saved(then, code):
    program = f"""
        import os
        from time import sleep
        from nbtrain.session.runners import signals
        from tests import jobs
        signals.GRACE_SECONDS = 0.5
        events = jobs.counter_trainer().events(jobs.numbered(9), steps=99, steps_per_chunk=2)
        next(events), next(events)
        {then}
    """
    output_of(script(program), code)
    run = nbtrain.Run("runs/run")
    assert (run.status, run.step) == ("stopped", 2) and (run.path / "state/2").is_dir()
