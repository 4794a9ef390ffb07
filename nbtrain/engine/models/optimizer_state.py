"""Carrying an Optax state over to another optimizer, under any kind of model."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

SCHEDULE = "schedule"
_STATE = "optimizer.opt_state"
_KINDS = {"scale_by_schedule": SCHEDULE, "wrapped_schedule": SCHEDULE}


class Role(NamedTuple):
    """What an array of an optimizer's state is, wherever it stands in a chain: for example `mu` of
    `scale_by_adam`, for the parameter `head.kernel`."""

    kind: str
    field: str
    parameter: str
    shape: tuple[int, ...]

    @property
    def is_count(self) -> bool:
        return self.field in ("count", "t") and not self.parameter

    @property
    def is_flat(self) -> bool:
        return bool(self.shape) and not self.parameter

    @property
    def is_hyperparam(self) -> bool:
        return self.field == "hyperparams"


def roles(opt_state: Any, arrays: dict[str, Any]) -> dict[str, Role]:
    """The role of each of the optimizer's arrays among `arrays`."""
    kinds, found = dict(_states(opt_state, _STATE)), {}
    for name, array in arrays.items():
        if name.startswith("optimizer."):
            owner = max(
                (k for k in kinds if name.startswith(k + ".")), key=len, default="optimizer"
            )
            field, _, parameter = name[len(owner) + 1 :].partition(".")
            found[name] = Role(kinds.get(owner, ""), field, parameter, array.shape)
    return found


def match(old: dict[str, Role], new: dict[str, Role]) -> dict[str, str]:
    """For each new array that has one, the old array in the same role. Where a role stands
    several times, as in `multi_transform`, the one of the same name counts, or else their order."""
    candidates, seen = defaultdict(list), defaultdict[Role, int](int)
    for name, role in old.items():
        candidates[role].append(name)
    matches = {}
    for name, role in new.items():
        if names := candidates[role]:
            matches[name] = name if name in names else names[min(seen[role], len(names) - 1)]
            seen[role] += 1
    # Under `optax.flatten` the moments have no parameter. If they are new, so is their count.
    flat = {name.rpartition(".")[0] for name in new.keys() - matches.keys() if new[name].is_flat}
    return {
        k: x for k, x in matches.items() if not (new[k].is_count and k.rpartition(".")[0] in flat)
    }


def unseasoned(new: dict[str, Role], kept: Container[str]) -> dict[str, list[str]]:
    """For each count that is kept, the parameters whose arrays beside it are new. The optimizer
    would correct those arrays' bias as if they had seen all these steps."""
    found = {}
    for count in (name for name, role in new.items() if role.is_count and name in kept):
        beside = (k for k in new if k.startswith(count.rpartition(".")[0] + ".") and k not in kept)
        roles = [new[k] for k in beside if new[k].kind == new[count].kind]
        if parameters := [x.parameter for x in roles if x.parameter and not x.is_hyperparam]:
            found[count] = list(dict.fromkeys(parameters))
    return found


def describe(opt_state: Any) -> str:
    """A list of an optimizer's parts that have a state, since Optax keeps no name of it."""
    kinds = dict.fromkeys(kind for _, kind in _states(opt_state, ""))
    return ", ".join(kinds) or "stateless"


def _states(node: Any, path: str) -> Iterator[tuple[str, str]]:
    """The path and the kind of each of Optax's state tuples."""
    children: Any = ()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        children, name = zip(node._fields, node, strict=True), type(node).__name__
        if node._fields and (name.endswith("State") or type(node).__module__.startswith("optax")):
            kind = re.sub("(?<=[a-z])(?=[A-Z])", "_", name.removesuffix("State")).lower()
            yield path, _KINDS.get(kind, kind)
    elif isinstance(node, tuple | list):
        children = enumerate(node)
    elif isinstance(node, Mapping):
        children = node.items()
    for key, child in children:
        yield from _states(child, f"{path}.{key}")
