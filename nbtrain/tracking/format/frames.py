"""Logged tables. Each is some Arrow streams, which docs/reference/run-format.md specifies."""

import base64
import contextlib
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from nbtrain._checks import MAX_TENSOR_BYTES
from nbtrain.tracking.format import records
from nbtrain.tracking.format.images import Image, is_picture

_ABOUT = b"nbtrain"
_IMAGE = "\0image"  # the one key of the JSON object that stands for an Image
_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def encode(value: Any) -> np.ndarray:
    """A list, or anything that pandas takes for a table, as an array of bytes."""
    is_list = isinstance(value, list | tuple | np.ndarray)
    if is_list:
        value = pd.Series(value.tolist() if isinstance(value, np.ndarray) else value, dtype=object)
    frame = pd.DataFrame(value.to_pandas() if hasattr(type(value), "to_pandas") else value)
    columns = [frame.iloc[:, i] for i in range(frame.shape[1])]
    _check_pictures(columns)
    sink = io.BytesIO()
    _write(sink, frame.columns, [], is_list)
    _write(sink, frame.index, columns, is_list)
    return np.frombuffer(sink.getvalue(), np.uint8)


def decode(data: np.ndarray) -> pd.DataFrame | list[Any]:
    source = pa.BufferReader(data.tobytes())
    labels, _, is_list = _read(source)
    index, frame, _ = _read(source)
    frame.index, frame.columns = index, labels
    return frame.iloc[:, 0].tolist() if is_list else frame


def as_frame(data: np.ndarray) -> pd.DataFrame:
    """A stored table as a DataFrame. A list of rows gets a column for each of their entries."""
    value = decode(data)
    if not isinstance(value, list):
        return value
    are_rows = {type(item) for item in value} in ({list}, {dict})
    return pd.DataFrame(value if are_rows else {"value": value}, dtype=object)


def markdown(frame: pd.DataFrame, rows: int = 100) -> str:
    """The first rows, for TensorBoard."""
    body = frame.head(rows).reset_index(allow_duplicates=True).itertuples(index=False)
    head = ["", *frame.columns] if frame.index.nlevels == 1 else [*frame.index.names, *frame]
    lines = [head, ["---"] * len(head), *body]
    cells = ((" ".join(str(x).split()).replace("|", r"\|") for x in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _write(sink: io.BytesIO, index: pd.Index, columns: Sequence[pd.Series], is_list: bool) -> None:
    levels = [index.get_level_values(i).to_series() for i in range(index.nlevels)]
    parts = {str(i): one.reset_index(drop=True) for i, one in enumerate([*levels, *columns])}
    coded = {k: x.cat for k, x in parts.items() if isinstance(x.dtype, pd.CategoricalDtype)}
    parts |= {name: one.codes for name, one in coded.items()}
    as_json = [name for name, one in parts.items() if _needs_json(one)]
    for name in as_json:
        parts[name] = pd.Series([json.dumps(x, default=_plain) for x in _cells(parts[name])])
    objects = [name for name, one in parts.items() if one.dtype == object]
    about: dict[str, Any] = {
        "levels": index.names,
        "json": as_json,
        "objects": objects,
        "list": is_list,
    }
    about["ordered"] = {name: bool(one.ordered) for name, one in coded.items()}
    table = pa.Table.from_pandas(pd.DataFrame(parts), preserve_index=False, nthreads=1)
    metadata = table.schema.metadata | {_ABOUT: json.dumps(about, default=_plain)}
    table = table.replace_schema_metadata(metadata)
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    for one in coded.values():  # Arrow loses categories such as those of pd.cut
        _write(sink, one.categories, [], is_list)


def _read(source: Any) -> tuple[pd.Index, pd.DataFrame, bool]:
    table = pa.ipc.open_stream(source).read_all()
    table.validate(full=True)
    about, frame = json.loads(table.schema.metadata[_ABOUT]), table.to_pandas()
    for name in about["objects"]:
        frame[name] = frame[name].astype(object)
    for name in about["json"]:
        cells = map(json.JSONDecoder(object_hook=_image_or_dict).decode, frame[name])
        frame[name] = pd.Series(list(cells), dtype=object)
    for name, ordered in about["ordered"].items():
        frame[name] = pd.Categorical.from_codes(frame[name], _read(source)[0], ordered)
    names = [tuple(name) if isinstance(name, list) else name for name in about["levels"]]
    levels = [pd.Index(frame.pop(str(i))).rename(name) for i, name in enumerate(names)]
    index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    return index, frame, about["list"]


def _needs_json(column: pd.Series) -> bool:
    """Whether Arrow would change a column: it refuses mixed values, turns lists into arrays, and
    gives all dicts the same keys."""
    if column.dtype == object:
        kinds = set(map(type, column))
        if kinds != {str} and kinds & {str, int, float, bool, list, tuple, dict, Image}:
            return True
    with contextlib.suppress(*_ARROW_ERRORS):
        pa.Table.from_pandas(column.to_frame("x"), preserve_index=False).to_pandas()
        return False
    return True


def _cells(column: pd.Series) -> list[Any]:
    """A column's values, with strings as the keys of dicts, since JSON takes few other types."""

    def keyed(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): keyed(item) for key, item in value.items()}
        return list(map(keyed, value)) if isinstance(value, list | tuple) else value

    return list(map(keyed, column.tolist()))


def _check_pictures(columns: list[pd.Series]) -> None:
    """Refuse too many before they are encoded, which takes long."""
    cells = (x for one in columns if one.dtype == object for x in one if isinstance(x, Image))
    if (size := sum(getattr(x.array, "nbytes", 0) for x in cells) * 4 / 3) > MAX_TENSOR_BYTES:
        raise ValueError(
            f"The table's pictures take {size / 2**20:,.0f} MiB, and the limit for one value is "
            f"{MAX_TENSOR_BYTES // 2**20} MiB. Log its first rows, as in table.head(100)."
        )


def _image_or_dict(cell: dict[str, Any]) -> Any:
    if cell.keys() != {_IMAGE}:
        return cell
    fields = cell[_IMAGE]
    array = np.frombuffer(base64.b64decode(fields["bytes"]), records.dtype_named(fields["dtype"]))
    return Image(array.reshape(fields["shape"]), caption=fields["caption"], range=fields["range"])


def _plain(value: Any) -> Any:
    if isinstance(value, Image) or is_picture(value):
        image = value if isinstance(value, Image) else Image(value)
        array = np.asarray(image.array)
        array = array if records.storable(array.dtype) else array.astype(np.float64)
        fields = {"dtype": array.dtype.name, "shape": array.shape}
        fields |= {"bytes": base64.b64encode(array.tobytes()).decode()}
        return {_IMAGE: fields | {"caption": image.caption, "range": image.range}}
    listed = value.tolist() if hasattr(value, "tolist") else value
    return str(value) if type(listed) is type(value) else listed
