import gzip
import json

import jax
import pytest

import nbtrain
from tests import jobs

DATA = nbtrain.Arrays(jobs.rows(70), 8, shuffle=True)


def marked_steps(run, folder="*"):
    (path,) = run.path.glob(f"plugins/profile/{folder}/*.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return sorted(int(x["args"]["step_num"]) for x in events if "step_num" in x.get("args", {}))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.first_case
def test_a_profile_marks_just_its_steps_and_changes_no_bit(background, capsys):
    plain, trainer = jobs.net_trainer(noisy=True), jobs.net_trainer(noisy=True)
    plain.fit(DATA, epochs=3, eval_data=DATA)
    trainer.fit(DATA, epochs=3, eval_data=DATA, profile=(7, 12), background=background)
    run = trainer.wait()
    assert marked_steps(run) == [*range(7, 13)]
    assert run.history().equals(plain.run.history())
    jobs.assert_same_bits(trainer.model, plain.model)
    path = run.path
    run.delete()
    assert not path.exists()


def test_the_loss_the_gradient_and_the_update_have_names():
    hlo = jobs.net_trainer().dry_run(DATA).hlo
    assert all(x in hlo for x in ("gradient/jvp(loss)", "transpose(jvp(loss))", "/update/"))


def test_a_fit_that_fails_leaves_its_profile_and_a_free_profiler():
    def batches():
        yield from jobs.numbered(5)
        raise KeyError("torn")

    trainer = jobs.counter_trainer()
    with pytest.raises(KeyError):
        trainer.fit(batches(), steps=20, profile=(3, 9), save_every=False)
    assert marked_steps(trainer.run) == [3, 4, 5]
    assert marked_steps(
        jobs.counter_trainer().fit(jobs.numbered(3), epochs=1, profile=(1, 1), save_every=False)
    ) == [1]


def test_profiles_that_follow_at_once_are_all_kept():
    trainer, batches = jobs.counter_trainer(), jobs.numbered(6)
    for first in 1, 3, 5:
        trainer.fit(batches, steps=2, profile=(first, first + 1), save_every=False)
    for first in 1, 3, 5:
        assert marked_steps(trainer.run, f"steps-{first}-{first + 1}") == [first, first + 1]


def test_a_profiler_in_use_costs_no_step():
    trainer = jobs.counter_trainer()
    with jax.profiler.trace("mine"), pytest.warns(UserWarning, match="could not be started"):
        trainer.fit(jobs.numbered(5), epochs=1, profile=(2, 3))
    assert jobs.losses(trainer) == [*range(5)]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (True, "first and the last"),
        ((0, 3), "at least 1"),
        ((5, 2), "must span"),
        ((1, 2000), "must span"),
        ((11, 12), "ends at step 10"),
    ],
)
def test_steps_that_cannot_be_profiled_are_refused_before_training(profile, words):
    trainer = jobs.counter_trainer()
    with pytest.raises((TypeError, ValueError), match=words):
        trainer.fit(jobs.numbered(5), steps=10, profile=profile, save_every=False)
    assert trainer.step == 0


def test_steps_that_are_past_or_never_come_are_named(capsys):
    trainer = jobs.counter_trainer()
    with pytest.warns(UserWarning, match="ended before step 9"):
        trainer.fit(jobs.numbered(5), epochs=1, profile=(9, 10))
    trainer.fit(jobs.numbered(5), epochs=2, profile=(2, 3))
    assert "steps 2 to 3 are not profiled" in "".join(capsys.readouterr())
    assert trainer.step == 10 and not (trainer.run.path / "plugins").exists()
