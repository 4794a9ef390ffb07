"""Train JAX models in compiled chunks, and watch every step of every replica.

The public names are those in `__all__`, and those of `nbtrain.events` and `nbtrain.datasets`.
They load on first use, so that reading a run never imports jax.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from nbtrain import datasets, events
    from nbtrain.api.callbacks import EarlyStopping, Every, HostCall
    from nbtrain.api.diff import Diff, diff
    from nbtrain.api.load import load
    from nbtrain.api.run import Run
    from nbtrain.api.runs import Runs, runs
    from nbtrain.api.sweep import sweep
    from nbtrain.api.track import track
    from nbtrain.api.trainer import Trainer
    from nbtrain.engine.data.arrays import Arrays
    from nbtrain.engine.execute.inspection import DryRun
    from nbtrain.engine.step.metrics import Tensor, Weighted
    from nbtrain.explain.explanation import Explanation
    from nbtrain.tracking.format.images import Image

__version__ = "0.1.0"

__all__ = [
    "Arrays",
    "Diff",
    "DryRun",
    "EarlyStopping",
    "Every",
    "Explanation",
    "HostCall",
    "Image",
    "Run",
    "Runs",
    "Tensor",
    "Trainer",
    "Weighted",
    "datasets",
    "diff",
    "events",
    "load",
    "runs",
    "sweep",
    "track",
]

_HOMES = {
    "api.callbacks": ("EarlyStopping", "Every", "HostCall"),
    "api.diff": ("Diff", "diff"),
    "api.load": ("load",),
    "api.run": ("Run",),
    "api.runs": ("Runs", "runs"),
    "api.sweep": ("sweep",),
    "api.track": ("track",),
    "api.trainer": ("Trainer",),
    "engine.data.arrays": ("Arrays",),
    "engine.execute.inspection": ("DryRun",),
    "engine.step.metrics": ("Tensor", "Weighted"),
    "explain.explanation": ("Explanation",),
    "tracking.format.images": ("Image",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_import_module(f"nbtrain.{home}"), name))
    if name in __all__:
        return _import_module(f"nbtrain.{name}")
    raise AttributeError(f"module 'nbtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "nbtrain.server.jupyter"}]


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "server/labextension", "dest": "nbtrain"}]
