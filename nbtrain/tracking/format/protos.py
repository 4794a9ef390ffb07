"""tensorboardX's protocol buffers, without the rest of tensorboardX.

`import tensorboardX` also imports PyTorch and the cloud storage clients wherever they are
installed, which takes seconds, and it sets an environment variable. So the generated modules are
run on their own. They register in protobuf's default pool, and so define the very same messages.
"""

import builtins
import functools
import importlib.machinery
import importlib.util
import os
from types import SimpleNamespace
from typing import Any


def _import(name: str, scope: Any, local: Any, names: tuple[str, ...], level: int) -> Any:
    if name == "tensorboardX.proto":
        return SimpleNamespace(**{module: _load(module) for module in names})
    return builtins.__import__(name, scope, local, names, level)


@functools.cache
def _load(name: str) -> Any:
    package = importlib.util.find_spec("tensorboardX")
    if package is None or package.origin is None:
        raise ImportError("nbtrain needs tensorboardX. Install it with: pip install tensorboardX")
    folder = os.path.join(os.path.dirname(package.origin), "proto")
    spec = importlib.machinery.PathFinder.find_spec(f"tensorboardX.proto.{name}", [folder])
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
    spec.loader.exec_module(module)
    return module


Event = _load("event_pb2").Event
SessionLog = _load("event_pb2").SessionLog
Summary = _load("summary_pb2").Summary
HParamsPluginData = _load("plugin_hparams_pb2").HParamsPluginData
