"""Keeps a downsampled run up to date: from the disk, or straight from this process's writer."""

import itertools
from collections import deque

import numpy as np

from nbtrain.tracking.format import records
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.manage import tags
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import ways
from nbtrain.tracking.read.reader import Cursor, Reader
from nbtrain.views.model import unlearned
from nbtrain.views.model.downsampled import BUCKETS, DownsampledRun
from nbtrain.views.model.snapshot import TensorView

_KEYS_AT_ONCE = 8
_UNSHOWN_TEXTS = 64
_KEPT_KEYS = 16  # a run with more is read anew for each zoom, and only in part


class Follower:
    """One run as a view holds it. A run that is `compared` needs only its curves and notes."""

    def __init__(
        self, source: RunSource, buckets: int = BUCKETS, *, compared: bool = False
    ) -> None:
        self.source, self._buckets, self._compared = source, buckets, compared
        self._numbers = (records.SCALAR,) if compared else (records.SCALAR, records.REPLICAS)
        self._others = (records.NOTE,) if compared else (records.NOTE, *records.PICTURED)
        self.downsampled = self._empty()
        self.manifest: Manifest = source.known
        self.version: tuple[object, ...] = ()
        self.marks, self.remarks = tags.Marks(), list[str]()
        self._cursor: Cursor | None = None
        self.restarts = self._read = 0
        self._card: tuple[object, list[TensorView]] = None, []

    def update(self) -> tuple[object, ...]:
        """Take in what is new. Returns something that differs whenever the view would."""
        self._take_in()
        manifest, progress = self.manifest, self.manifest.progress
        state: tuple[object, ...] = (
            manifest.status,
            manifest.step,
            progress.phase,
            manifest.latest_changes,
        )
        news = progress.receipts[-1:], repr(manifest.config), progress.calls
        state += manifest.id, manifest.name, ways.variable(manifest), self.source.is_gone
        self.version = self.restarts, self._read, self.marks, *state, *news
        return self.version

    def between(self, first: float, last: float) -> DownsampledRun:
        """The numbers at some steps alone, and one more on each side, at full detail."""
        reader, downsampled, parts = self.source.reader(), self._empty(), []
        keeps = not self._compared and len(self.downsampled.lines) <= _KEPT_KEYS
        for key, kind in itertools.product(self.downsampled.lines, self._numbers):
            series = reader.series(kind, key) if keeps else reader.around(kind, key, first, last)
            if series is not None:
                start, stop = np.searchsorted(series.steps, np.array([first, last], np.int64))
                stop += 1 + np.count_nonzero(series.steps[stop : stop + 1] == last)
                part = slice(max(0, start - 1), stop)
                parts.append(series.where(part if keeps else np.r_[: len(series.steps)][part]))
        downsampled.add_together(parts)
        own = self.downsampled
        downsampled.clock, downsampled.changes = own.clock, own.changes
        if own.layers.count:
            downsampled.layers.labels = own.layers.labels
            with reader.pinned():
                norms = reader.tensors_in_order(records.TENSOR, records.LAYERS, first, last)
                downsampled.add(norms)
        return downsampled

    def unlearned(self, room: int, *, with_data: bool) -> list[TensorView]:
        """The card of the rows that were never learned, with the data's columns if they fit."""
        note, data = self.downsampled.unlearned, self.source.data if with_data else None
        if note is None:
            return []
        if self._card[0] != (key := (note, data and data[0])):
            self._card = key, unlearned.view(*note, data)
        fits = all(card.pictures[0].size <= room for card in self._card[1])
        return self._card[1] if fits else unlearned.view(*note, None)

    def _empty(self) -> DownsampledRun:
        return DownsampledRun(self._buckets, compared=self._compared)

    def _take_in(self) -> None:
        self.manifest = self.source.manifest()
        with self.source.reader(after_manifest=True).pinned() as reader:
            cursor, self._cursor = self._cursor, None  # after an Interrupt, start anew
            if cursor is None or not reader.can_go_on(cursor):
                cursor, self.downsampled = Cursor(), self._empty()
                self.restarts += 1
            self.downsampled.add(reader.since(cursor, (*self._numbers, *self._others)))
            if self.downsampled.out_of_order:
                self._rebuild(reader)
            self._cursor, self._read, self.remarks = cursor, cursor.records, reader.remarks()
        if not self._compared:
            self.marks = tags.read(self.source.folder)

    def _rebuild(self, reader: Reader) -> None:
        """Read the run anew, as only the reader knows which value of a repeated step counts."""
        self.downsampled, self.restarts = self._empty(), self.restarts + 1
        keys = reader.keys(records.SCALAR)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            names = itertools.product(self._numbers, keys[start : start + _KEYS_AT_ONCE])
            found = (reader.series(kind, key, keep=False) for kind, key in names)
            self.downsampled.add_together([series for series in found if series is not None])
        notes = (reader.series(records.NOTE, key, keep=False) for key in reader.keys(records.NOTE))
        for note in filter(None, notes):
            self.downsampled.add([note])
        for key in dict.fromkeys(k for kind in self._others[1:] for k in reader.keys(kind)):
            self.downsampled.add(reader.pictured_in_order(key))
        self.downsampled.out_of_order = False


class Listener(Follower):
    """A follower that hears the writer, and reads the disk only for what it has missed."""

    def __init__(self, source: RunSource) -> None:
        super().__init__(source)
        assert source.writer is not None
        self._writer = source.writer
        self._heard: deque[Record] = deque()
        self._heard_until = self._rewinds = -1
        self.texts: deque[Record] = deque(maxlen=_UNSHOWN_TEXTS)  # for a display to take

    def start(self) -> None:
        writer = self._writer
        writer.collect()
        if self._heard_until != writer.collected:
            self._cursor, self._rewinds = None, writer.rewinds
            super()._take_in()
        self._heard, self._listening = deque(), True
        self.texts.clear()
        writer.listen(self._heard)

    def stop(self) -> None:
        """Take in the rest. What was heard then lasts until the next `start`."""
        writer = self._writer
        writer.collect()
        self.update()
        self._heard_until = writer.collected if self._listening else -1
        self.give_up()

    def give_up(self) -> None:
        self._listening = False
        self._writer.listen(None)

    def _take_in(self) -> None:
        writer = self._writer
        writer.collect(wait=False)
        heard = [self._heard.popleft() for _ in range(len(self._heard))]
        self._read += len(heard)
        self.texts.extend(record for record in heard if record.kind == records.TEXT)
        self.manifest = writer.manifest()
        self.downsampled.add(heard)
        if self.downsampled.out_of_order or self._rewinds != writer.rewinds:
            self.downsampled.out_of_order, self._rewinds = True, writer.rewinds
            with self.source.reader().pinned() as reader:
                self._heard.clear()
                self._rebuild(reader)
