"""Which of the data's columns can stand beside a row in a table: its picture, and single values."""

import math
import re
from collections.abc import Mapping

import numpy as np

_MAX_COLUMNS = 12
_PICTURE_WORDS = re.compile("im[ag]|pixel|picture|photo", re.IGNORECASE)

Columns = Mapping[str, np.ndarray]  # by their paths, such as "['meta']['id']"


def pictures(columns: Columns) -> tuple[str, np.ndarray] | None:
    """The short name and the values of a column that seems to hold one picture for each row."""
    for name, values in columns.items():
        shape, is_named = values.shape[1:], _PICTURE_WORDS.search(name)
        if values.dtype.kind in "OUSTMmc" or not values.size:
            continue
        if is_named and len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
            return short(name), values.reshape(-1, side, side)
        is_grey = len(shape) == 2 and (is_named or shape[0] == shape[1] >= 8)
        if is_grey or (
            len(shape) == 3 and {shape[0], shape[2]} & {1, 3, 4} and sorted(shape)[1] >= 5
        ):
            return short(name), values
    return None


def single(columns: Columns) -> list[tuple[str, np.ndarray]]:
    """The first columns with one value for each row, by their short names. Texts come first."""
    found = [(short(name), x) for name, x in columns.items() if x.ndim == 1]
    found.sort(key=lambda pair: pair[1].dtype.kind not in "OUST")
    return [(k, x.astype(float) if x.dtype.kind == "V" else x) for k, x in found[:_MAX_COLUMNS]]


def joined(*columns: tuple[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A table's columns. A name that is taken gets a prime."""
    table: dict[str, np.ndarray] = {}
    for name, values in columns:
        while name in table:
            name += "'"
        table[name] = values
    return table


def short(name: str) -> str:
    """A column's short name, such as "meta.id" for `['meta']['id']`."""
    found = re.sub(r"\['?([^\]]*?)'?\]", r".\1", name).lstrip(".")
    return f"batch{name}" if not found or found.isdigit() else found
