"""Small training jobs, and the plain Python loop that gives the right answers for them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain


def mesh(*shape, names=("data",)):
    count = int(np.prod(shape))
    if count > jax.device_count():
        pytest.skip(f"needs {count} devices")
    return jax.sharding.Mesh(np.array(jax.devices()[:count]).reshape(shape), names)


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 8)).astype(np.float32)
    return {"x": x, "y": (x[:, 0] > 0).astype(np.int32) + 2 * (x[:, 1] > 0).astype(np.int32)}


class Net(nnx.Module):
    def __init__(self, *, noisy=False, classes=4, seed=0):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Linear(8, 16, rngs=rngs)
        self.head = nnx.Linear(16, classes, rngs=rngs)
        self.noisy = noisy
        if noisy:
            self.norm = nnx.BatchNorm(16, rngs=rngs)
            self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        x = self.body(x)
        return self.head(jnp.tanh(self.dropout(self.norm(x)) if self.noisy else x))


def classify(model, batch):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"]}


def sgd():
    return optax.sgd(optax.linear_schedule(0.2, 0.05, 30), momentum=0.9)


def net_trainer(devices=1, *, noisy=False, loss_fn=classify, optimizer=None, **options):
    options.setdefault("mesh", mesh(devices))
    return nbtrain.Trainer(Net(noisy=noisy), optimizer or sgd(), loss_fn, **options)


class Counter(nnx.Module):
    """Under `echo` and SGD at rate 1, `w` is the number of updates."""

    def __init__(self):
        self.w = nnx.Param(jnp.zeros(()))


def echo(model, batch):
    """Each example's loss is its own value."""
    w = model.w[...]
    return batch + (jax.lax.stop_gradient(w) - w)


def counter_trainer(devices=1, *, loss_fn=echo, **options):
    return nbtrain.Trainer(Counter(), optax.sgd(1.0), loss_fn, mesh=mesh(devices), **options)


def numbered(count, start=0, size=2):
    """Batches whose losses under `echo` are their numbers."""
    return [np.full(size, i, np.float32) for i in range(start, start + count)]


def losses(trainer):
    return trainer.run.history("loss")["loss"].tolist()


def changes(run):
    """The rows of `run.changes()`, without those of the recipe."""
    return [row for row in run.changes().values.tolist() if not row[1].startswith("recipe.")]


def updates(trainer):
    return float(trainer.model.w[...])


class Log(list):
    """A callback that keeps the events."""

    def __call__(self, trainer, event):
        self.append(event)

    def of(self, kind):
        return [event for event in self if type(event).__name__ == kind]


def plain_loop(model, optimizer, loss_fn, batches):
    """Trains `model` one step at a time on one device. Returns each step's per-example losses."""
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        def mean(model):
            loss = loss_fn(model, batch)[0]
            if isinstance(loss, nbtrain.Weighted):
                loss = (loss.values * loss.weights).sum() / loss.weights.sum()
            return loss.mean(), loss

        grads, loss = nnx.grad(mean, has_aux=True)(model)
        optimizer.update(model, grads)
        return loss

    return [np.asarray(step(model, optimizer, batch)) for batch in batches]


def arrays_of(node):
    def host(leaf):
        is_key = jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    leaves = jax.tree_util.tree_leaves_with_path(nnx.state(node))
    return {jax.tree_util.keystr(path): host(leaf) for path, leaf in leaves}


def assert_same_bits(a, b):
    np.testing.assert_equal(arrays_of(a), arrays_of(b))


def assert_close(a, b):
    a, b = arrays_of(a), arrays_of(b)
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], rtol=1e-4, atol=1e-5, err_msg=name)


def checkpoints(trainer):
    folders = (trainer.run.path / "state").glob("[0-9]*")
    return sorted(int(folder.name) for folder in folders)


def as_first_release(run):
    """Take the fields out of a run's checkpoints that the first release did not write."""
    later = ("checksum", "checksums", "frozen_checksums", "settings", "evaluated", "unevaluated")
    later += ("lr_scale", "changes", "edited")
    for path in run.path.glob("state/*/nbtrain.json"):
        fields = json.loads(path.read_text())
        for name in ("loader_epoch", "loader_random"):
            (fields["position"] or {}).pop(name, None)
        path.write_text(json.dumps({k: v for k, v in fields.items() if k not in later}))


X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)


def line_data(x=X, **more):
    """Eight batches for `line_trainer`, in order."""
    return nbtrain.Arrays({"x": x, "y": X.sum(1), **more}, 8)


def squared_error(params, batch):
    return (batch["x"] @ params["w"] - batch["y"]) ** 2


def line_trainer(optimizer=None, loss_fn=squared_error, model=None, **options):
    """A linear model as a pytree, on one device: the quickest job that learns."""
    model = {"w": jnp.zeros(4)} if model is None else model
    return nbtrain.Trainer(model, optimizer or optax.sgd(0.01), loss_fn, mesh=mesh(1), **options)
