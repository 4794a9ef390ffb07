"""A sweep's configs, and the names of their runs."""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbtrain.tracking.format.config import flatten, plain_config
from nbtrain.tracking.read import groups

MAX_MEMBERS = 10_000
_MAX_LABEL, _FEWEST_DIGITS, _TYPED_DIGITS = 70, 3, 6


def expand(configs: Any) -> list[dict[str, Any]]:
    """The product of a dict of lists, or the dicts of a list."""
    if isinstance(configs, Mapping):
        lists = {key: _choices(key, values) for key, values in configs.items()}
        _check_count(math.prod(map(len, lists.values())))
        return [dict(zip(lists, x, strict=True)) for x in itertools.product(*lists.values())]
    listed = _choices("configs", configs)
    if not all(isinstance(config, Mapping) for config in listed):
        raise TypeError('configs must be a dict of lists, as {"lr": [0.1, 1]}, or a list of dicts.')
    return list(map(dict, listed))


def _choices(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} needs a list of values, not {values!r:.60}. For one, write [...].")
    listed = list(itertools.islice(values, MAX_MEMBERS + 1))
    _check_count(len(listed))
    if not listed:
        raise ValueError(f"{name} has no values, so there is nothing to train.")
    return sorted(listed, key=repr) if isinstance(values, set | frozenset) else listed


def _check_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise ValueError(f"A sweep has {MAX_MEMBERS:,} members at most. Pass a sample of them.")


def names(sweep: str, configs: list[dict[str, Any]]) -> list[str]:
    """Names made of the settings, so that a resume finds a member when the lists have grown.
    A long float has as few digits as tell the members apart."""
    flat = [flatten(plain_config(config)) for config in configs]
    for spell in str, repr:  # the second tells None from "None"
        labels = [_label(config, spell) for config in flat]
        if len(set(labels)) == len(labels):
            break
    for label, count in Counter(labels).most_common(1):
        if count > 1:
            raise ValueError(
                f"{count} members would have the config {label!r:.200}. Give each a value that "
                "tells it apart, such as a seed, or a name in place of an object."
            )
    keys = groups.differing(flat)
    for digits in range(_FEWEST_DIGITS, 17):
        rounded = [{k: _rounded(x, digits) for k, x in config.items()} for config in flat]
        if len(set(own := [_label(config, spell) for config in rounded])) == len(own):
            labels, flat = own, rounded
            break

    def short(label: str, config: dict[str, Any]) -> str:
        own = ",".join(f"{key}={config[key]}" for key in keys if key in config)
        return f"{own[: _MAX_LABEL - 9]},{zlib.crc32(label.encode(errors='replace')):08x}"

    pairs = zip(labels, flat, strict=True)
    labels = [x if len(x) <= _MAX_LABEL else short(x, config) for x, config in pairs]
    return [f"{sweep[:40]}-{label}" for label in labels]


def _label(config: dict[str, Any], spell: Callable[[Any], str]) -> str:
    return ",".join(f"{key}={spell(value)}" for key, value in config.items())


def _rounded(value: Any, digits: int) -> Any:
    """A float that was computed, with fewer digits. One that was typed stays."""
    is_long = isinstance(value, float) and float(f"{value:.{_TYPED_DIGITS}g}") != value
    return float(f"{value:.{digits}g}") if is_long else value
