"""A run's recipe: what nbtrain saw of the job. docs/reference/run-format.md specifies it.

Each recipe is a note at the first step that was made with it. The manifest has the newest's values.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from nbtrain.tracking.format.manifest import escape, unescape

NO_DATA = "none"  # the value of `data` in a run without any
PREFIX = "recipe."  # of its keys in tables, filters and changes
MAX_KEYS = 2000
MAX_CODE_CHARACTERS = 200_000
_OF_TEXTS = ("code", "packages", "others")
_MAX_UNFOLDED = 200_000
_LEAST_FOLDED, _FOLDED_LEVELS = 4, 3
_INDEX = re.compile(r"(?<=[._])(?:0|[1-9]\d{0,5})(?=\.|$)")
_RANGE = re.compile(r"\{(\d{1,6})(?:,(\d{1,6}))?\.\.(\d{1,6})\}")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`batch` has the dtypes and shapes at which the objective was traced. `others` has 16 bits of
    a checksum for each text and function that the code has read from a global or a closure."""

    values: dict[str, Any]
    code: dict[str, str]
    batch: dict[str, list[Any]]
    packages: dict[str, str]
    others: dict[str, str]

    def edited_in(self, other: "Recipe") -> list[str]:
        """The names of the code that differs, and of the globals that hold something else."""
        code = [
            name for name in self.code | other.code if self.code.get(name) != other.code.get(name)
        ]
        return code + [name for name, x in self.others.items() if other.others.get(name, x) != x]

    def dumps(self) -> str:
        return json.dumps(vars(self) | {"values": escape(self.values)})


EMPTY = Recipe({}, {}, {}, {}, {})
EARLIER = "earlier."  # before a key that has changed within the run


def loads(text: Any) -> Recipe | None:
    """The recipe in a note, or None if that is damaged."""
    try:
        fields = json.loads(text)
        texts = {name: {k: str(x) for k, x in fields[name].items()} for name in _OF_TEXTS}
        return Recipe(dict(unescape(fields["values"])), batch=dict(fields["batch"]), **texts)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def by_step(notes: dict[int, str]) -> dict[int, Recipe]:
    return {step: recipe for step, text in notes.items() if (recipe := loads(text)) is not None}


def in_force(recipes: dict[int, Recipe], step: float) -> Recipe:
    """The recipe with which a step was made."""
    return next((recipes[first] for first in reversed(recipes) if first <= step), EMPTY)


def fold(values: dict[str, Any]) -> dict[str, Any]:
    """The values, with one key for those of layers that are alike.

    >>> fold({f"layers.{i}": "relu" if i % 2 else "Linear" for i in range(9)})
    {'layers.{0,2..8}': 'Linear', 'layers.{1,3..7}': 'relu'}
    """
    for level in reversed(range(_FOLDED_LEVELS)):
        alike: dict[tuple[str, str, str], list[int]] = {}
        for key, value in values.items():
            for match in list(_INDEX.finditer(key))[level : level + 1]:
                around = key[: match.start()], key[match.end() :], repr(value)
                alike.setdefault(around, []).append(int(match[0]))
        names: dict[str, str] = {}
        for (head, tail, _), indices in alike.items():
            for span in _spans(sorted(indices)):
                second = f",{span[1]}" if span.step > 1 else ""
                name = f"{head}{{{span[0]}{second}..{span[-1]}}}{tail}"
                names |= {f"{head}{i}{tail}": name for i in span}
        values = {names.get(key, key): value for key, value in values.items()}
    return values


def unfold(values: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        for name in unfolded_keys(key):
            if len(found) == _MAX_UNFOLDED:
                return found
            found[name] = value
    return found


def unfolded_keys(key: str) -> Iterator[str]:
    if "{" not in key or (match := _RANGE.search(key)) is None:
        yield key
        return
    first, last = int(match[1]), int(match[3])
    for i in range(first, max(first, last) + 1, max(1, int(match[2] or 0) - first)):
        yield from unfolded_keys(f"{key[: match.start()]}{i}{key[match.end() :]}")


def _spans(indices: list[int]) -> Iterator[range]:
    """The long stretches of evenly spaced numbers."""
    start = 0
    while start + _LEAST_FOLDED <= len(indices):
        gap, end = indices[start + 1] - indices[start], start + 2
        while end < len(indices) and indices[end] - indices[end - 1] == gap:
            end += 1
        if end - start >= _LEAST_FOLDED:
            yield range(indices[start], indices[end - 1] + 1, gap)
        start = end if end - start >= _LEAST_FOLDED else start + 1
