"""The compiled programs of the whole process, by what they compute. All Trainers share them."""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass
from typing import Any

import jax

from nbtrain.engine import disk_cache
from nbtrain.engine.mesh import MeshConfig, put
from nbtrain.engine.step import reuse
from nbtrain.engine.step.constants import Constants

KEPT_PROGRAMS = 64


class Executable:
    """A program that is compiled, or being compiled on another thread, or not yet."""

    def __init__(self, *, keep: bool) -> None:
        self._keeping = disk_cache.keeping if keep else contextlib.nullcontext
        self._job: Future[jax.stages.Compiled] | None = None
        self.digest = ""  # of its fingerprint, once somebody has needed that

    @property
    def has_begun(self) -> bool:
        job = self._job
        return job is not None and not job.cancelled() and not (job.done() and job.exception())

    def begin(self, lowered: jax.stages.Lowered, worker: Executor) -> None:
        self._job = worker.submit(self._compile, lowered)

    def compiled(self, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        """Wait for the program. A compilation that failed elsewhere is redone, for its error."""
        if self._job is not None:
            with contextlib.suppress(CancelledError):
                self._job.exception()
        if self._job is None or not self.has_begun:
            job: Future[jax.stages.Compiled] = Future()
            job.set_result(self._compile(lower()))
            self._job = job
        return self._job.result()

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        with self._keeping():
            return lowered.compile()


@dataclass(eq=False)
class Placed:
    """A constant on the devices. It holds its `source`, whose id it is known by."""

    source: Any
    array: jax.Array


_lock = threading.Lock()
_placed: weakref.WeakValueDictionary[Hashable, Placed] = weakref.WeakValueDictionary()
_alive: weakref.WeakValueDictionary[Hashable, Executable] = weakref.WeakValueDictionary()
_recent: OrderedDict[Executable, None] = OrderedDict()


def find(key: Hashable, *, keep: bool) -> Executable:
    """The key's program. Without `keep`, as for one with user data, it lasts only while held."""
    with _lock:
        executable = _alive.setdefault(key, Executable(keep=keep))
        if keep:
            _recent[executable] = None
            _recent.move_to_end(executable)
        while len(_recent) > KEPT_PROGRAMS:
            _recent.popitem(last=False)
    return executable


def place(constants: Constants, mesh: MeshConfig) -> list[Placed]:
    """One copy on the devices for all programs that close over an array, while any does."""
    found = []
    for constant, struct in zip(constants.values, constants.structs(mesh), strict=True):
        if (placed := _placed.get(key := (id(constant), struct.sharding))) is None:
            _placed[key] = placed = Placed(constant, put(constant, struct.sharding))
        found.append(placed)
    return found


def clear() -> None:
    with _lock:
        _alive.clear()
        _recent.clear()
    reuse.clear()
