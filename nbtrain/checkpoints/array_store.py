"""Arrays by name, to and from a folder in Orbax's PyTree format."""

import math
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from nbtrain.checkpoints import orbax_internals
from nbtrain.engine import hosts
from nbtrain.engine.mesh import is_key, no_context_mesh, put

_READ_ELEMENTS = 2**23
_AS_NUMPY_BYTES = 4 * 2**20  # Orbax writes small arrays twice as fast if they have no sharding


def start_writing(folder: Path, arrays: dict[str, Any]) -> list[Any]:
    """Start writing arrays by name. Returns futures that are done once they are written."""
    tree = {_key(name): x for name, x in arrays.items() if x.size}  # Orbax refuses empty arrays
    if sum(x.nbytes for x in tree.values()) <= _AS_NUMPY_BYTES and not hosts.several():
        tree = {key: np.array(x) for key, x in tree.items()}
    return orbax_internals.start_writing(folder, tree)


@no_context_mesh()
def storable(array: Any) -> Any:
    """An array as it is stored: a key as its data, and a type that TensorStore lacks as float32."""
    if is_key(array):
        return jax.random.key_data(array)
    return array if hasattr(tensorstore, array.dtype.name) else array.astype(np.float32)


@no_context_mesh()
def read(folder: Path, wanted: dict[str, tuple[dict[str, Any], Any]]) -> dict[str, Any]:
    """Read arrays. `wanted` gives each name's entry in the metadata, and a sharding or None."""
    hows = {
        _key(name): ocp.RestoreArgs(restore_type=np.ndarray)
        if sharding is None
        else ocp.ArrayRestoreArgs(sharding=sharding)
        for name, (entry, sharding) in wanted.items()
        if all(entry["shape"])
    }
    tree: dict[str, Any] = {}
    for names in groups({_key(name): entry["shape"] for name, (entry, _) in wanted.items()}):
        some = {name: hows[name] for name in names if name in hows}
        args = ocp.args.PyTreeRestore(dict.fromkeys(some, 0), some, partial_restore=True)
        tree |= ocp.PyTreeCheckpointHandler().restore(epath.Path(folder), args=args) if some else {}
    found = {}
    for name, (entry, sharding) in wanted.items():
        if (array := tree.get(_key(name))) is None:
            array = np.zeros(entry["shape"], entry["dtype"])
            array = array if sharding is None else put(array, sharding)
        narrow = not entry["dtype"].startswith("key") and array.dtype.name != entry["dtype"]
        found[name] = array.astype(jnp.dtype(entry["dtype"])) if narrow else array
    return found


def groups(shapes: dict[str, Any]) -> Iterator[list[str]]:
    """The names in small groups, since Orbax holds a few copies of all that it reads at once."""
    group, size = list[str](), 0
    for name, shape in shapes.items():
        if group and size + math.prod(shape) > _READ_ELEMENTS * jax.process_count():
            yield group
            group, size = [], 0
        group.append(name)
        size += math.prod(shape)
    yield group


def _key(name: str) -> str:
    return urllib.parse.quote(name, safe="")
