"""`nbtrain demo`: a small classifier of handwritten digits."""

import os
import shlex
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import nbtrain
from nbtrain.views.render import plain

EPOCHS = 60


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(images)))))


def loss_fn(model: Classifier, batch: dict[str, jax.Array]) -> tuple[Any, dict[str, Any]]:
    logits, labels = model(batch["image"]), batch["label"]
    guesses = logits.argmax(-1)
    confusion = jnp.zeros((10, 10), jnp.int32).at[labels, guesses].add(1)
    metrics = {"accuracy": guesses == labels, "confusion": nbtrain.Tensor(confusion, "sum")}
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels), metrics


def run(dir: str | None) -> None:
    train, test = nbtrain.datasets.digits()
    devices = jax.devices()
    plain.write(
        f"Training on 1,437 handwritten digits, on {len(devices)} {devices[0].platform} devices.\n"
    )
    config = {"learning_rate": 3e-3, "batch_size": 64}
    optimizer = optax.adam(config["learning_rate"])
    trainer = nbtrain.Trainer(
        Classifier(nnx.Rngs(0)), optimizer, loss_fn, name="digits", config=config, dir=dir
    )
    data = nbtrain.Arrays(train, 64, shuffle=True)
    done = trainer.fit(data, epochs=EPOCHS, eval_data=nbtrain.Arrays(test, 120))
    path = done.path if isinstance(done.path, str) else os.path.relpath(done.path)
    quoted, root = shlex.quote(path), shlex.quote(os.path.dirname(path) or ".")
    ways = [
        [f"  nbtrain report {quoted} -o digits.html", "the dashboard, as one file for any browser"],
        [f"  nbtrain show {quoted}", "these tables, with the config"],
        [f"  tensorboard --logdir {root}", "if you have TensorBoard"],
        [f"  nbtrain.Run({path!r}).history()", "every step, in pandas"],
    ]
    plain.write(f"\nTest accuracy: {done.summary['eval/accuracy']:.1%}. To look further:")
    plain.write(plain.align(ways, 2))
