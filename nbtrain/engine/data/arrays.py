"""A data set held in memory, and the order of its rows."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrain._checks import check_int
from nbtrain.engine.batch_nodes import as_given
from nbtrain.engine.data.batches import Columns
from nbtrain.engine.data.contents import Contents, digest_of

_PASS_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # draws between passes, as in `PCG64.jumped`


class Arrays:
    """Batches of a pytree of arrays, or of a DataFrame, whose first axis runs over the examples.

    The data lives on the device when it fits, and each call takes it as it is then. With `shuffle`,
    each pass has an order of its own, fixed by `seed`. The last batch is short, unless
    `drop_remainder` leaves it out. Iterating gives the first pass, in numpy.

    >>> data = Arrays({"x": np.arange(10)}, batch_size=4)
    >>> [batch["x"].tolist() for batch in data]
    [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_remainder: bool = False,
    ) -> None:
        self._batch_size = check_int("batch_size", batch_size)
        self._seed = check_int("seed", seed, 0)
        self._shuffle, self._drop_remainder = bool(shuffle), bool(drop_remainder)
        if isinstance(data, list) and data and isinstance(data[0], dict):
            raise TypeError(
                "Arrays got a list of examples. It takes whole columns, such as "
                '{"x": x, "y": y}, or pandas.DataFrame(examples).'
            )
        self._data, self._newest = data, _Newest(Contents(Columns.of(data, scalars=False)))
        self._take(self._newest.contents)

    def __len__(self) -> int:
        full, rest = divmod(self._rows, self._batch_size)
        return full + bool(rest and not self._drop_remainder)

    def __iter__(self) -> Iterator[Any]:
        return (as_given(batch, {}) for batch in self._now()._batches(0, 0))

    def __repr__(self) -> str:
        return describe(self._settings())

    def _now(self) -> Arrays:
        """A copy with the data as it is now, for one call. If that is as before, so is the pool."""
        columns, newest = Columns.of(self._data, scalars=False), self._newest
        if (digest := digest_of(columns)) != newest.contents.digest:
            newest.contents = Contents(columns, digest)
        self._take(newest.contents)
        return copy.copy(self)

    def _take(self, contents: Contents) -> None:
        if self._drop_remainder and contents.whole.rows < self._batch_size:
            raise ValueError(
                f"drop_remainder leaves no batch: there are {contents.whole.rows} rows, and "
                f"batch_size is {self._batch_size}. Use a smaller one, or keep the remainder."
            )
        self._contents, self._rows = contents, contents.whole.rows

    def _settings(self) -> dict[str, Any]:
        """All that the order of the rows depends on."""
        return {
            "rows": self._rows,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "drop_remainder": self._drop_remainder,
        }

    def _order(self, number: int) -> np.ndarray:
        """The order of the rows in a pass."""
        order = np.arange(self._rows, dtype=np.int64)
        if self._shuffle:
            bits = np.random.PCG64(self._seed).advance(number * _PASS_STRIDE % 2**128)
            np.random.RandomState(bits).shuffle(order)  # its algorithms are the same in every numpy
        return order

    def _batches(self, number: int, first: int) -> Iterator[Any]:
        order, size, columns = self._order(number), self._batch_size, self._contents.columns
        for start in range(first * size, len(self) * size, size):
            rows = order[start : start + size]
            yield columns.treedef.unflatten([x[rows] for x in columns.arrays])

    def _plain(self) -> Arrays:
        """Every row, in order. It shares what is on the device."""
        plain = copy.copy(self)
        plain._shuffle = plain._drop_remainder = False
        return plain


@dataclass
class _Newest:
    """What an `Arrays` and its copies have last read."""

    contents: Contents


def describe(settings: dict[str, Any]) -> str:
    return f"Arrays({', '.join(f'{key}={value}' for key, value in settings.items())})"
