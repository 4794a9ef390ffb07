"""What people log: nested dicts, tables, figures, steps and configs of many types."""

import datetime
import decimal
import fractions
import os
import sys
import types

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.tracking.format import frames
from tests.support import need_module, output_of, script, tensorboard_values


def stored(value):
    with nbtrain.track() as run:
        run.log({"x": value})
    return nbtrain.Run(run.path).tensor("x")


def test_nested_dicts_give_paths():
    with nbtrain.track() as run:
        for loss in (0.5, 0.25):
            run.log({"train": {"loss": loss, "class": {3: 1}}, "empty": {}})
        (loop := {}).update(again=loop)
        with pytest.raises(ValueError, match="contain themselves"):
            run.log(loop)
    assert run.history().to_dict() == {
        "train/loss": {1: 0.5, 2: 0.25},
        "train/class/3": {1: 1, 2: 1},
    }


DAYS = pd.to_datetime(["2026-01-01", None])
FRAMES = {
    "plain": pd.DataFrame({"text": ["é", "<b>"], "p": [0.1, np.nan], "n": [2**62, -1]}),
    "numbers": pd.DataFrame(np.eye(2, dtype=np.float16)),
    "typed": pd.DataFrame(
        {
            "kind": pd.Categorical(["b", "a"], ["b", "a", "c"], ordered=True),
            "when": DAYS.tz_localize("UTC"),
            "count": pd.array([1, None], "Int64"),
            "day": [datetime.date(2026, 1, 1), None],
            "price": [decimal.Decimal("1.10"), None],
        }
    ),
    "objects": pd.DataFrame(
        {
            "mixed": [1, "a"],
            "lists": [[1, 2], []],
            "dicts": [{"a": 1}, {"b": None}],
            "n": [2**70, 1],
        }
    ),
    "labels": pd.DataFrame([[1, 2, 3]], pd.Index(["row"], name="index"), ["a", "a", 5]),
    "dates": pd.DataFrame(np.eye(2), DAYS, DAYS),
    "grouped": pd.DataFrame({"a": [1, 1], "b": ["x", "y"], "c": [1.0, 2]})
    .groupby(["a", "b"])
    .agg(["mean", "max"]),
    "bins": pd.DataFrame({"p": pd.cut([0.1, 0.9, np.nan], 2), "n": 1}).set_index("p", drop=False),
    "periods": pd.DataFrame(
        {"a": pd.period_range("2026", periods=2), "b": pd.interval_range(0, 2)}
    ),
    "no rows": pd.DataFrame({"a": pd.Series(dtype=float)}),
    "no columns": pd.DataFrame(index=[1, 2]),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_dataframe_comes_back_whole_and_can_be_shown(name):
    pd.testing.assert_frame_equal(stored(FRAMES[name]), FRAMES[name])
    (run,) = nbtrain.runs()
    assert run.tensors().loc[0, ["shape", "kind"]].tolist() == [FRAMES[name].shape, "table"]
    assert "x</b>" in run.report("report.html").read_text()


CELLS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.lists(CELLS, max_size=4), st.text(st.characters()))
def test_any_list_with_text_comes_back_as_it_was(cells, text):
    assert repr(frames.decode(frames.encode([*cells, text]))) == repr([*cells, text])


def test_lists_of_strings_are_tables_and_lists_of_numbers_tensors():
    assert stored(["a", "b"]) == stored(np.array(["a", "b"])) == ["a", "b"]
    assert stored([["q", 1], ["r", 2]]) == [["q", 1], ["r", 2]]
    assert stored([[1, 2]]).shape == (1, 2)
    assert stored(pd.Series(["a"], name="word")).to_dict() == {"word": {0: "a"}}


def test_a_table_is_copied_when_it_is_logged_and_reaches_tensorboard():
    frame = pd.DataFrame({"a|b": [1.5]})
    with nbtrain.track() as run:
        run.log({"x": frame})
        frame.iloc[0, 0] = 2
    assert run.tensor("x").iloc[0, 0] == 1.5
    assert r"a\|b" in tensorboard_values(run.path, "x")[1][0].item().decode()


def test_figures_and_pillow_images_are_images():
    figure = need_module("matplotlib.figure").Figure(figsize=(2, 1))
    axes = figure.subplots()
    axes.set_facecolor("red")
    for value in (figure, axes, np.array([axes]), nbtrain.Image(figure, caption="red")):
        picture = stored(value)
        assert picture[len(picture) // 3, picture.shape[1] // 2].tolist() == [255, 0, 0]
    assert stored(need_module("PIL.Image").new("RGB", (3, 2))).shape == (2, 3, 3)
    assert set(nbtrain.runs()[0].tensors().kind) == {"image"}


def test_lists_of_pictures_and_the_labels_of_a_series():
    pictures = [nbtrain.Image(np.eye(size)) for size in (2, 3)]
    with nbtrain.track() as run:
        run.log({"x": pictures, "counts": pd.Series({"heron": 2, "otter": 1})})
    assert (run.tensor("x/1").shape, run.tensor("counts").tolist()) == ((3, 3), [2, 1])
    assert "otter" in run._source.reader().notes("labels/counts")[1]


def test_a_step_is_any_whole_number():
    import jax.numpy as jnp
    from flax import nnx

    torch = need_module("torch")
    makers = [float, np.float32, np.uint8, jnp.float32, decimal.Decimal, fractions.Fraction]
    makers += [lambda n: np.array([n]), lambda n: torch.tensor(float(n)), torch.tensor]
    makers += [lambda n: nnx.Variable(jnp.uint32(n))]
    with nbtrain.track() as run:
        for step, make in enumerate(makers):
            run.log({"x": step}, step=make(step))
        for wrong in (1.5, np.nan, np.inf, "3", True, np.True_, -1, np.arange(2), 1j, [1]):
            with pytest.raises(ValueError, match="whole number"):
                run.log({"x": 0}, step=wrong)
    assert run.history()["x"].to_dict() == {i: i for i in range(len(makers))}


class Base:
    lr = 0.1


class Config(Base):
    width = 8
    _private = 1

    class model:
        act = staticmethod(np.tanh)

    def describe(self): ...

    @classmethod
    def load(cls): ...


class Instance:
    __slots__ = ("lr", "unset")

    def __init__(self):
        self.lr = 0.1

    @property
    def twice(self):
        return 2 * self.lr


def config_of(config):
    with nbtrain.track(config=config) as run:
        return run.config


def test_a_config_is_whatever_holds_the_settings():
    attrs = need_module("attrs")
    whole = {"lr": 0.1, "width": 8, "model": {"act": "tanh"}}
    assert config_of(Config) == config_of(Config()) == whole
    assert config_of(Instance()) == {"lr": 0.1, "twice": 0.2}
    for slots in (True, False):
        kind = attrs.make_class("Settings", {"lr": attrs.field(default=0.1)}, slots=slots)
        assert config_of(kind(0.3)) == {"lr": 0.3}
    module = types.ModuleType("settings")
    vars(module).update(lr=0.1, sys=sys, environ=os.environ, Instance=Instance, head=Instance)
    assert config_of(module) == {"lr": 0.1, "head": "Instance"}
    for wrong in ("lr=0.1", 3, [1], object(), config_of, np.zeros(2)):
        with pytest.raises(TypeError, match="config must be"):
            nbtrain.track(config=wrong)


def test_within_a_config_such_objects_stay_text():
    settings = need_module("attrs").make_class("Settings", ["lr"])(0.1)
    assert config_of({"a": Config, "b": settings}) == {"a": "Config", "b": "Settings(lr=0.1)"}


def test_absl_flags_without_those_of_libraries():
    code = """
        import nbtrain
        from absl import app, flags
        flags.DEFINE_float("lr", 0.1, "")
        app.run(lambda _: nbtrain.track(config=flags.FLAGS).finish())
    """
    output_of(script(code, "--lr=0.5"))
    assert nbtrain.runs()[0].config == {"lr": 0.5}
