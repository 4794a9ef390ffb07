"""Going back in a run loses nothing: what training on would drop becomes a run of its own."""

import json
import os
import random
import shutil
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.checkpoints import array_store, parking
from nbtrain.session import abandoning
from tests import jobs
from tests.jobs import X, checkpoints, line_data, line_trainer
from tests.support import files

DATA = line_data()
NAN_AT_STEP_8 = line_data(np.where(np.arange(64)[:, None] == 60, np.nan, X))


def losses(run):
    return run.history()["loss"].dropna().to_dict()


def saved(run):
    return sorted(int(path.name) for path in run.path.glob("state/[0-9]*"))


def diverged(**options):
    with pytest.warns(UserWarning, match="diverged at step 8"):
        return line_trainer(name="a", **options).fit(NAN_AT_STEP_8, steps=20)


def test_building_a_trainer_and_forking_change_no_byte():
    run = diverged(config={"lr": 1})
    before = files(run.path)
    trainer = line_trainer(name="a", resume="force", config={"lr": 2})
    assert (trainer.step, trainer.run.step, trainer.run.status) == (0, 8, "diverged")
    fork = trainer.fork(7, data=NAN_AT_STEP_8)
    assert fork.fit(NAN_AT_STEP_8, max_steps=20, skip="non-finite").status == "finished"
    assert files(run.path) == before


def test_a_diverged_tail_is_set_aside_when_training_goes_on(capsys):
    before = diverged(config={"lr": 1}).history()
    run = line_trainer(name="a", resume="force", config={"lr": 2}).fit(DATA, steps=4)
    aside, newest = nbtrain.runs()
    assert "kept as the run 'a-abandoned'" in capsys.readouterr().out
    assert (newest.path, run.status, run.step, run.config) == (run.path, "finished", 4, {"lr": 2})
    assert (aside.status, aside.step, aside.config) == ("diverged", 8, {"lr": 1})
    assert (aside.tags, aside.parent) == (["abandoned"], ("a", 0)) and aside.history().equals(
        before
    )
    assert nbtrain.runs()["a"].path == line_trainer(name="a", resume="force").run.path == run.path
    why = line_trainer(resume=aside, config={"lr": 1}).explain(data=NAN_AT_STEP_8)
    assert (why.step, why.exact) == (8, True)


@pytest.mark.parametrize("root", ["runs", "memory://going-back"])
def test_training_after_a_restore_moves_the_later_checkpoints(root):
    def make(**options):
        model, is_w = {"w": jnp.zeros(4), "base": jnp.arange(3.0)}, lambda name: name == "w"
        return line_trainer(model=model, trainable=is_w, dir=root, **options)

    trainer = make(name="a")
    before = losses(trainer.fit(DATA, steps=30, save_every=10))
    weights = trainer.model["w"]
    trainer.restore(10)
    trainer.update(lr_scale=0.5, config={"slower": True})
    run = trainer.fit(DATA, steps=5)
    aside = nbtrain.runs(root, tag="abandoned")[0]
    assert (losses(aside), aside.config, run.step) == (before, {}, 15)
    with pytest.raises(ValueError, match=r"\[10, 15\]"):
        trainer.restore(20)
    run.delete()
    again = make(resume=aside)
    assert (again.step, again.model["base"].tolist()) == (30, [0, 1, 2])
    np.testing.assert_array_equal(again.model["w"], weights)
    again.restore(20)


def test_an_ended_run_without_a_checkpoint_is_set_aside_and_a_crash_is_not():
    def copy(trainer):
        trainer.run._source.writer.flush()
        shutil.copytree(trainer.run.path, "crashed/a")

    line_trainer(name="a").fit(DATA, steps=9, save_every=False, callbacks=[nbtrain.Every(9, copy)])
    crashed = "crashed/a/run.json"
    with open(crashed, "r+") as file:
        manifest = json.load(file) | {"status": "running", "heartbeat": 1, "writer": {}}
        file.truncate(file.seek(0) or file.write(json.dumps(manifest)))
    for root, steps in ("runs", [9, 3]), ("crashed", [3]):
        line_trainer(name="a", dir=root, resume=True).fit(DATA, steps=3)
        assert [run.step for run in nbtrain.runs(root)] == steps


def test_a_fit_that_makes_no_step_leaves_the_tail():
    before = diverged().history()
    run = line_trainer(name="a", resume=True).fit(DATA, steps=4, callbacks=[lambda t, e: t.stop()])
    assert (len(nbtrain.runs()), run.status, run.step) == (1, "diverged", 8)
    assert nbtrain.Run(run.path).history().equals(before)


class Killed(BaseException):
    pass


def test_setting_aside_outlasts_a_kill_at_each_rename(monkeypatch):
    trainer = line_trainer(name="a")
    before = losses(trainer.fit(DATA, steps=30, save_every=10))
    trainer.restore(10)
    real, kills = abandoning.go_on, []

    def copying(writer):
        """The folders as a kill just before each rename would leave them."""

        def replace(*names, real=os.replace):
            kills.append(shutil.copytree("runs", f"killed-{len(kills)}"))
            real(*names)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            real(writer)

    with monkeypatch.context() as patch:
        patch.setattr(abandoning, "go_on", copying)
        trainer.fit(DATA, steps=1, save_every=False)
    assert len(kills) > 6
    for root in kills:
        for path in trainer.run.path.parent.parent.glob(f"{root}/*/run.json"):
            manifest = json.loads(path.read_text()) | {"heartbeat": 1, "writer": {}}
            path.write_text(json.dumps(manifest))
        line_trainer(name="a", dir=root, resume=True).fit(DATA, steps=1)
        aside, run = nbtrain.runs(root)
        assert (saved(aside), saved(run), aside.tags) == ([20, 30], [10, 11], ["abandoned"])
        assert losses(aside) == before and aside.status == "finished"


def test_when_it_cannot_be_set_aside_no_step_is_made(monkeypatch):
    trainer = line_trainer(name="a")
    before = losses(trainer.fit(DATA, steps=20, save_every=10))
    trainer.restore(10)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(nbtrain.tracking.read.catalog, "create", lambda *_: open("/full/disk"))  # noqa: SIM115
        trainer.fit(DATA, steps=10)
    assert (trainer.step, checkpoints(trainer)) == (10, [10, 20])
    trainer.fit(DATA, steps=1)
    assert losses(nbtrain.runs()["a-abandoned"]) == before


def test_tables_groups_and_sweeps_pass_an_abandoned_run_over():
    def sweep(steps):
        make, options = lambda lr: line_trainer(optax.sgd(lr)), {"name": "s", "resume": True}
        return nbtrain.sweep(
            make, {"lr": [0.01]}, DATA, max_steps=steps, save_every=False, **options
        )

    for steps in 4, 6, 8:
        (member,) = sweep(steps)
    runs = nbtrain.runs()
    assert [run.step for run in runs] == [4, 6, 8] and member.name == "s-lr=0.01"
    assert len(runs.table()) == 3 and list(runs.table(best=("loss", "min")).index) == [member.name]
    assert runs.table(group_by="lr")[["runs", "step"]].values.tolist() == [[1, 8]]
    assert "1 finished" in runs.report("all.html", group_by="lr").read_text()


def test_of_two_trainers_the_first_to_change_the_run_has_it():
    first = line_trainer(name="a")
    first.fit(DATA, steps=8)
    second = line_trainer(name="a", resume=True)
    assert second.explain(3, DATA).exact
    nbtrain.Run(first.run.path).log({"score": 1})
    first.fit(DATA, steps=8)
    third = line_trainer(name="a", resume=True)
    third.restore(8)
    for trainer in first, second:
        calls = trainer.explain, trainer.fork, trainer.save, trainer.restore, trainer.update
        for call in (
            *calls,
            lambda t=trainer: t.fit(DATA, steps=1),
            lambda t=trainer: t.run.log({"x": 1}),
        ):
            with pytest.raises(RuntimeError, match="taken over"):
                call()
    assert third.fit(DATA, steps=1).step == 9


def test_keep_stays_with_the_run():
    trainer = line_trainer(name="a")
    trainer.fit(DATA, steps=5, save_every=1, keep=None)
    trainer.fit(DATA, steps=1)
    trainer = line_trainer(name="a", resume=True)
    trainer.fit(DATA, steps=1)
    fork = trainer.fork()
    fork.fit(DATA, steps=3, save_every=1)
    assert (checkpoints(trainer), checkpoints(fork)) == ([*range(1, 8)], [7, 8, 9, 10])
    trainer.fit(DATA, steps=1, keep=3)
    trainer.fit(DATA, steps=1)
    assert checkpoints(trainer) == [7, 8, 9]


def test_a_run_that_has_not_stored_its_keep_loses_no_checkpoint(capsys):
    path = line_trainer(name="a").fit(DATA, steps=4, save_every=1, keep=9).path / "run.json"
    path.write_text(
        json.dumps({k: x for k, x in json.loads(path.read_text()).items() if k != "keep"})
    )
    assert saved(line_trainer(name="a", resume=True).fit(DATA, steps=1)) == [1, 2, 3, 4, 5]
    assert "keeps all its checkpoints" in capsys.readouterr().out


@pytest.mark.parametrize("goes_on", [True, False], ids=["pruned", "replaced"])
def test_a_checkpoint_is_on_the_disk_before_an_older_one_goes(monkeypatch, goes_on):
    trainer, synced, at_the_removal = line_trainer(), set(), []
    trainer.fit(DATA, steps=1, keep=1)

    def replace(source, target, real=os.replace):
        if os.path.basename(source) == "1":
            at_the_removal.append(set(synced))
        real(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", replace)
    trainer.fit(DATA, steps=1) if goes_on else trainer.save()
    new = trainer.run.path / f"state/{trainer.step}"
    assert at_the_removal[0] >= {path.stat().st_ino for path in (new, *new.rglob("*"))}


def test_an_interrupted_restore_changes_nothing(monkeypatch):
    monkeypatch.setattr(parking, "BULKY_BYTES", 0)
    monkeypatch.setattr(parking, "_LARGE_BYTES", 0)
    trainer, twin = (
        jobs.net_trainer(optimizer=optax.adam(0.1), fsdp=True, devices=2) for _ in "ab"
    )
    data = [jobs.rows(8)]
    for one in trainer, twin:
        one.fit(data, steps=4, save_every=2)

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(array_store, "read", interrupted)
        trainer.restore(2)
    jobs.assert_same_bits(trainer.optimizer, twin.optimizer)
    assert trainer.fit(data, steps=2).history().equals(twin.fit(data, steps=2).history())


class Ledger:
    """What each run has shown, by the run's first name. It must stay somewhere."""

    def __init__(self):
        self.values, self.checkpoints = {}, {}

    def check(self, trainer, *, hidden=False, pruned_to=None):
        name = trainer.run.name
        family = [run for run in nbtrain.runs() if run.name.partition("-abandoned")[0] == name]
        values = {
            (key, step, repr(value))
            for run in family
            for key, column in run.history().items()
            for step, value in column.dropna().items()
        }
        held = {
            json.loads(path.read_text())["checksum"]: int(path.parent.name)
            for run in family
            for path in run.path.glob("state/[0-9]*/nbtrain.json")
        }
        own = saved(trainer.run)
        for _, step in self.checkpoints.get(name, {}).items() - held.items():
            assert pruned_to and step < own[0] and len(own) == pruned_to, (step, own)
        assert hidden or values >= self.values.get(name, set())
        self.checkpoints[name], self.values[name] = held, values | self.values.get(name, set())


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 16))]
)
def test_nothing_vanishes_in_any_mix_of_calls(seed):
    dice, ledger, trainer = random.Random(seed), Ledger(), line_trainer(name="a")
    keep, is_restored, is_broken = 3, False, False
    trainer.fit(DATA, steps=4, save_every=2)
    for number in range(14):
        ledger.check(trainer, hidden=is_restored, pruned_to=keep)
        action = dice.choice(
            ["fit", "fit", "diverge", "resume", "restore", "fork", "log", "later log"]
        )
        if action == "resume" or (is_broken and action in ("fit", "diverge")):
            trainer, is_broken = line_trainer(name=trainer.run.name, resume=True), False
        if action in ("fit", "diverge"):
            options = dice.choice(
                [{}, {"save_every": False}, {"save_every": 2}, {"keep": None}, {"keep": 2}]
            )
            trainer.update(lr_scale=dice.random())
            with warnings.catch_warnings(action="ignore"):
                data, steps = (DATA, dice.randint(1, 5)) if action == "fit" else (NAN_AT_STEP_8, 8)
                is_broken = trainer.fit(data, steps=steps, **options).status == "diverged"
            keep, is_restored = options.get("keep", keep), False
        elif action == "restore" and (steps := saved(trainer.run)):
            trainer.restore(dice.choice(steps))
            is_restored, is_broken = True, False
        elif action == "fork" and not is_broken:
            fork = trainer.fork(trainer.step, name=f"fork{number}")
            ledger.check(trainer, hidden=is_restored)
            trainer, is_restored = fork, False
        elif action.endswith("log"):
            (trainer.run if action == "log" else nbtrain.Run(trainer.run.path)).log(
                {f"k{number}": 1}
            )
    line_trainer(name=trainer.run.name, resume=True).fit(DATA, steps=1)
    ledger.check(trainer, pruned_to=keep)


def test_an_attempt_keeps_its_config_after_a_forced_resume_and_a_restore():
    line_trainer(name="a", config={"lr": 1}).fit(DATA, steps=6, save_every=2)
    trainer = line_trainer(name="a", config={"lr": 2}, resume="force")
    trainer.restore(2)
    assert trainer.fit(DATA, steps=1).config == {"lr": 2}
    assert nbtrain.runs()["a-abandoned"].config == {"lr": 1}


@pytest.mark.parametrize("added", ["a fit", "a value"])
def test_a_crash_takes_along_nothing_that_training_would_not_compute_again(added):
    def copy_as_a_kill_leaves_it(trainer):
        trainer.run._source.writer.flush()
        shutil.copytree(trainer.run.path, "killed/a")
        fields = json.loads((path := Path("killed/a/run.json")).read_text())
        path.write_text(json.dumps(fields | {"status": "crashed"}))

    trainer = line_trainer(name="a")
    if added == "a fit":
        trainer.fit(DATA, steps=4, save_every=False).log({"bleu": 3})
    trainer.fit(DATA, max_steps=6, callbacks=[nbtrain.Every(6, copy_as_a_kill_leaves_it)])
    if added == "a value":
        nbtrain.Run("killed/a").log({"bleu": 3})
    line_trainer(name="a", dir="killed", resume=True).fit(DATA, steps=1)
    assert nbtrain.runs("killed")["a-abandoned"].summary["bleu"] == 3
