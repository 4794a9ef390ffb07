"""Whether two descriptions of a model would be traced alike.

`==` cannot tell: it takes 1 for 1.0 and for True, and a class may define it as it likes.
"""

import types
from collections.abc import Mapping
from typing import Any

import jax

from nbtrain.engine.models.library_internals import CACHED_HASH

_EXACT = bool, int, str, bytes
_BY_IDENTITY = type, types.FunctionType, types.ModuleType, jax.Array
_MAX_DEPTH = 200  # deeper than any model, and reached by a cycle


def is_same(a: Any, b: Any, depth: int = 0) -> bool:
    """Whether they are one object, or two of one type whose parts are all the same."""
    if a is b:
        return True
    if type(a) is not type(b) or depth > _MAX_DEPTH or isinstance(a, _BY_IDENTITY):
        return False
    if isinstance(a, _EXACT):
        return bool(a == b)
    if isinstance(a, float | complex):
        return repr(a) == repr(b)
    if (own := _parts(a)) is None:
        return (a == b) is True  # such as a dtype or a sharding
    others = _parts(b) or []
    return len(own) == len(others) and all(map(is_same, own, others, [depth + 1] * len(own)))


def _parts(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.node_data(), *value.children()
    kind = type(value)
    if kind.__module__.startswith(("jax.", "jaxlib", "numpy", "builtins", "functools")):
        return None
    slots = [name for one in kind.__mro__ for name in vars(one).get("__slots__", ())]
    parts = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    parts |= getattr(value, "__dict__", {})
    return [item for item in parts.items() if item[0] != CACHED_HASH] or None
