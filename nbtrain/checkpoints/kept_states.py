"""The states that a run keeps for replays, beside its checkpoints: many, small and cheap.

Each is one zip file in replay/. Losing one costs time, and never a result, so nothing here fails a
fit. docs/run-format.md specifies them.
"""

import contextlib
import dataclasses
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from nbtrain._files import replacing
from nbtrain.checkpoints import array_store, contents
from nbtrain.checkpoints.parts import has_own_copies
from nbtrain.engine import digests, hosts
from nbtrain.engine.mesh import put
from nbtrain.engine.state import TrainState
from nbtrain.tracking.format import metadata as metadatas
from nbtrain.tracking.storage.folder import Folder

MAX_BYTES = 256 * 2**20
_SPREAD_STATES = 24
_MAX_STATES = 200
_FROZEN_BYTES = 8 * 2**20  # past this, a state has only the digests of its frozen parameters
_IN_MEMORY_BYTES = 2**16
_NAME = re.compile(r"(\d{1,12})-([0-9a-f]{8})(-first)?\.zip")


# Given the digests of some arrays and their shardings, by name: those arrays, or an `OSError`.
FindFrozen = Callable[[dict[str, str | None], dict[str, Any]], dict[str, Any]]


class Kept(NamedTuple):
    """The state after `step`, as it was in a stretch. A `first` one cannot be computed again."""

    step: int
    stretch: str
    first: bool

    @property
    def name(self) -> str:
        return f"{self.step}-{self.stretch}{'-first' * self.first}.zip"


def size(state: TrainState) -> int:
    return sum(x.size * x.dtype.itemsize for x in _split(state)[0].values())


class KeptStates:
    """A run's states for replays. All processes call it alike. A state that is not to last lies in
    a file without a name."""

    def __init__(self, run: Folder, share: float = 1.0) -> None:
        self._run, self._share = run, share
        self._writes = hosts.is_first() or has_own_copies(run)
        self._temporary: dict[Kept, IO[bytes]] = {}
        self._sizes: dict[Kept, int] = {}
        weakref.finalize(self, _close_all, self._temporary)
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                if match := _NAME.fullmatch(path.name):
                    self._sizes[Kept(int(match[1]), match[2], bool(match[3]))] = path.stat().st_size

    @property
    def _folder(self) -> Path:
        return self._run.local / "replay"  # which moves when the run is renamed

    def __iter__(self) -> Iterator[Kept]:
        return iter(sorted(self._sizes))

    def add(self, kept: Kept, state: TrainState, *, lasting: bool) -> None:
        """Keep a state, unless there is no room for it, or its weights are not finite."""
        self.remove(kept)
        if not self._make_room(kept, nbytes := size(state)):
            return
        arrays, metadata = _split(state)
        left_out = (k for k in metadata.arrays if k not in arrays)
        for name, array in ((k, state.arrays()[k]) for k in left_out):
            metadata.arrays[name]["digest"] = digests.of_array(array)
        weights = {state.graph.names[i] for i in state.graph.trainable}
        if hosts.several():  # each takes part in the gathering, also if its own writing fails
            arrays = {k: hosts.to_numpy(_storable(x)) for k, x in arrays.items()}
        with contextlib.suppress(OSError, FloatingPointError), self._writing(kept, lasting) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(metadatas.FILE, metadata.dumps())
                for number, (name, array) in enumerate(arrays.items()):  # one at a time on the host
                    array = np.asarray(_storable(array), order="C")
                    if name in weights and not np.isfinite(array).all():
                        raise FloatingPointError
                    archive.writestr(str(number), array.reshape(-1).view(np.uint8).data)
            self._sizes[kept] = nbytes

    def read(self, kept: Kept, like: TrainState, find_frozen: FindFrozen) -> TrainState:
        """Read a state. One unlike `like` raises `MismatchError`, and a damaged one `OSError`."""
        placed = contents.shardings(like)
        with self._archive(kept) as (_, metadata):
            contents.check_fits(kept.name, metadata.arrays, like)
        left_out = {k: x.get("digest") for k, x in metadata.arrays.items() if x["frozen"]}
        found = find_frozen(left_out, placed)
        found |= self.arrays(kept, dict.fromkeys(metadata.arrays) | placed)
        return contents.join(found, metadata, like)

    def arrays(self, kept: Kept, wanted: dict[str, Any]) -> dict[str, Any]:
        """The wanted arrays that a state holds, each in its sharding or else as numpy."""
        found = {}
        with self._archive(kept) as (archive, metadata):
            stored = (name for name, entry in metadata.arrays.items() if not entry["frozen"])
            for number, name in ((i, k) for i, k in enumerate(stored) if k in wanted):
                array = _array(archive.read(str(number)), metadata.arrays[name])
                found[name] = array if wanted[name] is None else put(array, wanted[name])
        return found

    def inherit(self, parent: "KeptStates", step: int, *, lasting: bool) -> None:
        for kept in (one for one in parent if one.step < step):
            with (
                contextlib.suppress(OSError),
                parent._reading(kept) as source,
                self._writing(kept, lasting and kept not in parent._temporary) as target,
            ):
                shutil.copyfileobj(source, target)
                self._sizes[kept] = parent._sizes[kept]

    def remove(self, kept: Kept) -> None:
        if self._sizes.pop(kept, None) is None:
            return
        if kept in self._temporary:
            self._temporary.pop(kept).close()
        elif self._writes:
            with contextlib.suppress(OSError):
                (self._folder / kept.name).unlink()

    @contextlib.contextmanager
    def _archive(self, kept: Kept) -> Iterator[tuple[zipfile.ZipFile, metadatas.Metadata]]:
        try:
            with self._reading(kept) as file, zipfile.ZipFile(file) as archive:
                if (metadata := metadatas.loads(archive.read(metadatas.FILE), kept.name)) is None:
                    raise OSError(f"{kept.name} is damaged.")
                yield archive, metadata
        except (zipfile.BadZipFile, KeyError, EOFError) as error:
            raise OSError(f"{kept.name} is damaged.") from error

    def _make_room(self, new: Kept, nbytes: int) -> bool:
        """Remove the states whose neighbours are nearest, so that the rest stay evenly spread."""
        while nbytes <= (room := MAX_BYTES * self._share):
            others = [*self, new]
            is_full = sum(self._sizes.values()) + nbytes > room or len(others) > _MAX_STATES
            if not is_full and sum(not one.first for one in others) <= _SPREAD_STATES:
                return True
            triples = zip(others, others[1:], others[2:], strict=False)
            gaps = [(b.first, c.step - a.step, b) for a, b, c in triples]
            if not gaps:
                break
            self.remove(min(gaps)[-1])
        return False

    @contextlib.contextmanager
    def _writing(self, kept: Kept, lasting: bool) -> Iterator[IO[bytes]]:
        if lasting and self._writes:
            self._folder.mkdir(exist_ok=True)
            with replacing(self._folder / kept.name) as draft, draft.open("wb") as file:
                yield file
            return
        with contextlib.ExitStack() as stack:
            yield (spool := stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)))
            if not lasting:
                self._temporary[kept], _ = spool, stack.pop_all()

    def _reading(self, kept: Kept) -> contextlib.AbstractContextManager[IO[bytes]]:
        if kept not in self._temporary:
            return (self._folder / kept.name).open("rb")
        self._temporary[kept].seek(0)
        return contextlib.nullcontext(self._temporary[kept])


def _split(state: TrainState) -> tuple[dict[str, Any], metadatas.Metadata]:
    """The arrays that are stored, in the metadata's order."""
    arrays, frozen, metadata = contents.split(state._replace(evaluated={}, best=None))
    if sum(x.nbytes for x in frozen.values()) <= _FROZEN_BYTES:
        entries = {k: entry | {"frozen": False} for k, entry in metadata.arrays.items()}
        arrays, metadata = arrays | frozen, dataclasses.replace(metadata, arrays=entries)
    return {name: arrays[name] for name in metadata.arrays if name in arrays}, metadata


def _storable(array: Any) -> Any:
    return array if isinstance(array.dtype, np.dtype) else array_store.storable(array)


def _array(data: bytes, entry: dict[str, Any]) -> np.ndarray:
    if entry["dtype"].startswith("key"):
        return np.frombuffer(data, np.uint32).reshape(*entry["shape"], -1)
    return np.frombuffer(data, jnp.dtype(entry["dtype"])).reshape(entry["shape"])


def _close_all(files: dict[Kept, IO[bytes]]) -> None:
    for file in files.values():
        file.close()
