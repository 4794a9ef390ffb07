"""Where a run came from. Environment variables and arguments can hold secrets, and stay out."""

import contextlib
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

_PACKAGES = ("nbtrain", "jax", "jaxlib", "flax", "optax", "orbax.checkpoint", "torch", "keras",
             "tensorflow", "numpy")  # fmt: skip
_held: list[dict[str, Any] | None] = []


def collect(devices: list[str]) -> dict[str, Any]:
    """A new run's provenance. The versions are those of the packages that are imported."""
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": {name: str(version) for name, version in versions.items() if version},
        "devices": devices or _devices_in_use(),
        "git": _held[-1] if _held else _git(),
    }


@contextlib.contextmanager
def collected_once() -> Iterator[None]:
    """Ask git once for all runs made inside: it takes longer than a small model's training."""
    _held.append(_git())
    try:
        yield
    finally:
        _held.pop()


def _devices_in_use() -> list[str]:
    """The kinds of the devices in use. Starting a backend would take the user's accelerator."""
    # Another thread may be importing either, so a module that is listed may still lack any name.
    cuda, bridge = sys.modules.get("torch.cuda"), sys.modules.get("jax._src.xla_bridge")
    if cuda and getattr(cuda, "is_initialized", bool)():
        return [cuda.get_device_name(i) for i in range(cuda.device_count())]
    if bridge and getattr(bridge, "backends_are_initialized", bool)():
        return [device.device_kind for device in bridge.devices()]
    return ["cpu"]


def _git() -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        result = subprocess.run(command, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = result.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), "")
    dirty = any(not line.startswith("#") for line in lines)
    return {"commit": commit, "dirty": dirty} if commit.isalnum() else None
