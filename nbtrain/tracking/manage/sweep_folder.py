"""A sweep's folder, which holds its members' runs and sweep.json."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from typing import Any

from nbtrain.tracking.format import orders
from nbtrain.tracking.format.manifest import STOP_FILE, SWEEP_FILE, Manifest, NewerFormatError
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder

FORMAT = 1


@dataclass
class SweepState:
    """What a resume cannot tell from the runs. Members go by the names that they were given."""

    name: str
    created: float = 0.0
    rounds: int = 0  # of pruning, which are over
    dropped: list[str] = field(default_factory=list)  # pruned, or stopped one by one
    runs: dict[str, str] = field(default_factory=dict)  # the id of each member's run
    temporary: dict[str, list[int]] = field(default_factory=dict)  # the steps of such checkpoints
    count: int = 0  # of its members
    writer: dict[str, Any] = field(default_factory=dict)  # the process that runs it, until its end

    def has_ended(self, run: Manifest, status: str) -> bool:
        """Whether a member's run has had its last turn."""
        is_dropped = run.id in map(self.runs.get, self.dropped)
        return is_dropped or status in ("finished", "diverged", "failed")


class SweepFolder:
    def __init__(self, folder: Folder, state: SweepState) -> None:
        self.folder, self.state = folder, state

    @classmethod
    def create(cls, root: Folder, name: str) -> "SweepFolder":
        state = SweepState(name, time.time())
        return cls(catalog.claim(root, name, SWEEP_FILE, lambda suffix: _dumps(state))[0], state)

    @classmethod
    def newest(cls, root: Folder, name: str) -> "SweepFolder | None":
        folders = (root.child(child) for child in catalog.namesakes(root, name))
        found = [cls(folder, state) for folder in folders if (state := read(folder))]
        own = [one for one in found if name in (one.state.name, one.folder.name)]
        return max(own, key=lambda one: one.state.created, default=None)

    def save(self) -> None:
        self.folder.write(SWEEP_FILE, _dumps(self.state))
        self.folder.publish(SWEEP_FILE, self.folder.local / SWEEP_FILE)

    def take_stop(self) -> bool:
        """Whether somebody has asked for the whole sweep to stop."""
        with contextlib.suppress(OSError):
            (self.folder.local / STOP_FILE).unlink()
            return True
        return False


def request_stop(folder: Folder) -> None:
    if not folder.is_shared or folder.read(SWEEP_FILE) is None:
        raise ValueError("No order can reach that sweep. Use Interrupt.")
    orders.touch(folder.local / STOP_FILE)


def _dumps(state: SweepState) -> bytes:
    return json.dumps({"format": FORMAT, **vars(state)}).encode()


def read(folder: Folder) -> SweepState | None:
    if (data := folder.read(SWEEP_FILE)) is None:
        return None
    try:
        own = json.loads(data)
        if own["format"] <= FORMAT:
            return SweepState(
                str(own["name"]),
                float(own["created"]),
                int(own["rounds"]),
                list(map(str, own["dropped"])),
                dict(own.get("runs", {})),
                dict(own.get("temporary", {})),
                int(own.get("count", 0)),
                dict(own.get("writer", {})),
            )
    except (ValueError, KeyError, TypeError):
        raise OSError(
            f"{folder.path(SWEEP_FILE)} is damaged, so that sweep cannot be resumed. Its runs are "
            "whole."
        ) from None
    raise NewerFormatError(str(folder.path(SWEEP_FILE)), own["format"], FORMAT)
