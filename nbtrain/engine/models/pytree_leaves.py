"""A pytree as its arrays by name and all the rest, and choosing among the arrays."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nbtrain._checks import suggest
from nbtrain._optional import is_instance


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays. `names` are of all leaves, and `static` holds the others."""

    treedef: Any
    names: tuple[str, ...]
    static: dict[str, Any]

    def build(self, arrays: Mapping[str, Any]) -> Any:
        static = self.static
        return self.treedef.unflatten(static[k] if k in static else arrays[k] for k in self.names)


def split(
    tree: Any, prefix: str, numbers: Callable[[str], bool] = lambda name: False
) -> tuple[Skeleton, dict[str, Any]]:
    """A tree's skeleton and arrays. Python's numbers are static, unless `numbers` picks them."""
    leaves = named(tree, prefix)
    loose = loose_numbers(tree, prefix)
    arrays = {k: x for k, x in leaves.items() if _is_array(x) or (k in loose and numbers(k))}
    static = {name: leaf for name, leaf in leaves.items() if name not in arrays}
    return Skeleton(jax.tree.structure(tree), tuple(leaves), static), arrays


def named(tree: Any, prefix: str, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves by names such as `<prefix>.layers.0.weight`."""
    found: dict[str, Any] = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree, is_leaf):
        name = f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.') or 'value'}"
        while name in found:
            name += "'"
        found[name] = leaf
    return found


def loose_numbers(tree: Any, prefix: str) -> dict[str, Any]:
    """The Python numbers outside any Equinox module. Inside, a number is a setting, like a rate."""
    outer = named(tree, prefix, lambda node: is_instance(node, "equinox.Module"))
    return {name: leaf for name, leaf in outer.items() if type(leaf) in (int, float)}


def names_under(tree: Any, prefix: str, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """For each leaf that lies in a wanted node, that node."""
    nodes = jax.tree.leaves(tree, is_wanted)
    owners = [node for node in nodes for _ in jax.tree.leaves(node)]
    return {k: node for k, node in zip(named(tree, prefix), owners, strict=True) if is_wanted(node)}


def choose(filter: Any, argument: str, names: Iterable[str], others: Iterable[str]) -> list[str]:
    """The `names` that a pytree of bools picks, or a function of a name. A bool may stand for a
    whole subtree, or for one of the model's `others` leaves."""
    names, marks = list(names), named(filter, "")
    if marks and all(isinstance(mark, bool | np.bool_) for mark in marks.values()):
        chosen = _marked({"": filter} if np.isscalar(filter) else marks, argument, names, others)
    elif _takes_a_name(filter):
        chosen = [name for name in names if filter(name)]
    else:
        raise TypeError(
            f"For a pytree, {argument} is a pytree of bools, or a function of a name, such as "
            f'lambda name: "head" in name. It is {filter!r:.80}.'
        )
    if not chosen:
        raise ValueError(f"{argument} selects none of the model's arrays. {suggest('', names)}")
    return chosen


def _marked(
    marks: dict[str, Any], argument: str, names: list[str], others: Iterable[str]
) -> list[str]:
    def mark_of(name: str) -> str | None:
        parts = f".{name}".split(".")
        return next(
            (k for i in range(len(parts)) if (k := ".".join(parts[: i + 1])) in marks), None
        )

    found = {name: mark_of(name) for name in [*others, *names]}
    used = set(found.values())
    problems = [f"the model has no {mark[1:]}" for mark in marks if mark not in used]
    problems += [f"it has no bool for {name}" for name in names if found[name] is None]
    if problems:
        raise ValueError(
            f"{argument} is not shaped like the model: {', and '.join(problems[:3])}. Start from "
            "jax.tree.map(lambda _: False, model), or pass a function of a name."
        )
    return [name for name in names if marks[str(found[name])]]


def _takes_a_name(filter: Any) -> bool:
    """Whether the filter is a function of a name. NNX's filters are callable too."""
    return callable(filter) and not (
        isinstance(filter, type) or type(filter).__module__.startswith("flax")
    )


def _is_array(leaf: Any) -> bool:
    numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OUS"
    return numpy or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
