"""The checkpoint folders of a run: which are whole, and which to keep. It never looks inside."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nbtrain._checks import warn
from nbtrain.tracking.folder import Folder, RemoteFolder
from nbtrain.tracking.manifest import NewerFormatError

NOTE = "nbtrain.json"
FORMAT = 1


class Shelf:
    """`state/<step>` is a checkpoint once it has its note, which may name a `frozen` folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def notes(self) -> dict[int, dict[str, Any]]:
        """The note of each whole checkpoint, by step, in order."""
        names = (name for name in self._folder.listing("state") if name.isdecimal())
        found = {int(name): self.note(name) for name in sorted(names, key=int)}
        return {step: note for step, note in found.items() if note is not None}

    def note(self, name: str) -> dict[str, Any] | None:
        return read_note(self._folder, f"state/{name}/")

    def choose(self, which: object) -> int:
        """The step of the checkpoint "last", "best", or at a given step."""
        notes = self.notes()
        where = f"{self._folder.location}/state"
        if not notes:
            raise FileNotFoundError(
                f"There is no checkpoint in {where}. fit saves one unless save_every=False."
            )
        if which == "last":
            return max(notes)
        if which == "best":
            best = notes[max(notes)].get("best")
            if best is None or best["step"] not in notes:
                raise ValueError(
                    f'There is no best checkpoint in {where}. Fit with keep_best=("eval/loss", '
                    '"min") to keep one.'
                )
            return int(best["step"])
        for step in notes:
            if step == which and not isinstance(which, bool):
                return step
        raise ValueError(
            f'There is no checkpoint {which!r} in {where}. Pass "last", "best", or one of the '
            f"steps {list(notes)}."
        )

    def fetch(self, step: int) -> tuple[Path, dict[str, Any]]:
        """A checkpoint's local path, with its frozen folder beside it, and its note."""
        note = self.note(str(step))
        assert note is not None
        if note["frozen"]:
            self._folder.fetch(f"state/{note['frozen']}")
        return self._folder.fetch(f"state/{step}"), note

    def path(self, name: object) -> Path:
        return self._folder.local / "state" / str(name)

    def draft(self, name: object) -> Path:
        return self.path(f".{name}.new")

    def commit(self, name: object, note: dict[str, Any] | None = None) -> None:
        """Move a finished draft into place. An earlier folder of that name stays until then."""
        draft, target, old = self.draft(name), self.path(name), self.path(f".{name}.old")
        if note is not None:
            (draft / NOTE).write_text(json.dumps({"format": FORMAT, **note}))
        if isinstance(self._folder, RemoteFolder):
            if str(name) in self._folder.listing("state"):
                self._folder.remove(f"state/{name}")
        elif target.exists():
            os.rename(target, old)
        os.rename(draft, target)
        shutil.rmtree(old, ignore_errors=True)

    def sweep(self) -> None:
        """Clear what a killed save left behind."""
        for path in self.path("").glob(".*"):
            original = self.path(path.name[1:].removesuffix(".old"))
            if path.name.endswith(".old") and not original.exists():
                os.rename(path, original)
            else:
                shutil.rmtree(path, ignore_errors=True)

    def keep_only(self, choose: Callable[[list[int]], Iterable[int]]) -> None:
        """Remove all but the checkpoints that `choose` picks from the steps, in order."""
        notes = self.notes()
        steps = set(choose(list(notes)))
        needed = {notes[step]["frozen"] for step in steps if step in notes}
        for name in self._folder.listing("state"):
            unwanted = name.isdecimal() and int(name) not in steps
            if unwanted or (name.startswith("frozen-") and name not in needed):
                self.path(f"{name}/{NOTE}").unlink(missing_ok=True)  # never seen half removed
                self._folder.remove(f"state/{name}")


def read_note(folder: Folder, prefix: str = "") -> dict[str, Any] | None:
    data = folder.read(prefix + NOTE)
    if data is None:
        return None
    where = f"{folder.location}/{prefix}".rstrip("/")
    try:
        note: dict[str, Any] = json.loads(data)
        newer = note["format"] > FORMAT
        if not newer and os.path.basename(note["frozen"] or "") != (note["frozen"] or ""):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        warn(f"The checkpoint {where} is damaged, and is left out.")
        return None
    if newer:
        raise NewerFormatError(f"The checkpoint {where}", note["format"], FORMAT)
    return note
