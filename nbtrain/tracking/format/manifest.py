"""run.json: what a run is, where it stands, and who writes it."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import socket
import time
from dataclasses import dataclass, field
from typing import Any

from nbtrain._metric_names import is_loss

FILE = "run.json"
SWEEP_FILE = "sweep.json"  # in the folder that holds a sweep's runs
STOP_FILE = "stop"  # beside either, asks the writer to end its fit
TAGS_FILE = "nbtrain-tags.json"  # it may lie in another tool's folder too
EXAMPLES_FILE = "nbtrain-examples.npz"
PROFILES = "plugins/profile"  # where JAX's profiler writes, and XProf looks
PARTS = "parts"  # of a save by several hosts to a store, while it is under way
FORMAT = 2
STATUSES = ("created", "running", "finished", "stopped", "diverged", "failed", "crashed")
# Longer than a few missed uploads to a remote folder, with room for clocks that disagree.
_HEARTBEAT_LIMIT = 120.0
_WITH_FLOATS = ("config", "first_config", "summary", "recipe")


class NewerFormatError(ValueError):
    def __init__(self, what: str, found: object, known: int) -> None:
        super().__init__(
            f"{what} has format version {found}, from a newer release of nbtrain; this one reads "
            f"up to version {known}. Upgrade nbtrain to open it."
        )


@dataclass
class Progress:
    """The figures of the dashboard's header. Times add up over the run's fits."""

    phase: str = ""
    epoch: int = 0
    total_steps: int | None = None
    total_epochs: int | None = None
    examples: int = 0
    steps_per_second: float | None = None
    examples_per_second: float | None = None
    flops_per_second: float | None = None
    peak_flops: float | None = None  # of all devices, where it is published
    seconds_left: float | None = None  # for training, under `max_time`
    seconds: float = 0.0
    device_seconds: float = 0.0
    data_seconds: float = 0.0
    other_seconds: dict[str, float] = field(default_factory=dict)  # such as "compiling"
    checkpoint: int | None = None
    devices: list[str] = field(default_factory=list)
    memory: list[list[int]] = field(default_factory=list)  # per replica: peak and limit, in bytes
    lr_scale: float = 1.0
    error: str = ""  # that has ended the last fit
    divergence: str = ""  # by what the last fit is known to have diverged, such as "loss is nan"
    has_data: bool = True
    in_background: bool = False
    variable: str = ""  # that holds the Trainer, in the writer's notebook
    calls: list[str] = field(default_factory=lambda: ["fit()"])  # of that Trainer, to go on
    fit: str = ""  # a random id of the running fit
    controls: list[str] = field(default_factory=list)  # the orders that it takes
    receipts: list[dict[str, Any]] = field(default_factory=list)  # for its latest orders


@dataclass
class Manifest:
    name: str
    base_name: str = ""
    format: int = FORMAT
    id: str = ""
    source: str = "trainer"
    created: float = 0.0
    status: str = "created"
    heartbeat: float = 0.0
    step: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    writer: dict[str, Any] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    sizes: dict[str, int] = field(default_factory=dict)  # of the newest files in data/, as written
    first_config: dict[str, Any] | None = None  # if `Trainer.update` has merged into `config`
    latest_changes: dict[str, Any] | None = None  # None if the run has never had one
    parent: dict[str, Any] | None = None  # of a fork: that run's `name` and `id`, and the `step`
    revision: str = ""  # random, and new whenever a Trainer changes the run
    keep: int | None = None  # how many checkpoints stay, or 0 for all. None until a fit has said
    columns: dict[str, list[str]] | None = None  # the training DataFrames' order. None is sorted
    attempt: dict[str, Any] | None = None  # some fields as they were, until training goes on
    needs_recount: bool = False  # the records are changing, and `summary` may lag behind them
    recipe: dict[str, Any] = field(default_factory=dict)  # the newest one's values
    last_fit: dict[str, Any] | None = None  # its plain arguments

    def own_summary(self, last_steps: dict[str, int]) -> dict[str, Any]:
        """The summary without what a fork has copied from its parent, once it has moved on."""
        if self.parent is None:
            return self.summary
        start, own = self.parent["step"], self.parent.get("own", ())
        first = start + (self.step > start)
        return {k: x for k, x in self.summary.items() if last_steps[k] >= first or k in own}

    def current_status(self) -> str:
        """The status, with `running` turned to `crashed` if the writer is gone. Outside a Trainer,
        a run that has ended with a loss that is not finite has `diverged`."""
        if self.source != "trainer" and self.status in ("finished", "stopped", "diverged"):
            ended = "finished" if self.status == "diverged" else self.status
            return "diverged" if self.broken_losses() else ended
        return "crashed" if self.status == "running" and not self.may_go_on() else self.status

    def broken_losses(self) -> list[str]:
        broken = (k for k, x in self.summary.items() if type(x) is float and not math.isfinite(x))
        return list(filter(is_loss, broken))

    def may_go_on(self) -> bool:
        """Whether the run has not ended, and its writer is alive."""
        if self.status not in ("created", "running"):
            return False
        if self.writer.get("machine") != _machine():
            return time.time() - (self.heartbeat or self.created) < _HEARTBEAT_LIMIT
        return is_alive(self.writer)

    def dumps(self) -> bytes:
        fields = {**vars(self), "progress": vars(self.progress)}
        fields |= {name: escape(fields[name]) for name in _WITH_FLOATS}
        return json.dumps({"format": self.format} | fields).encode()


def loads(data: bytes, where: str) -> Manifest | None:
    """The manifest in `data`, or None if it is damaged."""
    try:
        fields = json.loads(data)
        version = fields["format"]
        if version <= FORMAT:
            fields = {"first_config": None, "recipe": {}} | fields
            fields |= {name: unescape(fields[name]) for name in _WITH_FLOATS}
            return _build(Manifest, fields | {"progress": _build(Progress, fields["progress"])})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    raise NewerFormatError(f"The run's {where}", version, FORMAT)


def this_writer() -> dict[str, Any]:
    pid = os.getpid()
    token = os.urandom(8).hex()
    return {"token": token, "machine": _machine(), "pid": pid, "started": _process_start(pid)}


def is_alive(writer: dict[str, Any]) -> bool:
    """Whether a writer's process is on this machine, and has not ended."""
    started = _process_start(writer.get("pid")) if writer.get("machine") == _machine() else None
    return started is not None and abs(started - writer.get("started", 0)) < 2


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    known = {f.name: f for f in dataclasses.fields(cls) if f.name in fields}
    number = (int, float)
    types = {"str": str, "int": int, "float": number, "dict": dict, "list": list}
    for name, spec in known.items():
        expected: Any = types.get(str(spec.type).split("[")[0].split(" ")[0], object)
        if not (isinstance(fields[name], expected) or (fields[name] is spec.default is None)):
            raise TypeError(name)
    return cls(**{name: fields[name] for name in known})


@functools.cache
def _machine() -> str:
    """Names the space in which process ids mean something. Containers can share a host name."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _process_start(pid: Any) -> float | None:
    """Seconds from boot to the start of a live process, which tells a reused id apart."""
    import psutil

    try:
        process = psutil.Process(pid or -1)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return float(process.create_time() - psutil.boot_time())
    except (psutil.Error, ValueError, TypeError):
        return None


def escape(value: Any) -> Any:
    """A value for JSON, which has no NaN: that becomes {"$float": "nan"}, and a key's $ doubles."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, dict):
        return {"$" + k if k[:1] == "$" else k: escape(v) for k, v in list(value.items())}
    return [escape(item) for item in value] if isinstance(value, list) else value


def unescape(value: Any) -> Any:
    if isinstance(value, dict):
        if "$float" in value:
            return float(value["$float"])
        return {k.removeprefix("$"): unescape(v) for k, v in value.items()}
    return [unescape(item) for item in value] if isinstance(value, list) else value
