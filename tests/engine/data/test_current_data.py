"""Each call takes the data as it is then, and as its owner means it."""

import io
import json
import os

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nbtrain
from nbtrain.engine import digests
from nbtrain.engine.data import contents
from nbtrain.engine.mesh import MeshConfig
from tests.jobs import line_trainer
from tests.support import need_module


def read(data, key="x", trainer=None):
    return (trainer or line_trainer()).predict(data, lambda _, batch: batch[key]).tolist()


def aligned(values):
    """On a CPU, JAX takes such an array without a copy."""
    raw = np.zeros(values.nbytes + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("on_the_device", [True, False])
@pytest.mark.parametrize("kind", ["numpy", "list", "jax", "frame"])
def test_arrays_that_are_changed_in_place(kind, on_the_device, monkeypatch):
    if not on_the_device:
        monkeypatch.setattr(MeshConfig, "room_for_data", lambda self: 0)
    make = {"list": list, "jax": jnp.array}.get(kind, np.array)
    columns = {"x": aligned(np.arange(16, dtype=np.float32)), "y": make(range(16))}
    columns = pd.DataFrame(columns) if kind == "frame" else columns
    data = nbtrain.Arrays(columns, 4)
    trainer = line_trainer(loss_fn=lambda p, b: (p["w"][0] * b["x"], {"x": b["x"], "y": b["y"]}))
    trainer.fit(data, steps=1, save_every=False)
    if kind == "frame":
        columns.loc[:] += 100
    else:
        columns["x"] += 100
        columns["y"] = make(range(100, 116))
    assert trainer.fit(data, steps=1, save_every=False).history()[["x", "y"]].values.tolist() == [
        [1.5] * 2,
        [105.5] * 2,
    ]
    assert read(data, "x", trainer) == read(data, "y", trainer) == [*range(100, 116)]
    assert next(iter(data))["y"].tolist() == [100, 101, 102, 103]


def test_a_fit_keeps_the_data_that_it_began_with():
    x = aligned(np.zeros(16, np.float32))
    data = nbtrain.Arrays({"x": x}, 4, shuffle=True)

    def change(trainer):
        x[:] = 1
        assert read(data, trainer=trainer) == [1] * 16

    trainer = line_trainer(loss_fn=lambda p, b: (p["w"][0] * b["x"], {"x": b["x"]}))
    assert (
        not trainer.fit(data, epochs=2, callbacks=[nbtrain.Every(2, change)]).history()["x"].any()
    )


def test_what_is_read_for_its_checksum(monkeypatch):
    monkeypatch.setattr(contents, "_CHECKED_AT_ONCE_BYTES", 0)  # as for a large file
    np.save("mapped.npy", np.zeros((8, 2), np.float32))
    columns = {"numpy": np.zeros((8, 3)), "jax": jnp.zeros((8, 5)), "x": np.load("mapped.npy", "r")}
    data, widths, real = nbtrain.Arrays(columns, 4), [], digests.of_numpy
    monkeypatch.setattr(digests, "of_numpy", lambda x: widths.extend(x.shape[1:]) or real(x))
    trainer = line_trainer(loss_fn=lambda p, b: p["w"][0] * b["x"])
    for _ in range(2):
        trainer.fit(data, epochs=trainer.epoch + 2, eval_data=data, save_every=False)
    assert sorted(widths) == [3, 3, 5]
    np.load("mapped.npy", "r+")[:] = 7
    os.utime("mapped.npy", (1, 1))
    assert read(data) == [[7, 7]] * 8


FRAME = pd.DataFrame({"size": [1.0, 2], "age": [3.0, 4], "label": [5.0, 6]})


def first_column(params, batch):
    columns = jnp.stack(list(batch.values()), 1)
    return params["w"][0] * columns[:, 0], {"first": columns[:, 0]}


@pytest.mark.parametrize(
    "wrap", [lambda x: nbtrain.Arrays(x, 2), lambda x: [x]], ids=["Arrays", "list"]
)
def test_frames_have_the_order_of_the_first_that_was_trained_on(wrap):
    other, trainer = FRAME[["label", "age", "size"]], line_trainer(loss_fn=first_column, name="a")
    run = trainer.fit(wrap(FRAME), steps=1, eval_data=wrap(other))
    assert run.summary["first"] == run.summary["eval/first"] == 1.5
    again = line_trainer(loss_fn=first_column, name="a", resume=True)
    assert again.fit(wrap(other), steps=1).summary["first"] == 1.5
    assert (
        list(again.explain(2).batch) == list(FRAME) and again.debug(wrap(other))[1]["first"][0] == 1
    )
    features = again.fork().predict(
        wrap(other[["age", "size"]]), lambda _, b: jnp.stack([*b.values()], 1)
    )
    assert features.tolist() == FRAME[["size", "age"]].values.tolist()


def test_a_run_without_a_stored_order_has_the_sorted_one():
    path = line_trainer(loss_fn=first_column, name="a").fit([FRAME], steps=1).path / "run.json"
    path.write_text(
        json.dumps({k: x for k, x in json.loads(path.read_text()).items() if k != "columns"})
    )
    run = line_trainer(loss_fn=first_column, name="a", resume=True).fit([FRAME], steps=1)
    assert run.summary["first"] == FRAME["age"].mean()


@pytest.mark.parametrize("dtype", ["Int64", None])
@pytest.mark.parametrize(
    "wrap", [lambda x: nbtrain.Arrays(x, 3), lambda x: [x]], ids=["Arrays", "list"]
)
def test_integers_with_a_blank_are_never_rounded(dtype, wrap):
    text = "id,x,small,price\n20240117,1,7,20240117.5\n,2,,\n20240121,3,9,1\n"
    frame = pd.read_csv(io.StringIO(text), dtype=dtype and {"id": dtype, "small": dtype})
    with pytest.raises(TypeError, match=r"batch\['id'\] holds whole numbers and a blank.*20240117"):
        read(wrap(frame), "id")
    np.testing.assert_equal(read(wrap(frame), "small"), [7, np.nan, 9])
    assert read(wrap(frame), "price")[0] == pytest.approx(20240117.5)


def test_a_masked_value_is_not_a_number():
    data = nbtrain.Arrays({"x": np.ma.array([1, -1], mask=[0, 1])}, 2)
    np.testing.assert_equal(read(data), [1, np.nan])


def ids_of(data, name, stops, **options):
    ids = []

    def loss_fn(params, batch):
        return params["w"][0] * batch["i"], {"ids": nbtrain.Tensor(batch["i"], "each")}

    for stop in stops:
        trainer = line_trainer(optax.sgd(0), loss_fn, name=name, resume=True)
        collect = nbtrain.HostCall(lambda own: ids.extend(own.tolist()), ["ids"])
        trainer.fit(data(), max_steps=stop, callbacks=[collect], **options)
    return ids


class Sequence:
    """As Keras has them: a slice past the end is empty, and raises no IndexError."""

    def __init__(self):
        self.order, self.random = np.arange(12), np.random.default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        assert index < 100
        return {"i": self.order[4 * index : 4 * index + 4]}

    def on_epoch_end(self):
        self.random.shuffle(self.order)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 2}])
def test_a_sequence_ends_and_reshuffles(options):
    plain, expected = Sequence(), []
    for _ in range(4):
        expected += plain.order.tolist()
        plain.on_epoch_end()
    assert ids_of(Sequence, "whole", [12], **options) == expected
    assert ids_of(Sequence, "resumed", [3, 7, 12], **options) == expected


def test_a_shuffled_stream_is_read_forward():
    datasets = need_module("datasets")

    class Stateful:
        """As torchdata's loader, whose iterator's state is its data set's."""

        def __init__(self):
            rows = datasets.Dataset.from_dict({"i": range(48)}).to_iterable_dataset(num_shards=4)
            self.dataset = rows.shuffle(seed=3, buffer_size=12).with_format("numpy").batch(4)

        def __iter__(self):
            return Pass(self.dataset)

    class Pass:
        def __init__(self, dataset):
            self.dataset, self.batches = dataset, None

        def __iter__(self):
            return self

        def __next__(self):
            self.batches = self.batches or iter(self.dataset)
            return next(self.batches)

        def get_state(self):
            return json.dumps(self.dataset.state_dict()).encode()

        def set_state(self, state):
            self.dataset.load_state_dict(json.loads(state))

    whole = ids_of(Stateful, "whole", [24])
    assert sorted(whole[:48]) == [*range(48)]
    assert ids_of(Stateful, "resumed", [5, 17, 24], steps_per_chunk=2) == whole


def test_a_warm_start_and_a_renamed_column_keep_the_order():
    def joined(_, batch):
        return jnp.stack(list(batch.values()), 1)

    def trainer(**options):
        loss_fn = lambda model, batch: joined(model, batch) @ model["w"]  # noqa: E731
        return nbtrain.Trainer({"w": jnp.zeros(3)}, optax.sgd(0.1), loss_fn, **options)

    frame = pd.DataFrame(np.arange(24.0).reshape(8, 3), columns=["z", "a", "m"])
    warm = trainer(warm_start=trainer().fit(nbtrain.Arrays(frame, 8), steps=1))
    turned = nbtrain.Arrays(frame[["m", "a", "z"]], 8)
    warm.fit(turned, steps=1, save_every=False)
    for data in turned, nbtrain.Arrays(frame.rename(columns={"z": "Z"}), 8):
        assert warm.predict(data, joined).tolist() == frame.values.tolist()


def test_a_file_that_is_written_through_another_map():
    written = np.lib.format.open_memmap("x.npy", "w+", np.float32, (8,))
    written[:] = 1
    data = nbtrain.Arrays({"x": np.load("x.npy", mmap_mode="r")}, 4)
    trainer = nbtrain.Trainer({"w": jnp.zeros(())}, optax.sgd(0), lambda p, b: b["x"] + p["w"])
    trainer.fit(data, epochs=1, save_every=False)
    written[:] = 9
    assert trainer.fit(data, epochs=2, save_every=False).history()["loss"].tolist() == [1, 1, 9, 9]


def test_a_blank_in_a_boolean_column_is_named():
    frame = pd.DataFrame({"x": pd.array([True, None], "boolean"), "y": [1.0, 2.0]})
    with pytest.raises((TypeError, ValueError), match="has blank cells"):
        read(nbtrain.Arrays(frame, 2))
