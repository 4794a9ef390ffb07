"""An error that a step raises on the device takes the state with it. The fit brings that back."""

import equinox as eqx
import numpy as np
import optax
import pytest

from nbtrain.engine.data import held
from tests.jobs import X, line_trainer, squared_error


def checked(params, batch):
    return squared_error(
        params, batch | {"x": eqx.error_if(batch["x"], batch["bad"].any(), "stiff")}
    )


def batches(bad=None):
    return [
        {"x": X[i : i + 2], "y": X[i : i + 2, 0], "bad": np.full(2, i + 1 == bad)}
        for i in range(40)
    ]


def make(name="job", **options):
    return line_trainer(optax.adam(0.1), checked, name=name, resume=True, **options)


def fail(trainer, data, **options):
    with pytest.raises(Exception, match="stiff") as caught:
        trainer.fit(data, max_steps=40, steps_per_chunk=10, **options)
    return "".join(caught.value.__notes__)


@pytest.mark.parametrize(("bad", "whole", "wrap"), [(30, 20, list), (30, 20, iter), (3, 0, list)])
@pytest.mark.first_case
def test_the_last_whole_chunk_is_back_and_saved(bad, whole, wrap):
    trainer, unbroken = make(), make("unbroken").fit(batches(), max_steps=40).history()
    assert f"back at step {whole}, which is saved" in fail(trainer, wrap(batches(bad)))
    assert (trainer.run.status, trainer.step, trainer.run.step) == ("failed", whole, whole)
    again = make()
    assert again.step == whole and again.model["w"].tolist() == trainer.model["w"].tolist()
    assert again.fit(wrap(batches()), max_steps=40).history().equals(unbroken)


def test_the_same_trainer_goes_on_with_mended_data():
    trainer, unbroken = make(), make("unbroken").fit(batches(), max_steps=40).history()
    fail(trainer, batches(30))
    assert trainer.fit(batches()).history().equals(unbroken)


def test_without_the_batches_the_last_checkpoint_is_back(monkeypatch):
    monkeypatch.setattr(held, "MAX_BYTES", 0)
    trainer = make()
    assert "back at step 15" in fail(trainer, lambda: batches(29), save_every=15)
    assert (trainer.step, trainer.run.step) == (15, 25)
    run = trainer.fit(lambda: batches())
    assert run.history().equals(make("unbroken").fit(batches(), max_steps=40).history())
