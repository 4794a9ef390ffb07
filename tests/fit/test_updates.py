"""`Trainer.update` against plain loops that make the same changes, and what the run records."""

import threading

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from tests import jobs
from tests.jobs import classify, counter_trainer, echo, losses, net_trainer, numbered, updates
from tests.support import eventually, files

BATCHES = [jobs.rows(8, seed) for seed in range(8)]
HEAD = nnx.All(nnx.Param, nnx.PathContains("head"))


def changes(trainer):
    """As the folder has them, which must be what the Trainer's own run says."""
    stored = nbtrain.Run(trainer.run.path).changes()
    assert stored.equals(trainer.run.changes())
    return list(stored.itertuples(index=False, name=None))


def plain_steps(model, tx, state, batches, wrt=nnx.Param, scale=1.0):
    """Optax alone, on dicts. Without a state it makes one."""
    params = nnx.to_pure_dict(nnx.state(model, wrt))
    state = tx.init(params) if state is None else state
    for batch in batches:
        grads = nnx.grad(lambda m, b: classify(m, b)[0].mean(), argnums=nnx.DiffState(0, wrt))
        step, state = tx.update(nnx.to_pure_dict(grads(model, batch)), state, params)
        params = jax.tree.map(lambda x, dx: x + scale * dx, params, step)
        nnx.update(model, params)
    return state


@pytest.mark.parametrize(("devices", "fsdp"), [(1, False), (4, True)])
@pytest.mark.first_case
def test_unfreezing_keeps_the_moments_and_a_new_trainer_resumes_it(devices, fsdp, capsys):
    def job(trainable, name="job"):
        options = {"name": name, "resume": True, "fsdp": fsdp, "trainable": trainable}
        return net_trainer(devices, optimizer=optax.adam(0.01), **options)

    whole, broken = job(HEAD, "whole"), job(HEAD)
    for trainer in whole, broken:
        trainer.fit(BATCHES, steps=3)
        before = jobs.arrays_of(trainer.optimizer)
        trainer.update(trainable=nnx.Param)
        np.testing.assert_equal(before, {k: jobs.arrays_of(trainer.optimizer)[k] for k in before})
    said = "".join(capsys.readouterr())
    assert "kept: scale_by_adam (count, mu, nu of head.bias, head.kernel)" in said
    whole.fit(BATCHES, max_steps=8)

    tx, reference = optax.adam(0.01), jobs.Net()
    old = plain_steps(reference, tx, None, BATCHES[:3], HEAD)
    new = plain_steps(reference, tx, None, [], nnx.PathContains("body"))

    def each_its_own(grads, states, params):
        (a, old), (b, new) = (
            tx.update({k: grads[k]}, x) for k, x in zip(("head", "body"), states, strict=True)
        )
        return a | b, (old, new)

    plain_steps(
        reference, optax.GradientTransformation(None, each_its_own), (old, new), BATCHES[3:]
    )
    jobs.assert_close(whole.model, reference)

    broken.fit(BATCHES, max_steps=5)
    with pytest.raises(ValueError, match="changed trainable at step 3"):
        job(HEAD)
    resumed = job(nnx.Param)
    resumed.fit(BATCHES, max_steps=8)
    jobs.assert_same_bits(resumed.model, whole.model)
    assert changes(resumed) == changes(whole) == [(3, "trainable", "212 of 212 parameters")]


def test_freezing_stops_a_layer_and_drops_its_moments(capsys):
    trainer = net_trainer(optimizer=optax.adamw(0.01))
    trainer.fit(BATCHES, steps=2)
    trainer.update(trainable=HEAD)
    body, head = jobs.arrays_of(trainer.model.body), jobs.arrays_of(trainer.model.head)
    trainer.fit(BATCHES, steps=2)
    assert "dropped: scale_by_adam (mu, nu of body.bias" in "".join(capsys.readouterr())
    np.testing.assert_equal(jobs.arrays_of(trainer.model.body), body)
    assert all((x != head[k]).any() for k, x in jobs.arrays_of(trainer.model.head).items())
    nbtrain.load(model := jobs.Net(), trainer.run)
    jobs.assert_same_bits(model, trainer.model)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.first_case
def test_adam_keeps_its_state_when_it_moves_into_a_chain(reset, capsys):
    first = optax.adam(optax.linear_schedule(0.02, 0.01, 4))
    second = optax.chain(optax.clip(0.05), optax.adam(optax.linear_schedule(0.05, 0, 9), b1=0.8))
    trainer, reference = net_trainer(optimizer=first), jobs.Net()
    trainer.fit(BATCHES, steps=3)
    trainer.update(optimizer=second, reset=reset)
    trainer.fit(BATCHES, steps=5)
    state = plain_steps(reference, first, None, BATCHES[:3])
    plain_steps(reference, second, None if reset else (optax.EmptyState(), state), BATCHES[3:])
    jobs.assert_close(trainer.model, reference)
    assert ("may be past its end" in "".join(capsys.readouterr())) != reset
    assert [row[1] for row in jobs.changes(trainer.run)] == ["reset"] * reset + ["optimizer"]


def test_injected_hyperparameters_are_the_new_optimizers_and_survive_unfreezing():
    sgd = optax.inject_hyperparams(optax.sgd)
    trainer = net_trainer(optimizer=sgd(0.5), trainable=HEAD)
    trainer.fit(BATCHES, steps=1, save_every=False)
    trainer.update(optimizer=sgd(0.25))
    trainer.fit(BATCHES, steps=1, save_every=False)
    trainer.optimizer.opt_state.hyperparams["learning_rate"][...] /= 2
    trainer.update(trainable=nnx.Param, lr_scale=0.5)
    assert trainer.fit(BATCHES, steps=1, save_every=False).history()["learning_rate"].tolist() == [
        0.5,
        0.25,
        0.0625,
    ]


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.cosine_decay_schedule(0.02, 10), weight_decay=0.1),
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9)),
    ],
)
@pytest.mark.first_case
def test_halving_the_rate_works_under_a_schedule_and_a_chain(tx, compilations):
    def halve_the_rate(trainer, event):
        if isinstance(event, nbtrain.events.EpochEnd):
            trainer.update(lr_scale=trainer.lr_scale / 2)

    trainer, reference, state = net_trainer(optimizer=tx), jobs.Net(), None
    trainer.fit(BATCHES[:3], epochs=3, callbacks=[halve_the_rate])
    assert sum("chunk" in name for name in compilations) == 1
    for scale in (1, 0.5, 0.25):
        state = plain_steps(reference, tx, state, BATCHES[:3], scale=scale)
    jobs.assert_close(trainer.model, reference)
    assert changes(trainer) == [(3, "lr_scale", 0.5), (6, "lr_scale", 0.25), (9, "lr_scale", 0.125)]


ACTIONS = st.one_of(
    st.tuples(st.just("fit"), st.integers(1, 3)),
    st.tuples(st.just("scale"), st.sampled_from([0.0, 0.5, 1.0, 2.0])),
    st.tuples(st.sampled_from(["restore", "resume", "save"]), st.integers(0, 9)),
)


@settings(max_examples=15)
@given(st.lists(ACTIONS, min_size=4, max_size=9))
@pytest.mark.slow
def test_the_recorded_scales_explain_the_weights_after_any_history(actions):
    trainer = counter_trainer()
    for action, number in [("fit", 1), *actions, ("fit", 1)]:
        if action == "fit":
            trainer.fit(numbered(40), steps=number, keep=None)
        elif action == "scale":
            trainer.update(lr_scale=number)
        elif action == "save":
            trainer.save()
        elif action == "restore":
            trainer.restore((steps := jobs.checkpoints(trainer))[number % len(steps)])
        else:
            trainer = counter_trainer(name=trainer.run.name, resume=True)
            continue  # the run is as it was, until this one changes it
        scales = np.ones(trainer.step + 1)
        for step, _, value in changes(trainer):
            scales[step:] = value
        assert (updates(trainer), trainer.lr_scale) == (scales[:-1].sum(), scales[-1])


def test_a_new_loss_counts_from_the_next_step_and_for_evaluation():
    def plus_100(model, batch):
        return echo(model, batch + 100), {"extra": batch}

    trainer = counter_trainer()
    switch = nbtrain.Every(3, lambda t: t.update(loss_fn=plus_100) if t.step == 3 else None)
    run = trainer.fit(
        numbered(5),
        steps=5,
        eval_data=numbered(1),
        eval_every=2,
        callbacks=[switch],
        save_every=False,
    )
    assert losses(trainer) == [0, 1, 2, 103, 104]
    assert run.history("eval/loss")["eval/loss"].to_dict() == {2: 0, 4: 100, 5: 100}
    trainer.update(eval_fn=lambda model, batch: {"one": batch + 1})
    trainer.update(loss_fn=echo)
    assert trainer.evaluate(numbered(1)).metrics == {"one": 1}
    expected = [(3, "loss_fn", "plus_100"), (5, "eval_fn", "<lambda>"), (5, "loss_fn", "echo")]
    assert changes(trainer) == expected


def test_an_update_from_another_thread_falls_between_two_steps():
    def steer():
        try:
            eventually(lambda: trainer.step > 5)
            trainer.update(lr_scale=0.0)
            with pytest.raises(ZeroDivisionError):
                trainer.update(loss_fn=lambda model, batch: 1 / 0)
            found.append(trainer.save())
            eventually(lambda: trainer.step > int(found[0].name) + 5)
        finally:
            trainer.stop()

    trainer, found = counter_trainer(), []
    (thread := threading.Thread(target=steer)).start()
    run = trainer.fit(nbtrain.Arrays(np.zeros(64, np.float32), 2), epochs=10**7, steps_per_chunk=3)
    thread.join()
    assert changes(trainer) == [(updates(trainer), "lr_scale", 0)]
    assert (run.status, len(losses(trainer))) == ("stopped", trainer.step)
    assert updates(trainer) <= int(found[0].name) < trainer.step


def test_a_config_is_merged_and_a_resume_takes_the_first_or_the_merged_one():
    first, merged = {"a": 1, "opt": {"lr": 1, "b": 2}}, {"a": 1, "opt": {"lr": 3, "b": 2}, "c": 4}
    trainer = counter_trainer(name="job", config=first)
    trainer.fit(numbered(9), steps=2)
    trainer.update(config={"opt": {"lr": 3}, "c": 4, "a": 1})
    for config in first, merged:
        trainer = counter_trainer(name="job", config=config, resume=True)
        assert trainer.fit(numbered(9), steps=1).config == merged
        assert changes(trainer) == [(2, "config.opt.lr", 3), (2, "config.c", 4)]
    with pytest.raises(ValueError, match="the config differs"):
        counter_trainer(name="job", config=merged | {"c": 5}, resume=True)


def test_a_resume_with_other_settings_is_a_change():
    counter_trainer(name="job", config={"a": 1}).fit(numbered(9), steps=2)
    trainer = counter_trainer(name="job", config={"a": 2}, seed=5, resume="force")
    trainer.fit(numbered(9), steps=2)
    assert changes(trainer) == [(2, "seed", 5), (2, "config.a", 2)]


@pytest.mark.slow
def test_restoring_a_step_before_unfreezing_keeps_the_trainers_settings():
    def job():
        trainer = net_trainer(optimizer=optax.adam(0.01), trainable=HEAD)
        trainer.fit(BATCHES, steps=2)
        return trainer

    direct, back = job(), job()
    direct.update(trainable=nnx.Param)
    back.fit(BATCHES, steps=2)
    back.update(trainable=nnx.Param, lr_scale=0.1)
    back.fit(BATCHES, steps=2)
    back.restore(2)
    for trainer in direct, back:
        trainer.fit(BATCHES, steps=3)
    jobs.assert_same_bits(back.model, direct.model)
    assert changes(back) == changes(direct)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        *[({"lr_scale": x}, "lr_scale must be") for x in (-1, np.nan, 1e60, "1", True, [1])],
        ({"optimizer": optax.adam}, "must be an Optax transformation"),
        ({"trainable": nnx.PathContains("nothing")}, "selects no float variable"),
        ({"loss_fn": "mse"}, "loss_fn must be a function"),
        ({"eval_fn": lambda: 0}, "cannot be called"),
        ({"config": 3}, "config"),
        ({"reset": "no"}, "reset must be"),
        ({"optimizer": nnx.Optimizer(jobs.Net(), optax.adam(1), wrt=nnx.Param)}, "was made for"),
    ],
)
def test_a_refused_update_changes_nothing(wrong, message):
    trainer = counter_trainer()
    before = files(trainer.fit(numbered(9), steps=1, save_every=False).path)
    good = {"lr_scale": 0.5, "optimizer": optax.sgd(3.0), "config": {"a": 1}, "loss_fn": echo}
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.update(**good | wrong)
    assert files(trainer.run.path) == before
    trainer.fit(numbered(9), steps=1, save_every=False)
    assert (updates(trainer), changes(trainer)) == (2, [])


def test_a_fit_goes_on_after_an_update_that_cannot_be_traced():
    def try_all(trainer):
        for wrong in {"optimizer": optax.contrib.sam(tx, tx, opaque_mode=True)}, {"eval_fn": max2}:
            with pytest.raises((TypeError, ValueError)):
                trainer.update(**wrong)

    tx, max2, trainer = optax.sgd(1.0), lambda model, batch: "text", counter_trainer()
    run = trainer.fit(
        numbered(4),
        steps=4,
        eval_data=numbered(1),
        callbacks=[nbtrain.Every(2, try_all)],
        save_every=False,
    )
    assert (run.status, updates(trainer), changes(trainer)) == ("finished", 4, [])


@pytest.mark.parametrize("was_injected", [True, False])
def test_a_restore_keeps_the_new_optimizers_injected_rate(was_injected):
    sgd = optax.inject_hyperparams(optax.sgd)
    trainer = nbtrain.Trainer(jobs.Counter(), (sgd if was_injected else optax.sgd)(5.0), echo)
    trainer.fit(numbered(9), steps=2, save_every=1)
    trainer.update(optimizer=sgd(0.5))
    trainer.restore(1)
    trainer.fit(numbered(9), steps=1)
    assert updates(trainer) == 5.5


def test_a_resume_tells_of_a_rate_that_no_checkpoint_holds(capsys):
    trainer = counter_trainer(name="job")
    trainer.fit(numbered(9), steps=2)
    trainer.update(lr_scale=0.1)
    assert counter_trainer(name="job", resume=True).lr_scale == 1
    assert "no checkpoint holds the change of lr_scale to 0.1 at step 2" in capsys.readouterr().out


def test_an_nnx_optimizer_brings_its_own_trainable():
    trainer = net_trainer(trainable=HEAD)
    with pytest.raises(ValueError, match="other variables than"):
        trainer.update(
            optimizer=nnx.Optimizer(trainer.model, jobs.sgd(), wrt=HEAD), trainable=nnx.Param
        )
    trainer.update(optimizer=nnx.Optimizer(trainer.model, jobs.sgd(), wrt=nnx.Param))
    assert changes(trainer)[-1] == (0, "trainable", "212 of 212 parameters")


def test_from_step_refuses_what_needs_the_optimizer_and_takes_a_new_step():
    trainer = nbtrain.Trainer.from_step(jobs.Counter(), lambda model, batch: {"loss": batch})
    for wrong in {"lr_scale": 0.5}, {"optimizer": optax.sgd(1)}, {"reset": True}:
        with pytest.raises(ValueError, match="With from_step the optimizer is yours"):
            trainer.update(**wrong)
    trainer.update(loss_fn=lambda model, batch: {"loss": batch + 7})
    trainer.fit(numbered(1), steps=1, save_every=False)
    assert losses(trainer) == [7]


def test_a_run_without_changes_has_an_empty_table():
    with nbtrain.track() as run:
        run.log({"x": 1})
    assert (list(run.changes().columns), len(run.changes())) == (["step", "name", "value"], 0)
