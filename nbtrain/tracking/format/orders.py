"""Orders for a running fit, from a dashboard, a terminal or another thread.

From another process, an order is an empty file in the run's folder, whose name says all. It names
its fit, so that one which is left over does nothing to the next.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

STOP, PAUSE, UNPAUSE, SAVE, EVALUATE, LR_SCALE = ACTIONS = (
    "stop", "pause", "unpause", "save", "evaluate", "lr-scale",
)  # fmt: skip
MAX_LR_SCALE = 1e38  # float32 holds it
_FILE = re.compile(r"order_([0-9a-f]{8})_([0-9a-f]{20})_([a-z-]+)_([-+.e0-9]{0,30})")


class Order(NamedTuple):
    """Later ones have higher ids."""

    id: str
    action: str
    value: float | None = None

    @classmethod
    def new(cls, action: Any, value: Any = None) -> "Order":
        if action not in ACTIONS:
            raise ValueError(f"{action!r:.40} is no order. There are: {', '.join(ACTIONS)}.")
        if action != LR_SCALE and value is not None:
            raise ValueError(f"{action} takes no value.")
        if action == LR_SCALE and not (type(value) in (int, float) and 0 <= value < MAX_LR_SCALE):
            raise ValueError(f"lr-scale needs a number from 0 to 1e38, not {value!r:.40}.")
        number = f"{time.time_ns():016x}{os.urandom(2).hex()}"
        return cls(number, action, None if value is None else float(value))

    def receipt(self, step: int, error: str = "") -> dict[str, Any]:
        return self._asdict() | {"step": step, "error": error}


def outcome(receipt: dict[str, Any]) -> str:
    """A sentence. labextension/src/dashboard/controls.ts has these too."""
    if receipt["error"]:
        return f"{receipt['action']} was not applied: {receipt['error']}"
    done = {PAUSE: "Paused", UNPAUSE: "Went on", SAVE: "Saved", EVALUATE: "Evaluated"}
    said = done.get(receipt["action"]) or f"Set lr_scale to {receipt['value']:g}"
    return f"{said} at step {receipt['step']:,}."


def leave(folder: Path, fit: str, order: Order) -> None:
    name = f"order_{fit}_{order.id}_{order.action}_{'' if order.value is None else order.value}"
    if not _FILE.fullmatch(name):
        raise ValueError("The run's run.json is damaged, so no order can reach its fit.")
    touch(folder / name)


def touch(path: Path) -> None:
    with contextlib.suppress(FileExistsError):  # O_EXCL never follows a link
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))


def collect(folder: Path, fit: str) -> list[Order]:
    """This fit's, the oldest first. The files of all are removed."""
    found = []
    with contextlib.suppress(OSError):
        for match in filter(None, map(_FILE.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError, ValueError):
                (folder / match[0]).unlink()
                order = Order.new(match[3], float(match[4]) if match[4] else None)
                found += [order._replace(id=match[2])] * (match[1] == fit)
    return sorted(found)
