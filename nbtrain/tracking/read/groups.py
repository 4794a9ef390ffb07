"""Which runs belong together, and which have diverged. Tables, figures and views agree."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from nbtrain._checks import suggest
from nbtrain.tracking.format.config import flatten
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.recipe import PREFIX
from nbtrain.tracking.read import recipes

AUTO = "auto"
_BRIEF_SETTINGS, _BRIEF_LENGTH = 6, 24
_RUNAWAY = 10  # times the size of the median curve


def differing(configs: Sequence[dict[str, Any]]) -> list[str]:
    """The keys that do not have one value in all of these flat configs."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({repr(config.get(key, ...)) for config in configs}) > 1]


def settings(manifests: Sequence[Manifest], wanted: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Each run's flat config, and as `recipe.<key>` what else tells it from the others or is
    `wanted`."""
    found = [flatten(manifest.config) for manifest in manifests]
    known = [(own, x.recipe) for own, x in zip(found, manifests, strict=True) if x.recipe]
    configs, runs = [own for own, _ in known], [recipe for _, recipe in known]
    declared = {key: tuple(own.get(key, ...) for own in configs) for key in differing(configs)}
    columns = recipes.telling(runs, declared)
    for key in (key.removeprefix(PREFIX) for key in wanted if key.startswith(PREFIX)):
        columns[key] = tuple(recipes.look_up(run, key) for run in runs)
    for key, values in columns.items():
        for own, value in zip(configs, values, strict=True):
            if value is not recipes.ABSENT:
                own.setdefault(PREFIX + key, value)
    return found


def in_brief(manifests: Sequence[Manifest]) -> list[str]:
    """For each run, a line of the settings in which they differ. Those that some lack go last."""

    def short(value: Any) -> str:
        text = f"{value:.4g}" if isinstance(value, float) else value
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        return text if len(text) <= _BRIEF_LENGTH else text[: _BRIEF_LENGTH - 1] + "…"

    def line(own: dict[str, Any]) -> str:
        said = [f"{key.removeprefix(PREFIX)}={short(own[key])}" for key in keys if key in own]
        return " ".join(said[:_BRIEF_SETTINGS] + ["…"] * (len(said) > _BRIEF_SETTINGS))

    configs = [
        own | ({} if (scale := one.progress.lr_scale) == 1 else {"lr_scale": scale})
        for own, one in zip(settings(manifests), manifests, strict=True)
    ]
    keys = differing(configs)
    keys.sort(key=lambda key: len({repr(one[key]) for one in configs if key in one}) == 1)
    return list(map(line, configs))


def kinds(manifests: Iterable[Manifest]) -> int:
    """How many recipes the runs have, apart from their seeds."""
    return len({recipes.kind(manifest.recipe) for manifest in manifests if manifest.recipe})


def keys_of(group_by: Any, manifests: Sequence[Manifest]) -> list[str] | None:
    """The keys of `settings` that tell the groups apart, or None where each run stands alone."""
    if group_by is None:
        return None
    if isinstance(group_by, str) and group_by == AUTO:
        keys = differing(configs := settings(manifests))
        others = [key for key in keys if not recipes.SEED.search(key)]
        groups: dict[str, list[Manifest]] = {}
        for config, manifest in zip(configs, manifests, strict=True):
            groups.setdefault(repr([config.get(key) for key in others]), []).append(manifest)
        are_seeds = others != keys and all(kinds(own) <= 1 for own in groups.values())
        return others if are_seeds and len(groups) < len(configs) else None
    wanted = (
        list(group_by)
        if isinstance(group_by, Iterable) and not isinstance(group_by, str)
        else [group_by]
    )
    configs = settings(manifests, [key for key in wanted if isinstance(key, str)])
    known = dict.fromkeys(key for config in configs for key in config)
    for key in wanted if configs else ():
        if not isinstance(key, str) or key not in known:
            known |= dict.fromkeys(PREFIX + own for one in manifests for own in one.recipe)
            raise KeyError(
                f"group_by names {key!r}, which is in no config and no recipe. "
                + suggest(key, known)
            )
    return list(dict.fromkeys(wanted))


def has_diverged(manifest: Manifest) -> bool:
    """Whether a run has diverged. Outside a Trainer the last loss tells, also while it runs."""
    is_broken = manifest.source != "trainer" and bool(manifest.broken_losses())
    return manifest.status == "diverged" or is_broken


def runaways(spans: dict[int, tuple[float, float]]) -> list[int]:
    """The curves that leave the median one far behind, by each one's lowest and highest value.
    labextension/src/charts/curves.ts has the same rule, for groups that a reader makes."""
    if len(spans) < 3:
        return []
    low, high = (sorted(ends)[(len(spans) - 1) // 2] for ends in zip(*spans.values(), strict=True))
    reach = _RUNAWAY * max(high - low, abs(high))
    return [i for i, span in spans.items() if span[0] < low - reach or span[1] > high + reach]
