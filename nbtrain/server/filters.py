"""The filter of the list of runs, such as `width=256 lr<0.01 running -tag:old`."""

import contextlib
import json
import operator
import re
from collections.abc import Callable
from typing import Any

from nbtrain._checks import suggest
from nbtrain.server.entries import Entry
from nbtrain.tracking.format.manifest import STATUSES
from nbtrain.tracking.format.recipe import PREFIX
from nbtrain.tracking.read import recipes

MAX_LENGTH = 1000
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORD = r'"[^"]*"?|\[[^\]]*\]|[^\s"<>=!]+'
_TERM = re.compile(
    rf"(-?)(?:status:)?(tag:|#|notes:)?({_WORD})(?:\s*(<=|>=|==|!=|=|<|>)\s*({_WORD})?)?"
)


def matching(entries: list[Entry], text: str) -> tuple[list[Entry], str]:
    """The entries that meet every term, and a hint if a term names a setting that no run has."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A filter has at most {MAX_LENGTH:,} characters.")
    found, hint = entries, ""
    for negated, field, word, sign, value in _TERM.findall(text):
        word = word.strip('"')
        for entry in entries if sign or word.lower() in STATUSES else ():
            entry.complete()
        if sign and not any(_values(one, word) for one in entries):
            hint = _unknown(entries, word)
        if value or not sign:  # else it is still being typed
            test = _test(word, field, sign, value.strip('"'))
            found = [one for one in found if test(one) != bool(negated)]
    return found, hint


def check_whole(text: str) -> None:
    """Raise for a part that `matching` passes over, as it would if someone were still typing."""
    lacks_a_value = any(sign and not value for *_, sign, value in _TERM.findall(text))
    if lacks_a_value or _TERM.sub("", text).strip():
        raise ValueError(
            f"The filter {text!r:.80} has half a comparison. A whole one is like lr<0.01."
        )


def sorted_by(entries: list[Entry], key: str, *, reverse: bool) -> list[tuple[Entry, Any]]:
    """The entries, each with its value of a key, in the order of those. Missing ones come last."""
    for entry in entries:
        entry.complete()
    pairs = [(one, next(iter(_values(one, key)), None)) for one in entries]
    if entries and not any(_values(one, key) for one in entries):
        raise ValueError(_unknown(entries, key))
    known = [(one, x) for one, x in pairs if x is not None and x == x]
    are_numbers = all(isinstance(x, int | float) for _, x in known)
    known.sort(key=lambda pair: pair[1] if are_numbers else str(pair[1]), reverse=reverse)
    return known + [(one, x) for one, x in pairs if x is None or x != x]


def _unknown(entries: list[Entry], key: str) -> str:
    known = dict.fromkeys(k for x in entries for k in (*x.config, *x.manifest.summary))
    known |= dict.fromkeys(PREFIX + k for x in entries for k in x.manifest.recipe)
    return f"No run has a setting or a metric named {key!r}. {suggest(key, known)}"


def _test(word: str, field: str, sign: str, value: str) -> Callable[[Entry], bool]:
    lower = word.lower()

    def has_tag(one: Entry) -> bool:
        return lower in map(str.lower, one.marks.tags)

    def compares(one: Entry) -> bool:
        own = _values(one, word)
        holds = any(_holds(stored, sign, value) for stored in own)
        return bool(own) and not holds if sign == "!=" else holds

    def mentions(one: Entry) -> bool:
        texts = [one.marks.notes] if field else [one.manifest.name, one.path, *one.marks.tags]
        return any(lower in text.lower() for text in texts)

    if sign or field:
        return compares if sign else mentions if field == "notes:" else has_tag
    return (lambda one: one.status == lower or has_tag(one)) if lower in STATUSES else mentions


def _values(entry: Entry, key: str) -> list[Any]:
    """A run's values for a key. `lr` also means `optimizer.lr`, if nothing has that name. The
    config comes before the recipe."""
    manifest = entry.manifest
    for known in (entry.config, manifest.summary):
        if key in known:
            return [known[key]]
    own: dict[str, list[Any]] = {
        "step": [manifest.step],
        "status": [entry.status],
        "name": [manifest.name],
    }
    own["tag"] = list(entry.marks.tags)
    nested = [value for k, value in entry.config.items() if k.endswith(f".{key}")]
    if (seen := recipes.look_up(manifest.recipe, key.removeprefix(PREFIX))) is not recipes.ABSENT:
        return own.get(key) or nested or [seen]
    return (
        own.get(key) or nested or [x for k, x in manifest.recipe.items() if k.endswith(f".{key}")]
    )


def _holds(stored: Any, sign: str, text: str) -> bool:
    """Whether a value meets a comparison. `!=` is tested as `=`, and the caller negates it."""
    if isinstance(stored, int | float) and not isinstance(stored, bool):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return bool(_ORDERS.get(sign, operator.eq)(stored, number(text)))
        return False
    spellings = [stored] if isinstance(stored, str) else [json.dumps(stored), repr(stored)]
    return sign not in _ORDERS and _squeezed(text) in map(_squeezed, spellings)


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())
