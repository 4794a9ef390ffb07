"""Whether two descriptions of a model would be traced alike.

`==` cannot tell: it takes 1 for 1.0 and for True, and a class may define it as it likes.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from nbtrain.engine.models.library_internals import CACHED_HASH

_BY_IDENTITY = type, types.FunctionType, types.ModuleType, jax.Array
_WHOLE = int, float, complex, str, bytes, *_BY_IDENTITY
_LIBRARIES = "jax.", "jaxlib", "numpy", "builtins", "functools"
_MAX_DEPTH = 200  # deeper than any model, and reached by a cycle


def is_same(a: Any, b: Any, depth: int = 0) -> bool:
    """Whether they are one object, or two of one type whose parts are all the same.

    It runs after each callback, so what depends on the type alone is worked out once.
    """
    kind: type = type(a)
    if a is b or type(b) is not type(a) or depth > _MAX_DEPTH:
        return a is b
    if (parts_of := _parts_of(kind)) is None:
        return _is_same_whole(a, b)
    own, others = parts_of(a), parts_of(b)
    if not own and not isinstance(a, tuple | list | Mapping):  # an object of an extension
        return not others and _is_same_whole(a, b)
    if len(own) != len(others):
        return False
    for x, y in zip(own, others, strict=True):
        if x is not y and not is_same(x, y, depth + 1):
            return False
    return True


def _is_same_whole(a: Any, b: Any) -> bool:
    if isinstance(a, float | complex):
        return repr(a) == repr(b)
    return not isinstance(a, _BY_IDENTITY) and (a == b) is True  # such as a dtype or a sharding


@functools.lru_cache(512)
def _parts_of(kind: type) -> Callable[[Any], Sequence[Any]] | None:
    """The function that takes such a value apart, unless it is compared as a whole."""
    if issubclass(kind, tuple | list):
        return tuple
    if issubclass(kind, Mapping):
        return lambda value: (*value, *value.values())
    if issubclass(kind, jax.tree_util.PyTreeDef):
        return lambda value: (value.node_data(), *value.children())
    if issubclass(kind, _WHOLE) or kind.__module__.startswith(_LIBRARIES):
        return None
    declared = (name for one in kind.__mro__ for name in vars(one).get("__slots__", ()))
    slots = [name for name in declared if not name.startswith("__") and name != CACHED_HASH]

    def attributes(value: Any) -> Sequence[Any]:
        found = [getattr(value, name, None) for name in slots]
        for name, own in getattr(value, "__dict__", {}).items():
            found += (name, own) if name != CACHED_HASH else ()
        return found

    return attributes
