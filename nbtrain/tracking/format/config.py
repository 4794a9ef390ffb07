"""A run's config, as plain values that JSON keeps and that compare across processes."""

import argparse
import dataclasses
import enum
import inspect
import numbers
import os
import re
import sys
import types
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set, ValuesView
from typing import Any

from nbtrain._checks import MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES

_TEXTS = str, bytes, bytearray, UserString


def plain_config(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    if _as_mapping(config) is None and not (config := _attributes(given := config)):
        raise TypeError(
            "config must be a dict, or a class or an object whose attributes are the settings, "
            f"not {given!r:.60}. For example: config={{'lr': 1e-3}}."
        )
    return dict(_Converter().convert(config, ()))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with keys such as `optimizer.lr`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, dict) and value
        found = flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
        for name, leaf in found.items():
            while name in flat:  # both {"a.b": 1} and {"a": {"b": 2}}
                name += "'"
            flat[name] = leaf
    return flat


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`old` with the settings of `new`. Either may spell a nested key as `"optimizer.lr"`."""
    for path, value in _paths(new):
        old = _with(old, _spelt_as_in(old, path), value)
    return old


def _paths(config: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in config.items():
        inner = _paths(value) if isinstance(value, dict) and value else [((), value)]
        yield from (((key, *path), leaf) for path, leaf in inner)


def _spelt_as_in(config: dict[str, Any], path: tuple[str, ...]) -> tuple[str, ...]:
    """The keys under which `config` has this setting, or has the dict that it belongs in."""
    name = ".".join(path)
    if name in config:
        return (name,)
    for key, value in config.items():
        if isinstance(value, dict) and name.startswith(f"{key}."):
            rest = path[1:] if path[0] == key else (name.removeprefix(f"{key}."),)
            return key, *_spelt_as_in(value, rest)
    return path


def _with(config: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return config if value == {} and isinstance(config, dict) else value
    config = config if isinstance(config, dict) else {}
    return config | {path[0]: _with(config.get(path[0]), path[1:], value)}


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The flat keys that differ, with their new values, or None where they are gone."""
    before, after = flatten(old), flatten(new)
    pairs = {key: (before.get(key, ...), after.get(key, ...)) for key in {**before, **after}}
    # repr makes NaN equal to itself; == makes 1 equal to 1.0.
    return {key: after.get(key) for key, (a, b) in pairs.items() if repr(a) != repr(b) and a != b}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = flatten(old), flatten(new)

    def show(values: dict[str, Any], key: str) -> str:
        return repr(values[key]) if key in values else "absent"

    return [f"{k}: was {show(before, k)}, is {show(after, k)}" for k in changed(old, new)]


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    for method in ("_asdict", "to_dict", "model_dump"):  # namedtuple, ml_collections, pydantic
        if callable(getattr(type(value), method, None)):
            return dict(getattr(value, method)())
    return None


def _attributes(holder: Any) -> dict[str, Any]:
    """The settings in a plain class, an instance, a module or absl's flags. This is for a whole
    config only: within one, such objects are stored as text, which a resume compares."""
    if hasattr(type(holder), "flags_by_module_dict"):
        defined = holder.flags_by_module_dict().items()
        return {x.name: x.value for name, own in defined if not is_library(name) for x in own}
    kind = holder if isinstance(holder, type) else type(holder)
    is_data = isinstance(holder, Iterable | numbers.Number | os.PathLike | enum.Enum)
    if is_data or inspect.isroutine(holder):
        return {}
    spaces = [vars(one) for one in reversed(kind.__mro__[:-1])] + [getattr(holder, "__dict__", {})]
    found = {}
    for name in dict.fromkeys(k for space in spaces for k in space if not k.startswith("_")):
        value = getattr(holder, name, sys)  # a slot may be empty
        is_own = f".{getattr(value, '__qualname__', '')}".endswith(
            tuple(f".{one.__name__}.{name}" for one in kind.__mro__)
        )
        is_import = inspect.ismodule(holder) and getattr(value, "__name__", None) == name
        if inspect.isclass(value) and is_own:
            found[name] = _attributes(value)
        elif not (
            inspect.ismodule(value)
            or inspect.ismethod(value)
            or inspect.isdatadescriptor(value)
            or (inspect.isroutine(value) and is_own)
            or is_import
            or value is os.environ
            or type(value).__module__ == "__future__"
        ):
            found[name] = value
    return found


def is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.startswith("absl.") or "site-packages" in file or "dist-packages" in file


class _Converter:
    def __init__(self) -> None:
        self._count = 0

    def convert(self, value: Any, path: tuple[str, ...]) -> Any:
        self._admit(1, path)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if (mapping := _as_mapping(value)) is not None:
            return {str(k): self.convert(v, (*path, str(k))) for k, v in mapping.items()}
        if isinstance(value, Set) and not isinstance(value, MappingView):
            value = sorted(value, key=repr)
        if isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, _TEXTS):
            return [self.convert(item, (*path, str(i))) for i, item in enumerate(value)]
        if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            return name
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            self._admit(value.shape[0] if value.shape else 0, path)
            if len(value.shape) > 1:
                return self.convert(list(value), path)
            if type(listed := value.tolist()) is not type(value):
                return self.convert(listed, path)
        # An address would differ in the next process, and make a resume fail.
        return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))

    def _admit(self, count: int, path: tuple[str, ...]) -> None:
        self._count += count
        if len(path) > MAX_CONFIG_DEPTH:
            raise ValueError(
                f"config is nested more than {MAX_CONFIG_DEPTH} deep under {path[0]!r}, or "
                "contains itself. Pass the settings alone."
            )
        if self._count > MAX_CONFIG_VALUES:
            raise ValueError(
                f"config has more than {MAX_CONFIG_VALUES:,} values (at {'.'.join(path)!r}). "
                "Pass the settings alone, and record data with run.log."
            )
