"""`sweep`, and the checks of its arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbtrain._checks import goal, one_of
from nbtrain.api.callbacks import Every, HostCall
from nbtrain.api.members import SweepLoop
from nbtrain.api.run import Run
from nbtrain.api.runs import Runs
from nbtrain.api.tracebacks import public
from nbtrain.engine import hosts
from nbtrain.engine.data.arrays import Arrays
from nbtrain.fit.args import FitArgs
from nbtrain.fit.callbacks import check_callbacks
from nbtrain.sweeps import slots
from nbtrain.sweeps.configs import expand, names
from nbtrain.sweeps.rounds import Member, Rounds
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage import locations
from nbtrain.views.hosts import environment

_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, functools.partial


@public
def sweep(
    make: Callable[..., Any],
    configs: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    data: Any = None,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    prune: tuple[str, str] | None = None,
    devices: int | None = None,
    **fit_options: Any,
) -> Runs:
    """Train one model for each config. Those of one shape compile once.

    It gives the runs of `for config in configs: make(**config).fit(...)`, but a member that
    diverges or fails does not end the others.

    Args:
        make: `make(**config)` returns a new Trainer, or one and a dict of `fit` arguments for it.
        configs: A dict of lists, for their product, or a list of dicts.
        data: What all members share: `Arrays`, a list, or a function that returns a new iterator.
            It may be None if `make` gives each its own, or if they need none.
        name, dir: The sweep's name, and the folder that holds it, as for `Trainer`.
        resume: Go on with the newest sweep of this name, or start it.
        prune: Such as `("eval/loss", "min")`: after an eighth, a quarter and a half of the budget,
            stop the worse half. Each round calls `make` again, and resumes the member.
        devices: How many devices each member gets for itself. Several then train side by side.
        fit_options: The other arguments of `fit`, for all members.
    """
    name, listed = catalog.check_name("sweep" if name is None else name), expand(configs)
    one_of("resume", resume, (False, True))
    if hosts.several():
        raise ValueError("A sweep runs in one process. With several hosts, fit in a loop.")
    _check_make(make, listed)
    args = _shared(FitArgs.of(data=data, **fit_options))
    mode, aim = environment.display_mode(args.display), prune and goal("prune", prune)
    meshes = slots.meshes(devices)
    members = list(map(Member, names(name, listed), listed))
    (root := locations.root(dir)).check_reachable()
    rounds = Rounds(root, name, members, aim)
    if resume:
        rounds.resume()
    return Runs(map(Run._of, SweepLoop(make, args, rounds, mode, meshes).run()))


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


def _shared(args: FitArgs) -> FitArgs:
    """The arguments for all members, if they can be shared."""
    for name in args.given & {"background", "profile"}:
        raise TypeError(f"sweep takes no {name}. Build one member's Trainer, and call its fit.")
    sets, callbacks = args.eval_data, check_callbacks(args.callbacks)
    sources = [args.data, *(sets.values() if isinstance(sets, Mapping) else [sets])]
    stateful = [
        x for x in sources if not isinstance(x, (Arrays, list, tuple, types.NoneType, *_FUNCTIONS))
    ]
    stateful += [x for x in callbacks if not isinstance(x, (Every, HostCall, *_FUNCTIONS))]
    if stateful:
        raise TypeError(
            f"A {type(stateful[0]).__name__} may have a state of its own, so the members cannot "
            "share it. They can share Arrays, lists and functions. Have make build one for each, "
            'and return it: return trainer, {"data": loader, "callbacks": [...]}'
        )
    return dataclasses.replace(args, callbacks=callbacks)
