"""A logged table as a picture: lines of JSON, of which the first has the columns' labels."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrain.tracking.format import images, records
from nbtrain.views.model.snapshot import Picture

_MAX_COLUMNS = 64
_MAX_CELL = 1000
_MAX_BYTES = 2**20
_THUMBNAIL_SIDE, _THUMBNAIL_BYTES = 80, 4000


def draw(step: int, data: np.ndarray, room: int) -> Picture:
    from nbtrain.tracking.format import frames

    try:
        whole = frames.as_frame(data)
    except Exception as error:  # such as a dtype of a package that is not installed here
        return Picture(step, "text", text=f"This table cannot be read: {error!r:.300}")
    texts, left = list[str](), min(room, _MAX_BYTES)
    for line in lines(whole.iloc[:, :_MAX_COLUMNS], _MAX_CELL):
        texts.append(json.dumps(line))
        if texts[1:] and (left := left - len(texts[-1])) < 0:
            break
    return within(Picture(step, "table", whole.shape, text="\n".join(texts)), room)


def lines(frame: Any, characters: int, nan: str | None = None) -> Iterator[list[Any]]:
    """A DataFrame's head, and then each row's cells, with its index unless that only counts."""
    import pandas as pd

    def shown(value: Any) -> Any:
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return nan if pd.api.types.is_float(value) else None
        return cell(value, characters)

    index = frame.index
    head = [" ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in frame.columns]
    is_plain = index.names == [None] and index.equals(pd.RangeIndex(len(index)))
    levels = [] if is_plain else [index.get_level_values(i) for i in range(index.nlevels)]
    yield [cell(x, characters) for x in [str(level.name or "") for level in levels] + head]
    for row in zip(*levels, *(frame.iloc[:, i] for i in range(frame.shape[1])), strict=True):
        yield list(map(shown, row))


def within(picture: Picture, room: int) -> Picture:
    """The table with as many of its first rows as fit, and at least one."""
    lines = picture.text.split("\n")
    lines = lines[: max(2, int(np.searchsorted(np.cumsum(list(map(len, lines))), room)))]
    rows, columns = picture.shape
    parts = [f"the first {len(lines) - 1:,} of {rows:,} rows"] * (len(lines) <= rows)
    parts += [f"the first {_MAX_COLUMNS} of {columns:,} columns"] * (columns > _MAX_COLUMNS)
    note = f"only {' and '.join(parts)} are here: run.tensor has all" if parts else ""
    return replace(picture, text="\n".join(lines), note=note)


def rows(picture: Picture) -> list[list[Any]]:
    return [json.loads(line) for line in picture.text.split("\n")]


def thumbnail(array: Any, limits: images.Limits = None) -> str:
    pixels = images.pixels(records.widen(np.asarray(array)), limits)
    return images.data_uri(pixels, _THUMBNAIL_SIDE, _THUMBNAIL_BYTES)


def cell(value: Any, characters: int) -> Any:
    """A number, a text, or for an `Image` a dict with its data URI and its caption."""
    if isinstance(value, images.Image):
        return {"image": thumbnail(value.array, value.range), "caption": value._caption()}
    value = value.item() if isinstance(value, np.number) else value
    is_exact_int = type(value) is int and abs(value) <= 2**53
    if is_exact_int or (type(value) is float and math.isfinite(value)):
        return value
    text = str(value)
    return text if len(text) <= characters else text[:characters] + "…"
