"""Nodes of a batch's tree: a column that stays on the host, a DataFrame, and a user's dataclass."""

import dataclasses
import functools
import types
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax


@jax.tree_util.register_static
@dataclass(frozen=True)
class NoBatch:
    """The batch of a job without data."""


@dataclass(frozen=True)
class Refusal:
    """What reading a column raises. The text may name a value, so it tells no two specs apart."""

    kind: type[Exception]
    text: str = field(compare=False, repr=False)


@functools.partial(jax.tree_util.register_dataclass, data_fields=[], meta_fields=["refusal"])
class HostColumn:
    """A stand-in for values that no device takes, such as file names. Any use of it is an error."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal

    def refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise self.refusal.kind(self.refusal.text)

    __jax_array__ = property(refuse)  # JAX looks for this before it would raise a vaguer error

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self.refusal.text)

    def __repr__(self) -> str:
        return f"<{self.refusal.text.partition(',')[0]}, which stays on the host>"


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"
_USES = "array getitem iter len contains bool int float index neg eq ne lt le gt ge"
for _name in f"{_USES} {_OPERATORS} r{_OPERATORS.replace(' ', ' r')}".split():
    setattr(HostColumn, f"__{_name}__", HostColumn.refuse)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(eq=False)
class Record:
    """A dataclass that JAX does not know. Registering the user's class would keep them from it."""

    kind: type
    fields: dict[str, Any]

    @staticmethod
    def fields_of(node: Any) -> dict[str, Any] | None:
        """The fields of a dataclass, an attrs class or a namespace; else None."""
        kind = type(node)
        if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
            declared = getattr(kind, "__attrs_attrs__", None) or dataclasses.fields(kind)
            names = [one.name for one in declared if hasattr(node, one.name)]
            return {name: getattr(node, name) for name in names} | getattr(node, "__dict__", {})
        return dict(vars(node)) if isinstance(node, types.SimpleNamespace) else None

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.GetAttrKey(name), x) for name, x in self.fields.items()]
        return children, (self.kind, tuple(self.fields))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Record":
        return cls(static[0], dict(zip(static[1], children, strict=True)))


@jax.tree_util.register_pytree_with_keys_class
@dataclass(eq=False)
class Frame:
    """A DataFrame's columns, in its own order. As leaves they are sorted, as a dict's are."""

    columns: dict[Any, Any]

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.DictKey(k), self.columns[k]) for k in sorted(self.columns)]
        return children, tuple(self.columns)

    @classmethod
    def tree_unflatten(cls, order: Any, children: Any) -> "Frame":
        found = dict(zip(sorted(order), children, strict=True))
        return cls({name: found[name] for name in order})


ColumnOrders = dict[str, list[str]]  # by a frame's place in the batch


def column_orders(batch: Any) -> ColumnOrders:
    pairs = jax.tree_util.tree_leaves_with_path(batch, _is_frame)
    return {jax.tree_util.keystr(k): list(map(str, x.columns)) for k, x in pairs if _is_frame(x)}


def as_given(batch: Any, orders: ColumnOrders | None) -> Any:
    """The batch as the user's function gets it. A DataFrame's columns come in their run's order,
    and those that the run does not know come after them. Without `orders` they are sorted."""

    def ordered(path: Any, node: Any) -> Any:
        if not _is_frame(node):
            return node
        if orders is None:
            return {name: node.columns[name] for name in sorted(node.columns)}
        known = orders.get(jax.tree_util.keystr(path)) or [k for x in orders.values() for k in x]
        place = {name: i for i, name in enumerate(dict.fromkeys(known))}
        own = list(map(str, node.columns))
        if len(own) == len(place) and all(place.get(k, i) == i for i, k in enumerate(own)):
            return OrderedDict(node.columns)  # a column that was only renamed keeps its place
        return OrderedDict(
            sorted(node.columns.items(), key=lambda x: place.get(str(x[0]), len(place)))
        )

    return _with_own_classes(jax.tree_util.tree_map_with_path(ordered, batch, is_leaf=_is_frame))


def _is_frame(node: Any) -> bool:
    return isinstance(node, Frame)


def _with_own_classes(batch: Any) -> Any:
    """The batch with the user's class for each `Record`. No `__post_init__` runs a second time."""

    def rebuilt(node: Any) -> Any:
        if not isinstance(node, Record):
            return node
        instance: Any = node.kind.__new__(node.kind)  # type: ignore[call-overload]
        for name, value in node.fields.items():
            object.__setattr__(instance, name, _with_own_classes(value))
        return instance

    return jax.tree.map(rebuilt, batch, is_leaf=lambda node: isinstance(node, Record))
