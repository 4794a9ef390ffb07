"""The faster forms of convolutions and pooling give XLA's own values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from nbtrain.engine.cpu.rewriting import rewritten
from nbtrain.engine.mesh import MeshConfig
from tests import jobs
from tests.support import slow

SEEDS = [*range(10), *slow(*range(10, 120))]


def compare(function, *inputs):
    """Compare a function and its gradients in both forms. Returns the rewritten jaxpr's text."""

    def with_gradients(*inputs):
        out, back = jax.vjp(function, *inputs)
        return out, *back(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    own = jax.make_jaxpr(with_gradients)(*inputs)
    new = rewritten(own, MeshConfig(jobs.mesh(1), False))
    wanted, found = (
        jax.jit(functools.partial(jax.core.eval_jaxpr, one.jaxpr, one.consts))(*inputs)
        for one in (own, new)
    )
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)
    return str(new)


def faster(function, gone, *inputs):
    """The rewritten function, in whose jaxpr `gone` no longer stands."""
    new = rewritten(jax.make_jaxpr(function)(*inputs), MeshConfig(jobs.mesh(1), False))
    assert gone not in str(new)
    return jax.jit(functools.partial(jax.core.eval_jaxpr, new.jaxpr, new.consts))


def values(random, shape, *, has_nan):
    """With many ties."""
    x = random.integers(-2, 3, shape).astype(np.float32)
    x.flat[random.integers(x.size)] = np.nan if has_nan else 0
    return x


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([1, 2, 2, 3]), 1 + (seed % 5 == 4)

    def sizes(low, high):
        return random.integers(low, high + 1, rank).tolist()

    strides, dilation = sizes(1, 3), sizes(1, 2)
    inflation = sizes(1, 2) if seed % 3 == 0 else [1] * rank
    padding = list(zip(sizes(-1, 2), sizes(-1, 3), strict=True))
    depth, features = random.integers(1, 6, 2).tolist()
    x = values(random, (3, depth * groups, *sizes(7, 9)), has_nan=seed % 2)
    kernel = random.normal(size=(features * groups, depth, *sizes(1, 3))).astype(np.float32)
    orders = [random.permutation(rank + 2) for _ in range(3)]
    axes = lax.ConvDimensionNumbers(*(tuple(np.argsort(one).tolist()) for one in orders))

    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, strides, padding, inflation, dilation, axes, groups
        )

    text = compare(convolve, x.transpose(orders[0]), kernel.transpose(orders[1]))
    assert ("faster" in text) == ("conv_general" not in text)
    assert "faster" not in text if groups > 1 else ("faster" in text or rank == 3)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    random = np.random.default_rng(seed)
    join, fill = [(lax.max, -np.inf), (lax.min, np.inf), (lax.add, 0.0)][seed % 3]
    window = (1, *random.integers(1, 4, 2).tolist(), 1)
    strides = window if seed % 4 < 2 else (1, *random.integers(1, 4, 2).tolist(), 1)
    x = values(random, (2, *random.integers(5, 9, 2), 3), has_nan=seed % 2)
    x.flat[:9] = fill
    padding = str(random.choice(["SAME", "VALID"]))
    text = compare(lambda x: lax.reduce_window(x, fill, join, window, strides, padding), x)
    assert "reduce_window" not in text and "select_and_scatter" not in text

    def dilated(x):
        pads = [(0, 0), (1, 0), (1, 2), (0, 0)]
        return lax.reduce_window(x, fill, join, window, strides, pads, *dilations)

    dilations = [(1, *random.integers(1, 3, 2).tolist(), 1) for _ in range(2)]
    if join is lax.add:
        assert "reduce_window" not in compare(dilated, x)
    else:  # JAX has no gradient for it
        np.testing.assert_array_equal(faster(dilated, "reduce_window", x)(x)[0], dilated(x))


def test_they_are_found_inside_other_functions_and_only_for_a_cpu(monkeypatch):
    def layer(x, kernel):
        return lax.conv(x, kernel, (1,), "SAME")

    def network(x, kernel):
        x = lax.cond(x[0, 0, 0] > 0, jax.checkpoint(layer), jax.jit(layer), x, kernel)
        return lax.scan(lambda x, _: (layer(x, kernel), None), x, length=2)[0]

    inputs = np.ones((2, 2, 8), np.float32), np.full((2, 2, 3), 0.1, np.float32)
    assert "conv_general_dilated" not in compare(network, *inputs)
    (mesh := MeshConfig(jobs.mesh(1), False)).platform = "tpu"
    assert rewritten(own := jax.make_jaxpr(network)(*inputs), mesh) is own


def test_a_folded_key_has_the_same_bits():
    def fold(words, data):
        key = jax.random.fold_in(jax.random.wrap_key_data(words), data)
        return jax.random.key_data(jax.random.fold_in(key, 7))

    cases = np.random.default_rng(0).integers(2**32, size=(50, 3), dtype=np.uint32)
    own = faster(fold, "random_fold_in", cases[0, :2], cases[0, 2])
    for case in cases:
        np.testing.assert_array_equal(own(case[:2], case[2])[0], fold(case[:2], case[2]))
