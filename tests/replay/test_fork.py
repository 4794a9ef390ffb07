"""Going back to any step of a run with a past."""

import shutil

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.checkpoints import kept_states
from nbtrain.session import journal
from tests import jobs
from tests.fixtures import make_format_1 as made
from tests.replay import planted
from tests.support import ROOT, files, flip_a_bit, need_module

LAST = 20
DATA = nbtrain.Arrays(jobs.rows(40), 8, shuffle=True)


def doubled(model, batch):
    return 2 * jobs.classify(model, batch)[0], {"seen": nbtrain.Tensor(batch["y"].sum(), "sum")}


def halve(trainer):
    trainer.model.head.kernel[...] *= 0.5


ACTIONS = {
    "edit": halve,
    "rate": lambda trainer: trainer.update(
        lr_scale=trainer.lr_scale / 2, config={"a": {"b": trainer.step}}
    ),
    "loss": lambda trainer: trainer.update(loss_fn=doubled),
    "optimizer": lambda trainer: trainer.update(optimizer=optax.adam(0.01)),
    "reset": lambda trainer: trainer.update(reset=True),
}


def train(trainer, actions, skip, last):
    def act(trainer):
        if action := actions.get(trainer.step):
            ACTIONS[action](trainer)

    later = [step for step in skip if step > trainer.step]
    return trainer.fit(DATA, max_steps=last, skip=later, callbacks=[nbtrain.Every(1, act)])


def rebuilt(run, actions, step):
    """With the latest functions, as a new process would."""
    done = [action for at, action in actions.items() if at <= step]
    options = {"loss_fn": doubled} if "loss" in done else {}
    options |= {"optimizer": optax.adam(0.01)} if "optimizer" in done else {}
    return jobs.net_trainer(noisy=True, resume=run, config=run.config, **options)


@settings(max_examples=8)
@given(
    st.dictionaries(
        st.integers(1, LAST - 1), st.sampled_from(list(ACTIONS)), min_size=2, max_size=4
    ),
    st.sets(st.integers(1, LAST), max_size=3),
    st.none() | st.integers(1, LAST - 1),
    st.lists(st.integers(0, LAST - 1), min_size=2, max_size=2),
)
@pytest.mark.slow
def test_a_fork_that_repeats_the_later_changes_ends_with_the_parents_bits(
    actions, skip, resume, steps
):
    trainer = jobs.net_trainer(noisy=True, config={"a": {"b": 0}})
    if resume is not None:
        trainer = rebuilt(train(trainer, actions, skip, resume), actions, resume)
    run = train(trainer, actions, skip, LAST)
    history, changes, saved = run.history(), run.changes(), files(run.path / "state")
    for step in steps:
        lost = {x for at, x in actions.items() if step < at <= (resume or 0)} & {
            "loss",
            "optimizer",
        }
        earlier = {x for at, x in actions.items() if at <= step}
        if lost - earlier:  # these functions were another process's
            with pytest.raises((ValueError, UserWarning), match="process that made"):
                trainer.fork(step)
            continue
        fork = trainer.fork(step)
        rates = [at for at, action in actions.items() if action == "rate" and at <= step]
        assert (fork.step, fork.run.parent) == (step, (run.name, step))
        assert (fork.run.config, fork.lr_scale) == (
            {"a": {"b": max([0, *rates])}},
            0.5 ** len(rates),
        )
        train(fork, actions, skip, LAST)
        np.testing.assert_equal(planted.arrays(fork), planted.arrays(trainer))
        assert fork.run.history().equals(history) and fork.epoch == trainer.epoch
        assert fork.run.changes().query("name != 'fork'").values.tolist() == changes.values.tolist()
    assert run.history().equals(history) and files(run.path / "state") == saved


@pytest.mark.slow
def test_explain_is_exact_on_both_sides_of_each_kind_of_change():
    actions = dict(zip(range(2, 12, 2), ACTIONS, strict=True))
    train(trainer := jobs.net_trainer(), actions, [5], 12)
    for step in 3, 5, 9:
        why = trainer.explain(step)
        assert why.exact
        np.testing.assert_allclose(why.examples.loss.mean(), jobs.losses(trainer)[step - 1], 1e-5)


@pytest.mark.parametrize("step", [3, 5, 7])
def test_a_fork_has_the_epochs_sums_and_outlives_its_parent(step):
    def fit(trainer, **options):
        trainer.fit(
            DATA,
            epochs=3,
            steps_per_epoch=4,
            eval_data=DATA,
            eval_every=3,
            callbacks=[log := jobs.Log()],
        )
        return [event.metrics for event in log.of("EpochEnd")], trainer.run.tensor("seen", 9)

    means, seen = fit(trainer := jobs.net_trainer(loss_fn=doubled))
    fork = trainer.fork(step, name="branch")
    shutil.rmtree(trainer.run.path)
    assert fork.model is not trainer.model and fork.run.step == step
    resumed = jobs.net_trainer(loss_fn=doubled, name="branch", resume=True)
    assert fit(resumed) == (means[step // 4 :], seen)
    assert resumed.fork(2, data=DATA).run.parent == ("branch", 2)


def test_a_fork_in_a_callback_takes_the_current_step_and_leaves_the_fit_alone():
    forks, (plain, trainer) = [], (jobs.net_trainer(noisy=True) for _ in range(2))
    plain.fit(DATA, steps=9)
    trainer.fit(
        DATA, steps=9, callbacks=[nbtrain.Every(4, lambda x: forks.extend([x.fork(), x.fork(2)]))]
    )
    assert [fork.step for fork in forks] == [4, 2, 8, 2]
    for one in trainer, *forks[:2]:
        one.fit(DATA, max_steps=9)
        np.testing.assert_equal(planted.arrays(one), planted.arrays(plain))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_is_read_again_and_left_where_it_was(workers):
    torch = need_module("torch")

    def loader():
        torch.manual_seed(0)
        rows = [{"x": np.float32(i), "name": f"n{i}"} for i in range(12)]
        return torch.utils.data.DataLoader(
            rows, 2, True, num_workers=workers, persistent_workers=bool(workers)
        )

    plain, trainer = (
        jobs.counter_trainer(loss_fn=lambda m, b: jobs.echo(m, b["x"])) for _ in range(2)
    )
    plain.fit(loader(), epochs=4)
    trainer.fit(data := loader(), steps=15)
    why = trainer.explain(9)
    assert why.exact and why.examples.name.tolist() == [f"n{x:.0f}" for x in why.examples.loss]
    assert why.batch["x"].mean() == jobs.losses(plain)[8]
    trainer.fit(data, epochs=4)
    assert jobs.losses(trainer) == jobs.losses(plain)


class Shuffler:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __iter__(self):
        self.order, self.at = self.random.permutation(6), 0
        while self.at < 6:
            self.at += 1
            yield np.full(2, self.order[self.at - 1], np.float32)


def closure():
    random = np.random.default_rng(0)
    return lambda: (np.full(2, x, np.float32) for x in random.permutation(6))


@pytest.mark.parametrize("make", [Shuffler, closure])
def test_a_loader_with_a_state_of_its_own_is_put_back(make):
    plain, trainer = jobs.counter_trainer(), jobs.counter_trainer()
    plain.fit(make(), steps=20)
    trainer.fit(data := make(), steps=8, steps_per_chunk=1)
    assert jobs.updates(trainer.fork(4)) == 4
    if make is Shuffler:  # it is read on request, from a pass that has gone by
        with pytest.warns(UserWarning, match="not exact"):
            trainer.fork(4, data=data)
    trainer.fit(data, max_steps=20)
    assert jobs.losses(trainer) == jobs.losses(plain)


def test_a_callback_that_names_the_parents_model_is_not_inherited():
    def raise_it(trainer):
        model.w[...] += 10

    seen, model = [], (trainer := jobs.counter_trainer()).model
    callbacks = [nbtrain.Every(2, raise_it), nbtrain.Every(2, lambda own: seen.append(own.model))]
    trainer.fit(jobs.numbered(9), steps=4, callbacks=callbacks)
    with pytest.warns(UserWarning, match="names the parent's"):
        (fork := trainer.fork(1)).fit()
    assert (jobs.updates(trainer), jobs.updates(fork), seen[-1]) == (24, 4, fork.model)


def kept(trainer):
    return sorted(int(path.name.split("-")[0]) for path in trainer.run.path.glob("replay/*"))


def test_the_kept_states_are_spread_evenly_and_within_their_budget(monkeypatch):
    monkeypatch.setattr(journal, "PERIOD", 0)
    monkeypatch.setattr(journal, "_SHARE", 1e9)
    (trainer := jobs.net_trainer()).fit(DATA, steps=400, callbacks=[nbtrain.Every(2, id)])
    assert kept(trainer)[0] == 0 and len(kept(trainer)) == 25
    assert max(np.diff([*kept(trainer), 400])) <= 400 / 8
    monkeypatch.setattr(kept_states, "MAX_BYTES", 5 * kept_states.size(trainer._session.live.value))
    trainer.fit(DATA, steps=50, callbacks=[nbtrain.Every(2, id)])
    assert len(kept(trainer)) == 5
    flip_a_bit(max(trainer.run.path.glob("replay/*")), 0.3)
    for step in kept(trainer):
        assert trainer.fork(step + 1).step == step + 1


def test_states_of_abandoned_steps_are_never_used():
    (trainer := jobs.counter_trainer()).fit(data := jobs.numbered(9), steps=2)
    trainer.model.w[...] += 100
    trainer.fit(data, steps=4)
    trainer.restore(2)
    assert jobs.updates(trainer.fork(4)) == 104  # until training goes on
    trainer.fit(data, steps=4)
    assert jobs.updates(trainer.fork(4)) == 4


def test_without_saving_no_state_outlives_the_process():
    (trainer := jobs.counter_trainer()).fit(jobs.numbered(9), steps=5, save_every=False)
    assert jobs.updates(trainer.fork(3)) == 3
    assert not [*trainer.run.path.parent.glob("*/replay"), *trainer.run.path.parent.glob("*/state")]


def test_a_large_model_uses_its_checkpoints_or_the_weights_that_it_is_given(monkeypatch):
    monkeypatch.setattr(kept_states, "MAX_BYTES", 0)
    monkeypatch.setenv("NBTRAIN_REPLAY_GB", "0")
    trainer, data = jobs.counter_trainer(name="job"), jobs.numbered(20)
    trainer.fit(data, steps=4)
    for saves in True, False:
        trainer.model.w[...] += 100
        saves and trainer.save()
        trainer.fit(data, steps=4)
    assert jobs.updates(trainer.fork(6)) == 106
    with pytest.warns(UserWarning, match="changed after step 8, and that state was not kept"):
        trainer.fork(10)
    with pytest.raises(ValueError, match="cannot be reached.*resume=.*save_every="):
        trainer.fork(2)
    assert jobs.updates(jobs.counter_trainer(name="job", resume=True).fork(2, data=data)) == 2


def test_a_run_of_the_first_release_can_be_explained(tmp_path):
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    stored = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "stored")
    trainer = made.trainer(made.Model(), stored)
    why = trainer.explain(2, made.DATA)
    assert why.exact and why.examples.loss.mean() == trainer.run.history().loss[2]
