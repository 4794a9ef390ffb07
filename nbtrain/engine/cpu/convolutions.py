"""Convolutions as matrix products. XLA's own are many times slower inside a loop
(jax-ml/jax#12868), and outside of one each step pays for its dispatch and for fresh memory.

JAX writes both gradients as convolutions, so there are three forms, by what is small.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nbtrain.engine.cpu import windows
from nbtrain.engine.cpu.windows import Sizes

# Of the matrix in between, which takes the kernel's area times the memory of an input or an output.
# Past this, XLA's own form outside of a loop is as fast. Under JAX 0.10, that is later.
_MAX_BYTES = 2**24 if jax.__version_info__[:2] == (0, 10) else 2**22


class _Convolution(NamedTuple):
    """Sizes by spatial axis, for an input `[batch, *size, depth]` and a kernel `[*window, depth,
    features]`. The output is `[batch, *counts, features]`."""

    batch: int
    depth: int
    features: int
    size: Sizes
    window: Sizes
    counts: Sizes
    strides: Sizes
    padding: list[Sizes]
    input_dilation: Sizes
    window_dilation: Sizes
    precision: Any

    def patches(self, x: jax.Array, *, by_output: bool = False) -> jax.Array:
        """A matrix with a row for each position of the window, and in it all that the window sees.
        `by_output` swaps the roles of the window and the output."""
        x = windows.padded(x, 0, [(0, 0), *self.padding, (0, 0)], (1, *self.input_dilation, 1))
        roles = (self.window, self.window_dilation), (self.counts, self.strides)
        (window, dilation), (counts, strides) = roles[::-1] if by_output else roles
        for i in reversed(range(len(window))):  # axis by axis, the pieces to copy grow longer
            span = (counts[i] - 1) * strides[i] + 1
            starts = range(0, window[i] * dilation[i], dilation[i])
            seen = [lax.slice_in_dim(x, at, at + span, strides[i], axis=1 + i) for at in starts]
            x = lax.concatenate(seen, x.ndim - 1)
        return x.reshape(-1, x.shape[-1])

    def by_patches(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """For a small kernel."""
        out = lax.dot(self.patches(x), kernel.reshape(-1, self.features), precision=self.precision)
        return out.reshape(self.batch, *self.counts, self.features)

    def by_outputs(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """For a small output: a kernel's gradient, whose patches are those of the forward pass."""
        patches = self.patches(jnp.swapaxes(x, 0, -1), by_output=True)
        rows = jnp.moveaxis(kernel, -2, 0).reshape(-1, self.features)
        out = lax.dot_general(patches, rows, (((0,), (0,)), ((), ())), self.precision)
        return jnp.moveaxis(out.reshape(*self.counts, self.batch, self.features), -2, 0)

    def by_spreading(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """For few features or a dilated input, as in an input's gradient: first the product, and
        then each part of it is added where it belongs."""
        columns = jnp.moveaxis(kernel, -2, 0).reshape(self.depth, -1)
        product = lax.dot(x.reshape(-1, self.depth), columns, precision=self.precision)
        product = product.reshape(self.batch, *self.size, -1)
        shape, strides = (self.batch, *self.counts, self.features), (1, *self.input_dilation, 1)

        def part(i: int, place: Sizes) -> jax.Array:
            own = lax.slice_in_dim(product, i * self.features, (i + 1) * self.features, axis=-1)
            starts = np.array(self.padding)[:, 0] - np.multiply(place, self.window_dilation)
            return windows.spread(own, (0, *starts.tolist(), 0), strides, shape)

        parts = (part(*pair) for pair in enumerate(windows.places(self.window)))
        return functools.reduce(operator.add, parts)


def faster(eqn: Any) -> Callable[..., jax.Array] | None:
    """The form with the smallest matrix in between, if one is small enough."""
    params, avals = eqn.params, [one.aval for one in (*eqn.invars, *eqn.outvars)]
    if params["feature_group_count"] * params["batch_group_count"] > 1:
        return None
    inputs, kernels, outputs = params["dimension_numbers"]
    (batch, depth, *size), (features, _, *window), (_, _, *counts) = (
        [aval.shape[axis] for axis in axes]
        for aval, axes in zip(avals, params["dimension_numbers"], strict=True)
    )
    own = _Convolution(
        *(batch, depth, features, size, window, counts, params["window_strides"]),
        *(list(params["padding"]), params["lhs_dilation"], params["rhs_dilation"]),
        params["precision"],
    )
    area, positions = math.prod(window), math.prod(counts)
    cells = {own.by_patches if area <= positions else own.by_outputs: positions * depth}
    if area <= positions and set(own.strides) == {1}:
        cells[own.by_spreading] = math.prod(size) * features
    form = min(cells, key=cells.__getitem__)
    is_large = batch * area * cells[form] * avals[0].dtype.itemsize > _MAX_BYTES
    if is_large or not size or min(area, positions) > windows.MAX_PLACES:
        return None

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = x.transpose(inputs[0], *inputs[2:], inputs[1])
        out = form(x, kernel.transpose(*kernels[2:], kernels[1], kernels[0]))
        return out.transpose(np.argsort([outputs[0], *outputs[2:], outputs[1]]).tolist())

    return convolve
