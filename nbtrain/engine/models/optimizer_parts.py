"""An optimizer in words: its parts and their numbers, which Optax keeps in closures alone."""

import inspect
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbtrain.engine.models import library_internals as internals
from nbtrain.engine.models.layers import function_name
from nbtrain.engine.user_code import UserCode, closure_of, is_optimizer, plain_number

_RATE = "learning_rate"
_PLUMBING = ("identity", "scale", "scale_by_schedule")
_MAX_DEPTH, _MAX_ITEMS = 8, 16
_Part = tuple[str, dict[str, Any]]  # a name, and the variables of its closure


def describe(tx: Any, path: str, code: UserCode, depth: int = 0) -> dict[str, Any]:
    """The parts under `path`, and their numbers below it. `code` gets the user's functions."""
    parts = list(_parts(tx, code, depth))
    names = [name.removeprefix("scale_by_") for name, _ in parts if name not in _PLUMBING]
    found: dict[str, Any] = {path: "+".join(names) or "sgd"}
    if not any(_RATE in variables for _, variables in parts):
        scaling = [own for _, own in parts if plain_number(own.get(internals.SCALE)) is not None]
        factors = [plain_number(own.pop(internals.SCALE)) for own in scaling]
        found |= {f"{path}.{_RATE}": 0 - math.prod(factors)} if factors else {}
    for part, variables in parts:
        for name, value in variables.items():
            key = f"{path}.{part}.{name}" if f"{path}.{name}" in found else f"{path}.{name}"
            while key in found:
                key += "'"
            found |= _value(value, key, code, depth + 1)
    return found


def _parts(tx: Any, code: UserCode, depth: int) -> Iterator[_Part]:
    """The links of a chain, and after a wrapper such as `optax.MultiSteps` what it wraps."""
    if depth > _MAX_DEPTH:
        return
    if links := internals.chain_parts(tx):
        yield from (part for link in links for part in _parts(link, code, depth + 1))
        return
    name, variables = internals.name_of_part(tx), internals.variables_of_part(tx)
    if name == "trace" and "decay" in variables:  # `momentum=`, which is no weight decay
        name, variables["momentum"] = "momentum", variables.pop("decay")
    if code.add(internals.unwrapped(tx).update):
        variables = {key: value for key, value in variables.items() if is_optimizer(value)}
    helpers = [k for k, x in variables.items() if callable(x) and function_name(x) == name]
    for key in helpers:
        variables = closure_of(variables.pop(key)) | variables
    wrapped = {key: own for key, value in variables.items() if (own := _optimizers_in(value))}
    yield name, {k: x for k, x in variables.items() if k not in wrapped}
    yield from (x for own in wrapped.values() for one in own for x in _parts(one, code, depth + 1))


def _optimizers_in(value: Any) -> list[Any]:
    if is_optimizer(value):
        return [value]
    items = value[:_MAX_ITEMS] if isinstance(value, tuple | list) else ()
    return [one for item in items for one in _optimizers_in(item)]


def _value(value: Any, key: str, code: UserCode, depth: int) -> dict[str, Any]:
    if (number := plain_number(value)) is not None:
        return {key: number}
    if isinstance(value, type | np.dtype):
        return {key: getattr(value, "__name__", str(value))}
    if depth > _MAX_DEPTH or value is None:
        return {}
    if is_optimizer(value):
        return describe(value, key, code, depth)
    found: dict[str, Any] = {}
    inner: Mapping[Any, Any] = {}
    if isinstance(value, Mapping | tuple | list) and len(value) <= _MAX_ITEMS:
        inner = value if isinstance(value, Mapping) else dict(enumerate(value))
    elif callable(value):
        found = {key: function_name(value)}
        function = inspect.unwrap(getattr(value, "func", value))  # of a `partial`, or under `jit`
        if not inspect.isroutine(function):
            function = types.MethodType(type(function).__call__, function)
        inner = {} if code.add(function) else closure_of(value)
        inner = {**inner, **getattr(value, "keywords", {})}
    else:  # such as labels, or a long mask
        code.is_incomplete = True
    for name, item in inner.items():
        found |= _value(item, f"{key}.{name}", code, depth + 1)
    return found
