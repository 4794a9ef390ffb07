"""Two runs side by side: where they part, and why."""

import difflib
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtrain.tracking.format import changes, records
from nbtrain.tracking.format import recipe as recipe_format
from nbtrain.tracking.format.config import changed, flatten
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.recipe import EARLIER, PREFIX, Recipe
from nbtrain.tracking.read import recipes
from nbtrain.tracking.read.reader import Reader
from nbtrain.tracking.read.recipes import ABSENT, Columns

_NAMED_CAUSES = 3
_OF_DIGESTS = {
    "objective": "the loss is computed differently",
    "update": "the update is computed differently",
    "constants": "the arrays that the loss closes over hold other values",
    "data.digest": "the data holds other values",
    "model.init": "the first weights differ",
    "model.rest": "the models differ",
}
_ON_THE_STEPS = ("lr_scale", "reset", changes.SKIP)  # the changes that no recipe holds


class Side(NamedTuple):
    name: str
    manifest: Manifest
    reader: Reader


@dataclass(frozen=True)
class Difference:
    """`settings` has the two values of each key that differs. `key` is the metric that parts."""

    names: tuple[str, str]
    first_step: int | None
    key: str | None
    same: bool
    sentence: str
    notes: list[str]
    settings: Columns
    code: str


def between(a: Side, b: Side) -> Difference:
    sides, names = (a, b), (a.name, b.name)
    key, step, shared = _parting(a.reader, b.reader)
    stored = [recipe_format.by_step(side.reader.notes(records.RECIPE)) for side in sides]
    last = [recipe_format.in_force(own, math.inf) for own in stored]
    first = [recipe_format.in_force(own, step or shared) for own in stored]
    configs = [flatten(side.manifest.config) for side in sides]
    settings = {k: tuple(own.get(k, ABSENT) for own in configs) for k in changed(*configs)}
    found, notes, code = causes(settings, names), list[str](), ""
    if lacking := [name for name, own in zip(names, stored, strict=True) if not own]:
        notes.append(f"{' and '.join(lacking)} {'have' if lacking[1:] else 'has'} no recipe.")
    else:
        differing = recipes.differing([one.values for one in last])
        settings |= {PREFIX + key: values for key, values in differing.items()}
        code = code_diff(first[0], first[1], names) or code_diff(last[0], last[1], names)
        found = recipe_causes(first[0], first[1], names)
    found += _changes_before(sides, step) if step is not None else []
    same = not lacking and _is_same(*stored)
    if step is not None and not found and not lacking:
        notes += _circumstances(sides, first, step) or [
            "Nothing else that was recorded differs. Some operations, as on a GPU, do not give the "
            "same bits each time."
        ]
    sentence = _sentence(step, shared, found, same=same, is_reworded=same and bool(code))
    return Difference(names, step, key, same, sentence, notes, settings, code)


def recipe_causes(a: Recipe, b: Recipe, names: tuple[str, str]) -> list[str]:
    """The telling differences of two recipes, in words."""
    telling = recipes.telling([a.values, b.values])
    telling = {key: pair for key, pair in telling.items() if not key.startswith(EARLIER)}
    if recipes.without_wording(a.values) == recipes.without_wording(b.values):
        telling = {key: pair for key, pair in telling.items() if key.startswith("globals.")}
    edited = a.edited_in(b)
    return causes(telling, names, f", in {_listed(edited)}" if edited else "")


def causes(settings: Columns, names: tuple[str, str], place: str = "") -> list[str]:
    return [
        f"{_OF_DIGESTS[key]}{place if key in ('objective', 'update') else ''} ({key})"
        if key in _OF_DIGESTS
        else f"{key} is {shown(a, 60)} in {names[0]} and {shown(b, 60)} in {names[1]}"
        for key, (a, b) in settings.items()
    ]


def code_diff(a: Recipe, b: Recipe, names: tuple[str, str]) -> str:
    """A unified diff. The functions that both have come in one order, whichever ran first."""
    order = [name for name in a.code | b.code if a.code.get(name) != b.code.get(name)]
    old, new = ("\n\n".join(one.code[k] for k in order if k in one.code) for one in (a, b))
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), *names, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def shown(value: Any, limit: int = 200) -> str:
    if value is ABSENT:
        return "not set"
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _sentence(
    step: int | None, shared: int, found: list[str], *, same: bool, is_reworded: bool
) -> str:
    named = "; ".join(found[:_NAMED_CAUSES])
    named += f"; and {len(found) - _NAMED_CAUSES:,} more" if found[_NAMED_CAUSES:] else ""
    agree = f"agree up to step {shared:,}, the last that both have"
    agree = agree if shared else "have no step of training in common"
    course = agree if step is None else f"part at step {step:,}"
    if found:
        return f"They {course}{', although' if step is None else ':'} {named}."
    if is_reworded:
        return f"The source differs, but the computation is the same. They {course}."
    if same:
        return f"They have the same recipe, and {'still ' if step else ''}{course}."
    return f"They {course}."


def _is_same(a: dict[int, Recipe], b: dict[int, Recipe]) -> bool:
    for step in a.keys() | b.keys():
        pair = [recipe_format.in_force(own, step).values for own in (a, b)]
        plain = [recipes.without_wording(one) for one in pair]
        read = recipes.telling(pair).keys()  # a global that only a metric reads is in no digest
        if all(pair) and (recipes.differing(plain) or any(k.startswith("globals.") for k in read)):
            return False
    return True


def _parting(a: Reader, b: Reader) -> tuple[str | None, int | None, int]:
    """The metric that differs first, or else the leading one; that step; and the last step that
    both have. A training metric is one that has about as many steps as any."""
    keys = list(filter(set(b.keys(records.SCALAR)).__contains__, a.keys(records.SCALAR)))
    keys.sort(key=lambda key: key != "loss")
    evaluated = tuple(f"{name}/" for one in (a, b) for name in _evaluations(one))
    found: tuple[str | None, int | None] = None, None
    shared = 0
    for key in (key for key in keys if not key.startswith(evaluated)):
        limit = math.inf if found[1] is None else found[1] - 1
        x, y = (one.around(records.SCALAR, key, 0, min(limit, 2**62)) for one in (a, b))
        if x is None or y is None:
            continue
        if not np.array_equal(x.steps, y.steps):
            x, y = x.where(np.isin(x.steps, y.steps)), y.where(np.isin(y.steps, x.steps))
        steps, first, second = x.steps, records.as_floats(x.values), records.as_floats(y.values)
        differs = (first != second) & ~(np.isnan(first) & np.isnan(second)) & (steps <= limit)
        shared = max(shared, int(steps.max(initial=0)))
        found = (key, int(steps[differs][0])) if differs.any() else (found[0] or key, found[1])
    return *found, shared


def _evaluations(reader: Reader) -> set[str]:
    """The prefixes of the keys that lack most steps, as those of an evaluation's set do."""
    firsts = {key.rpartition("/")[0]: key for key in reversed(reader.keys(records.SCALAR))}
    found = {name: reader.series(records.SCALAR, key, keep=False) for name, key in firsts.items()}
    counts = {name: len(series.steps) for name, series in found.items() if series is not None}
    return {name for name, count in counts.items() if name and count < max(counts.values())}


def _changes_before(sides: tuple[Side, Side], step: int) -> list[str]:
    """What one run alone has done by then."""

    def made(side: Side) -> list[changes.Change]:
        notes = side.reader.notes
        found = changes.listed(changes.by_step(notes(records.CHANGES)))
        found += changes.skips(notes(records.SKIPS))
        return [one for one in found if one.step < step and one.name in _ON_THE_STEPS]

    a, b = map(made, sides)
    own = [(sides[0], one) for one in a if one not in b] + [(sides[1], x) for x in b if x not in a]
    return [
        f"{side.name} skipped step {at:,}"
        if name == changes.SKIP
        else f"{side.name} set {name} to {value} after step {at:,}"
        for side, (at, name, value) in own
    ]


def _circumstances(sides: tuple[Side, Side], first: list[Recipe], step: int) -> list[str]:
    """What may part two runs that have one recipe."""
    names, found = (sides[0].name, sides[1].name), []
    a, b = (one.packages for one in first)
    versions = {key: (a[key], b[key]) for key in a if b.get(key, a[key]) != a[key]}
    journals = [
        [_stretch(x) for x in side.reader.notes(records.JOURNAL).values()] for side in sides
    ]
    journals = [[one for one in own if one.get("step", step) < step] for own in journals]
    places = {
        "the hardware": tuple(own[-1].get("devices") if own else None for own in journals),
        "the platform": tuple(side.manifest.provenance.get("platform") for side in sides),
    }
    for cause in causes(versions | {k: x for k, x in places.items() if x[0] != x[1]}, names):
        found.append(f"Beside the recipe, {cause}.")
    for name, own in zip(names, journals, strict=True):
        for at in [one["step"] for one in own if one.get("edited")][-1:]:
            found.append(f"In {name}, the model or the optimizer was changed after step {at:,}.")
    if "data.digest" not in first[0].values:
        found.append(
            "Their data comes from a loader, so its contents and its order are not in the recipe."
        )
    return found


def _stretch(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {}


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_CAUSES:,} more" if names[_NAMED_CAUSES:] else ""
    return ", ".join(names[:_NAMED_CAUSES]) + more
