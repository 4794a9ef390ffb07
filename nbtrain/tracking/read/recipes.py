"""How several runs' recipes differ, and which of the differences tell most."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from nbtrain.tracking.format import recipe as recipes

Values = dict[str, Any]
Columns = dict[str, tuple[Any, ...]]  # by key, each run's value, or `ABSENT`
ABSENT: Any = ...

SEED = re.compile(r"(^|[._ /-])(seeds?|rng|random_state)($|[._ /-])|^(recipe\.)?model\.init$", re.I)
_ARRAY = re.compile(r"[\w<>]+\[[\d, ]*\]")
_OF_THE_LOSS = ("model", "globals.", "data.columns", "data.batch_size", "accumulate")
# The keys that follow from others, by how those begin. They are told where the others do not.
_FOLLOWS_FROM = {
    "objective": _OF_THE_LOSS,
    "constants": (*_OF_THE_LOSS, "objective"),
    "update": ("",),
    "data.digest": ("data.rows", "data.columns"),
    "data.batches": ("data.batch_size",),
    "model.init": ("model.parameters", "warm_start"),
    "model.parameters": ("model",),
    "model.trainable": ("model.parameters", "trainable"),
    "model.rest": ("model",),
}
DIGESTS = ("objective", "constants", "update", "data.digest", "model.init", "model.rest")


def differing(runs: Sequence[Values]) -> Columns:
    """All keys that differ. Those of layers that differ alike are folded."""
    unequal = _unequal(runs)
    own = [recipes.unfold({key: run[key] for key in unequal if key in run}) for run in runs]
    return recipes.fold(_unequal(own))


def telling(runs: Sequence[Values], declared: Columns | None = None) -> Columns:
    """The keys that differ, the most telling first, and one for those that change together.

    A `declared` setting of the config stands in for the key that it evidently sets.
    """
    found = differing(runs)
    kept: dict[tuple[Any, ...], str] = {}
    for key in sorted(found, key=lambda key: _rank(key, found[key])):
        if not _follows(key, found):
            kept.setdefault((_partition(found[key]), _family(key, found[key])), key)
    for name, values in (declared or {}).items():
        beside = [pair for pair in kept if pair[0] == _partition(values)]
        beside = [pair for pair in beside if (pair[1] == "seed") == bool(SEED.search(name))]
        equal = [pair for pair in beside if pair[1] == _family(name, values)]
        for pair in (equal or beside)[:1]:
            del kept[pair]
    return {key: found[key] for key in kept.values()}


def without_wording(values: Values) -> Values:
    """The values without the names of globals, classes and functions. The digests tell whether
    those compute the same."""
    return {
        key: value
        for key, value in values.items()
        if key in DIGESTS or not key.startswith("globals.")
        if key in DIGESTS or not (key.partition(".")[0] == "model" and isinstance(value, str))
    }


def kind(values: Values) -> str:
    """A digest that is the same for the runs that are seeds of one another."""
    own = sorted((k, repr(x)) for k, x in without_wording(values).items() if not SEED.search(k))
    return hashlib.blake2s(repr(own).encode(), digest_size=4).hexdigest() if values else ""


def look_up(values: Values, key: str) -> Any:
    """The value of a key, however that or the recipe is folded."""
    if key in values:
        return values[key]
    folded = {name: value for name, value in values.items() if "{" in name}
    first = next(recipes.unfolded_keys(key))
    return values[first] if first in values else recipes.unfold(folded).get(first, ABSENT)


def _unequal(runs: Sequence[Values]) -> Columns:
    distinct = list({repr(run): run for run in runs}.values())
    keys = dict.fromkeys(key for run in distinct for key in run)
    unequal = (key for key in keys if max(_partition(run.get(key, ABSENT) for run in distinct)))
    return {key: tuple(run.get(key, ABSENT) for run in runs) for key in unequal}


def _partition(values: Iterable[Any]) -> tuple[int, ...]:
    """For each run, the number of its value among the distinct ones. 1 and 1.0 are one value."""
    numbers: dict[Any, int] = {}
    plain = (x if type(x) in (int, float) and x == x else repr(x) for x in values)
    return tuple(numbers.setdefault(value, len(numbers)) for value in plain)


def _follows(key: str, found: Columns) -> bool:
    """Whether other keys tell apart all the runs that this one does, and account for that."""
    values = found[key]
    causes: tuple[str, ...] = _FOLLOWS_FROM.get(key, ())
    if key.startswith("model.") and _is_an_array(values):
        causes = ("model",)
    others = [
        name
        for name in found
        if name != key and name.startswith(causes)
        if name in causes or name not in _FOLLOWS_FROM or key == "update"
        if key in _FOLLOWS_FROM or not _is_an_array(found[name])
    ]
    if _is_only_absent(values):
        if key.startswith("globals.") and not found.keys() & {"objective", "constants", "update"}:
            return True  # it was renamed, or its number was written out
        others += [name for name in found if key.startswith(f"{name}.")]
    joint = _partition(zip(*(_partition(found[name]) for name in others), strict=True))
    return bool(others) and len(set(zip(joint, _partition(values), strict=True))) == len(set(joint))


def _family(key: str, values: tuple[Any, ...]) -> Any:
    """What the keys that say one thing have in common."""
    if SEED.search(key):
        return "seed"
    if _is_only_absent(values) or _is_an_array(values):
        return key.partition(".")[0], _is_an_array(values)
    return repr([float(x) if type(x) is int and abs(x) < 2**53 else x for x in values])


def _rank(key: str, values: tuple[Any, ...]) -> tuple[bool, bool, bool]:
    return key in _FOLLOWS_FROM, _is_only_absent(values), _is_an_array(values)


def _is_only_absent(values: tuple[Any, ...]) -> bool:
    return not max(_partition(value for value in values if value is not ABSENT))


def _is_an_array(values: tuple[Any, ...]) -> bool:
    return all(x is ABSENT or (isinstance(x, str) and _ARRAY.fullmatch(x)) for x in values)
