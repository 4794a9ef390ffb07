"""A backfill's values, which wait until they are known to be the run's, and replace nothing."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from nbtrain.tracking.format import records
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read.reader import Reader
from nbtrain.tracking.write.log_queue import LogQueue
from nbtrain.tracking.write.writer import RunWriter

_ROUNDING, _DRIFT = 1e-6, 1e-3  # for values of the run's own states, and for those of a copy
_COMPARED_TENSORS = 4  # of a record, since each is read alone
_SERIES = (records.SCALAR, records.REPLICAS, records.TEXT, records.NOTE)


class Additions(RunWriter):
    """Stands in for the run's writer."""

    status = "running"

    def __init__(self, source: RunSource, sets: Iterable[str]) -> None:
        self.sets = tuple(f"{name}/" for name in sets)  # the evaluations' keys begin so
        self._source, self._queue = source, LogQueue(set(source.manifest().summary))
        self._waiting: list[Record] = []
        self._due: list[Record] = []
        self._checked, self._logged = set[str](), set[str]()
        # The run's keys whose values have yet to prove that they mean the same as the new ones.
        reader = source.reader()
        kinds = (kind for kind in records.OF_A_HISTORY if kind != records.NOTE)
        self._unproven = {key for kind in kinds for key in reader.keys(kind)}

    def log(self, values: Mapping[str, Any], step: int) -> None:
        for key, value in values.items():
            self._queue.log(key, value, step)
            self._logged.add(key)

    def add(self, kind: str, key: str, steps: int | range, values: Any) -> None:
        self._queue.add(kind, key, steps, values)

    def label(self, key: str, labels: Any, step: int) -> None:
        self._queue.label(key, labels, step)

    def set_config(self, config: dict[str, Any]) -> NoReturn:
        raise RuntimeError("A backfill's callbacks only read. Change the config afterwards.")

    merge_config = set_config

    def vouch_for(self, keys: set[str]) -> None:
        """The replay itself compares these with the record, unless a callback logs them."""
        self._checked = (self._checked | keys) - self._logged

    def problems(self) -> Iterator[str]:
        while self._queue.problems:
            yield self._queue.problems.popleft()

    def drop(self) -> None:
        self._queue.discard(len(self._queue))
        self._queue.forget_labels()
        self._waiting, self._due = [], []

    def take(self, last: float, *, is_final: bool = False) -> list[Record] | None:
        """The values up to a step that the run lacks. It raises if one would replace another.

        None while they would join a curve of the run's that no common step has vouched for yet.
        """
        batch, count = self._queue.peek(wait=True)
        self._queue.discard(count)
        waiting = self._waiting + [one.in_order() for one in batch]
        self._waiting = _filled(one.where(one.steps > last) for one in waiting)
        with self._source.reader().pinned() as reader:
            due = _filled(one.where(one.steps <= last) for one in waiting)
            self._due += _filled(self._new_part(reader, one) for one in due)
        doubtful = self._unproven - self._checked
        if not is_final and any(x.key in doubtful and x.kind != records.NOTE for x in self._due):
            return None
        due, self._due = self._due, []
        return due

    def _new_part(self, reader: Reader, new: Record) -> Record:
        kind, key = new.kind, new.key
        if kind in _SERIES:
            if (old := reader.series(kind, key)) is None:
                return new
            places = np.searchsorted(old.steps, new.steps).clip(max=len(old.steps) - 1)
            is_known = old.steps[places] == new.steps
            pairs: Any = [(new.where(is_known), old.values[places[is_known]])]
        else:
            steps = reader.outline(kind, key)
            is_known = np.array([step in steps for step in new.steps.tolist()])
            some = (new.where([i]) for i in np.flatnonzero(is_known)[:_COMPARED_TENSORS])
            pairs = ((x, reader.record_at(kind, key, int(x.steps[0])).values) for x in some)
        if is_known.any() and kind != records.NOTE and key not in self._checked:
            for own, recorded in pairs:
                is_exact = key.startswith(self.sets) or key in self._logged
                _check_same(own, recorded, _ROUNDING if is_exact else _DRIFT)
            self._unproven.discard(key)
        return new.where(~is_known)


def _filled(found: Iterable[Record]) -> list[Record]:
    return [one for one in found if len(one.steps)]


def other_value(key: str, details: str) -> ValueError:
    return ValueError(
        f"The run has {key!r} already, and {details}. A backfill replaces no value, so give the "
        'new one another name: in the function, or for a set as in eval_data={"test": data}.'
    )


@np.errstate(all="ignore")
def _check_same(new: Record, old: np.ndarray, tolerance: float) -> None:
    values = new.values
    if values.shape != old.shape:
        if new.kind == records.REPLICAS:  # it is on other devices
            return
        same = np.zeros(len(values), bool)
    elif values.dtype.kind == "O" or old.dtype.kind == "O":
        same = values == old
    else:
        now, then = records.as_floats(values), records.as_floats(old)
        floor = _DRIFT * tolerance * np.abs(then).max(where=np.isfinite(then), initial=0)
        same = np.isclose(now, then, tolerance, floor, equal_nan=True)
    if not same.all():
        i = np.nonzero(~same)[0][0]
        what = "another value"
        if new.kind == records.SCALAR:
            what = f"{values[i]:.7g} in place of {old[i]:.7g}"
        raise other_value(new.key, f"at step {new.steps[i]:,} it would get {what}")
