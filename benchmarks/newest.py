"""The three CNNs under the newest JAX, whose environment has no peer but the bare loop."""

import importlib.metadata

from benchmarks import convolutions
from benchmarks.racing import race
from benchmarks.timing import ROOT, in_process


def measure(rounds: int) -> str:
    text = race(convolutions.ROWS, rounds, ["bare"])[0]
    return f"Under jax {importlib.metadata.version('jax')}:\n\n{text}"


def run(rounds: int) -> str:
    return str(in_process("newest", "measure", rounds, python=ROOT / ".venv-newest/bin/python"))
