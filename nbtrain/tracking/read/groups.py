"""Which runs belong together, and which way a metric is better. Tables, figures and views agree."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from nbtrain._checks import suggest
from nbtrain.tracking.format.config import flatten
from nbtrain.tracking.format.manifest import Manifest

AUTO = "auto"
_RUNAWAY = 10  # times the size of the median curve
_SEED = re.compile(r"(^|[._ /-])(seeds?|rng|random_state)($|[._ /-])", re.IGNORECASE)
_WORD = re.compile(r"[fr]\d\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LOWER = re.compile(
    r"(log|val|train|test)?loss(es)?|err(ors?)?|perplexity|nll|ppl|r?mse|mae|[wc]er|fid|bp[bcd]"
)
_HIGHER = re.compile(
    r"acc|\w*accuracy|(score|reward|return)s?|precision|recall|f1|auc|bleu|m?iou|map|psnr|r2"
)


def differing(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Of flat configs, the keys that do not have one value in all."""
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
    """A loop of the user's own has no such status, and its last loss tells."""
    losses = (value for key, value in manifest.summary.items() if "loss" in key.lower())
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


def lower_is_better(key: str) -> bool | None:
    """A first guess, by the whole words of a metric's name."""
    name = re.sub(r"[\W_]+", " ", key.rpartition("/")[2])
    words = [word.lower() for word in (*name.split(), *_WORD.findall(name))]
    if any(map(_LOWER.fullmatch, words)):
        return True
    return False if any(map(_HIGHER.fullmatch, words)) else None
