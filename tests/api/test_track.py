import argparse
import dataclasses
import enum
import math
import shutil
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nbtrain
from tests.support import need, need_module, output_of, script

names = st.text(min_size=1, max_size=30)
numbers = st.floats() | st.integers() | st.booleans() | st.integers(-(2**80), 2**80)
dtypes = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()
dtypes |= arrays.floating_dtypes() | arrays.complex_number_dtypes()
tensors = arrays.arrays(dtypes, arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4))


def same(a, b):
    """Python compares an int with a float exactly; numpy would round the int first."""
    a = a.item() if isinstance(a, np.generic) else a
    return a == b or (a != a and b != b)


@settings(max_examples=150)
@given(
    name=names.filter(str.strip),
    keys=st.lists(names, min_size=1, max_size=3, unique=True),
    calls=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2), numbers | tensors | st.text())),
    flush_every=st.integers(1, 9),
)
def test_what_is_logged_comes_back(name, keys, calls, flush_every):
    kept = {float: {}, np.ndarray: {}, str: {}}
    with tempfile.TemporaryDirectory() as folder:
        with nbtrain.track(name, dir=folder) as live:
            for i, (step, which, value) in enumerate(calls):
                kind = type(value) if type(value) in kept else float
                key = keys[which % len(keys)] + kind.__name__
                live.log({key: value}, step=step * 2**40)
                kept[kind].setdefault(key, {})[step * 2**40] = value
                if i % flush_every == 0:
                    live.history()
        for run in (live, nbtrain.runs(folder)[name]):
            history = run.history()
            assert (run.name, run.path.parent) == (name, Path(folder))
            assert list(history) == list(kept[float])
            for key, values in kept[float].items():
                assert all(same(history[key][at], values.get(at, math.nan)) for at in history.index)
                assert same(run.summary[key], values[max(values)])
            for key, values in kept[np.ndarray].items():
                for step, value in values.items():
                    native = value.astype(value.dtype.newbyteorder("="))
                    np.testing.assert_array_equal(run.tensor(key, step), native, strict=True)
            for key, values in kept[str].items():
                assert run.history(key)[key].to_dict() == values


def test_the_step_moves_on_when_a_key_repeats():
    with nbtrain.track() as run:
        for values in ({"a": 1}, {"b": 2}, {"a": 3, "c": 4}):
            run.log(values)
        run.log({"a": 5}, step=np.int64(10))
        run.log({"a": 6})
    assert run.history()["a"].to_dict() == {1: 1, 2: 3, 10: 5, 11: 6}
    assert (run.step, run.status, run.summary) == (11, "finished", {"a": 6, "b": 2, "c": 4})
    with pytest.raises(RuntimeError, match="resume=True"):
        run.log({"a": 7})
    with pytest.raises(RuntimeError, match="pass step=11"):
        nbtrain.Run(run.path).log({"a": 7})


def test_values_are_kept_as_they_were_when_logged():
    import jax

    torch = need_module("torch")
    plain, tensor, donated = np.zeros(2), torch.zeros(2, requires_grad=True), jax.numpy.zeros(2)
    narrow = {
        name: np.array([0.5, -3], getattr(ml_dtypes, name))
        for name in ("bfloat16", "float8_e4m3fn")
    }
    with nbtrain.track() as run:
        run.log({"plain": plain, "torch": tensor, "jax": donated, "list": [0, 0], **narrow})
        run.log({"loss": (tensor + 1.5).mean(), "half": torch.tensor([0.5], dtype=torch.bfloat16)})
        run.log({"scalar": jax.numpy.bfloat16(0.25), "image": nbtrain.Image(torch.ones(3, 2, 2))})
        plain += 1
        tensor.data += 1
        donated.delete()
    assert [run.tensor(key).tolist() for key in ("plain", "torch", "jax", "list")] == [[0, 0]] * 4
    assert run.summary == run.history().iloc[0].to_dict() == {"loss": 1.5, "scalar": 0.25}
    assert (run.tensor("half").dtype, run.tensor("image").shape) == (ml_dtypes.bfloat16, (3, 2, 2))
    for name, array in narrow.items():
        np.testing.assert_array_equal(run.tensor(name), array, strict=True)


def test_logging_does_not_wait_for_the_device():
    import jax

    @jax.jit
    def slow(x):
        return jax.lax.fori_loop(0, 150, lambda i, x: jax.numpy.tanh(x @ x), x).sum()

    x = jax.numpy.eye(700)
    with nbtrain.track(display="text") as run:
        run.log({"value": slow(x)})
        run.log({"value": (pending := slow(x))})
        assert not pending.is_ready()
    assert run.summary["value"] == float(pending)


def test_other_values_are_skipped_with_one_warning():
    with nbtrain.track() as run, pytest.warns(UserWarning) as seen:
        for _ in range(3):
            run.log({"model": object(), "none": None, 5: 1.0, "names": {"a"}, "loss": 1.0})
    assert len(seen) == 4
    assert "'model': its value is a object" in str(seen[0].message)
    assert seen[0].filename == __file__
    assert run.history().to_dict("list") == {"loss": [1, 1, 1]}


def test_limits_refuse_the_value_and_keep_the_others():
    with nbtrain.track() as run:
        with pytest.raises(ValueError, match="limit for one value is 256 MiB"):
            run.log({"huge": np.broadcast_to(0.0, (10**6, 10**6)), "loss": 1})
        with pytest.raises(ValueError, match="longer than 1,000"):
            run.log({"k" * 1001: 1})
        with pytest.raises(ValueError, match="past 10,000 keys"):
            run.log({f"loss {i}": 1 for i in range(10_001)})
        with pytest.raises(ValueError, match="step must be"):
            run.log({"loss": 1}, step=-1)
    assert run.summary["loss"] == 1
    loop = {}
    loop["self"] = loop
    for config, message in (
        (loop, "32 deep"),
        ({"x": np.broadcast_to(0, (10**9,))}, "100,000 values"),
    ):
        with pytest.raises(ValueError, match=message):
            nbtrain.track(config=config)


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    shape: tuple = (1, 2)


def test_configs_of_all_kinds_share_one_table():
    rich = {
        "none": None,
        "net": {"depth": np.int64(3), "$float": math.inf},
        "list": [1, "a"],
        "dtype": np.dtype("float32"),
        "type": np.float16,
        "path": Path("/data"),
        "seed": 2**63 - 1,
        "mode": enum.Enum("Mode", "FAST").FAST,
        "act": math.sin,
        "loss": "l2",
    }
    for name, config in (
        ("rich", rich),
        ("class", Settings()),
        ("args", argparse.Namespace(lr=0.5)),
    ):
        with nbtrain.track(name, config=config) as run:
            run.log({"loss": 1.0})
    table = nbtrain.runs().table()
    assert table.loc["rich"].drop(["lr", "shape", "act"]).to_dict() == {
        "status": "finished",
        "step": 1,
        "none": None,
        "net.depth": 3,
        "net.$float": math.inf,
        "list": [1, "a"],
        "dtype": "float32",
        "type": "float16",
        "path": "/data",
        "seed": 2**63 - 1,
        "mode": "FAST",
        "config.loss": "l2",
        "loss": 1.0,
    }
    assert list(table.query("lr > 0.2").index) == ["args"]
    nbtrain.track("rich", config=rich, resume=True).finish()


@pytest.mark.parametrize("name", ["../x", "a/b: c", "..", "/etc", "checkpoints", "é" * 400])
def test_any_name_stays_inside_the_runs_folder(name, tmp_path):
    for _ in range(2):
        nbtrain.track(name).finish()
    assert [run.name for run in nbtrain.runs()] == [name, f"{name}-2"]
    assert {run.path.resolve().parent for run in nbtrain.runs()} == {tmp_path / "runs"}
    assert not (tmp_path / "runs" / "checkpoints").exists()


def test_resume_goes_on_or_goes_back():
    first = nbtrain.track("job", config={"lr": 1}, resume=True)
    for value in range(5):
        first.log({"a": value})
    with pytest.raises(ValueError, match="lr: was 1, is 2"):
        nbtrain.track("job", config={"lr": 2}, resume=True)
    with nbtrain.track("job", resume=True) as run:  # the cell is run again, without a finish
        run.log({"a": 5})
    assert (run.history()["a"].tolist(), run.config) == ([*range(6)], {"lr": 1})
    with nbtrain.track("job", resume=True) as run:
        run.rewind(2)
        run.log({"a": 30})
    assert (run.history()["a"].to_dict(), run.step) == ({1: 0, 2: 1, 3: 30}, 3)


@pytest.mark.parametrize(("ending", "status"), [("", "finished"), ("1 / 0", "failed")])
def test_a_script_that_forgets_finish(ending, status):
    output_of(
        script(f"import nbtrain; nbtrain.track().log({{'a': 1}}); {ending}"), int(bool(ending))
    )
    run = nbtrain.runs()[0]
    assert (run.status, run.summary) == (status, {"a": 1})


def test_provenance(tmp_path, monkeypatch):
    need(shutil.which("git"), "git")

    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def provenance():
        with nbtrain.track() as run:
            assert "hunter2" not in (run.path / "run.json").read_text()
            return run.provenance

    monkeypatch.setenv("SECRET", "hunter2")
    assert provenance()["git"] is None
    (tmp_path / "train.py").write_text("1")
    git("init"), git("add", "train.py"), git("commit", "-m", "first")
    assert provenance()["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    (tmp_path / "train.py").write_text("2")
    found = provenance()
    assert (found["git"]["dirty"], found["packages"]["numpy"]) == (True, np.__version__)
    assert found["devices"]


def test_an_earlier_explicit_step_does_not_move_the_automatic_one():
    with nbtrain.track() as run:
        for loss in range(6):
            run.log({"loss": loss})
            run.log({"accuracy": 0.5}, step=loss // 3)
    assert run.history("loss")["loss"].tolist() == [*range(6)]


def test_a_resume_that_logs_its_opening_values_again_drops_nothing():
    for losses in ((1, 2, 3), (4,)):
        with nbtrain.track(resume=True) as run:
            run.log({"parameters": 10}, step=0)
            for loss in losses:
                run.log({"loss": loss}, step=loss)
    assert run.history("loss")["loss"].tolist() == [1, 2, 3, 4]


def test_string_enums_masks_and_pillow_images():
    key = enum.Enum("Key", {"LOSS": "loss"}, type=str).LOSS
    picture = nbtrain.Image(need_module("PIL.Image").new("RGB", (3, 2)))
    with nbtrain.track() as run:
        run.log({key: 1, "masked": np.ma.array([1, 2], mask=[0, 1]), "picture": picture})
    assert (list(run.history()), run.tensor("picture").shape) == (["loss"], (2, 3, 3))
    np.testing.assert_array_equal(run.tensor("masked"), [1, np.nan])


@pytest.mark.parametrize("name", ["node_modules", "site-packages"])
def test_a_run_is_found_under_a_name_that_the_search_skips(name):
    with nbtrain.track(name, display="none") as run:
        run.log({"loss": 1})
    assert [one.name for one in nbtrain.runs()] == [name]


def test_a_report_draws_a_matrix_with_both_extremes_of_float64():
    with nbtrain.track(display="none") as run:
        run.log({"extremes": np.nan_to_num(np.array([[np.inf, -np.inf], [0, 1]]))})
    assert "1.80e+308" in run.report("a.html").read_text()
