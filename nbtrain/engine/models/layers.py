"""A model in words: each layer's class, arrays and plain attributes, by its path."""

import dataclasses
import enum
import functools
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from nbtrain.engine import digests
from nbtrain.engine.models.optimizers import is_state
from nbtrain.engine.user_code import closure_of, is_optimizer, is_users, plain_number

_WORD = re.compile(r"[\w.+-]{0,24}")
_WORDS: tuple[str, ...] = (
    "SAME",
    "VALID",
    "CIRCULAR",
    "REFLECT",
    "CAUSAL",
    "bfloat16",
    "float16",
    "float32",
)
_WORDS += ("same", "valid", "causal", "channels_last", "channels_first")
_MAX_DEPTH, _MAX_ITEMS = 32, 10_000


class Text(str):
    """A model's attribute that is a string. It could be a path or a secret."""

    def shown(self, code: str) -> str:
        """The text, if it is a word that JAX has a meaning for, or that the user's code spells."""
        is_spelt = f'"{self}"' in code or f"'{self}'" in code
        if _WORD.fullmatch(self) and (is_spelt or self in _WORDS or hasattr(jax.nn, self)):
            return str(self)
        return f"a text ({digests.of_all([str(self)])[:4]})"


@dataclasses.dataclass
class Described:
    """What stands for a layer that cannot be walked itself."""

    kind: type
    parts: dict[str, Any]


class Layers:
    """Walks a model. `optimizers` are the Optax transformations that it holds, as for `from_step`.

    An attribute of a library's layer is left out where it has its default.
    """

    def __init__(self, model: Any, path: str = "model") -> None:
        self.found: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self._seen: dict[int, str] = {}
        self._add(path, model, 0)

    def _add(self, path: str, node: Any, depth: int) -> None:
        if isinstance(node, nnx.Optimizer) or is_optimizer(node):
            self.optimizers[path.removeprefix("model.")] = getattr(node, "tx", node)
        elif (value := _plain(node)) is not None or node is None:
            self.found[path] = value
        elif id(node) in self._seen:
            self.found[path] = f"the same as {self._seen[id(node)]}"
        elif depth < _MAX_DEPTH and not (is_state(node) or isinstance(node, nnx.Rngs)):
            if isinstance(node, nnx.Module):
                self._seen[id(node)] = path
            title, parts = _parts(node)
            self.found |= {path: title} if title else {}
            for name, part in list(parts.items())[:_MAX_ITEMS]:
                self._add(f"{path}.{name}", part, depth + 1)


def note_linen_layer(found: dict[str, Any], layer: Any) -> None:
    """Describe a Linen module that is being called. The model itself has only its arrays."""
    if isinstance(layer, linen.Module) and layer.scope is not None:
        path = ".".join(["model", *layer.path])
        found |= {} if path in found else Layers(layer, path).found


def function_name(function: Any, *, with_numbers: bool = False) -> str:
    """Such as "relu", "gelu(approximate=False)", or for a library's closure what has made it."""
    if isinstance(function, functools.partial):
        return _call(
            function_name(function.func), dict(enumerate(function.args)) | function.keywords
        )
    code = getattr(function, "__code__", None)
    if code is not None and "<locals>" in function.__qualname__ and not is_users(code.co_filename):
        maker = str(function.__qualname__.partition(".")[0])
        return _call(maker, closure_of(function)) if with_numbers else maker
    return str(getattr(function, "__name__", type(function).__name__))


def _call(name: str, arguments: dict[Any, Any]) -> str:
    numbers = ((key, plain_number(value)) for key, value in arguments.items())
    said = [f"{k}={x}" if isinstance(k, str) else str(x) for k, x in numbers if x is not None]
    return f"{name}({', '.join(said)})" if said else name


def _plain(node: Any) -> Any:
    """The value for what has no parts, else None."""
    if isinstance(node, nnx.Variable):
        return ", ".join(str(_plain(leaf)) for leaf in jax.tree.leaves(node))
    if isinstance(node, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
        return f"{node.dtype}{list(node.shape)}"
    if isinstance(node, enum.Enum | np.dtype):
        return node.name
    if isinstance(node, str):
        return Text(node)
    is_function = callable(node) and (hasattr(node, "__name__") or hasattr(node, "func"))
    if is_function and not isinstance(node, nnx.Module) and not _is_record(node):
        return function_name(node, with_numbers=True)
    return plain_number(node)


def _parts(node: Any) -> tuple[str, dict[Any, Any]]:
    kind: Any = type(node)
    if isinstance(node, Mapping):
        return "", dict(node)
    if isinstance(node, Sequence) and not isinstance(node, bytes) and not hasattr(node, "_fields"):
        return f"list of {len(node)}", dict(enumerate(node))
    if isinstance(node, Described):
        kind, own = node.kind, node.parts
    elif isinstance(node, nnx.Module):
        own = {name: x for name, x in vars(node).items() if "__" not in name}
    elif _is_record(node):
        fields = getattr(node, "_fields", None) or [one.name for one in dataclasses.fields(node)]
        own = {name: getattr(node, name, None) for name in fields if name != "opt_state"}
    else:
        own = {}
    if isinstance(node, linen.Module):  # a module among these is described when it is called
        own = {k: x for k, x in own.items() if k != "name" and not isinstance(x, linen.Module)}
        own.pop("parent", None)
    usual = _defaults(kind)
    return kind.__name__, {k: x for k, x in own.items() if not _is_usual(x, usual.get(k, ...))}


def _is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(type(node)) or hasattr(type(node), "_fields")


def _is_usual(value: Any, default: Any) -> bool:
    is_simple = type(value) is type(default) and isinstance(value, int | float | str)
    return value is None or value is default or (is_simple and value == default)


@functools.lru_cache(256)
def _defaults(kind: type) -> dict[str, Any]:
    if is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or ""):
        return {}
    try:
        parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    except (TypeError, ValueError):
        return {}
    return {name: one.default for name, one in parameters.items() if name != "activation"}
