"""Closed records in a Parquet file, with an index of each key's rows in its footer.

Arrays cross to and from Arrow as plain buffers, since its own conversions import pandas.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google_crc32c import value as crc32c

from nbtrain.tracking.format import records
from nbtrain.tracking.format.records import Record

_GROUP_BYTES = 2**18  # a row group closes at this size, so that one key is read with few others
_PIECE_ROWS = 2**18
_INDEX, _INDEX_CHECKSUM = b"nbtrain.index", b"nbtrain.checksum"
_NAMES = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema(
    [
        pa.field("kind", _NAMES, nullable=False),
        pa.field("key", _NAMES, nullable=False),
        pa.field("step", pa.int64(), nullable=False),
        pa.field("value", pa.float64()),
        pa.field("record", pa.binary()),
    ]
)


class Piece(NamedTuple):
    """Some rows of one key: numbers of a `dtype`, or without one a single encoded record."""

    file: str
    kind: str
    key: str
    dtype: str
    first: int
    last: int
    nbytes: int
    checksum: int
    group: int
    row: int


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._writer = pq.ParquetWriter(
            file,
            _SCHEMA,
            compression="snappy",
            use_dictionary=["kind", "key"],
            write_statistics=["kind", "key", "step"],
            column_encoding={"step": "DELTA_BINARY_PACKED", "value": "BYTE_STREAM_SPLIT"},
        )
        self._pieces: list[Piece] = []
        self._groups = 0
        self._numbers, self._encoded = _RowGroup(), _RowGroup()

    def add_numbers(self, record: Record) -> None:
        """Add scalars in the order of their steps, which float64 must hold exactly."""
        for start in range(0, len(record.steps), _PIECE_ROWS):
            part = record.where(slice(start, start + _PIECE_ROWS))
            data = records.as_floats(part.values).tobytes()
            self._add(self._numbers, part, part.values.dtype.name, part.steps, data)

    def add_encoded(self, record: Record) -> None:
        self._add(self._encoded, record, "", record.steps[:1], records.encode(record))

    def finish(self, revised: int) -> None:
        self._flush(self._numbers)
        self._flush(self._encoded)
        index = json.dumps({"revised": revised, "pieces": [one[1:] for one in self._pieces]})
        checksum = str(crc32c(index.encode()))
        self._writer.add_key_value_metadata({_INDEX: index, _INDEX_CHECKSUM: checksum})

    def close(self) -> None:
        self._writer.close()

    def _add(
        self, group: _RowGroup, record: Record, dtype: str, steps: np.ndarray, data: bytes
    ) -> None:
        if group.nbytes + len(data) > _GROUP_BYTES:
            self._flush(group)
        span = int(record.steps.min()), int(record.steps.max())
        checksum = crc32c(data)
        if dtype and _has_gaps(*span, len(data)):
            checksum ^= crc32c(steps.tobytes())
        group.parts.append((len(self._pieces), steps, data))
        group.nbytes += len(data)
        self._pieces.append(
            Piece("", record.kind, record.key, dtype, *span, len(data), checksum, 0, 0)
        )

    def _flush(self, group: _RowGroup) -> None:
        if not group.parts:
            return
        numbers, steps, data = zip(*group.parts, strict=True)
        counts, row = [len(one) for one in steps], 0
        for number, count in zip(numbers, counts, strict=True):
            self._pieces[number] = self._pieces[number]._replace(group=self._groups, row=row)
            row += count
        pieces = [self._pieces[number] for number in numbers]
        if group is self._numbers:
            values = [_array(pa.float64(), row, b"".join(data)), pa.nulls(row, pa.binary())]
        else:
            values = [pa.nulls(row, pa.float64()), _strings(pa.binary(), data)]
        columns = [
            _repeated([one.kind for one in pieces], counts),
            _repeated([one.key for one in pieces], counts),
            _array(pa.int64(), row, np.concatenate(steps)),
        ]
        self._writer.write_table(pa.Table.from_arrays(columns + values, schema=_SCHEMA), row)
        self._groups += 1
        group.parts, group.nbytes = [], 0


class _RowGroup:
    def __init__(self) -> None:
        self.parts: list[tuple[int, np.ndarray, bytes]] = []  # a piece's number, steps and bytes
        self.nbytes = 0


class Footer:
    """A file's index. `revised` is the number of the newest file, among those that went into this
    one, that did not simply go on: it held a marker, or a step that a key had already passed."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        """Raises ValueError if the file is damaged."""
        try:
            self._metadata = pq.read_metadata(file)
            text = self._metadata.metadata[_INDEX]
            if int(self._metadata.metadata[_INDEX_CHECKSUM]) != crc32c(text):
                raise ValueError("The checksum differs.")
            index = json.loads(text)
            self.revised: int = index["revised"]
            self.pieces = [Piece(name, *fields) for fields in index["pieces"]]
        except Exception as error:  # Arrow and Thrift have several of their own for bad bytes
            raise ValueError(f"{name} is damaged.") from error

    def load(self, file: BinaryIO, piece: Piece) -> Record | None:
        """The record in a piece, or None if it is damaged."""
        try:
            return self._load(file, piece)
        except MemoryError:
            raise
        except Exception:  # as above
            return None

    def _load(self, file: BinaryIO, piece: Piece) -> Record | None:
        read = _shared_column if piece.nbytes < _GROUP_BYTES else _column
        source = _Source(self, file)
        if not piece.dtype:
            data = read(source, piece.group, "record")[piece.row].as_py()
            return records.decode(data) if crc32c(data) == piece.checksum else None

        def numbers(name: str) -> bytes:
            buffer = read(source, piece.group, name).chunk(0).buffers()[1]
            return buffer.slice(8 * piece.row, piece.nbytes).to_pybytes()

        checksum = crc32c(data := numbers("value"))
        if _has_gaps(piece.first, piece.last, piece.nbytes):
            checksum ^= crc32c(listed := numbers("step"))
            steps = np.frombuffer(listed, np.int64)
        else:
            steps = np.arange(piece.first, piece.last + 1)
        if checksum != piece.checksum:
            return None
        values = np.frombuffer(data).astype(records.dtype_named(piece.dtype), copy=False)
        return Record(piece.kind, piece.key, steps, values)


@dataclass(frozen=True)
class _Source:
    """An open file. As a key of the cache it stands for the file, however often that is opened."""

    footer: Footer
    file: BinaryIO = field(compare=False)


def _column(source: _Source, group: int, name: str) -> Any:
    opened = pq.ParquetFile(source.file, metadata=source.footer._metadata, pre_buffer=False)
    return opened.read_row_group(group, [name], use_threads=False).column(0)


_shared_column = functools.lru_cache(64)(_column)  # the next key's piece is likely beside this one


def _has_gaps(first: int, last: int, nbytes: int) -> bool:
    return last - first + 1 != nbytes // 8


def _array(kind: Any, length: int, *buffers: Any) -> Any:
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def _strings(kind: Any, items: Sequence[bytes]) -> Any:
    offsets = np.cumsum([0, *map(len, items)], dtype=np.int32)
    return _array(kind, len(items), offsets, b"".join(items))


def _repeated(names: list[str], counts: list[int]) -> Any:
    codes = {name: code for code, name in enumerate(dict.fromkeys(names))}
    indices = np.repeat(np.array([codes[name] for name in names], np.int32), counts)
    return pa.DictionaryArray.from_arrays(
        _array(pa.int32(), len(indices), indices),
        _strings(pa.string(), [name.encode() for name in codes]),
    )
