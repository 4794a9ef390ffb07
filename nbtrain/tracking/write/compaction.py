"""Turns a run's closed files into few Parquet files.

The new file is whole and on the disk before its name appears, and that name replaces the old
files for every reader. So a kill at any moment loses nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbtrain._files import rename
from nbtrain.tracking.format import data_files, records
from nbtrain.tracking.format.data_files import DataFile
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.read.record_reader import Damaged, Merging
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write.segments import FULL_BYTES, Segments

if TYPE_CHECKING:
    from nbtrain.tracking.format.parquet import Footer, Writer

_DRAFT = "data/.compacting"
_PIECE_BYTES = 100  # what a piece costs beside its values
_JOINED_BYTES = 2**18


class Candidate(NamedTuple):
    """A closed file. A `barrier` is damaged, cut or lost: it stays, for the user to mend."""

    file: DataFile
    nbytes: int
    last_step: int = -1
    barrier: bool = False


def plan(files: list[Candidate]) -> slice | None:
    """The next files to merge: the oldest records, and the Parquet files before them that are not
    twice their size. So each file is over twice the next, unless it is full.

    A marker takes along all the files that it drops steps from. Behind a barrier, it stays.
    """
    first_barrier = next((i for i, one in enumerate(files) if one.barrier), len(files))

    def is_due(i: int) -> bool:
        file = files[i].file
        return not (
            files[i].barrier or file.is_parquet or (file.after is not None and i > first_barrier)
        )

    start = next(filter(is_due, range(len(files))), None)
    if start is None:
        return None
    stop, total = start, 0
    while stop < len(files) and is_due(stop) and total < FULL_BYTES:
        stop, total = stop + 1, total + files[stop].nbytes
    limit = min((x.file.after for x in files[start:stop] if x.file.after is not None), default=None)
    if limit is not None:
        start = next((i for i in range(start) if files[i].last_step > limit), start)
    total = sum(one.nbytes for one in files[start:stop])
    while start and total < FULL_BYTES:
        before = files[start - 1]
        if (
            before.barrier
            or not before.file.is_parquet
            or before.nbytes >= min(FULL_BYTES, 2 * total)
        ):
            break
        start, total = start - 1, total + before.nbytes
    return slice(start, stop)


class Compactor:
    """Merges a run's closed files beside its writer, whose lock it takes only to look at the files
    and to swap them. `is_taken` tells whether the run has another writer by now."""

    def __init__(
        self,
        folder: Folder,
        segments: Segments,
        lock: threading.RLock,
        is_taken: Callable[[], bool],
    ) -> None:
        self._folder, self._segments, self._lock, self._is_taken = folder, segments, lock, is_taken
        self._footers: dict[str, Footer] = {}
        self._damaged: set[str] = set()
        self._working = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Compact on a thread, unless that is going on."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self.run, name="nbtrain-compact", daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def run(self) -> None:
        """Merge all that is due. On a full disk the records stay as they are."""
        with self._working, contextlib.suppress(OSError):
            while self._merge_next():
                pass

    def _merge_next(self) -> bool:
        with self._lock:
            if self._is_taken():
                return False
            first_open, sizes = self._segments.first_open_number(), self._segments.sizes()
        closed = data_files.listed(self._folder, sizes)
        if closed and closed[-1].after is not None:  # the next writer may still take it back
            closed.pop()
        closed = [file for file in closed if file.last < first_open]
        files = [self._candidate(file, sizes) for file in data_files.counting(closed)]
        self._remove_replaced(closed, files)
        if (chosen := plan(files)) is None:
            return False
        group = [one.file for one in files[chosen]]
        draft = self._folder.local / f"{_DRAFT}-{os.urandom(4).hex()}"
        try:
            self._write(draft, group, files[: chosen.start])
            with self._lock:
                if self._is_taken():
                    return False
                name = f"data/{group[0].first:06d}-{group[-1].last:06d}.parquet"
                size = draft.stat().st_size
                rename(draft, self._folder.local / name)
                self._segments.note_size(name, size)
        except Damaged as error:
            self._damaged.add(error.args[0])
        finally:
            draft.unlink(missing_ok=True)
        return True

    def _candidate(self, file: DataFile, sizes: dict[str, int]) -> Candidate:
        if file.name in self._damaged or data_files.is_cut(file, sizes):
            return Candidate(file, 0, barrier=True)
        if not file.is_parquet:
            return Candidate(file, file.size)
        if file.name not in self._footers:
            from nbtrain.tracking.format.parquet import Footer

            with open(self._folder.fetch(file.name, file.size), "rb") as opened:
                try:
                    self._footers[file.name] = Footer(file.name, opened)
                except ValueError:
                    return Candidate(file, 0, barrier=True)
        pieces = self._footers[file.name].pieces
        nbytes = sum(piece.nbytes + _PIECE_BYTES for piece in pieces)
        return Candidate(file, nbytes, max((piece.last for piece in pieces), default=-1))

    def _remove_replaced(self, closed: list[DataFile], files: list[Candidate]) -> None:
        """Remove the files that a merge has replaced, even those that a killed writer has left, or
        that Windows kept while a reader had them open."""
        sound = [one.file for one in files if one.file.is_parquet and not one.barrier]
        for file in set(closed) - {one.file for one in files}:
            if any(new.first <= file.first and file.last <= new.last for new in sound):
                self._footers.pop(file.name, None)
                with self._lock, contextlib.suppress(PermissionError):
                    self._segments.remove(file.name)
        for draft in self._folder.local.glob(f"{_DRAFT}-*"):
            draft.unlink(missing_ok=True)

    def _write(
        self, draft: os.PathLike[str], group: list[DataFile], earlier: list[Candidate]
    ) -> None:
        from nbtrain.tracking.format.parquet import Writer

        order = _Order(group, self._footers, earlier)
        with open(draft, "wb") as file:
            with (
                Merging(self._folder, group).pinned() as reader,
                contextlib.closing(Writer(file)) as writer,
            ):
                for found in reader.by_key():
                    _add(writer, itertools.starmap(order.checked, found))
                writer.finish(order.revised)
            file.flush()
            os.fsync(file.fileno())


class _Order:
    """Finds a merged file's `revised`. Up to there a follower must have read, or start again."""

    def __init__(
        self, group: list[DataFile], footers: dict[str, Footer], earlier: list[Candidate]
    ) -> None:
        self._numbers = {file.name: file.last for file in group if not file.is_parquet}
        self._last_steps: dict[tuple[str, str], int] = {}
        for one in earlier:
            for piece in footers[one.file.name].pieces if one.file.name in footers else ():
                self._pass(piece.kind, piece.key, piece.last)
        known = [footers[file.name].revised for file in group if file.is_parquet]
        known += [file.last for file in group if file.after is not None]
        known += [group[-1].last for one in earlier if one.barrier]
        self.revised = max(known, default=0)

    def checked(self, name: str, record: Record) -> Record:
        steps, last = record.steps, self._last_steps.get((record.kind, record.key), -1)
        is_clock = (record.kind, record.key) == (records.NOTE, records.CLOCK)  # it repeats steps
        goes_on = steps[0] > last and (len(steps) == 1 or (steps[1:] > steps[:-1]).all())
        if not (goes_on or is_clock):
            self.revised = max(self.revised, self._numbers.get(name, 0))
        self._pass(record.kind, record.key, int(steps[-1] if goes_on else steps.max()))
        return record

    def _pass(self, kind: str, key: str, step: int) -> None:
        self._last_steps[kind, key] = max(step, self._last_steps.get((kind, key), -1))


def _add(writer: Writer, found: Iterator[Record]) -> None:
    """Write one key's records."""
    if (first := next(found, None)) is None:
        return
    rest: Iterable[Record] = itertools.chain([first], found)
    if first.kind == records.SCALAR:
        joined = records.join(rest := list(rest))
        if records.fits_float(joined.values):
            return writer.add_numbers(joined)
    for record in _joined(rest):
        writer.add_encoded(record)


def _joined(found: Iterable[Record]) -> Iterator[Record]:
    """The records, with small neighbours of one form joined. Their order and repeats stay."""

    def form(record: Record) -> object:
        values = record.values
        own = record.kind, values.dtype, values.shape[1:], record.limits
        return own if values.size else object()

    def concatenated(parts: list[Record]) -> Record:
        steps, values = zip(*((one.steps, one.values) for one in parts), strict=True)
        return dataclasses.replace(
            parts[0], steps=np.concatenate(steps), values=np.concatenate(values)
        )

    for _, alike in itertools.groupby(found, form):
        parts, size = list[Record](), 0
        for record in alike:
            own = records.nbytes(record.values)
            if parts and size + own > _JOINED_BYTES:
                yield concatenated(parts)
                parts, size = [], 0
            parts.append(record)
            size += own
        yield concatenated(parts)
