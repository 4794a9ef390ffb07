"""Saves that fail or are asked for, and what a checkpoint must hold."""

import errno
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx

import nbtrain
from nbtrain import events
from nbtrain.engine.execute import cache
from tests import jobs
from tests.jobs import Log, checkpoints, counter_trainer, echo, losses, numbered, updates
from tests.support import files, output_of, script

BEST = {"eval_data": numbered(1), "keep_best": ("eval/loss", "min")}


@pytest.mark.slow
def test_a_disk_that_is_full_at_the_last_save():
    """A limit on file size makes the kernel refuse the arrays."""
    code = """
        import resource, signal, optax, nbtrain
        from flax import nnx
        from tests import jobs

        def room(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        model = nnx.Sequential(*(nnx.Linear(n, 200, rngs=nnx.Rngs(n)) for n in (8, 200, 200)))
        trainer = nbtrain.Trainer(model, optax.adam(0.1), jobs.classify, mesh=jobs.mesh(1))
        room(50_000)
        trainer.fit([jobs.rows(4)], max_steps=3)
        for write in (trainer.save, lambda: trainer.export("big.safetensors")):
            try:
                write()
            except OSError as error:
                print("raised:", error)
        assert jobs.checkpoints(trainer) == []
        room(resource.RLIM_INFINITY)
        trainer.fit([jobs.rows(4)], max_steps=3)
        assert jobs.checkpoints(trainer) == [3]
    """
    output = output_of(script(code))
    assert (output.count("Warning"), output.count("File too large")) == (1, 3), output
    assert "big.safetensors'" in output and len(output.splitlines()) <= 6, output
    assert [path.name for path in nbtrain.Run("runs/run").path.glob("state/*")] == ["3"]


def test_save_between_fits_and_before_the_first():
    trainer, data = counter_trainer(), numbered(9)
    assert trainer.save() == trainer.run.path / "state/0"
    trainer.fit(data, steps=4, save_every=False)
    trainer.model.w[...] += 100
    assert (trainer.save().name, trainer.run.status) == ("4", "finished")
    resumed = counter_trainer(resume=True)
    resumed.fit(data, steps=2)
    assert (updates(resumed), losses(resumed)) == (106, [*range(6)])
    with pytest.raises(RuntimeError, match="taken over"):
        trainer.save()


def test_save_after_a_restore_abandons_nothing():
    trainer = counter_trainer()
    trainer.fit(numbered(9), steps=4, save_every=2, keep=2)
    trainer.restore(2)
    trainer.save()
    trainer.restore("last")
    assert (checkpoints(trainer), losses(trainer)) == ([2, 4], [0, 1, 2, 3])


def test_save_in_a_callback_at_an_epochs_end_resumes_with_the_right_means():
    def save(trainer):
        assert (trainer.save() / "nbtrain.json").exists()
        trainer.stop()

    counter_trainer().fit(
        numbered(4), epochs=2, save_every=False, callbacks=[nbtrain.Every(4, save)]
    )
    counter_trainer(resume=True).fit(numbered(4, 10), epochs=2, callbacks=[log := Log()])
    assert [event.metrics for event in log.of("EpochEnd")] == [{"loss": 11.5}]


def test_save_refuses_weights_that_have_diverged_and_a_loader():
    trainer = nbtrain.Trainer(jobs.Counter(), optax.sgd(np.inf), echo)
    with pytest.warns(UserWarning, match="diverged"):
        trainer.fit(numbered(3), steps=3)
    with pytest.raises(FloatingPointError, match="not saved"):
        trainer.save()
    other = counter_trainer()
    with pytest.raises(RuntimeError, match="Do it in a callback"):
        other.fit((other.save() and x for x in numbered(3)), steps=3)


def test_orbax_itself_reads_a_checkpoint():
    path = counter_trainer().fit(numbered(3), steps=3).path / "state/3"
    assert ocp.PyTreeCheckpointer().restore(path)["model.w"] == 3


@pytest.mark.parametrize("when", ["traced", "at the start", "compiled"])
def test_a_fit_that_fails_before_a_step_leaves_the_run_as_it_was(when, monkeypatch):
    def fail(name):
        if name == when:
            raise ZeroDivisionError

    run = counter_trainer().fit(numbered(9), steps=4, save_every=2)
    trainer = counter_trainer(loss_fn=lambda m, x: fail("traced") or echo(m, x), resume=True)
    trainer.restore(2)
    cache.clear()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(jax.stages.Lowered, "compile", lambda self: fail("compiled"))
        trainer.fit(numbered(9), steps=4, callbacks=[lambda t, event: fail("at the start")])
    assert run.status == "finished"
    trainer.restore("last")
    assert (updates(trainer), losses(trainer)) == (4, [0, 1, 2, 3])


def scored_trainer():
    return counter_trainer(eval_fn=lambda model, x: x + abs(model.w[...] - 3), resume=True)


def best_weight(run):
    nbtrain.load(model := jobs.Counter(), run, which="best")
    return model.w[...]


@pytest.mark.parametrize("kind", [events.Evaluation, events.EpochEnd])
def test_the_best_checkpoint_has_the_weights_that_were_evaluated(kind):
    def disturb(trainer, event):
        if isinstance(event, kind):
            trainer.model.w[...] += 100

    run = scored_trainer().fit(numbered(3), epochs=1, callbacks=[disturb], **BEST)
    assert best_weight(run) == 3
    trainer = scored_trainer()  # and a resume has those that training would go on from
    assert updates(trainer) == 103
    trainer.fit(numbered(3), epochs=3, callbacks=[disturb], keep=1, **BEST)
    assert updates(trainer) == 309
    trainer.restore("best")
    assert (trainer.step, trainer.evaluate(numbered(1)).metrics) == (3, {"loss": 0})


def test_saving_the_best_step_again_keeps_the_weights_that_were_evaluated():
    trainer = scored_trainer()
    run = trainer.fit(numbered(3), epochs=1, **BEST)
    for expected in (103, 203):
        trainer.model.w[...] += 100
        trainer.save()
        trainer = scored_trainer()
        assert (updates(trainer), best_weight(run)) == (expected, 3)


def test_a_folder_that_cannot_rename_is_found_before_training(monkeypatch):
    def files_only(real):
        def rename(source, target):
            if os.path.isdir(source) and os.listdir(source):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            real(source, target)

        return rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    trainer = counter_trainer()
    with pytest.raises(OSError, match="--rename-dir-limit.*save_every=False"):
        trainer.fit(numbered(3), steps=3)
    assert (trainer.step, files(trainer.run.path / "state")) == (0, {})
    assert trainer.fit(numbered(3), steps=3, save_every=False).status == "finished"


def test_a_pod_that_was_not_initialized_is_found_before_training(monkeypatch):
    from jax.experimental import multihost_utils

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "process_allgather", lambda x: np.stack([x, x]))
    trainer = counter_trainer()
    with pytest.raises(RuntimeError, match=r"jax.distributed.initialize\(\)"):
        trainer.fit(numbered(3), steps=3)
    assert trainer.step == 0


def injected(rate, resume="force", **options):
    optimizer = optax.inject_hyperparams(optax.sgd)(rate)
    return nbtrain.Trainer(jobs.Counter(), optimizer, echo, resume=resume, **options)


def halve(trainer):
    trainer.optimizer.opt_state.hyperparams["learning_rate"][...] /= 2


def test_a_resume_takes_the_users_new_rate_and_keeps_a_callbacks(capsys):
    injected(1.0, config={"lr": 1.0}).fit(numbered(9), steps=2, callbacks=[nbtrain.Every(2, halve)])
    injected(1.0, config={"lr": 1.0, "note": "x"}).fit(numbered(9), steps=1)
    assert capsys.readouterr().out == ""
    injected(8.0, config={"lr": 8.0})  # the cell is run twice
    injected(8.0, config={"lr": 8.0}).fit(numbered(9), steps=1, callbacks=[nbtrain.Every(1, halve)])
    assert "learning_rate was 0.5, and is 8.0" in capsys.readouterr().out
    run = (trainer := injected(8.0)).fit(numbered(9), steps=1)
    assert run.history()["learning_rate"].tolist() == [1, 1, 0.5, 8, 4]
    assert updates(trainer) == 14.5


def test_a_used_optimizer_brings_no_edit():
    first = injected(1.0)
    first.fit(numbered(9), steps=2, callbacks=[nbtrain.Every(2, halve)])
    first.fit(numbered(9), steps=2, callbacks=[nbtrain.Every(2, halve)], save_every=False)
    nbtrain.Trainer(first.model, first.optimizer, echo, resume=True).fit(numbered(9), steps=1)
    run = injected(1.0).fit(numbered(9), steps=1)
    assert run.history()["learning_rate"].tolist() == [1, 1, 0.5, 0.5]


def test_a_checkpoint_without_settings_keeps_its_hyperparameters_and_says_so(capsys):
    jobs.as_first_release(injected(1.0).fit(numbered(9), steps=1))
    run = injected(8.0).fit(numbered(9), steps=1)
    assert run.summary["learning_rate"] == 1 and "stays" in capsys.readouterr().out


def test_a_resume_with_another_seed_or_accumulate_says_so(capsys):
    counter_trainer().fit(numbered(3), steps=1)
    counter_trainer(resume=True, seed=5, accumulate=2)
    said = capsys.readouterr().out
    assert "seed was 0" in said and "accumulate was 1" in said


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3", "int4", "uint4"])
def test_narrow_types_are_saved_exported_and_loaded(dtype):
    def model(values):
        model = jobs.Counter()
        model.table = nnx.Variable(jnp.array(values).astype(dtype))
        return model

    trainer = nbtrain.Trainer(model([1, 2, 6]), optax.sgd(1.0), echo)
    run = trainer.fit(numbered(3), steps=3)
    for source in (run, trainer.export("narrow.safetensors")):
        nbtrain.load(loaded := model([0, 0, 0]), source)
        assert (loaded.table[...].dtype.name, loaded.table[...].tolist()) == (dtype, [1, 2, 6])
    resumed = nbtrain.Trainer(model([0, 0, 0]), optax.sgd(1.0), echo, resume=True).model
    assert (resumed.table[...].dtype.name, resumed.table[...].tolist()) == (dtype, [1, 2, 6])


def test_a_checkpoint_from_before_the_first_fit_stands_at_the_datas_beginning():
    trainer, data = counter_trainer(), numbered(9)
    trainer.save()
    trainer.fit(data, steps=3)
    trainer.restore(0)
    trainer.fit(data, steps=2)
    assert losses(trainer) == [0, 1]


def test_a_save_at_the_start_causes_no_other():
    def save(trainer, event):
        if isinstance(event, events.Start):
            trainer.save()

    trainer = counter_trainer()
    trainer.fit(numbered(9), steps=4, steps_per_chunk=1, keep=None, callbacks=[save])
    assert checkpoints(trainer) == [0, 4]


def test_a_rate_that_was_a_whole_number_takes_a_fraction():
    injected(1).fit(numbered(9), steps=2)
    (trainer := injected(0.25)).fit(numbered(9), steps=2)
    assert updates(trainer) == 2.5


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("epochs", [1, 2])
def test_an_evaluation_that_was_broken_off_is_made_up(error, epochs):
    def broken():
        yield from numbered(1)
        raise error

    options = {"epochs": epochs, "keep_best": ("b/loss", "min")}
    with pytest.raises(error):
        scored_trainer().fit(numbered(3), eval_data={"a": numbered(1), "b": broken}, **options)
    sets = dict.fromkeys("ab", numbered(1))
    run = scored_trainer().fit(numbered(3), eval_data=sets, callbacks=[log := Log()], **options)
    made = [(event.name, event.step, event.scheduled) for event in log.of("Evaluation")]
    assert made == [("b", 3, True), ("a", 6, True), ("b", 6, True)][: 2 * epochs - 1]
    assert (best_weight(run), run.status) == (3, "finished")
    scored_trainer().fit(numbered(3), eval_data=sets, callbacks=[log := Log()], **options)
    assert not log.of("Evaluation")


def test_a_best_checkpoint_that_is_gone_is_missed():
    run = scored_trainer().fit(numbered(3), epochs=2, **BEST)
    shutil.rmtree(run.path / "state/3")
    with pytest.raises(ValueError, match=r"best checkpoint, of step 3, is gone.*steps \[6\]"):
        best_weight(run)
    with pytest.warns(UserWarning, match="best checkpoint.*state/3, is gone"):
        scored_trainer().fit(numbered(3), epochs=3, **BEST)
    assert best_weight(run) == 9


def test_a_resume_at_a_restored_step_names_the_way_back(capsys):
    trainer = counter_trainer()
    trainer.fit(numbered(9), steps=4, save_every=2)
    trainer.restore(2)
    assert counter_trainer(resume=True).step == 2
    assert "Trainer's restore(4)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("value", "dtype", "lost"), [(1e6, "float16", "values"), (1j, "float32", "an imaginary part")]
)
def test_a_load_that_loses_more_than_digits_is_refused(value, dtype, lost):
    source, target = jobs.Counter(), jobs.Counter()
    source.table, target.table = nnx.Variable(jnp.array([value])), nnx.Variable(jnp.ones(1, dtype))
    path = nbtrain.Trainer(source, optax.sgd(1.0), echo).export("wide.safetensors")
    with pytest.raises(ValueError, match=f"table has {lost} that the model's {dtype} cannot"):
        nbtrain.load(target, path)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(np.uint8(200), "int8"), (np.int32(-1), "uint32"), (np.int64(2**40), "float32")],
)
def test_a_load_wraps_no_integer(value, dtype):
    safetensors.numpy.save_file({"table": np.array([value])}, "ids.safetensors")
    with pytest.raises(ValueError, match=f"table holds {value}, which does not fit"):
        nbtrain.load({"table": jnp.ones(1, dtype)}, "ids.safetensors")


@pytest.mark.parametrize("keep", [1, None])
def test_another_keep_best_tells_that_the_earlier_best_will_go(keep, capsys):
    trainer = scored_trainer()
    trainer.fit(numbered(3), epochs=2, keep=keep, **BEST)
    trainer.fit(numbered(3), steps=1, **BEST)
    assert "keep_best was" not in capsys.readouterr().out
    trainer.fit(numbered(3), steps=1, **BEST | {"keep_best": ("eval/loss", "max")})
    said = "keep_best was ('eval/loss', 'min'), and the checkpoint at step 3 was the best"
    assert (said in capsys.readouterr().out) == (3 not in checkpoints(trainer)) == (keep == 1)
