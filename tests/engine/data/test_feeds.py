import itertools
import signal
import time

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain.engine.data import host_feed
from nbtrain.engine.execute.executor import Clock
from nbtrain.engine.mesh import MeshConfig
from tests import jobs
from tests.jobs import Log, counter_trainer, losses, numbered
from tests.support import need_module

VALUES = np.arange(10, dtype=np.float32)
ONE_PASS = [1.5, 5.5, 8.5]


def column(model, batch):
    return jobs.echo(model, batch["x"])


def from_torch():
    torch = need_module("torch")
    return torch.utils.data.DataLoader([{"x": torch.tensor(x)} for x in VALUES], batch_size=4)


def from_grain():
    grain = need_module("grain")
    return grain.MapDataset.source([{"x": x} for x in VALUES]).batch(4).to_iter_dataset()


def from_hugging_face():
    dataset = need_module("datasets").Dataset.from_dict({"x": VALUES})
    with pytest.raises(TypeError, match="single examples"):
        counter_trainer().fit(dataset, epochs=1)
    return lambda: dataset.iter(4)


def reusing_a_buffer():
    buffer = np.zeros(4)
    for i in (0, 4, 8):
        buffer[: len(VALUES[i : i + 4])] = VALUES[i : i + 4]
        yield {"x": buffer[: len(VALUES[i : i + 4])]}


SOURCES = {
    "frame": lambda: nbtrain.Arrays(pd.DataFrame({"x": VALUES, "other": range(10)}), 4),
    "frames": lambda: [pd.DataFrame({"x": VALUES[i : i + 4]}) for i in (0, 4, 8)],
    "jax": lambda: [{"x": jnp.array(VALUES[i : i + 4]), "scalar": 1} for i in (0, 4, 8)],
    "function": lambda: reusing_a_buffer,
    "torch": from_torch,
    "grain": from_grain,
    "hugging face": from_hugging_face,
    "hugging face batched": lambda: (
        need_module("datasets").Dataset.from_dict({"x": VALUES}).batch(4)
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_source_trains_evaluates_and_resumes(source):
    counter_trainer(2, loss_fn=column, resume=True).fit(SOURCES[source](), steps=4)
    trainer, data = counter_trainer(2, loss_fn=column, resume=True), SOURCES[source]()
    run = trainer.fit(data, epochs=3, eval_data=data)
    assert losses(trainer) == ONE_PASS * 3
    assert run.summary["eval/loss"] == 4.5


def test_a_function_is_called_once_per_pass():
    calls = []
    counter_trainer().fit(lambda: calls.append(0) or numbered(3), epochs=4, save_every=False)
    assert len(calls) == 4


def test_a_resume_seeks_in_an_iterator_that_saves_its_state():
    grain, read = need_module("grain"), []

    def data():
        source = grain.MapDataset.range(4000).map(lambda i: read.append(i) or np.full(2, i, "f"))
        return iter(source.to_iter_dataset(grain.ReadOptions(0, 0)))

    stop = nbtrain.Every(3000, lambda trainer: trainer.stop())
    counter_trainer(resume=True).fit(data(), steps=3500, steps_per_chunk=100, callbacks=[stop])
    read.clear()
    trainer = counter_trainer(resume=True)
    trainer.fit(data(), steps=5)
    assert losses(trainer) == [*range(3005)]
    assert len(read) < 200


def test_staging_is_bounded_whatever_the_chunk(monkeypatch):
    monkeypatch.setattr(host_feed, "_STAGED_BYTES", 2**23)
    monkeypatch.setattr(MeshConfig, "room_for_a_stack", lambda _: 2**22)
    trainer, ahead = counter_trainer(), []

    def endless():
        for made in itertools.count():
            ahead.append(made - trainer.step)
            yield np.zeros((2, 2**17), np.float32)

    trainer.fit(endless(), steps=200, steps_per_chunk=100, save_every=False)
    assert max(ahead) <= 16


def test_the_chunk_says_how_long_the_device_waited(monkeypatch):
    """On this clock a batch takes a second, and every other moment a thousandth."""

    def tick(seconds):
        now[0] += seconds
        return now[0]

    def slow():
        for batch in numbered(9):
            time.sleep(0.05)  # the device runs out of work
            tick(1)
            yield batch

    now, slowly, resident = [0.0], Log(), Log()
    monkeypatch.setattr(Clock, "__call__", lambda self: tick(0.001))
    counter_trainer().fit(slow, epochs=1, steps_per_chunk=3, callbacks=[slowly])
    counter_trainer().fit(nbtrain.Arrays(VALUES, 2), epochs=1, callbacks=[resident])
    chunks = slowly.of("Chunk")
    assert 2 <= sum(chunk.data_seconds for chunk in chunks) < 8.1  # the first is read beforehand
    assert all(chunk.data_seconds < chunk.seconds for chunk in chunks)
    assert not any(chunk.data_seconds for chunk in resident.of("Chunk"))


def test_ids_that_do_not_fit_are_refused_and_not_wrapped():
    with pytest.raises(ValueError, match="does not fit int32"):
        counter_trainer().fit([np.array([1, 2**40])], steps=1, save_every=False)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": np.zeros((0, 3))}, {}, "is empty"),
        ({}, {}, "holds no array"),
        (
            {"x": np.zeros(3), "y": np.zeros(4)},
            {},
            r"data\['x'\] has shape \(3,\), data\['y'\] has shape \(4,\)",
        ),
        ({"x": np.zeros(3), "n": 3}, {}, "is a scalar"),
        ({"id": np.array([2**40])}, {}, r"\['id'\] holds 1099511627776"),
        (pd.DataFrame({"name": ["a", "b"]}), {}, r"data\['name'\] holds text"),
        ({"x": [[1], [1, 2]]}, {}, "unequal length"),
        ([{"x": 1}], {}, "list of examples"),
        (np.zeros(3), {"drop_remainder": True}, "leaves no batch"),
    ],
)
def test_bad_arrays(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbtrain.Arrays(data, 4, **options)


def test_a_loader_may_read_the_model():
    trainer = counter_trainer()
    trainer.fit(
        (np.full(2, jobs.updates(trainer)) for _ in range(6)),
        steps=6,
        steps_per_chunk=1,
        save_every=False,
    )
    assert losses(trainer) == [*range(6)]


def test_a_loader_that_an_interrupt_has_broken_is_opened_again():
    def data():
        born = len(interrupts)
        for batch in numbered(20):
            if len(interrupts) > born:
                raise RuntimeError("a worker exited unexpectedly")
            yield batch

    def interrupt(trainer):
        interrupts.append(signal.raise_signal(signal.SIGINT))

    trainer, interrupts = counter_trainer(), []
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data, epochs=1, callbacks=[nbtrain.Every(3, interrupt)])
    trainer.fit(data, epochs=1)
    assert losses(trainer) == [*range(20)]
