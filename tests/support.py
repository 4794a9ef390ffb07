"""What tests of all parts share. It imports no JAX."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def need(present, what):
    """Skip without `what`; in CI, where everything is installed, fail."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def slow(*cases):
    """Cases of a parametrized test that only `make test-all` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def need_module(name):
    need(importlib.util.find_spec(name.partition(".")[0]), f"the package {name}")
    return importlib.import_module(name)


def need_python(environment):
    """The interpreter of one of the Makefile's further environments."""
    need((ROOT / environment / ".ready").exists(), f"make {environment}/.ready")
    return ROOT / environment / "bin/python"


def eventually(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_a_bit(path, where=0.5, bit=6):
    data = bytearray(path.read_bytes())
    data[min(int(where * len(data)), len(data) - 1)] ^= 1 << bit
    path.write_bytes(data)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def process(command, env=None, **options):
    """A subprocess that does not outlive the test."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), env=environment, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def script(code, *arguments, **options):
    return process([sys.executable, "-c", textwrap.dedent(code), *arguments], **options)


def output_of(started, code=0, timeout=300):
    with started as child:
        output = child.communicate(timeout=timeout)[0]
        assert child.returncode == code, output
        return output


def read_until(child, text):
    seen = []
    for line in child.stdout:
        seen.append(line)
        if text in line:
            return line
    pytest.fail(f"the process ended without printing {text!r}:\n{''.join(seen)}")


def tensorboard_reader(path):
    """TensorBoard's own reader, with nothing sampled away."""
    need_module("tensorboard")
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    reader = EventAccumulator(str(path), size_guidance={"tensors": 0})
    reader.Reload()
    return reader


def tensorboard_values(path, tag):
    """Steps and values in the order in which TensorBoard holds them."""
    events = tensorboard_reader(path).Tensors(tag)
    from tensorboard.util.tensor_util import make_ndarray

    return [event.step for event in events], [make_ndarray(event.tensor_proto) for event in events]
