"""Tells whether a call of a sweep's `make` has set something that other members may read."""

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from nbtrain.tracking.format.config import is_library

_MAX_SLOTS = 20_000
_MAX_ITEMS = 1_000  # a longer list or dict is data
_HOLDERS = ("types", "argparse", "ml_collections", "omegaconf", "absl", "easydict")
_PLAIN = (bool, int, float, str, tuple, types.NoneType)
_ABSENT = object()


class SharedSettings:
    """The variables that a function can reach: its globals and closure, the objects in those, and
    the same of the user's functions among them."""

    def __init__(self, function: Any) -> None:
        self._slots: list[tuple[Any, Any, Any]] = []
        waiting, seen = deque([function]), set()
        while waiting and len(self._slots) < _MAX_SLOTS:
            if id(value := waiting.popleft()) not in seen:
                seen.add(id(value))
                waiting.extend(_parts(value))
                for holder, key in _slots(value):
                    if (own := _get(holder, key)) is not _ABSENT:
                        self._slots.append((holder, key, own))
                        waiting.append(own)

    def changed(self) -> list[str]:
        """The names of those that have another value now."""
        return [str(key) for _, key, _ in self._changes()]

    def restore(self) -> None:
        for holder, key, value in self._changes():
            if isinstance(holder, types.CellType):
                holder.cell_contents = value
            elif isinstance(holder, type):
                setattr(holder, key, value)
            else:
                with contextlib.suppress(IndexError):  # the list has shrunk
                    holder[key] = value

    def _changes(self) -> list[tuple[Any, Any, Any]]:
        return [slot for slot in self._slots if not _is_same(slot[2], _get(*slot[:2]))]


def _is_same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and type(old) in _PLAIN
    return old is new or (is_plain and repr(old) == repr(new))


def _get(holder: Any, key: Any) -> Any:
    try:
        if isinstance(holder, types.CellType):
            return holder.cell_contents
        return (vars(holder) if isinstance(holder, type) else holder)[key]
    except (LookupError, ValueError):
        return _ABSENT


def _parts(value: Any) -> list[Any]:
    """What it holds, and that cannot be replaced."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return [*(value.__defaults__ or ()), vars(value).get("__wrapped__")]
    return [type(value)] if _is_own(type(value).__module__) else []


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.FunctionType):
        if _is_own(value.__module__):
            yield from ((value.__globals__, name) for name in set(_names(value.__code__)))
            cells = zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
            yield from cells
    elif isinstance(value, dict | list):
        if len(value) <= _MAX_ITEMS:
            keys = list(value) if isinstance(value, dict) else range(len(value))
            yield from ((value, key) for key in keys)
    elif isinstance(value, type):
        if _is_own(value.__module__):
            yield from ((value, name) for name in list(vars(value)))
    else:
        is_module = isinstance(value, types.ModuleType)
        module = value.__name__ if is_module else type(value).__module__
        if _is_own(module) or (not is_module and module.partition(".")[0] in _HOLDERS):
            space = getattr(value, "__dict__", {})
            yield from ((space, name) for name in list(space) if not name.startswith("__"))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_own(module: Any) -> bool:
    top = str(module).partition(".")[0]
    return not (top in sys.stdlib_module_names or top == "nbtrain" or is_library(str(module)))
