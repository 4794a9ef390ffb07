"""Reading the files in a run's data/, while its writer appends to them and compacts them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

import numpy as np

from nbtrain._checks import warn
from nbtrain.tracking.format import data_files, records, tfrecord
from nbtrain.tracking.format.data_files import DataFile
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.read.reader import Cursor, Reader, at_once
from nbtrain.tracking.storage.folder import Folder

if TYPE_CHECKING:
    from nbtrain.tracking.format.parquet import Footer, Piece

_PINNED_FILES = 64  # the newest, since older ones are seldom merged
_FIRST_KEYS = 32  # a view keeps all keys' values at the spikes of so many


class Frame(NamedTuple):
    """A record in a .rec file."""

    file: str
    kind: str
    key: str
    offset: int
    length: int


class RecordReader(Reader):
    """Reads a run that nbtrain has written. An entry is a `Frame`, or a `Piece` of a Parquet file.

    A `whole` one has the steps that a resume or a restore has dropped, until training goes on.
    """

    def __init__(self, folder: Folder, *, whole: bool = False) -> None:
        self._whole = whole
        self._tags: dict[bytes | None, tuple[str, str]] = {}
        self._open: dict[str, BinaryIO] | None = None
        super().__init__(folder)

    def forget(self) -> None:
        super().forget()
        self._files: list[DataFile] = []
        self._limits: dict[str, int] = {}
        self._entries: dict[str, list[Frame | Piece]] = {}
        self._footers: dict[str, Footer] = {}

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Self]:
        """Hold the newest files open, so that they can be read after a compaction removes them."""
        with self._lock, contextlib.ExitStack() as stack:
            if self._open is None:
                opened = self._open_newest(stack)
                stack.callback(setattr, self, "_open", None)
                self._open = opened
            yield self

    def refresh(self) -> None:
        with self._lock:
            if self._open is None:
                super().refresh()

    def can_go_on(self, cursor: Cursor) -> bool:
        def only_went_on(file: DataFile) -> bool:
            footer = self._footers.get(file.name)
            return footer is not None and footer.revised < cursor.newest_file

        return super().can_go_on(cursor) and all(map(only_went_on, self._merged_since(cursor)))

    def since(self, cursor: Cursor, kinds: Container[str]) -> Iterator[Record]:
        """The new records: the first keys together, about by step, and then key after key."""
        merged, last_steps = {file.name for file in self._merged_since(cursor)}, cursor.last_steps
        new: list[Frame | Piece] = []
        for name, entries in self._entries.items():
            unread = [one for one in entries[cursor.counts.get(name, 0) :] if one.kind in kinds]
            if name in merged:
                unread = [x for x in unread if self._reach(x) > last_steps.get((x.kind, x.key), -1)]
            new += _interleaved(unread) if name in self._footers else unread
        ranks = {
            key: max(i, _FIRST_KEYS - 1) for i, key in enumerate(dict.fromkeys(x.key for x in new))
        }
        for entry, record in self._load(sorted(new, key=lambda entry: ranks[entry.key])):
            last = last_steps.get((entry.kind, entry.key), -1)
            record = record.where(record.steps > last) if entry.file in merged else record
            if len(record.steps):
                last_steps[entry.kind, entry.key] = max(last, int(record.steps.max()))
                cursor.records += 1
                yield record
        cursor.generation = self.generation
        cursor.counts = {name: len(entries) for name, entries in self._entries.items()}
        cursor.newest_file = max((x.last for x in self._files if x.after is None), default=0)

    @at_once
    def around(self, kind: str, key: str, first: float, last: float) -> Record | None:
        entries = self._index.get((kind, key), [])
        pieces = [one for one in entries if not isinstance(one, Frame)]
        if not self._limits and all(a.last < b.first for a, b in itertools.pairwise(pieces)):
            start = max((x.first for x in pieces if x.first < first), default=first)
            stop = min((x.last for x in pieces if x.last > last), default=last)
            far = {x for x in pieces if x.last < start or x.first > stop}
            entries = [one for one in entries if one not in far]
        return records.join(parts) if (parts := list(self._records(entries))) else None

    def check_sizes(self, written: dict[str, int]) -> None:
        for file in self._files if self._open is None else ():  # pinned, it has not looked again
            if data_files.is_cut(file, written):
                self._report_damage(file.name)

    def ends_torn(self, file: DataFile) -> bool:
        return file.name in self._scanners and self._scanners[file.name].offset < file.size

    def _merged_since(self, cursor: Cursor) -> list[DataFile]:
        """The files that have taken the place of some that the cursor has read."""
        unknown = (x for x in self._files if x.after is None and x.name not in cursor.counts)
        return [file for file in unknown if file.first <= cursor.newest_file]

    def _open_newest(self, stack: contextlib.ExitStack) -> dict[str, BinaryIO]:
        while True:
            names = [name for name, entries in self._entries.items() if entries][-_PINNED_FILES:]
            try:
                return {x: stack.enter_context(open(self.folder.local / x, "rb")) for x in names}
            except FileNotFoundError:
                stack.close()
                self.refresh()
                if self._entries.keys() >= set(names):
                    raise

    def _scan(self) -> None:
        """Index the files. A listing that falls into a compaction can lack both the old files and
        the new one, so after any change it counts only if the next has the same names."""
        files = self._list()
        while True:
            changed = _names(files) != _names(self._files)
            if changed and _names(files) != _names(files := self._list()):
                continue
            try:
                return self._index_files(files)
            except FileNotFoundError:
                self._files = [x for x in files if x.name in self._entries or x.after is not None]
                if _names(files) == _names(files := self._list()):
                    raise

    def _list(self) -> list[DataFile]:
        files = data_files.counting(data_files.listed(self.folder))
        return files[:-1] if self._whole and files and files[-1].after is not None else files

    def _index_files(self, files: list[DataFile]) -> None:
        sizes = {file.name: file.size for file in files}
        gone = [file for file in self._files if file.name not in sizes]
        is_compacted = all(
            any(new.is_parquet and new.first <= old.first <= new.last for new in files)
            for old in gone
        )
        shrunk = any(sizes.get(name, np.inf) < one.offset for name, one in self._scanners.items())
        if _markers(files) != _markers(self._files) or shrunk or not is_compacted:
            self.forget()
        only_grown = _names(files[: len(self._files)]) == _names(self._files)
        for file in gone:
            for known in (self._entries, self._footers, self._scanners):
                known.pop(file.name, None)
            self.folder.drop_copy(file.name)
        self._files, self._limits = files, data_files.limits(files)
        try:
            for file in files:
                self._index_file(file)
        finally:
            if not only_grown:
                self._reindex()

    def _reindex(self) -> None:
        self._clear_index()
        self._entries = {x: self._entries[x] for x in _names(self._files) if x in self._entries}
        for entry in itertools.chain.from_iterable(self._entries.values()):
            self._add(entry.kind, entry.key, entry)

    def _index_file(self, data_file: DataFile) -> None:
        name = data_file.name
        scanner = self._scanners.setdefault(name, tfrecord.Scanner())
        if data_file.after is not None or (
            name in self._entries and data_file.size <= scanner.offset
        ):
            return
        with open(self.folder.fetch(name, data_file.size), "rb") as file:
            entries = self._entries.setdefault(name, [])
            find = self._pieces if data_file.is_parquet else self._frames
            for entry in find(data_file, file, scanner):
                entries.append(entry)
                self._add(entry.kind, entry.key, entry)
        if scanner.damaged:
            self._report_damage(name)

    def _pieces(self, found: DataFile, file: BinaryIO, scanner: tfrecord.Scanner) -> list[Piece]:
        from nbtrain.tracking.format.parquet import Footer

        scanner.offset = found.size
        try:
            self._footers[found.name] = Footer(found.name, file)
        except ValueError:
            scanner.damaged = True
            return []
        return self._footers[found.name].pieces

    def _frames(
        self, found: DataFile, file: BinaryIO, scanner: tfrecord.Scanner
    ) -> Iterator[Frame]:
        for offset, length, head in scanner.scan(file, found.size):
            tag = records.peek_tag(head)
            if tag not in self._tags:
                # A damaged tag looks like a new key, so a key's first record is checked now.
                if tag is None or tfrecord.payload(file, offset, length) is None:
                    scanner.damaged = True
                    continue
                kind, _, key = tag.decode(errors="replace").partition("/")
                if kind == records.WRITE:
                    if key.isdecimal() and scanner.offset + int(key) > found.size:
                        scanner.offset = offset
                        return
                    continue
                self._tags[tag] = kind, key
            yield Frame(found.name, *self._tags[tag], offset, length)

    def _reach(self, entry: Frame | Piece) -> float:
        limit = self._limits.get(entry.file, np.inf)
        if isinstance(entry, Frame):
            return limit
        return min(entry.last, limit) if entry.first <= limit else -1

    def _load(self, entries: Iterable[Frame | Piece]) -> Iterator[tuple[Frame | Piece, Record]]:
        for name, group in itertools.groupby(entries, key=lambda entry: entry.file):
            limit = self._limits.get(name)
            with contextlib.ExitStack() as stack:
                file = (self._open or {}).get(name)
                file = file or stack.enter_context(open(self.folder.local / name, "rb"))
                for entry in group:
                    if isinstance(entry, Frame):
                        data = tfrecord.payload(file, entry.offset, entry.length)
                        record = records.decode(data or b"")
                    elif limit is None or entry.first <= limit:
                        record = self._footers[name].load(file, entry)
                    else:
                        continue
                    if record is None:
                        self._report_damage(name)
                    elif limit is None or record.steps.max() <= limit:
                        yield entry, record
                    elif record.steps.min() <= limit:
                        yield entry, record.where(record.steps <= limit)


def warn_of_lost_records(folder: Folder, manifest: Manifest) -> None:
    """Warn of records that were written and are gone. To a reader they look like a kill's tail."""
    sizes, may_be_torn = manifest.sizes, manifest.current_status() == "crashed"
    files = data_files.counting(data_files.listed(folder, sizes))
    lost = [file for file in files if data_files.is_cut(file, sizes)]
    if files and not sizes and not may_be_torn:  # the first release kept no sizes
        reader = RecordReader(folder)
        reader.refresh()
        lost = files[-1:] * reader.ends_torn(files[-1])
    for file in lost:
        warn(
            f"{folder.path(file.name)} is {'gone' if file.size < 0 else 'cut short'}, so this "
            "run's history is not what was recorded. Copy that file again, if you have it."
        )


def _names(files: list[DataFile]) -> list[str]:
    return [file.name for file in files]


def _markers(files: list[DataFile]) -> list[str]:
    return [file.name for file in files if file.after is not None]


def _interleaved(entries: list[Frame | Piece]) -> list[Frame | Piece]:
    """A Parquet file's entries, which lie key after key, with the numbers first and by step."""
    numbers = (records.SCALAR, records.REPLICAS)
    reached: dict[tuple[str, str], int] = {}

    def rank(entry: Frame | Piece) -> float:
        name = entry.kind, entry.key  # whose own order must stay
        reached[name] = max(reached.get(name, 0), getattr(entry, "first", 0))
        return reached[name] if entry.kind in numbers else np.inf

    return sorted(entries, key=rank)


class Merging(RecordReader):
    """Reads some closed files for their compaction. Any damage raises `Damaged`."""

    def __init__(self, folder: Folder, files: list[DataFile]) -> None:
        super().__init__(folder)
        self._index_files(files)

    def by_key(self) -> Iterator[Iterator[tuple[str, Record]]]:
        """Each key's records as they were written, with their files' names. A key's tensors,
        images and texts come together, since the newest decides what a view shows."""
        keys: dict[tuple[str, str], list[Frame | Piece]] = {}
        for entry in itertools.chain.from_iterable(self._entries.values()):
            kind = "" if entry.kind in records.PICTURED else entry.kind
            keys.setdefault((kind, entry.key), []).append(entry)
        for entries in keys.values():
            yield ((entry.file, record) for entry, record in self._load(entries))

    def refresh(self) -> None:
        """Do nothing, since the files to merge stay the same."""

    def _report_damage(self, name: str) -> None:
        raise Damaged(name)


class Damaged(Exception):
    """A file cannot be merged. The argument is its name."""


def is_ours(folder: Folder, file: DataFile) -> bool:
    """Whether nbtrain has written a file in data/. Others have such names too, as a range of
    dates has."""
    if file.after is not None:
        return file.size == 0
    with open(folder.fetch(file.name, file.size), "rb") as opened:
        if not file.is_parquet:
            heads = (head for *_, head in tfrecord.Scanner().scan(opened, min(file.size, 2**25)))
            kind = (records.peek_tag(next(heads, b"")) or b"").partition(b"/")[0]
            return kind.decode(errors="replace") in records.KINDS
        from nbtrain.tracking.format.parquet import Footer

        with contextlib.suppress(ValueError):
            return bool(Footer(file.name, opened))
        return False
