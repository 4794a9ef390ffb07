"""The runs under a server's root, and all that its routes do with them."""

import contextlib
import itertools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

from nbtrain.server import entries, filters, sweeps
from nbtrain.server.confined import Confined
from nbtrain.server.entries import Entry
from nbtrain.tracking.format import records
from nbtrain.tracking.format.manifest import SWEEP_FILE
from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.manage import deleting, sweep_folder, tags
from nbtrain.tracking.manage.amending import Amendment
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog, ways
from nbtrain.tracking.storage.folder import Folder
from nbtrain.views.model import compared, wire
from nbtrain.views.model.snapshot import Query
from nbtrain.views.model.view_model import LIVE_BYTES, ViewModel, explanations

_KEPT_VIEW_MODELS = 8
_SEARCH_DEPTH = 6
_GONE = "There is no run in {}. Its folder may be deleted, or moved out of the server's root."


class RunIndex:
    """The runs under a root. Folders that start with a dot are reached only with `hidden`."""

    def __init__(self, root: str, *, hidden: bool = False) -> None:
        self._root, self._hidden = Path(os.path.realpath(root)), hidden
        self._lock, self._listing = threading.Lock(), threading.RLock()
        self._view_models: OrderedDict[tuple[Any, ...], ViewModel] = OrderedDict()
        self._entries: dict[str, Entry] = {}
        self._search_again, self._too_deep = 0.0, ""
        self._lost: set[tuple[str, str]] = set()  # each has had one search ahead of its time

    def entries(self) -> list[Entry]:
        """All runs: those that are running, and then the newest first."""
        with self._listing:
            self._search()
            for entry in self._entries.values():
                entry.refresh()
            found = self._entries.values()
            return sorted(found, key=lambda one: (one.status != "running", -one.manifest.created))

    def listing(self, filter: str, seen: str) -> dict[str, Any]:
        """The runs that match a filter. They are left out if their version is `seen` already."""
        matching, hint = filters.matching(all := self.entries(), filter)
        version = str(hash(repr(rows := entries.rows(matching))))
        with self._listing:
            folded = [one.brief() for one in sweeps.among(all, self._folder)]
        return {
            "version": version,
            "runs": None if version == seen else rows,
            "count": len(all),
            "sweeps": folded,
            "running": [one.brief() for one in all if one.status == "running"],
            "note": hint or self._too_deep,
        }

    def snapshot(
        self, paths: list[str], ids: list[str], query: Query, seen: str
    ) -> tuple[str, bytes | None]:
        """A version, and the encoded snapshot unless that version is `seen` already.

        `ids` are those that the paths had, so that a view follows a run that is renamed. The path
        of a sweep stands for the members that it has now.
        """
        sweep = self._sweep_at(paths[0]) if len(paths) == 1 else None
        found = [self._follow(*pair) for pair in itertools.zip_longest(paths, ids[: len(paths)])]
        sources = [source for _, source in found if source is not None]
        notes = [_GONE.format(path) for path, source in found if source is None and not sweep]
        if sweep is not None:
            sources = [one.source for one in sweep.members]
        if not sources:
            raise FileNotFoundError(" ".join(notes[:3]))
        places = [(path, source.known.id if source else "") for path, source in found]
        key = *places, *((source.folder.location, source.known.id) for source in sources)
        with self._lock:
            view_model = self._view_model(tuple(places), sources, compare=bool(sweep or paths[1:]))
            view_model.notes, view_model.sweep = notes, sweep and sweep.view()
            version = str(hash(repr((key, view_model.update()))))
            if version == seen:
                return version, None
            snapshot = view_model.snapshot(2 * LIVE_BYTES, query)
            return version, wire.encode(replace(snapshot, places=places))

    def advice(self, run_id: str, seen: str) -> dict[str, Any]:
        """What a cell's saved output may lack: the lines to type now, and later explanations."""
        source = self._open(self.path_of(run_id), run_id)
        run = source.manifest(recount=False)
        way, asking = ways.going_on(run), ways.asking_why(run)
        if (version := str(hash(repr((run.sizes, run.status, way, asking))))) == seen:
            return {"version": version}
        notes = list(source.reader(after_manifest=True).notes(records.EXPLANATION).values())
        shown = explanations(notes, run, LIVE_BYTES)[0]
        found = {"version": version, "status": run.status, "step": run.step, "way": asdict(way)}
        return found | {"asking": asdict(asking), "explanations": list(map(asdict, shown))}

    def marks(self, path: str, run_id: str) -> dict[str, str]:
        source = self._open(path, run_id)
        return {"name": source.known.name, "notes": tags.read(source.folder).notes}

    def path_of(self, run_id: str) -> str:
        """The path of the run with this id. A saved output holds only the id, and no path."""
        with self._listing:
            for _ in range(2):
                for entry in self._entries.values():
                    if entry.manifest.id == run_id and self._id_at(entry.source.folder) == run_id:
                        return entry.path
                self._search()
        raise FileNotFoundError("This run's folder is not under the server's root.")

    def order(self, path: str, run_id: str, action: Any, value: Any) -> str:
        """Send an order to a run's fit. Returns the order's id, which its receipt will have."""
        source = self._open(path, run_id)
        if action == "stop-sweep":
            sweep_folder.request_stop(self._folder(str(source.folder.local.parent)))
            return ""
        source.send(order := Order.new(action, value))
        return order.id

    def tag(self, path: str, run_id: str, add: list[str], remove: list[str]) -> None:
        def changed(old: tags.Marks) -> tags.Marks:
            return old._replace(tags=(*(tag for tag in old.tags if tag not in remove), *add))

        self._mark(path, run_id, changed)

    def edit(self, path: str, run_id: str, before: dict[str, str], after: dict[str, str]) -> str:
        """Change a run's name and notes, both or neither, and return its new path. It is refused if
        what it changes is no longer as `before`."""
        with self._listing:
            now, source = self.marks(path, run_id), self._open(path, run_id)
            changed = {key: after[key] for key in now if after[key] != before[key]}
            for key in (key for key in changed if now[key] not in (before[key], after[key])):
                raise RuntimeError(
                    f"Somebody has changed its {key} meanwhile, so nothing was saved. Copy your "
                    "text, and open Edit again."
                )
            tags.check_notes(after["notes"])
            if "name" in changed:
                if source.folder.local == self._root:
                    raise PermissionError("This run's folder is the server's root, so it stays.")
                Amendment(source).rename(after["name"])
                self._search_again = 0
            path = self._path(source.folder)
            if "notes" in changed:
                self._mark(path, run_id, lambda old: old._replace(notes=after["notes"]))
        return path

    def delete(self, path: str, run_id: str) -> list[str]:
        source = self._open(path, run_id)
        with self._listing:
            left = deleting.delete(source)
            self._entries.pop(path, None)
        return left

    def _follow(self, path: str, run_id: str | None) -> tuple[str, RunSource | None]:
        """Where the run with this id is now, or else whichever has taken its place."""
        if run_id and self._id_at(self._folder(path)) != run_id:
            with contextlib.suppress(FileNotFoundError):
                self._search_again = 0 if (path, run_id) not in self._lost else self._search_again
                self._lost.add((path, run_id))
                path = self.path_of(run_id)
        try:
            return path, RunSource.open(self._folder(path))
        except FileNotFoundError:
            return path, None

    def _id_at(self, folder: Folder) -> str | None:
        return run.id if (run := catalog.read(folder)) else None

    def _sweep_at(self, path: str) -> sweeps.Sweep | None:
        if self._folder(path).read(SWEEP_FILE) is None:
            return None
        with self._listing:
            return next(
                (x for x in sweeps.among(self.entries(), self._folder) if x.path == path), None
            )

    def _view_model(self, key: Any, sources: list[RunSource], *, compare: bool) -> ViewModel:
        """The one that is kept for these places. What it has read of the runs stays."""
        found = self._view_models.pop(key, None) or ViewModel([], compare=compare)
        known = {(x.source.folder.location, x.source.known.id): x.source for x in found.followers}
        found.follow([known.get((x.folder.location, x.known.id), x) for x in sources])
        self._view_models[key] = found
        if len(self._view_models) > _KEPT_VIEW_MODELS:
            self._view_models.popitem(last=False)
        return found

    def _mark(self, path: str, run_id: str, changed: Callable[[tags.Marks], tags.Marks]) -> None:
        source = self._open(path, run_id)
        with self._listing:
            marks = tags.change(source.folder, changed)
            if path in self._entries:
                self._entries[path].marks = marks

    def _search(self) -> None:
        """Look for runs again, if that takes no more than a twentieth of the time."""
        if (began := time.monotonic()) < self._search_again:
            return
        root = Confined(str(self._root), self._root)
        search, found = catalog.Search(_SEARCH_DEPTH, hidden=self._hidden), []
        for folder, manifest in search.runs(root):
            known = self._entries.get(path := self._path(folder))
            if known is not None and known.is_foreign and manifest.source == "tensorboard":
                known.name, known.marks = manifest.name, tags.read(folder)
                found.append(known)  # with what was read of it
            else:
                found.append(Entry(RunSource(folder, manifest), path))
        names = compared.distinct([one.name for one in found], [one.path for one in found])
        for entry, name in zip(found, names, strict=True):
            entry.name = name
        self._entries, self._too_deep = {x.path: x for x in found}, search.limit_reached(root)
        self._search_again = began + 20 * (time.monotonic() - began)

    def _open(self, path: str, run_id: str) -> RunSource:
        """Open a run. The id guards against a kernel elsewhere, whose paths mean other runs."""
        source = RunSource.open(self._folder(path))
        if source.known.id != run_id:
            raise FileNotFoundError("Another run lies in that folder.")
        return source

    def _path(self, folder: Folder) -> str:
        return folder.local.relative_to(self._root).as_posix()

    def _folder(self, path: str) -> Folder:
        folder = Confined(os.path.realpath(self._root / path), self._root)
        if not folder.is_inside():
            raise PermissionError("That path is outside the server's root.")
        parts = PurePath(
            self._path(folder) if os.path.isabs(path) else os.path.normpath(path)
        ).parts
        if not self._hidden and any(part.startswith(".") for part in parts):
            raise PermissionError("That folder is hidden, and this server does not show those.")
        return folder
