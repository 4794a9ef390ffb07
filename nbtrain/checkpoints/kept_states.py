"""The states that a run keeps for replays, beside its checkpoints: many, small and cheap.

Each is one zip file in replay/. Losing one costs time, and never a result, so nothing here fails a
fit. docs/reference/run-format.md specifies them.
"""

import contextlib
import dataclasses
import os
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
from nbtrain.checkpoints.parking import is_large
from nbtrain.checkpoints.parts import has_own_copies
from nbtrain.checkpoints.retired import RetiredCheckpoints
from nbtrain.engine import hosts
from nbtrain.engine.mesh import no_context_mesh, put
from nbtrain.engine.models.shadows import is_shadow
from nbtrain.engine.state import TrainState
from nbtrain.tracking.format import metadata as metadatas
from nbtrain.tracking.manage import replay_cache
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
        return self._run.local / replay_cache.FOLDER  # which moves when the run is renamed

    def __iter__(self) -> Iterator[Kept]:
        return iter(sorted(self._sizes))

    def add(self, kept: Kept, state: TrainState, *, lasting: bool) -> bool:
        """Keep a state, unless there is no room for it, or its weights are not finite.

        A run's start is kept at any size that the disk's budget has room for.
        """
        self._run.follow()
        self.remove(kept)
        is_start = lasting and not kept.step
        if not (is_start or self._make_room(kept, size(state))):
            return False
        arrays, metadata = _split(state, with_digests=True)
        if is_start and size(state) > _FROZEN_BYTES:
            arrays, metadata = _without_what_starts_afresh(arrays, metadata)
        nbytes = sum(x.size * x.dtype.itemsize for x in arrays.values())
        if lasting and not hosts.from_first(lambda: self._is_within_the_budget(nbytes)):
            return False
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
        return kept in self._sizes

    def read(self, kept: Kept, like: TrainState, find_frozen: FindFrozen) -> TrainState:
        """Read a state. One unlike `like` raises `MismatchError`, and a damaged one `OSError`."""
        placed = contents.shardings(like)
        with self._archive(kept) as (_, metadata):
            contents.check_fits(kept.name, metadata.arrays, like)
        left_out = {k: x.get("digest") for k, x in metadata.arrays.items() if x["frozen"]}
        found = find_frozen(left_out, placed)
        found |= self.arrays(kept, contents.wanted_of(metadata, like))
        return contents.join(found, metadata, like)

    def arrays(self, kept: Kept, wanted: dict[str, Any]) -> dict[str, Any]:
        """The wanted arrays that a state holds, each in its sharding or else as numpy."""
        found = {}
        with self._archive(kept) as (archive, metadata):
            own = {name: entry for name, entry in metadata.arrays.items() if not entry["frozen"]}
            numbers = {k: i for i, k in enumerate(k for k in own if not own[k].get("zeros"))}
            for name in (name for name in own if name in wanted):
                data = archive.read(str(numbers[name])) if name in numbers else None
                array = _array(data, own[name])
                found[name] = array if wanted[name] is None else put(array, wanted[name])
        return found

    def inherit(self, parent: "KeptStates", step: int, *, lasting: bool) -> None:
        RetiredCheckpoints(self._run).inherit(
            RetiredCheckpoints(parent._run), step if lasting else 0
        )
        for kept in (one for one in parent if one.step < step):
            if lasting and kept not in parent._temporary and self._link(parent, kept):
                continue
            with (
                contextlib.suppress(OSError),
                parent._reading(kept) as source,
                self._writing(kept, lasting and kept not in parent._temporary) as target,
            ):
                shutil.copyfileobj(source, target)
                self._sizes[kept] = parent._sizes[kept]

    def _link(self, parent: "KeptStates", kept: Kept) -> bool:
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            os.link(parent._folder / kept.name, self._folder / kept.name)
            self._sizes[kept] = parent._sizes[kept]
        return kept in self._sizes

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

    def _is_within_the_budget(self, nbytes: int) -> bool:
        try:
            wanted = replay_cache.size_of(self._folder) + nbytes
            return replay_cache.room_for(self._run.local, wanted) >= wanted
        except OSError:
            return False

    def _make_room(self, new: Kept, nbytes: int) -> bool:
        """Remove the states whose neighbours are nearest, so that the rest stay evenly spread."""
        while nbytes <= (room := MAX_BYTES * self._share):
            others = [*self, new]
            held = sum(own for one, own in self._sizes.items() if one.step or own <= room / 2)
            is_full = held + nbytes > room or len(others) > _MAX_STATES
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


def _split(
    state: TrainState, *, with_digests: bool = False
) -> tuple[dict[str, Any], metadatas.Metadata]:
    """The arrays that are stored, in the metadata's order."""
    bare = state._replace(evaluated={}, best=None)
    arrays, frozen, metadata = contents.split(bare, with_digests=with_digests)
    if sum(x.size * x.dtype.itemsize for x in frozen.values()) <= _FROZEN_BYTES:
        entries = {k: entry | {"frozen": False} for k, entry in metadata.arrays.items()}
        arrays, metadata = arrays | frozen, dataclasses.replace(metadata, arrays=entries)
    return {name: arrays[name] for name in metadata.arrays if name in arrays}, metadata


@no_context_mesh()
def _without_what_starts_afresh(
    arrays: dict[str, Any], metadata: metadatas.Metadata
) -> tuple[dict[str, Any], metadatas.Metadata]:
    """A first state without its shadows and its optimizer's zeros, which are most of it."""
    zeros = {k for k, x in arrays.items() if ".opt_state." in k and is_large(x) and not x.any()}
    entries = {
        name: entry | {"zeros": True} if name in zeros else entry
        for name, entry in metadata.arrays.items()
        if not is_shadow(name)
    }
    own = {name: x for name, x in arrays.items() if name in entries and name not in zeros}
    return own, dataclasses.replace(metadata, arrays=entries)


def _storable(array: Any) -> Any:
    return array if isinstance(array.dtype, np.dtype) else array_store.storable(array)


def _array(data: bytes | None, entry: dict[str, Any]) -> np.ndarray:
    if data is None:
        return np.zeros(entry["shape"], jnp.dtype(entry["dtype"]))
    if entry["dtype"].startswith("key"):
        return np.frombuffer(data, np.uint32).reshape(*entry["shape"], -1)
    return np.frombuffer(data, jnp.dtype(entry["dtype"])).reshape(entry["shape"])


def _close_all(files: dict[Kept, IO[bytes]]) -> None:
    for file in files.values():
        file.close()
