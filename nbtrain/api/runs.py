"""Finding runs, and comparing them."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, overload

from nbtrain._checks import goal, suggest, warn
from nbtrain.api.run import Run, key_list
from nbtrain.tracking.manage import selection
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog, groups
from nbtrain.tracking.storage import locations

if TYPE_CHECKING:
    import ipywidgets
    import pandas as pd
    from matplotlib.axes import Axes


GroupBy = str | Iterable[str] | None


class Runs(Sequence[Run]):
    """Some runs. As a cell's value it compares them.

    Index it by position, by slice or by name. `"job"` is the newest run that was started under
    that name, `"job-2"` the second, and `"job-1"` the first.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)

    @overload
    def __getitem__(self, index: int | str) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> Runs: ...
    def __getitem__(self, index: int | str | slice) -> Run | Runs:
        if isinstance(index, slice):
            return Runs(self._runs[index])
        if not isinstance(index, str):
            return self._runs[index]
        started_under = [run for run in self._runs if run._source.known.base_name == index]
        named = [run for run in self._runs if run.name == index]
        first = [run for run in self._runs if f"{run.name}-1" == index]
        if found := started_under or named or first:
            return max(reversed(found), key=_rank)
        raise KeyError(f"No run is named {index!r}. {suggest(index, (run.name for run in self))}")

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    def __contains__(self, item: object) -> bool:
        if isinstance(item, Run):
            return any(run.path == item.path for run in self._runs)
        return any(item in (run.name, run._source.known.base_name) for run in self._runs)

    def table(self, best: tuple[str, str] | None = None, group_by: GroupBy = None) -> pd.DataFrame:
        """One row per run: status, step, config, what else differs as `recipe.<key>`, and summary.

        With `best`, such as `("eval/loss", "min")`, the step and the values are those at which each
        run did best, and the best comes first. A config key that is also a metric's name gets the
        prefix `config.`.

        With `group_by`, such a key or a list of them, there is one row per group: `runs`, how
        many have `diverged`, and of the others each metric's mean and its `<key> std`. If some
        group's runs differ in more than their seeds, `recipes` counts each group's kinds.
        With `best` too, a run that has neither diverged nor a value of that key is not counted.
        Both pass over the attempts that were set aside as `abandoned`.
        """
        from nbtrain.tracking.read import grouped, queries

        counted = self._runs if best is None and group_by is None else self._not_abandoned()
        manifests = [run._source.manifest() for run in counted]
        results = [(manifest.step, manifest.summary) for manifest in manifests]
        if best is not None:
            key, mode = goal("best", best)
            self._require([key])
            pairs = zip(counted, manifests, strict=True)
            results = [queries.best(run._reader(), manifest, key, mode) for run, manifest in pairs]
        if (keys := groups.keys_of(group_by, manifests)) is not None:
            table = grouped.table(manifests, results, keys)
        else:
            rows = zip(manifests, groups.settings(manifests), strict=True)
            table = queries.table([(one.name, one.status, own) for one, own in rows], results)
        if best is None or key not in table:
            return table
        return table.sort_values(key, ascending=mode == "min", kind="stable")

    def history(self, keys: str | Iterable[str] | None = None) -> pd.DataFrame:
        """All histories in long form: the columns are run, step, and one for each key."""
        from nbtrain.tracking.read import queries

        wanted = key_list(keys)
        frames = [queries.history(run._reader(), wanted, strict=False) for run in self._runs]
        if missing := [key for key in wanted or () if not any(key in frame for frame in frames)]:
            self._require(missing)
        return queries.long_form([run.name for run in self._runs], frames)

    def plot(self, key: str, group_by: GroupBy = None) -> Axes:
        """A metric of each run, or each group's mean and standard deviation, as a figure."""
        from nbtrain.tracking.read import grouped, queries

        self._require([key])
        counted = self._runs if group_by is None else self._not_abandoned()
        manifests = [run._source.manifest() for run in counted]
        keys = groups.keys_of(group_by, manifests)
        curves = [queries.curve(run._reader(), key) for run in counted]
        return grouped.plot(key, manifests, curves, keys)  # type: ignore[no-any-return]

    def report(
        self, path: str | os.PathLike[str], group_by: GroupBy = "auto", code: bool = False
    ) -> Path | str:
        """Write the comparison as one HTML file that needs no network, and return its path.

        It opens grouped by these keys. `"auto"` groups runs that differ only in their seeds. Only
        with `code` does it hold the runs' source.
        """
        from nbtrain.views.render import report

        keys = self._keys(group_by)
        return report.write(self._sources(), path, compare=True, code=code, group_by=keys)

    def widget(self, group_by: GroupBy = "auto") -> ipywidgets.DOMWidget:
        """The live comparison, for layouts. `group_by` is as for `report`."""
        from nbtrain.views.hosts import widget

        return widget.following(self._sources(), compare=True, group_by=self._keys(group_by))

    def __repr__(self) -> str:
        names = [repr(run.name) for run in self._runs]
        return f"<Runs: {', '.join(names[:10] + ['...'] * (len(names) > 10)) or 'none'}>"

    def _ipython_display_(self) -> None:
        from nbtrain.views.hosts import notebook

        notebook.show(self._sources(), compare=True)

    def _display_(self) -> Any:
        from nbtrain.views.hosts import notebook

        return notebook.for_marimo(self._sources(), compare=True) if self else "No runs."

    def _sources(self) -> list[RunSource]:
        return [run._source for run in self._runs]

    def _keys(self, group_by: GroupBy) -> GroupBy:
        keys = groups.keys_of(group_by, [source.known for source in self._sources()])
        return groups.AUTO if isinstance(group_by, str) and group_by == groups.AUTO else keys

    def _not_abandoned(self) -> list[Run]:
        return [run for run in self._runs if not run._source.is_abandoned()]

    def _require(self, keys: list[str]) -> None:
        from nbtrain.tracking.format import records

        known = dict.fromkeys(k for run in self._runs for k in run._reader().keys(records.SCALAR))
        for key in keys:
            if self._runs and key not in known:
                raise KeyError(f"No run has a metric named {key!r}. {suggest(key, known)}")


def runs(
    dir: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    tag: str | Iterable[str] | None = None,
    status: str | Iterable[str] | None = None,
    config: Mapping[str, Any] | None = None,
) -> Runs:
    """The runs in `dir` (else `$NBTRAIN_DIR`, else `./runs`) and below it, oldest first.

    `name` is a glob, such as `"sweep*"`. A run must have each `tag`, one `status`, and all of
    `config`, whose values may be tests: `{"width": 256, "recipe.seed": lambda seed: seed < 4}`.
    Other tools' TensorBoard folders are found too.
    """
    is_wanted = selection.test(name, tag, status, config)
    root, search = locations.root(dir), catalog.Search()
    found = sorted(search.runs(root), key=lambda pair: pair[1].created)
    if message := search.limit_reached(root):
        warn(f"{message} To look there, pass it as dir.")
    sources = list(filter(is_wanted, (RunSource(*pair) for pair in found)))
    uses = collections.Counter(source.known.name for source in sources)
    for source in sources:
        if uses[source.known.name] > 1:  # in different subfolders
            relative = PurePath(source.folder.location.removeprefix(root.location))
            source.rename(relative.as_posix().lstrip("/"))
    return Runs(map(Run._of, sources))


def find(
    given: Sequence[Run | str | os.PathLike[str]], dir: str | os.PathLike[str] | None
) -> list[Run]:
    """The runs that some names or folders mean. Beside a later namesake, a name is the first's."""
    known = runs(dir) if any(isinstance(one, str) for one in given) else Runs([])

    def one(name: Run | str | os.PathLike[str]) -> Run:
        if not isinstance(name, str):
            return name if isinstance(name, Run) else Run(name)
        others = (getattr(other, "name", other) for other in given)
        is_first = any(re.fullmatch(rf"{re.escape(name)}-\d+", str(other)) for other in others)
        with contextlib.suppress(KeyError):
            return (
                next((run for run in known if is_first and run.name == name), None) or known[name]
            )
        if os.path.exists(name) or os.path.basename(name) != name:
            return Run(name)
        raise KeyError(
            f"No run is named {name!r} in {locations.root(dir).location}. "
            f"{suggest(name, (run.name for run in known))} Another folder goes in dir=, or --dir."
        )

    return list(map(one, given))


def _rank(run: Run) -> tuple[float, bool]:
    return catalog.rank(run._source.folder.name, run._source.known)
