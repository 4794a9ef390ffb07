"""The labels of a tensor's axes, and an image's caption. Both are stored as notes."""

import json
from typing import Any

LABELS = "labels/"  # then the key. At the step from which on they hold
CAPTION = "caption/"  # then the key. At the image's step

Labels = list[tuple[str, list[str]]]  # for each axis, its title and its entries' names


def read_labels(text: Any) -> Labels:
    """The labels in a note, or none if it is damaged."""
    try:
        return [(str(title), list(map(str, names))) for title, names in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        return []


def labels_at(notes: dict[int, str], step: int) -> str:
    """The text that holds at a step. The first also serves a value that was logged out of order."""
    return notes.get(max((k for k in notes if k <= step), default=min(notes, default=0)), "[]")
