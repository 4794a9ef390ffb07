"""The forms in which people hand values to `log`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nbtrain._checks import MAX_CONFIG_DEPTH
from nbtrain._optional import is_instance

_MAX_LABELS = 1000
_NUMBERS = frozenset([float, int])


class Ready(NamedTuple):
    """A value that is already as it is stored."""

    kind: str
    value: Any


def flat(values: Mapping[Any, Any], depth: int = 0) -> Mapping[Any, Any]:
    """Nested dicts as one, with keys such as `train/loss`."""
    if _NUMBERS.issuperset(map(type, values.values())):
        return values
    if depth > MAX_CONFIG_DEPTH:
        raise ValueError(
            f"The values are nested more than {MAX_CONFIG_DEPTH} deep, or contain themselves."
        )
    found: dict[Any, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            inner = flat(value, depth + 1).items()
            found |= {f"{_text(key)}/{_text(name)}": one for name, one in inner}
        else:
            found[key] = value
    return found


def is_table(value: Any) -> bool:
    """Whether the value is a frame of pandas, Polars or Arrow, or a column or rows with text."""
    import numpy as np  # listing runs does without it

    if is_instance(value, "pandas.DataFrame") or is_instance(value, "pandas.Series"):
        return bool(value.ndim == 2 or value.dtype.kind not in "biufc")
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "UTO" and _has_text(value.tolist())
    if isinstance(value, list | tuple):
        return _has_text(value)
    return hasattr(type(value), "to_pandas") and hasattr(type(value), "columns")


def labels_of(value: Any) -> list[tuple[str, list[str]]]:
    """The labels of a Series of numbers, which is a tensor whose index names its entries."""
    if not is_instance(value, "pandas.Series") or len(value) > _MAX_LABELS:
        return []
    return [(str(value.index.name or ""), list(map(str, value.index)))]


def _has_text(items: list[Any] | tuple[Any, ...]) -> bool:
    rows = (item if isinstance(item, list | tuple) else [item] for item in items)
    from nbtrain.tracking.format.images import Image

    kinds = (kind for row in rows for kind in set(map(type, row)))
    return any(issubclass(kind, str | dict | Image) for kind in kinds)


def _text(key: Any) -> str:
    return str.__str__(key) if isinstance(key, str) else str(key)
