"""What the list of runs knows of each, and shows of some."""

import os
import time
from typing import Any

from nbtrain.tracking.format.config import flatten
from nbtrain.tracking.manage import tags
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog, groups

_RECENT = 150.0
_NOTES = 500  # characters, for a row's tooltip


class Entry:
    """A run in the list. Another tool's slow files are read while they change, or on demand."""

    def __init__(self, source: RunSource, path: str) -> None:
        self.source, self.path = source, path
        self.marks = tags.read(source.folder)
        self.is_foreign = source.known.source == "tensorboard"
        self.name = source.known.name  # or one that tells it from its namesakes
        self.manifest, self.config = source.known, flatten(source.known.config)
        self.status = source.known.current_status()
        self._sizes: dict[str, int] | None = None  # of another tool's files, as last read

    def refresh(self) -> None:
        is_unread = self.is_foreign and self._sizes != catalog.event_files(self.source.folder)
        if self.manifest.status in ("running", "created") or (
            is_unread and self._was_just_written()
        ):
            self._read()

    def complete(self) -> None:
        """Read another tool's config and last values, unless those are known."""
        if self.is_foreign and self._sizes != catalog.event_files(self.source.folder):
            self._read()

    def _read(self) -> None:
        self._sizes = catalog.event_files(self.source.folder) if self.is_foreign else None
        self.manifest = self.source.manifest(recount=False)
        self.status, self.config = self.manifest.status, flatten(self.manifest.config)

    def brief(self) -> dict[str, Any]:
        manifest = self.manifest
        return {
            "path": self.path,
            "name": manifest.name,
            "status": self.status,
            "step": manifest.step,
            "total": manifest.progress.total_steps,
            "foreign": self.is_foreign,
        }

    def _was_just_written(self) -> bool:
        folder = self.source.folder
        try:
            times = [os.path.getmtime(folder.local / x) for x in catalog.event_files(folder)]
        except OSError:
            return False
        return time.time() - max(times, default=0) < _RECENT


def rows(entries: list[Entry]) -> list[dict[str, Any]]:
    """The list's rows, with the settings in which the runs differ."""
    differences = groups.in_brief([one.manifest for one in entries])
    return [
        one.brief()
        | {
            "id": one.manifest.id,
            "label": one.name,
            "step": 0 if one.status == "running" else one.manifest.step,  # that is sent apart
            "created": one.manifest.created,
            "tags": one.marks.tags,
            "notes": one.marks.notes[:_NOTES],
            "settings": settings,
        }
        for one, settings in zip(entries, differences, strict=True)
    ]
