"""The changes of a run that a view shows, in bounded memory."""

import itertools
import json
from collections import defaultdict
from dataclasses import dataclass

from nbtrain.tracking.format import changes
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.records import Record

_PER_NAME = 24
_MAX_CHARACTERS = 80


@dataclass(frozen=True)
class ChangeView:
    step: int
    name: str
    value: str


class ThinnedChanges:
    """Each name is thinned alone, so that a rate that changes in every epoch hides no other."""

    def __init__(self) -> None:
        self.last = -1  # the step of the newest note
        self._count = 0
        self._by_name: defaultdict[str, _Sample] = defaultdict(_Sample)

    def add(self, record: Record) -> None:
        notes = dict(zip(record.steps.tolist(), record.values, strict=True))
        self._add(changes.listed(changes.by_step(notes)))
        self.last = max(notes)

    def add_skips(self, record: Record) -> None:
        self._add(changes.skips(dict(zip(record.steps.tolist(), record.values, strict=True))))

    def chosen(self, manifest: Manifest, limit: int) -> tuple[list[ChangeView], int]:
        """At most so many, in their order, and how many are left out."""
        waiting = [x for x in changes.listed(changes.by_step({}, manifest)) if x.step >= self.last]
        turns = itertools.zip_longest(*(reversed(one.kept) for one in self._by_name.values()))
        ranked = [*enumerate(map(_view, waiting), self._count), *itertools.chain(*turns)]
        chosen = sorted(list(filter(None, ranked))[:limit], key=lambda x: (x[1].step, x[0]))
        return [view for _, view in chosen], self._count + len(waiting) - len(chosen)

    def _add(self, made: list[changes.Change]) -> None:
        for change in made:
            self._by_name[change.name].add((self._count, _view(change)))
            self._count += 1


class _Sample:
    """Every n-th change from the first on, and the newest. Each has its number in the run."""

    def __init__(self) -> None:
        self.kept: list[tuple[int, ChangeView]] = []
        self._count, self._stride = 0, 1

    def add(self, entry: tuple[int, ChangeView]) -> None:
        if self._count and (self._count - 1) % self._stride:
            self.kept.pop()  # it was there only as the newest
        if len(self.kept) == _PER_NAME:
            self.kept, self._stride = self.kept[::2], 2 * self._stride
        self.kept.append(entry)
        self._count += 1


def _view(change: changes.Change) -> ChangeView:
    step, name, value = change
    text = f"{value:.6g}" if isinstance(value, float) else value
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    name, text = (x[:_MAX_CHARACTERS] + "…" * (len(x) > _MAX_CHARACTERS) for x in (name, text))
    return ChangeView(step, name, text)
