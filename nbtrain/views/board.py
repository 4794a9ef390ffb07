"""Follows a run, and keeps of it what a dashboard shows, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

import numpy as np

from nbtrain.tracking import records
from nbtrain.tracking.manifest import Manifest
from nbtrain.tracking.records import Record
from nbtrain.tracking.store import Store
from nbtrain.views.pictures import Album
from nbtrain.views.thinning import Line, ReplicaRows

_BATCH_BYTES = 4 * 2**20
CURVES = (records.SCALAR, records.NOTE)
EVERYTHING = (*CURVES, records.REPLICAS, *records.PICTURED)


class Board:
    """Live and finished runs both come through `add`."""

    def __init__(self, buckets: int) -> None:
        self.lines: dict[str, Line] = {}
        self.replicas: dict[str, ReplicaRows] = {}
        self.albums: dict[str, Album] = {}
        self.clock = Line(128)
        self.out_of_order = False
        self._buckets = buckets
        self._latest: dict[str, Record] = {}  # the global values, whose replicas' come after them

    def add(self, incoming: Iterable[Record]) -> None:
        """Small records are joined first, as the work is mostly per call."""
        batch: dict[tuple[str, str], list[Record]] = {}
        size = 0
        for record in incoming:
            if size > _BATCH_BYTES:
                self._add_numbers(batch.values())
                batch, size = {}, 0
            if record.kind in records.PICTURED:
                self._add_tensors(record.in_order())
            elif record.kind in EVERYTHING:
                batch.setdefault((record.kind, record.key), []).append(record)
                size += record.values.nbytes + 500
        self._add_numbers(batch.values())

    def _add_numbers(self, groups: Iterable[list[Record]]) -> None:
        for record in sorted(map(records.join, groups), key=lambda one: one.kind != records.SCALAR):
            if record.kind == records.REPLICAS:
                rows = self.replicas.setdefault(record.key, ReplicaRows(self._buckets))
                if self._follows(rows.band, record):
                    rows.add(record, self._latest.get(record.key))
            elif record.kind == records.SCALAR:
                line = self.lines.setdefault(record.key, Line(self._buckets))
                if self._follows(line, record):
                    values = records.as_floats(record.values)
                    line.add(record.steps, values, values)
                    self._latest[record.key] = record
            elif record.key == records.CLOCK:
                later = record.where(record.steps > (self.clock.last if self.clock.count else -1))
                if len(later.steps):
                    self.clock.add(later.steps, later.values, later.values)

    def _add_tensors(self, record: Record) -> None:
        album = self.albums.get(record.key)
        if album is None or album.kind != record.kind:
            album = self.albums[record.key] = Album(record.kind)
        self.out_of_order |= bool(record.steps[0] <= album.last)
        if record.steps[0] > album.last:
            album.add(record)

    def _follows(self, line: Line, record: Record) -> bool:
        follows = not line.count or bool(record.steps[0] > line.last)
        self.out_of_order |= not follows
        return follows


class Follower:
    """Keeps a board up to date: from the disk, or after `listen` straight from the writer."""

    def __init__(
        self, store: Store, kinds: tuple[str, ...] = EVERYTHING, buckets: int = 1024
    ) -> None:
        self.store = store
        self.board = Board(buckets)
        self.manifest: Manifest = store.known
        self._kinds, self._buckets = kinds, buckets
        self._generation = self._read = self._rewinds = self._heard_until = 0
        self._heard: deque[Record] | None = None

    def listen(self) -> None:
        writer = self.store.writer
        assert writer is not None
        writer.collect()
        if self._heard is None or self._heard_until != writer.collected:
            self._heard, self._generation, self._rewinds = None, 0, writer.rewinds
            self.update()
        self._heard = writer.listener = deque()

    def stop_listening(self) -> None:
        writer = self.store.writer
        assert writer is not None
        writer.collect()
        self.update()
        self._heard_until = writer.collected if writer.listener is not None else -1
        writer.listener = None

    def update(self) -> tuple[object, ...]:
        """Take in what is new. Returns something that differs whenever the view would."""
        writer = self.store.writer
        if self._heard is not None and writer is not None:
            writer.collect(wait=False)
            heard = [self._heard.popleft() for _ in range(len(self._heard))]
            self._read += len(heard)
            self.manifest = writer.manifest
            self.board.add(heard)
            self.board.out_of_order |= self._rewinds != writer.rewinds
            self._rewinds = writer.rewinds
        else:
            self.manifest = self.store.manifest()
            if self._kinds:
                reader = self.store.reader()
                if reader.generation != self._generation:
                    self._generation, self._read = reader.generation, 0
                    self.board = Board(self._buckets)
                self._read, new = reader.since(self._read, self._kinds)
                self.board.add(new)
        if self.board.out_of_order:
            self._rebuild()
        manifest, progress = self.manifest, self.manifest.progress
        return self._generation, self._read, manifest.status, manifest.step, progress.phase

    def between(self, first: float, last: float) -> Board:
        """A board of the numbers at some steps alone, and one more on each side, at full detail."""
        reader, board = self.store.reader(), Board(self._buckets)
        for kind in (kind for kind in (records.SCALAR, records.REPLICAS) if kind in self._kinds):
            for key in reader.keys(kind):
                if (series := reader.series(kind, key)) is not None:
                    start, stop = np.searchsorted(series.steps, np.array([first, last], np.int64))
                    board.add([series.where(slice(max(0, start - 1), stop + 1))])
        board.lines = {key: board.lines[key] for key in self.board.lines if key in board.lines}
        board.albums, board.clock = self.board.albums, self.board.clock
        return board

    def _rebuild(self) -> None:
        """A step was logged again, or late. Only the reader can say which value counts."""
        reader = self.store.reader()
        if self._heard is not None:
            self._heard.clear()
        self.board = Board(self._buckets)
        for kind in (kind for kind in self._kinds if kind not in records.PICTURED):
            found = (reader.series(kind, key, keep=False) for key in reader.keys(kind))
            self.board.add(series for series in found if series is not None)
        for kind in (kind for kind in self._kinds if kind in records.PICTURED):
            for key in reader.keys(kind):
                self.board.add(reader.tensors_in_order(kind, key))
        self._read, self.board.out_of_order = reader.since(0, ())[0], False
