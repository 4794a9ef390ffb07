"""Interleaved rounds, and medians with their spread."""

from __future__ import annotations

import gc
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def seconds(function: Callable[..., object], *arguments: Any) -> float:
    gc.collect(1)  # a full one takes a quarter of a second
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def interleave(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round takes one figure from each contender, in the reverse order of the round before."""
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            found[name].append(contenders[name]())
    return found


def fewer(rounds: int) -> int:
    """The rounds for a measurement that takes long."""
    return max(2, rounds // 2)


def side_by_side(work: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    """For processes that are not timed."""
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(work, arguments))


def ratios(top: Sequence[float], bottom: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(top, bottom, strict=True)]


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The median, between the ends of its 95% confidence interval, for any distribution."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, i) / 2**count for i in range(count))
    cut = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return ordered[cut], statistics.median(values), ordered[-1 - cut]


def quartiles(values: Sequence[float]) -> Sequence[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


def figure(
    values: Sequence[float],
    floor: float | None = None,
    ceiling: float | None = None,
    spread: Callable[[Sequence[float]], Sequence[float]] = quartiles,
) -> str:
    """The median and its spread. A target that lies within the spread is undecided."""
    low, middle, high = spread(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    text = f"{middle:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"
    if floor is not None:
        target, met, missed = f"floor {floor:g}", low >= floor, high < floor
    elif ceiling is not None:
        target, met, missed = f"limit {ceiling:g}", high <= ceiling, low > ceiling
    else:
        return text
    return f"{text}; {target}: {'met' if met else '**missed**' if missed else 'undecided'}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _call(module: str, function: str, arguments: Sequence[Any]) -> str:
    return (
        f"import json, pathlib, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        f"from benchmarks.{module} import {function} as measure\n"
        f"pathlib.Path('result.json').write_text(json.dumps(measure(*{list(arguments)!r})))"
    )


def in_process(module: str, function: str, *arguments: Any, python: Any = sys.executable) -> Any:
    """A function's result, from a new process in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-c", _call(module, function, arguments)], cwd=folder, check=True)
        return json.loads(Path(folder, "result.json").read_text())


def in_kernel(module: str, function: str, *arguments: Any, devices: int = 1) -> Any:
    """The same from a Jupyter kernel, so that a widget really sends its frames."""
    from jupyter_client.manager import start_new_kernel

    with tempfile.TemporaryDirectory() as folder:
        manager, client = start_new_kernel(cwd=folder, stderr=subprocess.DEVNULL)
        try:
            setup = f"import os; os.environ['JAX_NUM_CPU_DEVICES'] = '{devices}'\n"
            code = setup + _call(module, function, arguments)
            reply = client.execute_interactive(code, output_hook=lambda message: None)["content"]
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        if reply["status"] != "ok":
            raise RuntimeError("\n".join(reply["traceback"]))
        return json.loads(Path(folder, "result.json").read_text())
