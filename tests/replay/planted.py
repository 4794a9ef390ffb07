"""A job with shuffling, dropout and BatchNorm, in whose data one row can be spoilt."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nbtrain
from nbtrain.checkpoints.array_store import storable
from tests import jobs

ROWS, BATCH, ROW = 3200, 32, 777
CAUSES = ("label", "outlier", "nan", "sqrt")


def data(cause=None):
    """The classes lie far apart, so that only a wrong label has a high loss."""
    rows = jobs.rows(ROWS)
    rows["x"][:, :2] += 3 * np.sign(rows["x"][:, :2])
    rows |= {"id": [f"a{i}" for i in range(ROWS)], "size": np.ones(ROWS, np.float32)}
    rows["masked"] = np.where(np.arange(ROWS) % 2, 1, -1).astype(np.float32)
    if cause == "label":
        rows["y"][ROW] = 3 - rows["y"][ROW]
    elif cause == "outlier":
        rows["x"][ROW] *= 1000
    elif cause == "nan":
        rows["x"][ROW, 3] = np.nan
    elif cause == "sqrt":
        rows["size"][ROW] = 0
    return nbtrain.Arrays(rows, BATCH, shuffle=True)


def steps_with_the_row(passes):
    orders = np.stack([data()._order(number) for number in range(passes)])
    return [(i * ROWS + list(order).index(ROW)) // BATCH + 1 for i, order in enumerate(orders)]


def loss_fn(model, batch):
    logits = model(batch["x"])
    harmless = jnp.where(batch["masked"] > 0, jnp.log(batch["masked"]), 0)
    penalty = jnp.sqrt(batch["size"] * (logits**2).sum(1))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss + harmless + 1e-5 * penalty, {"accuracy": logits.argmax(-1) == batch["y"]}


SQRT_LINE = loss_fn.__code__.co_firstlineno + 3


def trainer(devices=1, **options):
    options = {"noisy": True, "loss_fn": loss_fn, "optimizer": optax.adam(0.05)} | options
    return jobs.net_trainer(min(devices, jax.device_count()), **options)


def arrays(trainer):
    """All of its state that lies on the devices."""
    trainer._session.live.pull()
    return [np.asarray(storable(leaf)) for leaf in trainer._session.live.value.leaves]


def lines_of(text):
    return re.findall(r"^  ((?:why|fixed|run) = .*)$", str(text), re.MULTILINE)


def follow(text, names):
    """Run the lines that a message gives."""
    assert lines_of(text), text
    exec("\n".join(lines_of(text)), names)
    assert names["run"].status == "finished"
    assert all(np.isfinite(x).all() for x in arrays(names["fixed"]))
