"""Runs the benchmarks, and writes their tables into the manual."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import os
import platform
import re
import time
from pathlib import Path

from benchmarks.timing import ROOT

SECTIONS = (
    "training",
    "other_jobs",
    "convolutions",
    "newest",
    "feeding",
    "rerun",
    "recipe",
    "sweep",
    "replay",
    "afterwards",
    "calls",
    "memory",
    "steering",
    "waiting",
    "tracking",
    "wide",
    "dashboard",
)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    packages = ("jax", "flax", "keras", "torch", "tensorboardX", "tensorboard", "trackio")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    processor = named[1] if named else platform.machine()
    cores = f"{os.cpu_count()} cores ({processor})"
    return f"{cores}, Python {platform.python_version()}, {versions}."


def write(section: str, text: str) -> None:
    """The verdicts on our own targets are printed, and stay out of the manual."""
    print(text, end="\n\n", flush=True)
    text = re.sub(r"; (floor|limit) [\d.]+(: (met|undecided|\*\*missed\*\*))?", "", text)
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    page = ROOT / "docs" / ("contributing.md" if section == "tuning" else "performance.md")
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=f"tuning, or {SECTIONS}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["NBTRAIN_CACHE"] = "0"  # no figure depends on an earlier run, unless it says so
    write("machine", machine())
    began = time.monotonic()
    for name in arguments.sections:
        write(name, importlib.import_module(f"benchmarks.{name}").run(arguments.rounds))
        print(f"{name} is done, after {time.monotonic() - began:.0f} s in all.\n", flush=True)
