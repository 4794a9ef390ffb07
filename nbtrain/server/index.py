"""The runs under a server's root, and all that its routes do with them."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from nbtrain.server import entries, filters
from nbtrain.server.confined import Confined
from nbtrain.server.entries import Entry
from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.manage import deleting, sweep_folder, tags
from nbtrain.tracking.manage.amending import Amendment
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder
from nbtrain.views.model import compared, wire
from nbtrain.views.model.snapshot import Query
from nbtrain.views.model.view_model import LIVE_BYTES, ViewModel

_KEPT_VIEW_MODELS = 8
_SEARCH_DEPTH = 6


class RunIndex:
    """The runs under a root. Folders that start with a dot are reached only with `hidden`."""

    def __init__(self, root: str, *, hidden: bool = False) -> None:
        self._root, self._hidden = Path(os.path.realpath(root)), hidden
        self._lock, self._listing = threading.Lock(), threading.RLock()
        self._view_models: OrderedDict[tuple[Any, ...], ViewModel] = OrderedDict()
        self._entries: dict[str, Entry] = {}
        self._search_again, self._too_deep = 0.0, ""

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
        return {
            "version": version,
            "runs": None if version == seen else rows,
            "count": len(all),
            "running": [one.brief() for one in all if one.status == "running"],
            "note": hint or self._too_deep,
        }

    def snapshot(self, paths: list[str], query: Query, seen: str) -> tuple[str, bytes | None]:
        """A version, and the encoded snapshot unless that version is `seen` already."""
        sources, notes = [], []
        for path in paths:
            try:
                sources.append(RunSource.open(self._folder(path)))
            except FileNotFoundError:
                notes.append(f"There is no run in {path}. Its folder may be deleted or renamed.")
        if not sources:
            raise FileNotFoundError(" ".join(notes[:3]))
        key = tuple((source.folder.location, source.known.id) for source in sources) + tuple(notes)
        with self._lock:
            view_model = self._view_models.pop(key, None) or ViewModel(
                sources, compare=len(paths) > 1
            )
            self._view_models[key], view_model.notes = view_model, notes
            if len(self._view_models) > _KEPT_VIEW_MODELS:
                self._view_models.popitem(last=False)
            version = str(hash(repr((key, view_model.update()))))
            if version == seen:
                return version, None
            return version, wire.encode(view_model.snapshot(2 * LIVE_BYTES, query))

    def path_of(self, run_id: str) -> str:
        """The path of the run with this id. A saved output holds only the id, and no path."""
        with self._listing:
            for _ in range(2):
                for entry in self._entries.values():
                    if entry.manifest.id == run_id and entry.source.folder.local.exists():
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

    def annotate(self, path: str, run_id: str, notes: str) -> None:
        self._mark(path, run_id, lambda old: old._replace(notes=notes))

    def rename(self, path: str, run_id: str, name: str) -> str:
        """Rename a run, and return its new path."""
        source = self._open(path, run_id)
        if source.folder.local == self._root:
            raise PermissionError("This run's folder is the server's root, so it cannot be moved.")
        with self._listing:
            Amendment(source).rename(name)
            self._search_again = 0
        return self._path(source.folder)

    def delete(self, path: str, run_id: str) -> list[str]:
        source = self._open(path, run_id)
        with self._listing:
            left = deleting.delete(source)
            self._entries.pop(path, None)
        return left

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
            is_read = known is not None and known.is_foreign and manifest.source == "tensorboard"
            found.append(
                Entry(known.source if known and is_read else RunSource(folder, manifest), path)
            )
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
