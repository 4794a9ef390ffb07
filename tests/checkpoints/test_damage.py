"""A stored run that was damaged, or copied in part: nothing is lost, and nothing passes unseen."""

import json
import re
import shutil
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from tests import jobs
from tests.fixtures import make_format_1
from tests.jobs import checkpoints, counter_trainer, losses, numbered, updates
from tests.support import ROOT, files, flip_a_bit

DATA = nbtrain.Arrays(jobs.rows(96), 32, shuffle=True)


def frozen_job(**options):
    trainable = nnx.PathContains("head")
    return jobs.net_trainer(noisy=True, trainable=trainable, name="job", resume=True, **options)


def array_file(folder):
    return max(folder.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)


def contents(folder):
    return set(files(folder).values())


@pytest.fixture
def state():
    return counter_trainer().fit(numbered(200), steps=90, save_every=30).path / "state"


@pytest.mark.parametrize("manifest", ["whole", "emptied"])
@pytest.mark.filterwarnings("ignore:.*run.json is damaged")
def test_a_run_whose_checkpoints_cannot_be_read_is_not_started_again(state, manifest):
    for path in state.glob("*/nbtrain.json"):
        path.unlink()
    if manifest == "emptied":
        (state.parent / "run.json").write_text("")
    before = files(state.parent)
    for use in (
        lambda: counter_trainer(resume=True),
        lambda: nbtrain.load(jobs.Counter(), "runs/run"),
    ):
        with pytest.raises(OSError, match="state/30/nbtrain.json.*state/60/.*state/90/"):
            use()
    assert files(state.parent) == before


def test_a_run_that_was_copied_without_its_checkpoints_is_not_started_again(state):
    shutil.rmtree(state)
    with pytest.raises(OSError, match="had a checkpoint.*state/90 is gone.*leave out resume="):
        counter_trainer(resume=True)
    assert len(nbtrain.Run(state.parent).history()) == 90


def test_a_newest_checkpoint_that_is_gone_is_missed(state):
    shutil.rmtree(state / "90")
    with pytest.warns(UserWarning, match="state/90 is gone.*now at step 60"):
        nbtrain.load(jobs.Counter(), state.parent)
    with pytest.warns(UserWarning, match="state/90 is gone.*from step 60"):
        assert counter_trainer(resume=True).step == 60


def test_a_backup_beside_a_run_does_not_take_its_place(state):
    backup = shutil.copytree(state.parent, state.parent.with_name("run.bak"))
    before = files(backup)
    run = counter_trainer(resume=True).fit(numbered(200), steps=1)
    assert (run.path, nbtrain.runs()["run"].step, files(backup)) == (state.parent, 91, before)


def test_a_first_checkpoint_that_never_became_whole_is_set_aside(capsys):
    run = counter_trainer().fit(numbered(9), steps=3, save_every=False)
    (run.path / "state/3").mkdir(parents=True)
    (run.path / "state/3/_METADATA").write_text("half")
    (trainer := counter_trainer(resume=True)).fit(numbered(9), steps=3)
    assert "kept, as unreadable-3" in capsys.readouterr().out
    assert (losses(trainer), checkpoints(trainer)) == ([0, 1, 2], [3])
    assert (run.path / "state/unreadable-3/_METADATA").read_text() == "half"


@pytest.mark.parametrize("remote", [False, True])
def test_an_unreadable_checkpoint_keeps_its_files_and_those_that_it_shares(remote, tmp_path):
    root = f"memory://{tmp_path.name}" if remote else str(tmp_path / "runs")
    fs, state = fsspec.url_to_fs(f"{root}/job/state")
    first = frozen_job(dir=root)
    first.fit(DATA, steps=4, save_every=2)
    metadata = fs.cat_file(f"{state}/4/nbtrain.json")
    fs.rm(f"{state}/4/nbtrain.json")
    with pytest.warns(UserWarning, match="state/4/nbtrain.json"):
        trainer = frozen_job(dir=root)
    trainer.model.body.bias[...] += 1
    trainer.fit(DATA, steps=4, save_every=2, keep=1)
    fs.pipe_file(f"{state}/unreadable-4/nbtrain.json", metadata)
    nbtrain.load(model := jobs.Net(noisy=True), f"{root}/job/state/unreadable-4")
    jobs.assert_same_bits((model.body, model.head), (first.model.body, first.model.head))


def test_pruning_leaves_what_it_does_not_know():
    trainer = counter_trainer()
    state = trainer.fit(numbered(20), steps=4, save_every=2).path / "state"
    (state / "2/nbtrain.json").unlink()
    for name in (".notes", "frozen-yoghurt", "007"):
        (state / name).mkdir()
        (state / name / "mine").write_text(name)
    before = {k: v for k, v in files(state).items() if k.relative_to(state).parts[0] != "4"}
    trainer.fit(numbered(20), steps=4, save_every=2, keep=1)
    assert before.items() <= files(state).items()
    assert not (state / "4").exists()


def test_a_kill_while_a_checkpoint_is_replaced_leaves_the_earlier_one():
    state = counter_trainer().fit(numbered(9), steps=3).path / "state"
    (state / "3").rename(state / ".3.old")
    trainer = counter_trainer(resume=True)
    trainer.fit(numbered(9), steps=1, save_every=False)
    assert (updates(trainer), [path.name for path in state.iterdir()]) == (4, ["3"])


def test_a_flipped_bit_is_an_error_whose_line_goes_on_from_the_checkpoint_before(state):
    flip_a_bit(file := array_file(state / "90"))
    with pytest.raises(OSError, match=f"(?s){file}.*which=60"):
        nbtrain.load(jobs.Counter(), state.parent)
    with pytest.raises(OSError, match=str(file)):
        nbtrain.load(jobs.Counter(), state / "90")
    with pytest.raises(OSError, match=f"(?s){file}.*step 60") as raised:
        counter_trainer(resume=True)
    exec(str(raised.value).splitlines()[-1].strip())
    assert updates(counter_trainer(resume=True)) == 60


def test_a_checkpoint_that_was_found_damaged_is_set_aside_with_the_later_steps():
    trainer = counter_trainer()
    state = trainer.fit(numbered(9), steps=4, save_every=2).path / "state"
    flip_a_bit(array_file(state / "4"))
    damaged = contents(state / "4")
    with pytest.raises(OSError, match=r"Trainer.s restore\(2\)"):
        trainer.restore()
    assert updates(trainer) == 4
    trainer.restore(2)
    trainer.fit(numbered(9), steps=2)
    assert (checkpoints(trainer), contents(Path("runs/run-abandoned/state/4"))) == ([2, 4], damaged)


def test_damage_to_shared_parameters_offers_no_checkpoint_that_shares_them():
    state = frozen_job().fit(DATA, steps=4, save_every=2).path / "state"
    flip_a_bit(file := array_file(state / "frozen-2"))
    with pytest.raises(OSError, match=f"(?s){file}.*No earlier checkpoint"):
        frozen_job()


def test_shared_parameters_that_were_deleted_are_saved_again():
    trainer = frozen_job()
    shutil.rmtree(trainer.fit(DATA, steps=2).path / "state/frozen-2")
    trainer.fit(DATA, steps=2)
    jobs.assert_same_bits(frozen_job().model, trainer.model)


def test_a_changed_digit_in_the_metadata_is_damage(state):
    path = state / "90/nbtrain.json"
    path.write_text(path.read_text().replace('"index": 90', '"index": 80'))
    with pytest.warns(UserWarning, match="90/nbtrain.json"):
        assert counter_trainer(resume=True).step == 60


def test_a_flipped_bit_in_an_export():
    flip_a_bit(path := jobs.net_trainer().export("net.safetensors"), 0.99)
    with pytest.raises(OSError, match="net.safetensors, head.kernel is not what was exported"):
        nbtrain.load(jobs.Net(), path)


def test_a_resume_misses_history_that_was_cut_off(state):
    (path,) = (state.parent / "data").iterdir()
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(UserWarning, match="parquet is (cut short|damaged)"):
        assert counter_trainer(resume=True).step == 90


def test_a_resume_misses_history_that_was_cut_off_a_run_of_the_first_release(tmp_path):
    jobs.mesh(2)
    stored = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "stored")
    assert "sizes" not in json.loads((stored / "trained/run.json").read_text())
    path = stored / "trained/data/000003.rec"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.warns(UserWarning, match="000003.rec is cut short"):
        make_format_1.trainer(make_format_1.Model(), stored)


def outcome(trainer):
    run = trainer.run
    state = jobs.arrays_of((trainer.model, trainer.optimizer))
    return state, trainer.step, run.history().to_dict(), run.replicas("loss").to_dict()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A run that went back once, and what resuming it gives at each of its checkpoints."""
    root = tmp_path_factory.mktemp("stored")
    trainer = frozen_job(dir=root, config={"lr": 0.25})
    trainer.fit(DATA, steps=4, save_every=2, display="none")
    trainer.restore(2)
    trainer.fit(DATA, steps=3, display="none")
    copy = shutil.copytree(root, tmp_path_factory.mktemp("copy") / "runs")
    return root, outcome(frozen_job(dir=copy, config={"lr": 0.25}))


def resume_after(stored, tmp_path, pick, harm, where=0.5, bit=0):
    root = Path(shutil.copytree(stored[0], tmp_path / "runs"))
    file = pick(sorted(files(root / "job")))
    size = file.stat().st_size
    if harm == "remove":
        file.unlink()
    elif harm == "truncate":
        file.write_bytes(file.read_bytes()[: int(where * size)])
    elif size:
        flip_a_bit(file, where, bit)
    others = {k: v for k, v in files(root).items() if k not in (file, root / "job/run.json")}
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            found, said = outcome(trainer := frozen_job(dir=root, config={"lr": 0.25})), ""
            trainer.save()
        except (OSError, ValueError, KeyError) as error:
            found, said = None, str(error)
    said += "".join(str(warning.message) for warning in seen)
    name = file.relative_to(root / "job").as_posix()
    if name not in said:
        np.testing.assert_equal(found, stored[1], err_msg=f"{harm} {name}: {said}")
    # The save has replaced the checkpoint that was resumed.
    kept, replaced = contents(root), found and root / f"job/state/{found[1]}"
    assert [k for k, v in others.items() if v not in kept and replaced not in k.parents] == []
    shutil.rmtree(root)


def test_without_any_one_file_a_resume_is_right_or_names_it(stored, tmp_path):
    for index in range(len(files(stored[0] / "job"))):
        resume_after(stored, tmp_path, lambda paths, index=index: paths[index], "remove")


@settings(max_examples=60)
@given(
    st.sampled_from(["run.json", "data/", "nbtrain.json", "tfevents", "/d/", ""]),
    st.integers(0, 99),
    st.sampled_from(["flip", "flip", "truncate", "remove"]),
    st.integers(0, 999),
    st.integers(0, 7),
)
@pytest.mark.slow
def test_with_any_one_file_damaged_a_resume_is_right_or_names_it(
    stored, tmp_path, kind, index, harm, where, bit
):
    def pick(paths):
        paths = [path for path in paths if re.search(kind, str(path))]
        return paths[index % len(paths)]

    shutil.rmtree(tmp_path / "runs", ignore_errors=True)
    resume_after(stored, tmp_path, pick, harm, where / 1000, bit)
