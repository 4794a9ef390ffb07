"""The checkpoints that `keep` has let go. They lie in replay/, where a replay can start from them.

Their files are linked or moved there. Losing one costs time, and never a result.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from nbtrain._files import rename
from nbtrain.checkpoints.directory import Stored, fetch
from nbtrain.engine import digests
from nbtrain.tracking.format import metadata as metadatas
from nbtrain.tracking.format.metadata import Metadata
from nbtrain.tracking.manage import replay_cache
from nbtrain.tracking.storage.folder import Folder

_MAX_CHECKPOINTS = 32


class RetiredCheckpoints:
    """It holds no state, since a save's thread adds to them and another run may remove them."""

    def __init__(self, run: Folder) -> None:
        self._run = run

    @property
    def _folder(self) -> Path:
        return self._run.local / replay_cache.FOLDER

    def stored(self) -> list[Stored]:
        """In the order of their steps. Each names its frozen folder as that is called here."""
        found = []
        for step in self._steps():
            with contextlib.suppress(OSError, ValueError):
                file = self._folder / str(step) / metadatas.FILE
                if (metadata := metadatas.loads(file.read_bytes(), file)) is not None:
                    found.append(
                        Stored(str(step), replace(metadata, frozen=_frozen_name(metadata)))
                    )
        return found

    @contextlib.contextmanager
    def opened(self, stored: Stored) -> Iterator[Path]:
        """The checkpoint's folder, once its bytes are verified."""
        yield fetch(Folder(str(self._folder)), "", stored)

    def add(self, stored: Stored) -> None:
        state, (name, metadata) = self._run.local / "state", stored
        with contextlib.suppress(OSError):  # as when only a store has it
            try:
                self._take(state / name, state / str(metadata.frozen), metadata)
            except OSError:  # there are no links, as on Drive
                self._move(state / name, state / str(metadata.frozen), metadata)

    def inherit(self, parent: "RetiredCheckpoints", last_step: int) -> None:
        for name, metadata in (one for one in parent.stored() if one.metadata.step <= last_step):
            with contextlib.suppress(OSError):
                self._take(parent._folder / name, parent._folder / str(metadata.frozen), metadata)

    def drop_after(self, step: int) -> None:
        self._remove([one for one in self._steps() if one > step])

    def thin(self, last_step: int) -> None:
        """Remove those whose neighbours are nearest, until the rest are within the budget."""
        with contextlib.suppress(OSError):
            size = replay_cache.size_of(self._folder)
            room, steps = replay_cache.room_for(self._run.local, size), self._steps()
            while steps and (size > room or len(steps) > _MAX_CHECKPOINTS):
                triples = zip([0, *steps], steps, [*steps[1:], last_step], strict=False)
                steps.remove(
                    step := min((after - before, own) for before, own, after in triples)[1]
                )
                self._remove([step])
                size = replay_cache.size_of(self._folder)

    def _take(self, checkpoint: Path, frozen: Path, metadata: Metadata) -> None:
        replay_cache.remove(self._folder / str(metadata.step))
        for source, name in (frozen, _frozen_name(metadata)), (checkpoint, str(metadata.step)):
            if name and not (self._folder / name).exists():
                self._place(source, name, os.link)

    def _move(self, checkpoint: Path, frozen: Path, metadata: Metadata) -> None:
        """The frozen folder is copied, once, since the later checkpoints need it too."""
        if (name := _frozen_name(metadata)) and not (self._folder / name).exists():
            wanted = sum(map(replay_cache.size_of, (self._folder, frozen, checkpoint)))
            if not checkpoint.exists() or replay_cache.room_for(self._run.local, wanted) < wanted:
                return
            self._place(frozen, name, shutil.copyfile)
        rename(checkpoint, self._folder / str(metadata.step))

    def _place(self, source: Path, name: str, copy: Callable[[str, str], object]) -> None:
        draft = self._folder / f".{name}.{os.urandom(4).hex()}"
        try:
            shutil.copytree(source, draft, copy_function=copy)
            rename(draft, self._folder / name)
        finally:
            replay_cache.remove(draft)

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            replay_cache.remove(self._folder / str(step))
        needed = {one.metadata.frozen for one in self.stored()} if steps else None
        for path in self._folder.glob("frozen-*") if needed is not None else ():
            if path.name not in (needed or ()) and replay_cache.ENTRY.fullmatch(path.name):
                replay_cache.remove(path)

    def _steps(self) -> list[int]:
        return sorted(
            int(path.name) for path in self._folder.glob("[0-9]*") if path.name.isdecimal()
        )


def _frozen_name(metadata: Metadata) -> str | None:
    """A name by its contents, as state/ may use one name again for other arrays."""
    if metadata.frozen is None:
        return None
    return f"frozen-{digests.of_all(sorted(metadata.frozen_checksums.items()))[:8]}"
