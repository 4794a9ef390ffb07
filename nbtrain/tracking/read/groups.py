"""Which runs belong together, and which have diverged. Tables, figures and views agree."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from nbtrain._checks import suggest
from nbtrain._metric_names import is_loss
from nbtrain.tracking.format.config import flatten
from nbtrain.tracking.format.manifest import Manifest

AUTO = "auto"
_RUNAWAY = 10  # times the size of the median curve
_SEED = re.compile(r"(^|[._ /-])(seeds?|rng|random_state)($|[._ /-])", re.IGNORECASE)


def differing(configs: Sequence[dict[str, Any]]) -> list[str]:
    """The keys that do not have one value in all of these flat configs."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({repr(config.get(key, ...)) for config in configs}) > 1]


def keys_of(group_by: Any, manifests: Sequence[Manifest]) -> list[str] | None:
    """The config keys that tell the groups apart, or None where each run stands alone."""
    configs = [flatten(manifest.config) for manifest in manifests]
    if group_by is None:
        return None
    if isinstance(group_by, str) and group_by == AUTO:
        keys = differing(configs)
        others = [key for key in keys if not _SEED.search(key)]
        groups = {repr([config.get(key) for key in others]) for config in configs}
        return others if others != keys and len(groups) < len(configs) else None
    wanted = (
        list(group_by)
        if isinstance(group_by, Iterable) and not isinstance(group_by, str)
        else [group_by]
    )
    known = dict.fromkeys(key for config in configs for key in config)
    for key in wanted if configs else ():
        if not isinstance(key, str) or key not in known:
            raise KeyError(f"group_by names {key!r}, which is in no config. {suggest(key, known)}")
    return list(dict.fromkeys(wanted))


def has_diverged(manifest: Manifest) -> bool:
    """Whether a run has diverged. Outside a Trainer no status says so, and the last loss tells."""
    losses = (value for key, value in manifest.summary.items() if is_loss(key))
    is_broken = any(type(value) is float and not math.isfinite(value) for value in losses)
    return manifest.status == "diverged" or (is_broken and manifest.source != "trainer")


def runaways(spans: dict[int, tuple[float, float]]) -> list[int]:
    """The curves that leave the median one far behind, by each one's lowest and highest value.
    labextension/src/charts/curves.ts has the same rule, for groups that a reader makes."""
    if len(spans) < 3:
        return []
    low, high = (sorted(ends)[(len(spans) - 1) // 2] for ends in zip(*spans.values(), strict=True))
    reach = _RUNAWAY * max(high - low, abs(high))
    return [i for i, span in spans.items() if span[0] < low - reach or span[1] > high + reach]
