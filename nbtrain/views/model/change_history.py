"""The changes of a run that a view shows, in bounded memory."""

import itertools
from collections import defaultdict

from nbtrain.tracking.format import changes
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.views.model.snapshot import ChangeView
from nbtrain.views.model.thinning import EveryNth

_PER_NAME = 24
_MAX_CHARACTERS = 80
_Numbered = tuple[int, ChangeView]  # a change, after its number in the run


class ChangeHistory:
    """A run's changes, thinned by name, so that a rate that changes often hides no other."""

    def __init__(self) -> None:
        self.last = -1  # the step of the newest note
        self._count = 0
        self._by_name: defaultdict[str, EveryNth[_Numbered]] = defaultdict(EveryNth)

    def add(self, notes: dict[int, str]) -> None:
        self._add(changes.listed(changes.by_step(notes)))
        self.last = max(notes)

    def add_skips(self, notes: dict[int, str]) -> None:
        self._add(changes.skips(notes))

    def chosen(self, manifest: Manifest, limit: int) -> tuple[list[ChangeView], int]:
        """At most `limit` changes, in their order, and how many are left out."""
        waiting = [x for x in changes.listed(changes.by_step({}, manifest)) if x.step >= self.last]
        turns = itertools.zip_longest(*(list(one)[::-1] for one in self._by_name.values()))
        ranked = [*enumerate(map(_view, waiting), self._count), *itertools.chain(*turns)]
        chosen = sorted(list(filter(None, ranked))[:limit], key=lambda x: (x[1].step, x[0]))
        return [view for _, view in chosen], self._count + len(waiting) - len(chosen)

    def _add(self, made: list[changes.Change]) -> None:
        new: defaultdict[str, list[_Numbered]] = defaultdict(list)
        for number, change in enumerate(made, self._count):
            new[change.name].append((number, _view(change)))
        self._count += len(made)
        for name, own in new.items():
            self._by_name[name].add(len(own), own.__getitem__, _PER_NAME)


def _view(change: changes.Change) -> ChangeView:
    step, name, value = change
    text = changes.in_words(name, value)
    name, text = (x[:_MAX_CHARACTERS] + "…" * (len(x) > _MAX_CHARACTERS) for x in (name, text))
    return ChangeView(step, name, text)
