"""Batches as any library yields them, turned into checked numpy arrays."""

import functools
import mmap
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nbtrain._optional import is_instance
from nbtrain.engine.batch_nodes import Frame, Record, Refusal
from nbtrain.engine.data.spec import BatchSpec

_CONTAINERS = {  # by an attribute that they have
    "with_format": 'Pass its columns: dataset.with_format("numpy")[:].',
    "tensors": "Pass dataset.tensors, or a DataLoader.",
    "toarray": "Pass matrix.toarray(), or if that is too large, a generator of dense batches.",
}


@dataclass(frozen=True)
class Columns:
    """All leaves of a batch or a data set as numpy arrays, copied only if needed."""

    names: list[str]  # such as "['x']"
    arrays: list[np.ndarray]
    treedef: Any
    given: Sequence[Any] = ()  # the leaves as they came

    @classmethod
    def of(cls, data: Any, *, scalars: bool = True) -> "Columns":
        """The data's columns. A list is a part of the tree, unless that leaves arrays of different
        lengths and it has an entry for each row, as a list of each picture's boxes has."""
        columns = cls._read(data, _is_column)
        lengths = columns._lengths(scalars)
        for rows in sorted(lengths, reverse=True)[:8] if len(lengths) > 1 else ():

            def is_column(node: Any, rows: int = rows) -> bool:
                by_row = isinstance(node, list) and len(node) == rows and node is not data
                return by_row or _is_column(node)

            if (other := cls._read(data, is_column))._lengths(scalars) == {rows}:
                return other
        return columns

    @classmethod
    def _read(cls, data: Any, is_column: Callable[[Any], bool]) -> "Columns":
        pairs, treedef = jax.tree_util.tree_flatten_with_path(_as_tree(data, is_column))
        names = [jax.tree_util.keystr(path) for path, _ in pairs]
        given = [leaf for _, leaf in pairs]
        return cls(names, list(map(_as_array, given)), treedef, given)

    @functools.cached_property
    def on_host(self) -> dict[int, str]:
        """The arrays that no device takes, each with the end of a sentence that says why."""
        reasons = (_why_on_host(array) or _why_rounded(array) for array in self.arrays)
        return {i: why for i, why in enumerate(reasons) if why}

    def _lengths(self, scalars: bool = True) -> set[int]:
        return {len(x) if x.ndim else -1 for x in self.arrays if x.ndim or not scalars}

    @property
    def is_empty(self) -> bool:
        return self._lengths() == {0} or not self.arrays

    def for_the_devices(self, what: str) -> tuple[list[np.ndarray], BatchSpec]:
        """The arrays of numbers, and a spec in which each other one is a `HostColumn`."""
        on_host = self.on_host
        kept = [i for i in range(len(self.arrays)) if i not in on_host]
        if on_host and not any(self.arrays[i].ndim for i in kept):
            raise TypeError(next(what + self.names[i] + why for i, why in on_host.items()))
        self.check_lengths(what, kept)
        shapes = tuple(array.shape for array in self.arrays)
        dtypes = tuple(
            x.dtype if i in on_host else _device_dtype(x) for i, x in enumerate(self.arrays)
        )
        refusals = {i: Refusal(TypeError, f"batch{self.names[i]}{on_host[i]}") for i in on_host}
        spec = BatchSpec(self.treedef, shapes, dtypes).without(refusals)
        return [self.arrays[i] for i in kept], spec

    def check_lengths(self, what: str, indices: Any) -> None:
        lengths = {len(self.arrays[i]) for i in indices if self.arrays[i].ndim}
        if len(lengths) == 1 and 0 not in lengths:
            return
        found = ", ".join(
            f"{what}{self.names[i]} has shape {self.arrays[i].shape}" for i in indices
        )
        if len(lengths) > 1:
            problem = (
                "The arrays differ in length. Give each one row per example, as its first axis"
            )
        elif lengths:
            problem = f"The {what} is empty. Check how it was loaded, filtered or split"
        else:
            problem = f"The {what} has no rows. Give arrays whose first axis runs over the examples"
        raise ValueError(f"{problem}: {found or 'it holds no array'}.")


def is_empty(batch: Any) -> bool:
    """Whether a batch has no rows. It is quick for most batches, since a resume may skip many."""
    has_rows = any(any(getattr(leaf, "shape", [])[:1]) for leaf in jax.tree.leaves(batch))
    return not has_rows and Columns.of(batch).is_empty


def is_frame(data: Any) -> bool:
    return is_instance(data, "pandas.DataFrame")


def mapped_file(array: Any) -> np.memmap | None:
    """The memory map of which this is a view, if it is one."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _device_dtype(array: np.ndarray) -> np.dtype:
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.dtype(jax.dtypes.canonicalize_dtype(native))


def _as_tree(data: Any, is_column: Callable[[Any], bool]) -> Any:
    """The data with dicts for mappings, `Frame`s for DataFrames, and leaves for plain lists."""

    def convert(node: Any) -> Any:
        if (fields := _fields(node)) is None:
            return _Listed(node) if is_column(node) else node
        fields = {name: _as_tree(value, is_column) for name, value in fields.items()}
        if is_frame(node):
            return Frame(fields)
        return fields if isinstance(node, Mapping) else Record(type(node), fields)

    return jax.tree.map(convert, data, is_leaf=is_column)


def _fields(leaf: Any) -> dict[Any, Any] | None:
    """The parts of a container that JAX takes for a leaf."""
    if is_frame(leaf):
        if leaf.columns.has_duplicates or len({*map(type, leaf.columns)}) > 1:
            _check_names(list(leaf.columns))
    elif not isinstance(leaf, Mapping):
        return None if hasattr(leaf, "__array__") else Record.fields_of(leaf)
    return {name: leaf[name] for name in leaf}


def _check_names(names: list[Any]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"The DataFrame has several columns named {twice[0]!r}. Rename or drop all but one."
        )
    try:
        sorted(names)
    except TypeError:
        raise TypeError(
            f"The DataFrame's columns, {names!s:.120}, cannot be sorted, as a batch's keys are. "
            "Pass frame.rename(columns=str)."
        ) from None


@dataclass
class _Listed:
    items: Any


def _is_column(node: Any) -> bool:
    """Whether it is a list of numbers, perhaps nested; or a list or tuple of names or the like."""
    if not isinstance(node, list) and type(node) is not tuple:
        return False
    first = node
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(node, list) and (not node or isinstance(first, int | float | str | np.generic)):
        return True
    return all(x is None or _is_opaque(x) for x in node) and any(x is not None for x in node)


def _is_opaque(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return True
    if isinstance(value, numbers.Number) or hasattr(value, "__array__"):
        return False
    return jax.tree_util.all_leaves([value]) and _fields(value) is None


def _as_array(leaf: Any) -> np.ndarray:
    _refuse_other_containers(leaf)
    if isinstance(leaf, _Listed):
        leaf = leaf.items
    elif hasattr(leaf, "detach"):  # PyTorch
        leaf = leaf.detach().cpu()
        if "bfloat16" in str(leaf.dtype):
            leaf = leaf.float().numpy().astype(jax.numpy.bfloat16)
    elif np.ma.is_masked(leaf) if isinstance(leaf, np.ndarray) else False:
        leaf = leaf.astype(np.result_type(leaf.dtype, np.float16)).filled(np.nan)
    try:
        array = np.asarray(leaf)
        if array.dtype.kind == "O" and array.ndim == 1:  # a column whose cells may be arrays
            cells = array if len(array) and _is_opaque(array[0]) else np.array(array.tolist())
            return array if _why_on_host(cells) else cells
        return array
    except (ValueError, TypeError):  # rows of unequal length
        return np.fromiter(leaf, object) if hasattr(leaf, "__len__") else np.array(None)


def _refuse_other_containers(leaf: Any) -> None:
    """Refuse the containers of which numpy would make a scalar, or one array of all columns."""
    for attribute, way in _CONTAINERS.items():
        if hasattr(type(leaf), attribute) or attribute in getattr(leaf, "__dict__", ()):
            raise TypeError(f"The data holds a {type(leaf).__name__}, and arrays are needed. {way}")


def _why_on_host(array: np.ndarray) -> str:
    """The end of a sentence that begins with the array's name, or nothing for numbers."""
    if array.dtype.kind in "biufc" or array.dtype.type.__module__ == "ml_dtypes":
        return ""
    first = array.flat[0] if array.size else None
    held = f"{type(first).__name__ if array.dtype.kind == 'O' else array.dtype} values"
    if isinstance(first, bool | np.bool_ | int | float) and any(map(_is_blank, array.flat)):
        return " has blank cells, which a device cannot take. Fill them, or convert it to float."
    if isinstance(first, str | bytes):
        held = "text"
    elif isinstance(first, list | tuple | np.ndarray):
        held = "rows of unequal length"
    return (
        f" holds {held}, and a device takes only rectangular arrays of numbers. Such a column "
        "stays on the host, where no compiled function can read it. To use it, encode it or pad it."
    )


def _is_blank(cell: object) -> bool:
    return cell is None or type(cell).__name__ == "NAType"


def _why_rounded(array: np.ndarray) -> str:
    """As `_why_on_host`, the reason for integers with a blank cell, which pandas makes floats."""
    if array.dtype != np.float64 or array.ndim != 1 or _device_dtype(array) == array.dtype:
        return ""
    if mapped_file(array) is not None or not (blank := np.isnan(array)).any():
        return ""
    known = array[~blank]
    with np.errstate(over="ignore"):
        changed = known[known.astype(np.float32) != known]
    if not len(changed) or (known != np.floor(known)).any():
        return ""
    return (
        f" holds whole numbers and a blank, so it would go to the device as float32, and "
        f"{changed[0]:.0f} would be rounded. Such a column stays on the host. To use it, fill the "
        'blanks, as with .fillna(-1).astype(int), or accept the rounding with .astype("float32").'
    )
