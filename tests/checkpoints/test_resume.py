import json

import fsspec
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import nbtrain
from nbtrain.checkpoints import array_store, manager
from tests import jobs
from tests.jobs import Log, checkpoints, counter_trainer, echo, losses, numbered, updates
from tests.support import files, tensorboard_values

DATA = nbtrain.Arrays(jobs.rows(100), 32, shuffle=True)


def test_a_cell_with_resume_can_be_run_again_and_the_old_trainer_then_raises():
    old = counter_trainer(name="job", resume=True)
    old.fit(numbered(9), steps=4)
    new = counter_trainer(name="job", resume=True)
    assert (new.step, updates(new)) == (4, 4)
    new.fit(numbered(9), steps=2)
    assert losses(new) == [*range(6)]
    for use in (lambda: old.fit(numbered(9), steps=1), lambda: old.run.log({"a": 1}), old.restore):
        with pytest.raises(RuntimeError, match="taken over"):
            use()
    assert [run.name for run in nbtrain.runs()] == ["job"]


def test_a_name_means_the_newest_run_started_under_it():
    for steps in (1, 2):
        counter_trainer(name="job").fit(numbered(3), steps=steps)
    trainer = counter_trainer(name="job", resume=True)
    assert (trainer.run.name, trainer.step, nbtrain.runs()["job"].name) == ("job-2", 2, "job-2")


def test_a_run_without_a_checkpoint_resumes_from_the_start():
    counter_trainer().fit(numbered(5, start=50), steps=5, save_every=False)
    trainer = counter_trainer(resume=True)
    trainer.fit(numbered(5), steps=2)
    assert losses(trainer) == [0, 1]


def test_another_architecture_or_config_changes_nothing_on_disk(tmp_path):
    jobs.net_trainer(config={"lr": 1, "net": {"depth": 2}}).fit(DATA, steps=2)
    before = files(tmp_path)
    with pytest.raises(ValueError, match="lr: was 1, is 2\n  net.depth: was 2, is absent"):
        jobs.net_trainer(config={"lr": 2}, resume=True)
    with pytest.raises(ValueError, match=r"head.bias: \(7,\) here, \(4,\) in the source"):
        nbtrain.Trainer(jobs.Net(classes=7), jobs.sgd(), jobs.classify, resume="force")
    with pytest.raises(ValueError, match="another model or optimizer"):
        jobs.net_trainer(optimizer=optax.adam(1.0), resume="force")
    assert files(tmp_path) == before
    assert jobs.net_trainer(config={"lr": 2}, resume="force").fit(DATA, steps=1).config == {"lr": 2}


@pytest.mark.slow
def test_a_checkpoint_opens_on_another_number_of_devices():
    first = jobs.net_trainer(8, noisy=True)
    first.fit(DATA, steps=3)
    second = jobs.net_trainer(2, noisy=True, resume=True)
    jobs.assert_same_bits((first.model, first.optimizer), (second.model, second.optimizer))
    replicas = second.fit(DATA, steps=2).replicas("loss")
    assert replicas.notna().sum(axis=1).tolist() == [8, 8, 8, 2, 2]


def test_a_resume_warns_of_other_arrays():
    jobs.net_trainer().fit(DATA, steps=2)
    with pytest.warns(UserWarning, match="batch_size=32.*batch_size=16"):
        jobs.net_trainer(resume=True).fit(nbtrain.Arrays(jobs.rows(100), 16), steps=1)


def test_early_stopping_and_the_best_checkpoint_survive_a_resume():
    def fit(trainer, steps):
        stopping = nbtrain.EarlyStopping("eval/loss", patience=3)
        best = {"keep_best": ("eval/loss", "min"), "keep": 1, "callbacks": [stopping]}
        return trainer.fit(
            numbered(50), max_steps=steps, eval_data=numbered(1), eval_every=2, **best
        )

    def make():
        return counter_trainer(eval_fn=lambda model, x: x + abs(model.w[...] - 4), resume=True)

    assert fit(make(), 9).status == "finished"  # best at 4, bad at 6 and 8; 9 uses no patience
    trainer = make()
    assert (fit(trainer, 40).status, trainer.step, checkpoints(trainer)) == ("stopped", 10, [4, 10])
    assert fit(make(), 40).step == 10
    trainer, model = make(), jobs.Counter()
    nbtrain.load(model, trainer.run, which="best")
    trainer.restore("best")
    assert updates(trainer) == model.w[...] == trainer.step == 4


@pytest.mark.parametrize("resumed", [False, True])
def test_a_split_epoch_has_the_sums_of_a_whole_one(resumed):
    def loss_fn(model, x):
        tensors = {name: nbtrain.Tensor(jnp.sin(x), name) for name in ("sum", "mean")}
        return echo(model, jnp.sin(x)), tensors | {"count": nbtrain.Tensor(len(x), "sum")}

    def result(trainer):
        log = Log()
        run = trainer.fit(data, epochs=1, callbacks=[log])
        return log.of("EpochEnd")[0].metrics, [
            run.tensor(k).tolist() for k in ("sum", "mean", "count")
        ]

    data = numbered(10)
    split = counter_trainer(loss_fn=loss_fn, name="split")
    assert split.fit(data, steps=4, eval_data=data).tensor("count") == 8
    split = counter_trainer(loss_fn=loss_fn, name="split", resume=True) if resumed else split
    assert result(split) == result(counter_trainer(loss_fn=loss_fn))


def test_infinite_weights_at_a_save_leave_earlier_checkpoints_alone():
    trainer = nbtrain.Trainer(
        jobs.Counter(), optax.sgd(lambda n: jnp.where(n == 5, jnp.inf, 1)), echo
    )
    trainer.fit(numbered(9), steps=3)
    before = files(trainer.run.path / "state")
    with pytest.warns(UserWarning, match=r"(?s)step 6: w is no longer finite.*fork\(5.*optimizer="):
        run = trainer.fit(numbered(9), steps=6, save_every=3, keep=1)
    assert (run.status, run.step) == ("diverged", 6)
    assert files(run.path / "state") == before
    trainer.restore()
    assert trainer.fit(numbered(9), steps=1).status == "finished"


def test_restore_abandons_later_steps_only_once_training_goes_on():
    trainer, data = counter_trainer(), numbered(20)
    run = trainer.fit(data, steps=9, save_every=3)
    trainer.restore(3)
    assert (updates(trainer), run.step, run.summary, losses(trainer)) == (
        3,
        3,
        {"loss": 2},
        [0, 1, 2],
    )
    trainer.restore("last")
    assert (updates(trainer), losses(trainer)) == (9, [*range(9)])
    trainer.restore(3)
    trainer.fit(data, steps=2)
    assert (losses(trainer), checkpoints(trainer)) == ([*range(5)], [3, 5])
    assert tensorboard_values(run.path, "loss") == ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4])
    with pytest.raises(ValueError, match=r"steps \[3, 5\]"):
        trainer.restore(4)
    with pytest.raises(ValueError, match="keep_best"):
        trainer.restore("best")


def test_keep_and_the_clock(monkeypatch):
    monkeypatch.setattr(manager, "PERIOD", 0)
    trainer = counter_trainer()
    trainer.fit(numbered(9), steps=8, steps_per_chunk=2, keep=2)
    assert checkpoints(trainer) == [6, 8]


def test_a_failed_save_warns_and_training_goes_on(monkeypatch):
    real = array_store.start_writing

    def write(path, arrays):
        if path.name == ".4.new":
            raise OSError(28, "No space left on device")
        return real(path, arrays)

    monkeypatch.setattr(array_store, "start_writing", write)
    trainer = counter_trainer(eval_fn=lambda model, x: x + abs(model.w[...] - 3.5))
    best = {"eval_data": numbered(1), "eval_every": 2, "keep_best": ("eval/loss", "min"), "keep": 1}
    with pytest.warns(UserWarning, match="could not be saved.*No space"):
        assert trainer.fit(numbered(9), steps=6, save_every=2, **best).status == "finished"
    assert checkpoints(trainer) == [2, 6]


def test_frozen_parameters_are_saved_once_until_replaced():
    def make():
        return jobs.net_trainer(noisy=True, trainable=nnx.PathContains("head"), resume=True)

    def frozen():
        return sorted(path.name for path in trainer.run.path.glob("state/frozen-*"))

    make().fit(DATA, steps=4, save_every=2, keep=2)
    trainer = make()
    trainer.fit(DATA, steps=4, save_every=2, keep=2)
    assert (checkpoints(trainer), frozen()) == ([6, 8], ["frozen-2"])
    trainer.model.body.bias[...] = jnp.ones(16)
    trainer.fit(DATA, steps=2, keep=2)
    assert frozen() == ["frozen-10", "frozen-2"]
    trainer.fit(DATA, steps=2, keep=2)
    assert frozen() == ["frozen-10"]
    jobs.assert_same_bits(make().model, trainer.model)


@pytest.mark.parametrize("source", ["run", "folder", "checkpoint", "file"])
def test_warm_start_takes_the_weights_alone(source):
    trained = jobs.net_trainer(8, noisy=True)
    run = trained.fit(DATA, steps=3)
    sources = {"run": run, "folder": str(run.path), "checkpoint": run.path / "state/3"}
    start = sources.get(source) or trained.export("out/net.safetensors")
    trainer = jobs.net_trainer(noisy=True, warm_start=start, name="second", resume=True)
    jobs.assert_same_bits(
        (trainer.model.body, trainer.model.norm), (trained.model.body, trained.model.norm)
    )
    assert trainer.step == trainer.optimizer.step[...] == 0
    trainer.fit(DATA, steps=1)
    again = jobs.net_trainer(noisy=True, warm_start=start, name="second", resume=True)
    jobs.assert_same_bits(again.model, trainer.model)


def test_a_head_of_another_shape():
    trained, model = jobs.net_trainer(), jobs.Net(classes=7, seed=1)
    run = trained.fit(DATA, steps=2)
    both = r"head.bias: \(7,\) here, \(4,\).*\n.*head.kernel: \(16, 7\) here, \(16, 4\).*\n.*only="
    with pytest.raises(ValueError, match=both):
        nbtrain.Trainer(model, jobs.sgd(), jobs.classify, warm_start=run)
    jobs.assert_same_bits(model, jobs.Net(classes=7, seed=1))
    nbtrain.load(model, run, only=nnx.Not(nnx.PathContains("head")))
    jobs.assert_same_bits(model.body, trained.model.body)


@pytest.mark.parametrize("exists", [True, False])
def test_a_warm_start_from_nothing(tmp_path, exists):
    if exists:
        (tmp_path / "weights").mkdir()
    with pytest.raises(FileNotFoundError, match=f"{tmp_path}/weights.*safetensors.*state/"):
        jobs.net_trainer(warm_start="weights")


def test_other_peoples_weights_through_convert(tmp_path):
    weight = np.arange(6, dtype=np.float16).reshape(3, 2)
    safetensors.numpy.save_file({"fc.weight": weight}, "theirs.safetensors")
    model = nnx.eval_shape(lambda: nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="fc.weight: absent here"):
        nbtrain.load(model, "theirs.safetensors")
    nbtrain.load(model, "theirs.safetensors", convert=lambda w: {"kernel": w["fc.weight"].T})
    assert (model.kernel[...].dtype, model.kernel[...].tolist()) == (jnp.float32, weight.T.tolist())
    (tmp_path / "model.pt").write_bytes(b"\x80\x04 a pickle")
    with pytest.raises(ValueError, match="reads no pickles"):
        nbtrain.load(model, "model.pt")


def test_export_of_a_part():
    path = jobs.net_trainer().export("head.safetensors", only=nnx.PathContains("head"))
    assert sorted(safetensors.numpy.load_file(path)) == ["head.bias", "head.kernel"]


def test_damaged_and_newer_checkpoints():
    state = counter_trainer().fit(numbered(9), steps=6, save_every=2).path / "state"
    note = json.loads((state / "6/nbtrain.json").read_text())
    (state / "6/nbtrain.json").write_text(json.dumps(note | {"format": 99}))
    with pytest.raises(ValueError, match="newer release"):
        counter_trainer(resume=True)
    (state / "6/nbtrain.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged"):
        assert counter_trainer(resume=True).save().name == "4"
    assert (state / "unreadable-6/nbtrain.json").read_text() == "{"
    (state / "4/manifest.ocdbt").write_bytes(b"x")
    with pytest.raises(OSError, match="delete that folder"):
        counter_trainer(resume=True)


def test_a_remote_run_resumes_with_its_checkpoints(tmp_path):
    def make():
        return jobs.net_trainer(trainable=nnx.PathContains("head"), dir=url, resume=True)

    url = f"memory://{tmp_path.name}"
    first = make()
    first.fit(DATA, steps=6, save_every=2, keep=2)
    second = make()
    jobs.assert_same_bits(first.model, second.model)
    second.restore(4)
    second.fit(DATA, steps=1, keep=2)
    stored = fsspec.filesystem("memory").ls(f"{tmp_path.name}/run/state", detail=False)
    assert sorted(name.rpartition("/")[2] for name in stored) == ["4", "5", "frozen-2"]
    assert list(nbtrain.runs(url)["run"].history().index) == [1, 2, 3, 4, 5]
    for source in (f"{url}/run", f"{url}/run/state/5"):
        model = jobs.Net(seed=5)
        nbtrain.load(model, source)
        jobs.assert_same_bits(model, second.model)
    with pytest.raises(RuntimeError, match="taken over"):
        first.fit(DATA, steps=1)


@pytest.mark.parametrize("hit_at", [2, 4, 6])
def test_a_script_with_two_stages_resumes_in_the_right_one(hit_at):
    def script(trainer, callbacks):
        for start, total in ((0, 4), (100, 8)):
            if not (callbacks and trainer.step >= hit_at):
                trainer.fit(numbered(10, start), max_steps=total, callbacks=callbacks)

    script(counter_trainer(resume=True), [nbtrain.Every(hit_at, lambda trainer: trainer.stop())])
    script(trainer := counter_trainer(resume=True), [])
    assert losses(trainer) == [0, 1, 2, 3, 100, 101, 102, 103]


def test_data_of_another_length_after_a_restore_starts_at_its_beginning():
    trainer = counter_trainer()
    trainer.fit(numbered(20), steps=12)
    trainer.restore()
    with pytest.warns(UserWarning, match="20 batches.*5 batches"):
        trainer.fit(numbered(5, 100), epochs=1)
    assert losses(trainer)[12:] == [*range(100, 105)]


def test_logging_after_a_restore_abandons_nothing():
    trainer, data = counter_trainer(), numbered(9)
    run = trainer.fit(data, steps=6, save_every=2)
    trainer.restore(2)
    run.log({"test": 0.5})
    assert run.history().to_numpy().tolist()[1:] == [[1, 0.5]]
    trainer.restore("last")
    assert (losses(trainer), checkpoints(trainer)) == ([*range(6)], [2, 4, 6])
    trainer.restore(2)
    run.log({"more": 1.5})
    trainer.fit(data, steps=1)
    assert (losses(trainer), run.summary) == ([0, 1, 2], {"loss": 2, "test": 0.5, "more": 1.5})
    assert tensorboard_values(run.path, "loss")[0] == [1, 2, 3]


def test_a_failed_last_evaluation_can_be_made_up():
    with pytest.raises(ZeroDivisionError):
        counter_trainer(summarize=lambda values: 1 / 0).fit(
            numbered(3), epochs=1, eval_data=numbered(2)
        )
    run = counter_trainer(resume=True).fit(numbered(3), epochs=1, eval_data=numbered(2))
    assert (run.status, run.step, run.summary["eval/loss"]) == ("finished", 3, 0.5)
