"""What each piece of tuning gains: the wall time without it, over the time with it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from unittest import mock

from benchmarks.timing import figure, in_kernel, interleave, ratios, seconds, table

# Its title, its file, the workload that it serves, and the name and value that turn it off.
PIECES: dict[str, tuple[str, str, str, str, Any]] = {
    "lag": ("Reading up to 10 ms behind the device", "fit.pending", "digits", "_LAG_SECONDS", 0),
    "queue": (
        "28 dispatches in flight, not 12",
        "engine.execute.executor",
        "digits",
        "_IN_FLIGHT",
        12,
    ),
    "products": (
        "Flat matrix products on one CPU device",
        "engine.cpu.rewriting",
        "transformer",
        "_is_plain",
        lambda equation: False,
    ),
    "stacks": (
        "Short stacks on one CPU device",
        "engine.data.staging",
        "grain",
        "_IN_PLACE_BATCHES",
        64,
    ),
    "background": (
        "Compiling in the background; a first epoch",
        "engine.execute.program_set",
        "digits",
        "ProgramSet.begin_fit",
        lambda *arguments: None,
    ),
}


def measure(piece: str, rounds: int) -> dict[str, list[float]]:
    from benchmarks import loops
    from benchmarks.workloads import WORKLOADS
    from nbtrain.engine.execute import cache

    _, module, workload, name, value = PIECES[piece]
    work, first_epoch = WORKLOADS[workload], piece == "background"
    make = functools.partial(loops.with_nbtrain, work, *work.data(), "widget")
    fits = {"with": make(), "without": make()}
    programs: dict[str, Any] = {which: {} for which in fits}

    def timed(which: str) -> float:
        off = mock.patch(f"nbtrain.{module}.{name}", value)
        own = mock.patch.object(cache, "_alive", {} if first_epoch else programs[which])
        with own, off if which == "without" else contextlib.nullcontext():
            return seconds(make(), 1) if first_epoch else seconds(fits[which], work.epochs * 2 // 3)

    contenders = {which: functools.partial(timed, which) for which in fits}
    interleave(contenders, 1)  # compiles
    return interleave(contenders, rounds)


def run(rounds: int) -> str:
    rows = []
    for piece, (title, module, workload, *_) in PIECES.items():
        found = in_kernel(
            "tuning",
            "measure",
            piece,
            rounds * (5 if workload == "digits" and piece != "background" else 2),
        )
        file = f"`{module.replace('.', '/')}.py`"
        rows.append([title, file, workload, figure(ratios(found["without"], found["with"]))])
    return table(["Tuning", "Lives in", "Workload", "Time without it, × that with it"], rows)
