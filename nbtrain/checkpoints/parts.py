"""How the parts of a save, one from each process, come together in the first one's drafts."""

import contextlib
import os
import shutil
from pathlib import Path

import jax

from nbtrain._files import rename
from nbtrain.engine import hosts
from nbtrain.tracking.format.manifest import PARTS
from nbtrain.tracking.format.metadata import ORBAX_SHARED_FOLDER
from nbtrain.tracking.storage.folder import Folder

WRITTEN, FAILED = ".written", ".failed"


def parts_of(run: Folder, drafts: list[Path]) -> "Parts":
    """The parts of a new save. All processes must call it."""
    return UploadedParts(run, drafts) if has_own_copies(run) else Parts(drafts)


def has_own_copies(run: Folder) -> bool:
    """Whether several processes share a store, and each works in a local copy of its own."""
    return hosts.several() and not run.is_shared


class Parts:
    """A save's parts on a shared disk: each process writes into the drafts, and leaves a mark."""

    period = 0.02  # between two looks at the marks

    def __init__(self, drafts: list[Path]) -> None:
        self.drafts = drafts
        self._marks = drafts[-1].with_name(f"{drafts[-1].name}.marks")
        hosts.from_first(lambda: _make([*drafts, *[self._marks] * hosts.several()]))

    def hand_in(self) -> None:
        """Pass this process's finished part to the first."""

    def mark(self, outcome: str) -> None:
        (self._marks / f"{jax.process_index()}{outcome}").touch()

    def marks(self) -> list[str]:
        return [path.suffix for path in self._marks.iterdir()]

    def collect(self) -> None:
        """Bring the others' parts into the drafts. The first process does, once all have marked."""

    def clear(self) -> None:
        """Remove what was handed in. The first process does, however the save has ended."""


class UploadedParts(Parts):
    """The parts of a save that travel through a store, with neither a rename nor an append."""

    period = 0.25

    def __init__(self, run: Folder, drafts: list[Path]) -> None:
        self._run, self.drafts = run, drafts
        # A new name each time, since a save that has failed may go on uploading.
        self._prefix = f"{PARTS}/{hosts.from_first(lambda: os.urandom(4).hex())}"
        _make([draft / ORBAX_SHARED_FOLDER for draft in drafts])

    def hand_in(self) -> None:
        for draft in () if hosts.is_first() else self.drafts:
            for path in filter(Path.is_file, draft.rglob("*")):
                name = path.relative_to(draft.parent).as_posix()
                self._run.publish(f"{self._prefix}/{name}", path)

    def mark(self, outcome: str) -> None:
        for draft in () if hosts.is_first() else self.drafts:
            shutil.rmtree(draft, ignore_errors=True)
        (empty := self._run.local / ".mark").touch()
        self._run.publish(f"{self._prefix}/marks/{jax.process_index()}{outcome}", empty)

    def marks(self) -> list[str]:
        return [Path(name).suffix for name in self._run.listing(f"{self._prefix}/marks")]

    def collect(self) -> None:
        for draft in self.drafts:
            fetched = self._run.fetch(f"{self._prefix}/{draft.name}")
            for path in list(filter(Path.is_file, fetched.rglob("*"))):
                target = draft / path.relative_to(fetched)
                target.parent.mkdir(parents=True, exist_ok=True)
                rename(path, target)

    def clear(self) -> None:
        with contextlib.suppress(Exception):  # the store is out of reach: the next save clears
            self._run.erase(PARTS)


def _make(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):  # the writing fails then, and says why
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
