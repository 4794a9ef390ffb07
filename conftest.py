"""Shared by tests/ and by the examples in docstrings."""

import os

import pytest

# Before JAX starts. Subprocesses inherit these too.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("HF_DATASETS_OFFLINE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Most of the tests' time is XLA's, on programs that another worker or process has had already.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", os.path.join(os.path.dirname(__file__), ".jax_cache")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test has an empty working folder, and shows nothing unless it asks to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NBTRAIN_DIR", raising=False)
    monkeypatch.setenv("NBTRAIN_DISPLAY", "none")
