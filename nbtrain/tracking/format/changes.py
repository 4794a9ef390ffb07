"""The changes of a run, such as another rate from some step on.

Those made after step n are a note at step n + 1, the first that they bear on, so a rewind to n
drops them. Until that step is made, the manifest holds them. A skipped step is a note of another
key, at that step.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbtrain.tracking.format.manifest import Manifest, escape, unescape
from nbtrain.tracking.format.recipe import PREFIX

CONFIG = "config."
FUNCTIONS = ("optimizer", "trainable", "loss_fn", "eval_fn")
FORK, SKIP, BACKFILL = "fork", "skip", "backfill"
LISTED, NON_FINITE, OVERFLOW = "listed", "non-finite", "overflow"  # why a step was skipped


class Change(NamedTuple):
    step: int
    name: str
    value: Any


def in_words(name: str, value: Any) -> str:
    """A change's value as text. That of a recipe's key is a pair: the old and the new."""
    if name.startswith(f"{PREFIX}code."):
        old, new = value if isinstance(value, list) and len(value) == 2 else ("", "")
        # The source itself enters a report only on request.
        return "added" if old is None else "removed" if new is None else "edited"
    if name.startswith(PREFIX) and isinstance(value, list):
        return " → ".join("not set" if one is None else in_words("", one) for one in value)
    text = f"{value:.6g}" if isinstance(value, float) else value
    return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)


def dumps(values: Iterable[tuple[str, Any]]) -> str:
    return json.dumps([[name, escape(value)] for name, value in values])


def loads(text: Any) -> list[tuple[str, Any]]:
    """The names and values in a note, or none if it is damaged."""
    try:
        return [(str(name), unescape(value)) for name, value in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        return []


def by_step(notes: dict[int, str], manifest: Manifest | None = None) -> dict[int, str]:
    """All of a run's texts in order, by the completed step, from its notes by their own steps."""
    latest = (manifest.latest_changes if manifest else None) or {}
    step = latest.get("step")
    waiting = {step: latest["made"]} if isinstance(step, int) and latest.get("made") else {}
    return dict(sorted((waiting | {step - 1: text for step, text in notes.items()}).items()))


def listed(texts: dict[int, str]) -> list[Change]:
    return [Change(step, *pair) for step, text in texts.items() for pair in loads(text)]


def skips(notes: dict[int, str]) -> list[Change]:
    return [Change(step, SKIP, str(why)) for step, why in notes.items()]


class Backfilled(NamedTuple):
    """A backfill's note. It has added these `keys`, and has missed no step up to `done`. The same
    call goes on from the state after step `again_from`, which with `has_sums` is one at which the
    summed tensors start anew."""

    keys: list[str]
    done: int = 0
    again_from: int = 0
    has_sums: bool = False
    is_finished: bool = False

    def dumps(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def loads(cls, text: Any) -> "Backfilled":
        try:
            own = json.loads(text)
            steps, flags = (own["done"], own["again_from"]), (own["has_sums"], own["is_finished"])
            return cls(list(map(str, own["keys"])), *map(int, steps), *map(bool, flags))  # type: ignore[arg-type]
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return cls([])


def backfill(notes: dict[int, str]) -> list[Change]:
    """The row for one backfill's notes, at the last step that it has reached."""
    keys = dict.fromkeys(key for text in notes.values() for key in Backfilled.loads(text).keys)
    return [Change(max(notes), BACKFILL, ", ".join(keys))] if keys else []
