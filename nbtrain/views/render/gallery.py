"""A DataFrame with `Image`s as still HTML."""

from typing import Any

from nbtrain.views.model import table_pictures
from nbtrain.views.render import markup

_ROWS, _MOST_ROWS, _COLUMNS, _CHARACTERS = 20, 100, 24, 300


def html(frame: Any) -> str:
    """A frame of up to 100 rows is shown whole, and of a longer one the first 20."""
    shown = frame.iloc[: len(frame) if len(frame) <= _MOST_ROWS else _ROWS, :_COLUMNS]
    head, *rows = table_pictures.lines(shown, _CHARACTERS, nan="NaN")
    parts = [f"The first {len(shown)} of {len(frame):,} rows."] * (len(shown) < len(frame))
    parts += [f"The first {_COLUMNS} of {frame.shape[1]:,} columns."] * (frame.shape[1] > _COLUMNS)
    return f"<div>{markup.table([head, *rows], 0)}{markup.note(' '.join(parts))}</div>"
