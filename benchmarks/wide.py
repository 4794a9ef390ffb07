"""A long run of many keys that is written step by step, and then killed."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import psutil

import nbtrain
from benchmarks.timing import (
    fewer,
    figure,
    in_process,
    interleave,
    ratios,
    seconds,
    side_by_side,
    table,
)

KEYS = ["loss", *(f"layer{i // 3}/{('grad', 'update', 'weight')[i % 3]}" for i in range(299))]
STEPS = 100_000
SINGLE_WRITES = 200  # the last steps; earlier ones are written a hundred at a time


def write(folder: str, steps: int) -> None:
    """Random float64 values, which compress least. The copy is the run as a kill leaves it."""
    import numpy as np

    rng = np.random.default_rng(0)
    with nbtrain.track("wide", display="none") as run:
        writer = run._source.writer
        assert writer is not None
        for step in range(1, steps + 1):
            run.log(dict(zip(KEYS, rng.random(len(KEYS)).tolist(), strict=True)), step=step)
            if step > steps - SINGLE_WRITES or step % 100 == 0:
                writer.flush()
                writer._files.compactor.wait()  # as it keeps up with a run of any real speed
        with writer._files.lock:
            shutil.copytree(run.path, f"{folder}/wide")


def measure(what: str, folder: str) -> list[float]:
    """Seconds, and the rise of the peak memory in MB, in a process that has done its imports."""
    import resource

    from nbtrain.api import track  # noqa: F401
    from nbtrain.tracking.read import queries  # noqa: F401
    from nbtrain.views.model import wire
    from nbtrain.views.model.view_model import ViewModel

    def first_frame() -> None:
        view_model = ViewModel([nbtrain.Run(f"{folder}/wide")._source], compare=False)
        view_model.update()
        wire.encode(view_model.snapshot())

    if what == "resume":  # which changes the run
        shutil.copytree(folder, "copy", copy_function=os.link)
    work = {
        "history": lambda: nbtrain.Run(f"{folder}/wide").history("loss"),
        "resume": lambda: nbtrain.track("wide", dir="copy", resume=True, display="none"),
        "status": lambda: nbtrain.Run(f"{folder}/wide").status,
        "frame": first_frame,
    }[what]
    before = psutil.Process().memory_info().rss
    spent = seconds(work)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return [spent, (peak - before) / 1e6, peak / 1e6]


def run(rounds: int) -> str:
    with contextlib.ExitStack() as stack:
        sizes = STEPS // 10, STEPS
        folders = {steps: stack.enter_context(tempfile.TemporaryDirectory()) for steps in sizes}
        side_by_side(lambda steps: in_process("wide", "write", folders[steps], steps), sizes)
        rows = []
        for what, title, limit in (
            ("history", '`history("loss")`, s', 0.5),
            ("resume", "Resume, s", 1),
            ("status", "`status` after a crash, s", 0.1),
            ("frame", "The dashboard's first frame, s", 2),
        ):
            once = functools.partial(functools.partial, in_process, "wide", "measure", what)
            both = {str(steps): once(folder) for steps, folder in folders.items()}
            found = interleave(both, fewer(rounds))
            small, large = ([*zip(*one, strict=True)] for one in found.values())  # type: ignore[call-overload]
            growth = figure(ratios(large[0], small[0]))
            rows.append([title, figure(small[0]), figure(large[0], ceiling=limit), growth])
            if what in ("history", "frame"):
                most = 200 if what == "history" else None
                peaks = figure(small[2]), figure(large[2], ceiling=most)
                rise = statistics.median(large[1]) / statistics.median(small[1])
                rows.append(["… the process's peak, MB", *peaks, f"of its rise: {rise:.1f}"])
        files = [[x for x in Path(one).rglob("*") if x.is_file()] for one in folders.values()]
        disk = [
            sum(file.stat().st_size for file in own) / (8 * len(KEYS) * steps)
            for own, steps in zip(files, sizes, strict=True)
        ]
    rows.append(["Disk, × the values", f"{disk[0]:.2f}", f"{disk[1]:.2f}; limit 2", "–"])
    rows.append(["Files", *(str(len(own)) for own in files), "–"])
    return table(["300 keys", *(f"{steps:,} steps" for steps in sizes), "Ratio"], rows)
