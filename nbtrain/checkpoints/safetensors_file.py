"""Arrays by name, to and from a safetensors file."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from nbtrain._files import checksum
from nbtrain.tracking.format.manifest import escape

FORMAT = 1
_DTYPES: dict[str, Any] = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8",
    "BF16": ml_dtypes.bfloat16, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}  # fmt: skip


def write(path: Path, arrays: dict[str, np.ndarray], step: int, config: dict[str, Any]) -> None:
    """Write a file. The narrow types that the format lacks, such as int4, are widened exactly."""
    known = [np.dtype(dtype) for dtype in _DTYPES.values()]
    for name, x in arrays.items():
        if x.dtype not in known and x.dtype.itemsize > 1:
            raise TypeError(
                f"safetensors cannot hold {name}, of {x.dtype}. Leave it out with only=."
            )
    wider = {True: np.int8, False: np.float32}
    arrays = {
        name: x if x.dtype in known else x.astype(wider[jnp.issubdtype(x.dtype, jnp.integer)])
        for name, x in arrays.items()
    }
    checksums = json.dumps({name: _checksum(x) for name, x in arrays.items()})
    path.touch()
    mode = path.stat().st_mode  # safetensors would make it readable to its owner alone
    # Transformers refuses a file whose metadata names no framework. The bytes are the same in all.
    metadata = {"format": "pt", "nbtrain_format": str(FORMAT), "nbtrain_checksums": checksums}
    metadata |= {"nbtrain_step": str(step), "nbtrain_config": json.dumps(escape(config))}
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise
    path.chmod(mode)


class Reader:
    """Reads a file's arrays. The library only checks the header: it cannot give float8 as numpy."""

    def __init__(self, path: Path, where: str) -> None:
        self._path, self._where = path, where
        try:
            with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
                metadata = checked.metadata() or {}
                self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._start = file.tell()
                self._checksums = dict(json.loads(metadata.get("nbtrain_checksums", "{}")))
        except (safetensors.SafetensorError, ValueError, TypeError) as error:
            raise ValueError(
                f"{where} is not a whole safetensors file ({error}). If it was cut short, or is a "
                "Git LFS pointer, get it anew. nbtrain reads no pickles: convert a PyTorch file "
                "with safetensors.torch.save_file."
            ) from None
        version = metadata.get("nbtrain_format", str(FORMAT))
        if not version.isdecimal() or int(version) > FORMAT:
            raise ValueError(
                f"{where} has format version {version}, from a newer release. Upgrade nbtrain."
            )
        self._entries.pop("__metadata__", None)
        self.shapes = {name: tuple(entry["shape"]) for name, entry in sorted(self._entries.items())}

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{self._where} holds {name} as {entry['dtype']}. Unpack it first.")
        begin, end = entry["data_offsets"]
        raw = np.fromfile(self._path, np.uint8, end - begin, offset=self._start + begin)
        if self._checksums.get(name) not in (None, _checksum(raw)):
            raise OSError(
                f"In {self._where}, {name} is not what was exported. Copy or export it again. "
                "If you changed it on purpose, save it without nbtrain's metadata."
            )
        return raw.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _checksum(array: np.ndarray) -> str:
    return checksum(io.BytesIO(array.tobytes()))
