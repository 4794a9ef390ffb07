"""The sweeps among the listed runs."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbtrain.server.entries import Entry
from nbtrain.tracking.format.manifest import is_alive
from nbtrain.tracking.manage import sweep_folder
from nbtrain.tracking.storage.folder import Folder
from nbtrain.views.model.snapshot import SweepView


class Sweep(NamedTuple):
    path: str
    state: sweep_folder.SweepState
    members: list[Entry]  # the oldest first

    def view(self) -> SweepView | None:
        """How far it has come, while it runs."""
        has_a_turn = self.state.writer and any(one.status == "running" for one in self.members)
        if not (has_a_turn or is_alive(self.state.writer)):  # the former, on another machine
            return None
        ended = sum(self.state.has_ended(one.manifest, one.status) for one in self.members)
        return SweepView(ended, max(self.state.count, len(self.members)))

    def brief(self) -> dict[str, Any]:
        view = self.view()
        return {"path": self.path, "progress": view and vars(view)}


def among(entries: list[Entry], folder_at: Callable[[str], Folder]) -> Iterator[Sweep]:
    by_folder: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda one: one.manifest.created):
        by_folder.setdefault(posixpath.dirname(entry.path), []).append(entry)
    for path, members in by_folder.items():
        with contextlib.suppress(OSError, ValueError):  # then its runs are listed one by one
            if path and (state := sweep_folder.read(folder_at(path))) is not None:
                yield Sweep(path, state, members)
