"""The jobs that are timed: each has one model in Flax, and the same one in its peers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nbtrain

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    """One round is `epochs` passes. Every loop shuffles each pass, unless the host feeds it."""

    model: Callable[[], nnx.Module]
    keras_model: Callable[[Any], Any] | None
    data: Callable[[], tuple[Rows, Rows | None]]
    batch_size: int
    epochs: int
    from_generator: bool = False
    from_grain: bool = False
    torch_model: Callable[[Any], Any] | None = None

    def batches(self, rows: Rows) -> Iterator[Rows]:
        if self.from_grain:
            return iter(grain_loader(rows, self.batch_size))
        return self._slices(rows)

    def _slices(self, rows: Rows) -> Iterator[Rows]:
        for start in range(0, len(rows["label"]), self.batch_size):
            yield {key: x[start : start + self.batch_size] for key, x in rows.items()}


def grain_loader(rows: Rows, batch_size: int) -> Any:
    """It shuffles, turns bytes into floats and batches, on two threads."""
    import grain

    def example(i: int) -> Rows:
        return {"image": rows["image"][i] * np.float32(1 / 255), "label": rows["label"][i]}

    examples = grain.MapDataset.range(len(rows["label"])).shuffle(seed=0).map(example)
    return examples.batch(batch_size).to_iter_dataset(grain.ReadOptions(2, 8))


def loss_fn(model: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
    logits = model(batch["image"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return loss, {"accuracy": logits.argmax(-1) == batch["label"]}


def mlp(inputs: int, hidden: int) -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(inputs, hidden, rngs=rngs), jax.nn.relu, nnx.Linear(hidden, 10, rngs=rngs)
    )


def keras_mlp(inputs: int, hidden: int, keras: Any) -> Any:
    return keras.Sequential(
        [keras.Input((inputs,)), keras.layers.Dense(hidden, "relu"), keras.layers.Dense(10)]
    )


def torch_mlp(inputs: int, hidden: int, nn: Any) -> Any:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def cnn(size: int, channels: tuple[int, ...], *, pools: bool, rows: int) -> Workload:
    """Each 3 x 3 convolution halves the picture: by a max-pool, or else by its stride."""
    pairs, stride = list(itertools.pairwise(channels)), 1 if pools else 2
    features = (size >> len(pairs)) ** 2 * channels[-1]

    def in_flax() -> nnx.Module:
        rngs, layers = nnx.Rngs(0), list[Any]()
        for pair in pairs:
            layers += [nnx.Conv(*pair, (3, 3), strides=stride, rngs=rngs), nnx.relu]
            layers += [lambda x: nnx.max_pool(x, (2, 2), (2, 2))] * pools
        head = nnx.Linear(features, 10, rngs=rngs)
        return nnx.Sequential(*layers, lambda x: x.reshape(len(x), -1), head)

    def in_keras(keras: Any) -> Any:
        layers = [keras.Input((size, size, channels[0]))]
        for _, count in pairs:
            layers += [keras.layers.Conv2D(count, 3, stride, "same", activation="relu")]
            layers += [keras.layers.MaxPooling2D()] * pools
        return keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10)])

    def in_torch(nn: Any) -> Any:
        layers = []
        for pair in pairs:
            layers += [nn.Conv2d(*pair, 3, stride, 1), nn.ReLU(), *[nn.MaxPool2d(2)] * pools]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 10))

    def data() -> tuple[Rows, None]:
        random = np.random.default_rng(0)
        images = random.random((rows, size, size, channels[0]), np.float32)
        return {"image": images, "label": random.integers(0, 10, rows, np.int32)}, None

    return Workload(in_flax, in_keras, data, 64, 9, torch_model=in_torch)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.before, self.between = nnx.LayerNorm(64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, keep_rngs=False, rngs=rngs)
        self.up, self.down = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, 64, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.before(x), mask=jnp.tri(x.shape[1], dtype=bool)[None, None])
        return x + self.down(jax.nn.relu(self.up(self.between(x))))


class Transformer(nnx.Module):
    """Two causal blocks of width 64, over 32 tokens of 128 kinds."""

    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        blocks = Block(rngs), Block(rngs)
        self.layers = nnx.Sequential(
            nnx.Embed(128, 64, rngs=rngs), *blocks, nnx.Linear(64, 128, rngs=rngs)
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.layers(tokens)


def keras_transformer(keras: Any) -> Any:
    layers, tokens = keras.layers, keras.Input((32,), dtype="int32")
    x = layers.Embedding(128, 64)(tokens)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 16)(normal, normal, use_causal_mask=True)
        x += layers.Dense(64)(layers.Dense(256, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(128)(x))


def many_digits(steps: int = 2000) -> tuple[Rows, None]:
    train, _ = nbtrain.datasets.digits()
    return {key: x[np.arange(steps * 32) % len(x)] for key, x in train.items()}, None


def fashion(rows: int, shape: tuple[int, ...]) -> tuple[Rows, None]:
    train, _ = nbtrain.datasets.fashion_mnist()
    return {
        "image": train["image"][:rows].reshape(-1, *shape),
        "label": train["label"][:rows],
    }, None


def pictures() -> tuple[Rows, None]:
    """As floats, 64 of them take 3 MiB."""
    random, count = np.random.default_rng(0), 64 * 32
    images = random.integers(0, 256, (count, 64, 64, 3), np.uint8)
    return {"image": images, "label": random.integers(0, 10, count, np.int32)}, None


def picture_mlp() -> nnx.Module:
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), mlp(64 * 64 * 3, 128))


def keras_picture_mlp(keras: Any) -> Any:
    layers = keras.Input((64, 64, 3)), keras.layers.Flatten()
    return keras.Sequential([*layers, keras_mlp(64 * 64 * 3, 128, keras)])


def tokens() -> tuple[Rows, None]:
    text = np.random.default_rng(0).integers(0, 128, (16 * 16, 33), np.int32)
    return {"image": text[:, :-1].copy(), "label": text[:, 1:].copy()}, None


_SMALL = functools.partial(mlp, 64, 64), functools.partial(keras_mlp, 64, 64)
_WIDE = functools.partial(mlp, 784, 256), functools.partial(keras_mlp, 784, 256)

WORKLOADS = {
    "small": Workload(
        *_SMALL, many_digits, 32, 40, torch_model=functools.partial(torch_mlp, 64, 64)
    ),
    "wide": Workload(
        *_WIDE,
        lambda: fashion(15_000, (784,)),
        128,
        16,
        torch_model=functools.partial(torch_mlp, 784, 256),
    ),
    "strided": cnn(28, (1, 16, 32), pools=False, rows=3200),
    "pooled": cnn(28, (1, 32, 64), pools=True, rows=256),
    "deep": cnn(32, (3, 32, 64, 64), pools=True, rows=192),
    "transformer": Workload(Transformer, keras_transformer, tokens, 16, 8, from_generator=True),
    "eight": Workload(*_SMALL, lambda: many_digits(250), 32, epochs=8),
    "digits": Workload(*_SMALL, nbtrain.datasets.digits, 32, epochs=1000),
    "generator": Workload(_SMALL[0], None, many_digits, 32, epochs=30, from_generator=True),
    "grain": Workload(picture_mlp, keras_picture_mlp, pictures, 64, 6, True, from_grain=True),
}
