"""Reading a run's records: only the keys that are asked for, and only what is new."""

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from nbtrain._checks import suggest, warn
from nbtrain.tracking.format import records, tfrecord
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.storage.folder import Folder

_STEPPING = (records.SCALAR, *records.PICTURED)
_LFS = b"version https://git-lfs"
Summary = tuple[int, dict[str, Any], dict[str, int]]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_R = TypeVar("_R", bound="Reader")


def at_once(query: Callable[Concatenate[_R, _P], _T]) -> Callable[Concatenate[_R, _P], _T]:
    """Run a query on one state of the run. Only so many files can be pinned, so it starts again if
    a compaction has replaced one of the others."""

    @functools.wraps(query)
    def answer(reader: _R, /, *args: _P.args, **options: _P.kwargs) -> _T:
        while True:
            with reader._lock:
                try:
                    with reader.pinned():
                        return query(reader, *args, **options)
                except FileNotFoundError:
                    index = reader._index
                    reader.refresh()
                    if reader._index is index:
                        raise

    return answer


@dataclass
class Cursor:
    """How far `Reader.since` has come. A new one stands before the first record."""

    generation: int | None = None
    counts: dict[str, int] = field(default_factory=dict)  # of the entries in each file
    newest_file: int = 0
    last_steps: dict[tuple[str, str], int] = field(default_factory=dict)  # by kind and key
    records: int = 0


class Reader:
    """The queries that nbtrain's runs and other tools' runs share.

    A subclass fills the index in `_scan`, and turns its entries into records in `_load`.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.generation = 0  # grows whenever records that were read before are no longer valid
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._scanning = False
        self._summary: Summary | None
        self.forget()

    def refresh(self) -> None:
        with self._lock:
            if self._scanning:  # an Interrupt or an error left the index behind the scanners
                self.forget()
            self._scanning = True
            self._scan()
            self._scanning = False

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Self]:
        """Hold one state of the run for all queries inside, whatever its writer does meanwhile."""
        with self._lock:
            yield self

    def keys(self, kind: str) -> list[str]:
        return [key for known, key in list(self._index) if known == kind]

    @at_once
    def series(self, kind: str, key: str, *, keep: bool = True) -> Record | None:
        """All of one key's numbers or text, in order. With `keep`, they are decoded only once."""
        entries = self._index.get((kind, key), [])
        done, known = self._series.get((kind, key), (0, None))
        if parts := list(self._records(entries[done:])):
            known = records.join(parts if known is None else [known, *parts])
        if keep:
            self._series[kind, key] = len(entries), known
        return known

    def around(self, kind: str, key: str, first: float, last: float) -> Record | None:
        """The numbers at those steps and the next on each side, and maybe more. Nothing is kept."""
        return self.series(kind, key, keep=False)

    def notes(self, key: str) -> dict[int, Any]:
        found = self.series(records.NOTE, key)
        return dict(zip(found.steps.tolist(), found.values, strict=True)) if found else {}

    @at_once
    def outline(self, kind: str, key: str) -> dict[int, tuple[Any, tuple[int, ...], str]]:
        """A tensor's place, shape and dtype at each of its steps."""
        entries = self._index.get((kind, key), [])
        done, known = self._outlines.get((kind, key), (0, {}))
        for entry, record in self._load(entries[done:]):
            dtype = "str" if kind == records.TEXT else record.values.dtype.name
            found = entry, record.values.shape[1:], dtype
            known |= dict.fromkeys(record.steps.tolist(), found)
        self._outlines[kind, key] = len(entries), known
        return known

    @at_once
    def record_at(self, kind: str, key: str, step: int) -> Record:
        """A tensor's record, with this step alone."""
        (record,) = self._records([self.outline(kind, key)[step][0]])
        return record.where(np.flatnonzero(record.steps == step)[-1:])

    def tensor(self, kind: str, key: str, step: int) -> Any:
        values = self.record_at(kind, key, step).values
        return values[0] if kind == records.TEXT else values[0, ...]

    def tensors_in_order(
        self, kind: str, key: str, first: float = 0, last: float = np.inf
    ) -> Iterator[Record]:
        """The values that count, by ascending step, a record at a time. Read them `pinned`."""
        outline = self.outline(kind, key)
        chosen = sorted(step for step in outline if first <= step <= last)
        for entry, steps in itertools.groupby(chosen, key=lambda step: outline[step][0]):
            wanted = list(steps)
            for record in self._records([entry]):
                yield record.where(np.isin(record.steps, wanted)).in_order()

    def kinds(self, key: str) -> dict[int, str]:
        """At each step, the kind of a key's value that is not a number. `[]` is a tensor, and a
        list of texts a table."""
        return {at: kind for kind in records.PICTURED for at in self.outline(kind, key)}

    def pictured_in_order(self, key: str) -> Iterator[Record]:
        """`tensors_in_order` for all of a key's kinds."""
        for kind, own in itertools.groupby(sorted(self.kinds(key).items()), lambda pair: pair[1]):
            steps = [step for step, _ in own]
            yield from self.tensors_in_order(kind, key, steps[0], steps[-1])

    def find_tensor(self, key: str, step: int | None) -> Any:
        if not (kinds := self.kinds(key)):
            if key in self.keys(records.SCALAR):
                raise KeyError(f"{key!r} is a number. Read it with run.history({key!r}).")
            known = suggest(key, (name for kind, name in self._index if kind in records.PICTURED))
            raise KeyError(f"No tensor is named {key!r}. {known}")
        wanted = max(kinds) if step is None else operator.index(step)
        if wanted not in kinds:
            nearest = sorted(sorted(kinds, key=lambda at: abs(at - wanted))[:6])
            raise KeyError(f"{key!r} was not stored at step {step}. The nearest are {nearest}.")
        value = self.tensor(kinds[wanted], key, wanted)
        if kinds[wanted] != records.TABLE:
            return value
        from nbtrain.tracking.format import frames

        return frames.decode(value)

    def check_sizes(self, written: dict[str, int]) -> None:
        """Warn of files that are shorter than a manifest, read before them, says."""

    def is_growing(self) -> bool:
        """Whether another tool seems to be writing it."""
        return False

    def remarks(self) -> list[str]:
        """What a view must say of the values that it cannot show."""
        return []

    def can_go_on(self, cursor: Cursor) -> bool:
        """Whether what `since` has given is still valid, and the rest can be told from it."""
        return cursor.generation in (None, self.generation)

    def since(self, cursor: Cursor, kinds: Container[str]) -> Iterator[Record]:
        """The new records of some kinds, which moves the cursor on. Read them `pinned`."""
        raise NotImplementedError

    @at_once
    def summary(self) -> Summary:
        """The run's last step, and each metric's last value and last step."""
        if self._summary is None:
            last = {name: self._last(*name) for name in self._index if name[0] in _STEPPING}
            found = [one for one in last.values() if one is not None]
            numbers = [one for one in found if one.kind == records.SCALAR]
            self._summary = (
                max((int(one.steps[0]) for one in found), default=0),
                {one.key: one.values.tolist()[0] for one in numbers},
                {one.key: int(one.steps[0]) for one in numbers},
            )
        return self._summary

    def _last(self, kind: str, key: str) -> Record | None:
        """The value at a key's last step. Entries that are known to end earlier are not read."""
        found: Record | None = None
        entries = reversed(self._index[kind, key])
        later = (one for one in entries if found is None or self._reach(one) > found.steps[0])
        for record in self._records(later):
            at = len(record.steps) - 1 - record.steps[::-1].argmax()
            if found is None or record.steps[at] > found.steps[0]:
                found = record.where([at])
        return found

    def _reach(self, entry: Any) -> float:
        """An upper bound on the steps that count in this entry."""
        return np.inf

    def forget(self) -> None:
        self.generation += 1
        self._scanners: dict[str, tfrecord.Scanner] = {}
        self._clear_index()

    def _clear_index(self) -> None:
        self._summary = None
        self._index: dict[tuple[str, str], list[Any]] = {}
        self._series: dict[tuple[str, str], tuple[int, Record | None]] = {}
        self._outlines: dict[tuple[str, str], tuple[int, dict[int, Any]]] = {}

    def _add(self, kind: str, key: str, entry: Any) -> None:
        self._summary = None
        self._index.setdefault((kind, key), []).append(entry)

    def _records(self, entries: Iterable[Any]) -> Iterator[Record]:
        return (record for _, record in self._load(entries))

    def _report_damage(self, name: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            what = "is damaged. Its intact records were read."
            with contextlib.suppress(OSError), open(self.folder.local / name, "rb") as file:
                if file.read(len(_LFS)) == _LFS:
                    what = "is a Git LFS pointer, not the file itself. Get that with: git lfs pull"
            warn(f"{self.folder.location}/{name} {what}")

    def _scan(self) -> None:
        raise NotImplementedError

    def _load(self, entries: Iterable[Any]) -> Iterator[tuple[Any, Record]]:
        raise NotImplementedError
