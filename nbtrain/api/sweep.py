"""`sweep`, and the checks of its arguments."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
import types
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbtrain._checks import goal, one_of, suggest
from nbtrain.api.callbacks import Every, HostCall
from nbtrain.api.member import Member, Plan
from nbtrain.api.run import Run
from nbtrain.api.runs import Runs
from nbtrain.api.sweep_driver import SweepDriver
from nbtrain.api.tracebacks import public
from nbtrain.api.trainer import Trainer
from nbtrain.engine import hosts
from nbtrain.engine.data.arrays import Arrays
from nbtrain.fit.callbacks import check_callbacks
from nbtrain.tracking.format.config import flatten, plain_config
from nbtrain.tracking.read import catalog, groups
from nbtrain.tracking.storage import locations
from nbtrain.views.hosts import environment

MAX_MEMBERS = 10_000
_MAX_LABEL = 70
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, functools.partial


@public
def sweep(
    make: Callable[..., Any],
    configs: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    data: Any,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    prune: tuple[str, str] | None = None,
    **fit_options: Any,
) -> Runs:
    """Train one model for each config. They take turns, and those of one shape compile once.

    Each member is an ordinary run, with the bits that it would have had alone. One that diverges
    or fails does not end the others.

    Args:
        make: `make(**config)` returns a new Trainer, or one and a dict of `fit` arguments for it.
        configs: A dict of lists, for their product, or a list of dicts.
        data: What all members share: `Arrays`, a list, or a function that returns a new iterator.
            It may be None if `make` gives each its own.
        name, dir: The sweep's name, and the folder that holds it, as for `Trainer`.
        resume: Go on with the newest sweep of this name, or start it.
        prune: Such as `("eval/loss", "min")`: after an eighth, a quarter and a half of the budget,
            stop the worse half.
        fit_options: The other arguments of `fit`, for all members.
    """
    name, listed = catalog.check_name("sweep" if name is None else name), _expand(configs)
    one_of("resume", resume, (False, True))
    if hosts.several():
        raise ValueError("A sweep runs in one process. With several hosts, fit in a loop.")
    _check_make(make, listed)
    display = environment.display_mode(fit_options.pop("display", "auto"))
    _check_shared(options := fit_options | {"data": data})
    plan = Plan(make, options, name, len(listed), None if prune is None else goal("prune", prune))
    members = [Member(plan, *pair) for pair in zip(_names(name, listed), listed, strict=True)]
    (root := locations.root(dir)).check_reachable()
    sources = SweepDriver(plan, members, root, display).run(resume=resume)
    return Runs(map(Run._of, sources))


def _expand(configs: Any) -> list[dict[str, Any]]:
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


def _check_make(make: Any, configs: list[dict[str, Any]]) -> None:
    if not callable(make):
        raise TypeError(f"make must be a function that returns a Trainer, not {make!r:.60}.")
    signature = inspect.signature(make)
    for keys in {tuple(config) for config in configs}:
        try:
            signature.bind(**dict.fromkeys(keys))
        except TypeError as error:
            raise TypeError(
                f"make{signature} cannot be called with the config's keys {list(keys)}: {error}."
            ) from None


def _check_shared(options: dict[str, Any]) -> None:
    known = [
        key
        for key in inspect.signature(Trainer.fit).parameters
        if key not in ("self", "background", "profile")
    ]
    if "profile" in options:
        raise TypeError("sweep takes no profile. Build one member's Trainer, and profile its fit.")
    for key in options.keys() - known:
        raise TypeError(
            f"sweep passes {key!r} on to fit, which takes none here. {suggest(key, known)}"
        )
    sets = options.get("eval_data")
    sources = [options["data"], *(sets.values() if isinstance(sets, Mapping) else [sets])]
    stateful = [
        x for x in sources if not isinstance(x, (Arrays, list, tuple, types.NoneType, *_FUNCTIONS))
    ]
    options["callbacks"] = check_callbacks(options.get("callbacks"))
    stateful += [
        x for x in options["callbacks"] if not isinstance(x, (Every, HostCall, *_FUNCTIONS))
    ]
    if stateful:
        raise TypeError(
            f"A {type(stateful[0]).__name__} may have a state of its own, so the members cannot "
            "share it. They can share Arrays, lists and functions. Have make build one for each, "
            'and return it: return trainer, {"data": loader, "callbacks": [...]}'
        )


def _names(sweep: str, configs: list[dict[str, Any]]) -> list[str]:
    """By the settings, so that a resume finds a member also when the lists have grown."""
    flat = [flatten(plain_config(config)) for config in configs]
    for spell in str, repr:  # the second tells None from "None"
        labels = [",".join(f"{k}={spell(x)}" for k, x in config.items()) for config in flat]
        if len(set(labels)) == len(labels):
            break
    for label, count in Counter(labels).most_common(1):
        if count > 1:
            raise ValueError(
                f"{count} members would have the config {label!r:.200}. Give each a value that "
                "tells it apart, such as a seed, or a name in place of an object."
            )
    keys = groups.differing(flat)

    def short(label: str, config: dict[str, Any]) -> str:
        own = ",".join(f"{key}={config[key]}" for key in keys if key in config)
        return f"{own[: _MAX_LABEL - 9]},{zlib.crc32(label.encode(errors='replace')):08x}"

    pairs = zip(labels, flat, strict=True)
    labels = [x if len(x) <= _MAX_LABEL else short(x, config) for x, config in pairs]
    return [f"{sweep[:40]}-{label}" for label in labels]
