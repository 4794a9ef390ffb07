"""The checkpoint folders of a run: which can be read, and which to keep.

It removes only what it has understood. A folder that it cannot read is set aside.
"""

import contextlib
import errno
import itertools
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nbtrain._checks import notice, warn
from nbtrain._files import rename
from nbtrain.tracking.format import metadata as metadatas
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.metadata import FILE, Metadata
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder

_STEP = re.compile(r"0|[1-9][0-9]*")
_REPLACED = re.compile(r"\.(0|[1-9][0-9]*)\.old")
_FROZEN = re.compile(r"frozen-([0-9]+)(-[0-9]+)?")
_SET_ASIDE = re.compile(r"unreadable-([0-9]+)(-[0-9]+)?")
_DRAFT = re.compile(r"\.(probe|[0-9]+|frozen-[-0-9]+)\.(new.*|\w+\.gone)")
# Given the step of a sound checkpoint and the later steps, the line that goes back to it.
RecoveryHint = Callable[[int, list[int]], str]


class Stored(NamedTuple):
    """A checkpoint whose metadata can be read, and the name of its folder."""

    name: str
    metadata: Metadata


class DamagedError(OSError):
    """A checkpoint's arrays cannot be read. `frozen` if the fault is in those that it shares."""

    def __init__(self, message: str, frozen: bool = False) -> None:
        super().__init__(message)
        self.frozen = frozen


class CheckpointDirectory:
    """A run's state/. A step's folder counts once it has metadata, which may name a frozen one."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._damaged: set[int] = set()  # found so while reading their arrays
        self._failures = 0

    def survey(self) -> tuple[dict[int, Stored], list[str]]:
        """The checkpoints by step, in order, and the steps' folders that cannot be read."""
        found: dict[int, Stored] = {}
        unreadable = []
        names = self._folder.listing("state")
        for name in sorted(filter(_STEP.fullmatch, names), key=int):
            if (metadata := self._read(name)) is not None and metadata.step == int(name):
                found[metadata.step] = Stored(name, metadata)
            else:
                unreadable.append(name)
        for name in filter(_REPLACED.fullmatch, names):  # a kill came before its successor
            if (metadata := self._read(name)) is not None:
                found.setdefault(metadata.step, Stored(name, metadata))
        return dict(sorted(found.items())), unreadable

    def stored(self, name: str) -> Stored:
        if (metadata := self._read(name)) is None:
            raise OSError(self._complaint([name]))
        return Stored(name, metadata)

    def choose(self, which: object) -> Stored:
        """The checkpoint "last", "best", or at a given step."""
        (found, unreadable), where = self.survey(), self._folder.path("state")
        if unreadable and (not found or str(which) in unreadable):
            raise OSError(f"{self._complaint(unreadable)} {self._offer_steps(found)}")
        if not found:
            raise FileNotFoundError(
                f"There is no checkpoint in {where}. fit saves one unless save_every=False."
            )
        if unreadable and which in ("last", "best"):
            warn(f"{self._complaint(unreadable)} The choice is among the steps {list(found)}.")
        if which == "last":
            if lost := self._lost(catalog.read(self._folder), max(found)):
                warn(f"{lost}The last checkpoint is now at step {max(found)}.")
            return found[max(found)]
        if which == "best":
            best = found[max(found)].metadata.best
            if best is not None and best["step"] not in found:
                raise ValueError(
                    f"The best checkpoint, of step {best['step']}, is gone from {where}. Copy it "
                    f"again, or pass one of the steps {list(found)}."
                )
            if best is None:
                raise ValueError(
                    f'There is no best checkpoint in {where}. Fit with keep_best=("eval/loss", '
                    '"min") to keep one.'
                )
            return found[best["step"]]
        for step, stored in found.items():
            if step == which and not isinstance(which, bool):
                return stored
        raise ValueError(f"There is no checkpoint {which!r} in {where}. {self._offer_steps(found)}")

    def to_resume(self, manifest: Manifest, limit: int | None) -> Stored | None:
        """The newest checkpoint up to step `limit`. It raises if the run has lost all of them."""
        found, unreadable = self.survey()
        newest = max((step for step in found if limit is None or step <= limit), default=None)
        had_one = manifest.progress.checkpoint is not None or (unreadable and not manifest.id)
        lost = self._lost(manifest, -1 if newest is None else newest)
        if newest is None and had_one:
            raise OSError(
                f"The run {manifest.name!r} had a checkpoint, and none can be read. {lost}"
                + f"{self._complaint(unreadable)} " * bool(unreadable)
                + "Nothing was changed. Copy the run again, or leave out resume= for a new run."
            )
        if newest is None:
            return None
        if lost or unreadable:
            complaint = f"{self._complaint(unreadable)} " if unreadable else ""
            warn(f"{lost}{complaint}The run goes on from step {newest}.")
        if newest < max(found):
            notice(
                f"this run was restored to step {newest}, and training on sets the later steps "
                f"aside. To go on from them, first call this Trainer's restore({max(found)})."
            )
        return found[newest]

    def fetch(self, stored: Stored, hint: RecoveryHint) -> Path:
        """A checkpoint's local path, with its frozen folder beside it. Their bytes are verified."""
        with self.offering(stored, hint):
            return fetch(self._folder, "state/", stored)

    @contextlib.contextmanager
    def offering(self, stored: Stored, hint: RecoveryHint) -> Iterator[None]:
        """Adds, to the error about a damaged checkpoint, the newest one that has no part in it."""
        try:
            yield
        except DamagedError as error:
            found, own = self.survey()[0], stored.metadata
            sharing = {step for step, one in found.items() if one.metadata.frozen == own.frozen}
            hit = sharing if error.frozen else set()
            self._damaged |= hit | {own.step}
            way = "No earlier checkpoint can take its place. Copy it again, or start a new run."
            if sound := [step for step in found if step < own.step and step not in hit]:
                later = [step for step in found if step > sound[-1]]
                way = f"The checkpoint before it is at step {sound[-1]}. {hint(sound[-1], later)}"
            raise OSError(f"{error}\n{way}") from error.__cause__

    def line_to_set_aside(self, step: int) -> str:
        name = self.free_name(f"unreadable-{step}")
        return self._folder.line_to_move(f"state/{step}", f"state/{name}")

    def path(self, name: object) -> Path:
        return self._folder.local / "state" / str(name)

    def draft(self, name: object) -> Path:
        return self.path(f".{name}.new{self._failures or ''}")

    def new_drafts(self) -> None:
        """Use other names for drafts, since a failed save may go on writing for a while."""
        self._failures += 1

    def has(self, *names: str) -> bool:
        return not self._folder.listing("state").keys().isdisjoint(names)

    def free_name(self, name: str) -> str:
        taken = self._folder.listing("state")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(one for one in names if one not in taken)

    def check_writable(self) -> None:
        """Raise if a save could never succeed. A full disk may have room by then."""
        draft, target = self.draft("probe"), self.path(".probe.new.renamed")
        try:
            (draft / "inner").mkdir(parents=True, exist_ok=True)
            (draft / "inner" / "file").touch()
            rename(draft, target)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(
                    error.errno,
                    f"No checkpoint could be saved in {self.path('')}, where a folder cannot be "
                    f"made and renamed ({error.strerror}). Under gcsfuse, use a bucket with a "
                    "hierarchical namespace, or mount it with --rename-dir-limit=10000. Or pass "
                    "another dir=, or save_every=False.",
                ) from None
        finally:
            self.sweep()

    def commit(self, name: object, metadata: Metadata | None = None) -> None:
        """Move a finished draft into place. An earlier folder of that name stays until then."""
        if metadata is not None:
            (self.draft(name) / FILE).write_bytes(metadata.dumps())
            if self.has(str(name)) and (name in self._damaged or self._read(str(name)) is None):
                self._set_aside(metadata.step)
            elif self.has(str(name)):
                self._sync(self.draft(name).name, metadata.frozen)
        self._folder.replace(self.draft(name), f"state/{name}")

    def sweep(self) -> None:
        """Clear the drafts that a killed or failed save left behind."""
        for path in self.path("").glob(".*"):
            if _DRAFT.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def tidy(self) -> None:
        """Set aside the folders that cannot be read, and end what a killed save began."""
        found, unreadable = self.survey()
        if unreadable:
            places = ", ".join(self._set_aside(int(name)) for name in unreadable)
            notice(f"what cannot be read is kept, as {places} in {self._folder.path('state')}.")
        for name in filter(_REPLACED.fullmatch, self._folder.listing("state")):
            step = int(name.split(".")[1])
            if step in found and found[step].name == name:
                self._folder.move(f"state/{name}", f"state/{step}")
            elif step in found:
                self._folder.remove(f"state/{name}")

    def keep_only(
        self,
        choose: Callable[[list[int]], Iterable[int]],
        retire: Callable[[Stored], None] = lambda stored: None,
    ) -> None:
        """Remove all but the checkpoints that `choose` picks from the steps, in order."""
        found, unreadable = self.survey()
        kept = set(choose(list(found)))
        if found.keys() - kept:
            for stored in (found[step] for step in kept & found.keys()):
                self._sync(stored.name, stored.metadata.frozen)
        for step in found.keys() - kept:
            if step in self._damaged:
                self._set_aside(step)
            else:
                retire(found[step])
                self._folder.remove(f"state/{found[step].name}")
        names = self._folder.listing("state")
        needed = {found[step].metadata.frozen for step in kept & found.keys()}
        # A folder that cannot be read may need any of those that were frozen before it.
        unknown = [*unreadable, *(match[1] for match in map(_SET_ASIDE.fullmatch, names) if match)]
        for match in filter(None, map(_FROZEN.fullmatch, names)):
            if match[0] not in needed and int(match[1]) > max(map(int, unknown), default=-1):
                self._folder.remove(f"state/{match[0]}")

    def later_than(self, step: int) -> list[Stored]:
        return [stored for own, stored in self.survey()[0].items() if own > step]

    def hand_over(self, checkpoints: list[Stored], other: Folder) -> None:
        """Move checkpoints into another run. After a kill, the same call moves the rest."""
        for frozen in filter(None, {stored.metadata.frozen for stored in checkpoints}):
            if self.has(frozen):
                self._folder.copy_to(other, f"state/{frozen}")
                other.sync(f"state/{frozen}")
        for stored in checkpoints:
            self._folder.move_to(other, f"state/{stored.name}")
        self.keep_only(list)  # for the frozen folders that only those have needed

    def _sync(self, *names: str | None) -> None:
        """Sync checkpoints before an older one goes, so that a power cut cannot take both. The
        history must reach as far as they do, so it is synced too."""
        self._folder.sync("data")
        for name in filter(None, names):
            self._folder.sync(f"state/{name}")

    def _lost(self, manifest: Manifest | None, newest: int) -> str:
        """A sentence about the later checkpoint that the manifest names, if that has vanished."""
        named = manifest.progress.checkpoint if manifest else None
        if named is None or named <= newest or self.has(f"{named}", f"unreadable-{named}"):
            return ""
        return f"{self._folder.path(f'state/{named}')} is gone, although run.json names it. "

    def _read(self, name: str) -> Metadata | None:
        file = f"state/{name}/{FILE}"
        return metadatas.loads(self._folder.read(file), self._folder.path(file))

    def _set_aside(self, step: int) -> str:
        name = self.free_name(f"unreadable-{step}")
        self._folder.move(f"state/{step}", f"state/{name}")
        self._damaged.discard(step)
        return name

    def _complaint(self, names: list[str]) -> str:
        files = ", ".join(str(self._folder.path(f"state/{name}/{FILE}")) for name in names)
        return f"Missing or damaged: {files}."

    @staticmethod
    def _offer_steps(found: dict[int, Stored]) -> str:
        if not found:
            return "There is no other checkpoint. Copy the run again."
        return f'Pass "last", "best", or one of the steps {list(found)}.'


def fetch(folder: Folder, prefix: str, stored: Stored) -> Path:
    """The verified local path of a checkpoint that lies under `prefix` in any folder."""
    name, metadata = stored
    for part, expected in (
        (name, metadata.checksums),
        (metadata.frozen, metadata.frozen_checksums),
    ):
        if part and (file := metadatas.first_damaged(folder.fetch(prefix + part), expected)):
            raise DamagedError(
                f"{folder.path(f'{prefix}{part}/{file}')} is missing, or is not what was saved, so "
                f"the checkpoint at step {metadata.step} cannot be read.",
                frozen=part != name,
            )
    return folder.fetch(prefix + name)
