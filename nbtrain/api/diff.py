"""Where two runs part, and why."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from nbtrain.api.run import Run
from nbtrain.api.runs import find
from nbtrain.tracking.read import diffs
from nbtrain.tracking.read.recipes import ABSENT
from nbtrain.views.model import compared
from nbtrain.views.model import diffs as diff_views
from nbtrain.views.model.snapshot import DiffView, Query
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import diff as rendering
from nbtrain.views.render import static

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_CODE_CHARACTERS = 50_000


class Diff:
    """The result of `nbtrain.diff`. As text, or as a cell's value, it opens with the cause."""

    def __init__(self, a: Run, b: Run) -> None:
        self._sources = sources = [a._source, b._source]
        names = compared.distinct([x.name for x in sources], [x.folder.location for x in sources])
        names[1] += "'" if names[0] == names[1] else ""
        sides = (
            diffs.Side(name, run._source.manifest(), run._reader())
            for name, run in zip(names, (a, b), strict=True)
        )
        self._found = diffs.between(*sides)

    @property
    def settings(self) -> pd.DataFrame:
        """The keys of the configs and, as `recipe.<key>`, of the recipes that differ, with a column
        for each run. A key that a run lacks is None there."""
        import pandas as pd

        settings = self._found.settings
        rows = [[None if x is ABSENT else x for x in values] for values in settings.values()]
        index = pd.Index(list(settings), name="setting", dtype=object)
        return pd.DataFrame(rows, index, list(self._found.names), dtype=object)

    @property
    def code(self) -> str:
        """A unified diff of the functions and classes that differ, or ""."""
        return self._found.code

    @property
    def first_step(self) -> int | None:
        """The first step whose recorded training metrics differ, or None."""
        return self._found.first_step

    @property
    def same(self) -> bool:
        """Whether both runs have the same recipe, whatever their source's wording."""
        return self._found.same

    def __repr__(self) -> str:
        return rendering.text(self._view)

    def _repr_html_(self) -> str:
        if (key := self._found.key) is None:
            return rendering.html(self._view)
        view_model = ViewModel(self._sources, compare=True, group_by=None, with_diff=False)
        view_model.update()
        snapshot = view_model.snapshot(query=Query(filter=key), paths=False)
        own = [metric for metric in snapshot.metrics if key in metric.keys]
        return rendering.html(self._view) + static.compared_charts(
            replace(snapshot, metrics=own), 1
        )

    @functools.cached_property
    def _view(self) -> DiffView:
        return diff_views.view(self._found, _SHOWN_CODE_CHARACTERS)


def diff(
    a: Run | str | os.PathLike[str],
    b: Run | str | os.PathLike[str],
    *,
    dir: str | os.PathLike[str] | None = None,
) -> Diff:
    """Compare two runs, each given as a `Run`, by its name in `dir`, or by its folder.

    A name means the newest run that was started under it, but beside its own namesake the first:
    `diff("mlp", "mlp-2")` compares the first two.
    """
    for one in a, b:
        if not isinstance(one, Run | str | os.PathLike):
            raise TypeError(f"diff takes two runs, names or folders, not {one!r:.60}.")
    return Diff(*find([a, b], dir))
