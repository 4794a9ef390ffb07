"""The batches that loaders really give."""

import dataclasses
import datetime
import json
import types
import uuid
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.engine.mesh import MeshConfig
from tests import jobs
from tests.jobs import counter_trainer, echo, losses
from tests.support import need_module

X = np.arange(6, dtype=np.float32)
COLUMNS = {
    "names": ([f"{'x' * i}.png" for i in range(6)], "text"),
    "bytes": (np.array([b"a"] * 6), "text"),
    "paths": (tuple(Path(f"{i}.png") for i in range(6)), "Path values"),
    "uuids": ([uuid.UUID(int=i) for i in range(6)], "UUID values"),
    "gaps": ([None, "a", "b", None, "c", "d"], "values|text"),
    "dates": (np.array([datetime.date(2020, 1, 1)] * 6, "M8[D]"), "datetime64"),
    "ragged": ([[0] * (i + 1) for i in range(6)], "unequal length"),
    "empty at first": ([[0] * i for i in range(6)], "unequal length"),
    "boxes": ([np.zeros((i + 7, 4)) for i in range(6)], "unequal length"),
    "dicts": ([{"tags": ["a"] * (i + 7), "size": i} for i in range(6)], "dict values"),
    "category": (pd.Series(list("abcabc"), dtype="category"), "text"),
    "wide ids": (2**40 + np.arange(6), "does not fit int32"),
    "growing ids": (2**31 - 5 + np.arange(6), "does not fit int32"),
}


def reading_x(**options):
    return counter_trainer(2, loss_fn=lambda model, batch: echo(model, batch["x"]), **options)


def in_pairs(column):
    return [{"x": X[i : i + 2], "id": column[i : i + 2]} for i in (0, 2, 4)]


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("source", ["arrays", "loader"])
def test_a_column_that_no_device_takes_stays_on_the_host(kind, source):
    column, held = COLUMNS[kind]
    data = in_pairs(column) if source == "loader" else nbtrain.Arrays({"x": X, "id": column}, 2)
    trainer = reading_x()
    trainer.fit(data, epochs=1, eval_data=data, save_every=False)
    assert losses(trainer) == [0.5, 2.5, 4.5]
    assert trainer.predict(data, lambda model, batch: batch["x"]).tolist() == X.tolist()
    with pytest.raises((TypeError, ValueError), match=rf"batch\['id'\] holds .*({held})"):
        trainer.predict(data, lambda model, batch: batch["x"] + batch["id"])


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x,
        lambda x: x == "a",
        lambda x: x[0],
        lambda x: x.shape,
        lambda x: 2 * x,
        len,
        list,
        jnp.asarray,
        jnp.mean,
        np.asarray,
        lambda x: jnp.ones(3)[x],
    ],
)
def test_any_reading_of_such_a_column_is_a_clear_error_before_training(use, tmp_path):
    trainer = counter_trainer(
        loss_fn=lambda m, batch: (echo(m, batch["x"]), {"a": use(batch["id"])})
    )
    with pytest.raises((TypeError, AttributeError, IndexError), match=r"batch\['id'\] holds text"):
        trainer.fit(in_pairs(COLUMNS["names"][0]), epochs=1, save_every=False)
    assert not (tmp_path / "runs").exists()


def test_names_stay_beside_their_rows_and_cost_no_compilation(compilations, monkeypatch):
    frame = pd.DataFrame({"name": [f"{'x' * i}" for i in range(6)], "x": X})
    data = nbtrain.Arrays(frame, 2, shuffle=True)
    assert all(list(map(len, batch["name"])) == batch["x"].tolist() for batch in data)
    monkeypatch.setattr(MeshConfig, "room_for_data", lambda _: 0)
    (trainer := reading_x(accumulate=2)).fit(data, epochs=2, save_every=False)
    assert losses(trainer)[:3] == [batch["x"].mean() for batch in data]
    assert sum("chunk" in name for name in compilations) == 1


def test_a_pytorch_loader_with_file_names():
    torch = need_module("torch")
    loader = torch.utils.data.DataLoader([(x, f"{x}.png") for x in X], 4)
    trainer = counter_trainer(loss_fn=lambda model, batch: echo(model, batch[0]))
    trainer.fit(loader, epochs=1, save_every=False)
    assert losses(trainer) == [1.5, 4.5]


@dataclasses.dataclass
class Doubled:
    x: np.ndarray
    extras: object = None

    def __post_init__(self):
        self.x = 2 * np.asarray(self.x)

    def tripled(self):
        return 3 * self.x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: np.ndarray


@pytest.mark.parametrize("source", ["arrays", "loader"])
def test_a_plain_dataclass_arrives_as_itself(source):
    def loss_fn(model, batch):
        assert (type(batch), type(batch.extras.inner)) == (Doubled, Frozen)
        return echo(model, batch.tripled() + batch.extras.inner.x)

    def make(x):
        return Doubled(x, types.SimpleNamespace(inner=Frozen(x), name=list(map(str, x))))

    data = nbtrain.Arrays(make(X), 4) if source == "arrays" else [make(X[:4]), make(X[4:])]
    trainer = counter_trainer(2, loss_fn=loss_fn, accumulate=2)
    assert trainer.debug(data).tolist() == [0, 7, 14, 21]
    trainer.fit(data, epochs=1, save_every=False)
    assert losses(trainer) == [7 * 1.5, 7 * 4.5]
    assert next(iter(data)).x.tolist() == [0, 2, 4, 6]
    assert jax.tree.leaves(batch := make(X)) == [batch]  # the class is still unknown to JAX


EMPTY = [None, {}, [], (None, None), {"x": []}, {"x": X[:0], "id": [], "n": 1}, Frozen(X[:0])]


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.sampled_from(EMPTY)), min_size=1), st.integers(1, 11)
)
@pytest.mark.slow
def test_empty_batches_are_passed_over_also_across_a_resume(gaps, stop):
    data = [{"x": np.full(2, x)} for x in X]
    for index, empty in gaps:
        data.insert(index * len(data) // 6, empty)
    first = reading_x()
    with pytest.warns(UserWarning, match="with nothing in it") as warnings:
        first.fit(data, steps=12, save_every=stop, keep=None)
        assert len(warnings) == 1
        first.restore(stop)
        trainer = reading_x(name=first.run.name, resume=True)
        trainer.fit(lambda: iter(data), epochs=2)
        assert trainer.evaluate(data).num_examples == 12
    assert (losses(trainer), trainer.epoch, jobs.updates(trainer)) == (X.tolist() * 2, 2, 12)


def test_data_with_only_empty_batches_is_an_error():
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="Every batch .* was empty"):
        reading_x().fit([None, None], epochs=1)


def test_before_any_training_a_frames_columns_have_its_own_order():
    frame = pd.DataFrame({"width": X, "age": X + 10, "mass": X + 20})
    stacked = lambda model, batch: jnp.stack(list(batch.values()), 1)  # noqa: E731
    found = counter_trainer().predict(nbtrain.Arrays(frame, 4), stacked)
    np.testing.assert_equal(found, frame.to_numpy())


def test_containers_that_are_no_arrays_get_the_way_to_arrays():
    torch, datasets = need_module("torch"), need_module("datasets")
    sparse = need_module("scipy.sparse")
    for data, way in [
        (datasets.Dataset.from_dict({"x": X}), r'with_format\("numpy"\)\[:\]'),
        (torch.utils.data.TensorDataset(torch.ones(6)), "dataset.tensors"),
        ({"x": sparse.eye(6).tocsr(), "y": X}, "toarray"),
        (pd.DataFrame(np.ones((6, 2)), columns=["a", "a"]), "several columns named 'a'"),
        (pd.DataFrame({"a": X, 0: X}), r"rename\(columns=str\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=way):
            nbtrain.Arrays(data, 2)


def test_outputs_of_different_lengths_come_as_one_entry_for_each_row():
    data = [np.ones((2, 3), np.float32), np.full((3, 5), 2, np.float32)]
    each = lambda model, x: {"all": nbtrain.Tensor(x, "each")}  # noqa: E731
    trainer = counter_trainer(2, eval_fn=each, summarize=lambda v: {"n": sum(map(len, v["all"]))})
    found = trainer.predict(data, lambda model, x: {"all": x, "sum": x.sum(1)})
    assert (found["all"].dtype, found["all"].shape) == (object, (5,))
    assert [row.tolist() for row in found["all"]] == [[1] * 3] * 2 + [[2] * 5] * 3
    assert found["sum"].tolist() == [3, 3, 10, 10, 10]
    with pytest.warns(UserWarning, match="'eval/all' is not stored: its rows differ"):
        assert trainer.fit(data, steps=1, eval_data=data).summary["eval/n"] == 21


def distributed():
    torch = need_module("torch")
    sampler = torch.utils.data.DistributedSampler(X, num_replicas=1, rank=0)
    return torch.utils.data.DataLoader([{"x": x} for x in X], sampler=sampler), sampler


def streaming():
    dataset = need_module("datasets").Dataset.from_dict({"x": X}).to_iterable_dataset().shuffle(0)
    return (batched := dataset.batch(1).with_format("numpy")), batched


def streaming_by_function():
    dataset = need_module("datasets").Dataset.from_dict({"x": X}).to_iterable_dataset().shuffle(0)
    dataset = dataset.with_format("numpy")
    return lambda: dataset.iter(1), dataset


def by_hand(make, epochs):
    (data, target), found = make(), []
    for epoch in epochs:
        target.set_epoch(epoch)
        found += [float(batch["x"][0]) for batch in (data() if callable(data) else data)]
    return found


@pytest.mark.parametrize("make", [distributed, streaming, streaming_by_function])
def test_set_epoch_is_called_for_each_pass(make):
    expected, (data, _) = by_hand(make, range(3)), make()
    assert expected[:6] != expected[6:12]
    for _ in range(2):  # the cell is run again, on the same loader
        (trainer := reading_x()).fit(data, epochs=3)
        assert losses(trainer) == expected
    reading_x(name="job").fit(data, steps=8)
    (trainer := reading_x(name="job", resume=True)).fit(make()[0], epochs=3)
    assert losses(trainer) == expected


def test_an_epoch_that_the_user_moves_is_left_alone_and_resumed():
    def fit(**budget):
        def move(trainer, event):
            if isinstance(event, nbtrain.events.EpochEnd):
                sampler.set_epoch(100 + event.epoch)

        loader, sampler = distributed()
        (trainer := reading_x(name="job", resume=True)).fit(loader, callbacks=[move], **budget)
        return losses(trainer)

    fit(steps=8)
    assert fit(epochs=3) == by_hand(distributed, [0, 101, 102])


def test_a_half_read_pass_of_the_first_release_keeps_its_order():
    run = reading_x(name="job").fit(distributed()[0], steps=8)
    jobs.as_first_release(run)
    assert (
        "loader_epoch"
        not in json.loads((run.path / "state/8/nbtrain.json").read_text())["position"]
    )
    (trainer := reading_x(name="job", resume=True)).fit(distributed()[0], epochs=3)
    assert losses(trainer)[8:] == by_hand(distributed, [0, 2])[2:]


@pytest.mark.parametrize("stop", [6, 8])
@pytest.mark.parametrize("kind", ["seeded", "global", "weighted", "persistent workers"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_shuffling_pytorch_loader_resumes_with_the_order_of_its_pass(kind, stop):
    torch = need_module("torch")

    def loader():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)
        options = {
            "seeded": {"shuffle": True, "generator": own},
            "global": {"shuffle": True},
            "weighted": {"sampler": torch.utils.data.WeightedRandomSampler(X, 6, generator=own)},
            "persistent workers": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        }
        return torch.utils.data.DataLoader([{"x": x} for x in X], **options[kind])

    data = loader()
    expected = [float(batch["x"][0]) for _ in range(3) for batch in data]
    reading_x(name="job").fit(loader(), steps=stop)
    (trainer := reading_x(name="job", resume=True)).fit(loader(), epochs=3)
    assert losses(trainer) == expected and expected[:6] != expected[6:12]
