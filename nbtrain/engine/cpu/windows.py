"""A sliding window as slices of an array: one for each place in the window."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import lax

Sizes = Sequence[int]
MAX_PLACES = 49  # each is an operation to compile


def places(window: Sizes) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, window))


def padded(x: jax.Array, fill: Any, padding: Sequence[Sizes], dilation: Sizes) -> jax.Array:
    """`x` with `fill` around it, and `dilation - 1` times between its values."""
    edges = [(low, high, gap - 1) for (low, high), gap in zip(padding, dilation, strict=True)]
    return lax.pad(x, lax.full_like(x, fill, shape=()), edges) if any(map(any, edges)) else x


def slices(
    x: jax.Array, window: Sizes, dilation: Sizes, strides: Sizes, counts: Sizes
) -> list[jax.Array]:
    """For each place in the window, what it sees at the window's `counts` positions."""

    def seen(place: Sizes) -> jax.Array:
        starts = [i * gap for i, gap in zip(place, dilation, strict=True)]
        ends = [a + (n - 1) * step + 1 for a, n, step in zip(starts, counts, strides, strict=True)]
        return lax.slice(x, starts, ends, strides)

    return list(map(seen, places(window)))


def spread(x: jax.Array, starts: Sizes, strides: Sizes, shape: Sizes) -> jax.Array:
    """The reverse of a slice: zeros of this shape, with the part of `x` that falls inside."""
    spans = [(n - 1) * step + 1 for n, step in zip(x.shape, strides, strict=True)]
    edges = [(a, size - a - span) for a, span, size in zip(starts, spans, shape, strict=True)]
    return padded(x, 0, edges, strides)
