"""`fit(profile=(first, last))`: a trace of those steps by JAX's profiler, in the run's folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from nbtrain._checks import check_int, notice, warn
from nbtrain.engine import hosts
from nbtrain.engine.execute.clock import PROFILING
from nbtrain.engine.execute.executor import Executor
from nbtrain.tracking.format.manifest import PROFILES
from nbtrain.tracking.storage.folder import Folder

_MAX_STEPS = 1000


def profiled_steps(given: Any, done: int, last_step: int | None) -> range:
    """The steps that `profile=` names, and that are still to come."""
    if given is None:
        return range(0)
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(
            f"profile takes the first and the last step, such as (10, 20), not {given!r:.60}."
        )
    first, last = (check_int("A step in profile", step) for step in given)
    if not 0 <= last - first < _MAX_STEPS:
        raise ValueError(
            f"profile=({first}, {last}) must span 1 to {_MAX_STEPS:,} steps, from the first to "
            f"the last. Try ({first}, {first + 10})."
        )
    if last_step is not None and first > max(last_step, done):
        raise ValueError(
            f"profile begins at step {first:,}, and this fit ends at step {last_step:,}. Name "
            "earlier steps, or train for longer."
        )
    if last <= done:  # no error, since a cell that resumes is run as it is
        notice(f"the run is at step {done:,}, so steps {first:,} to {last:,} are not profiled.")
    return range(max(first, done + 1), last + 1)


class Profiler:
    """The schedule ends a chunk before the first of the steps, and at the last."""

    def __init__(self, steps: range, executor: Executor, run: Folder) -> None:
        self._steps, self._executor, self._run = steps, executor, run
        self._has_begun, self._draft, self._cleanup = False, "", contextlib.ExitStack()

    def before_chunk(self) -> None:
        if not self._has_begun and self._executor.live.value.counts.step + 1 in self._steps[:1]:
            self._start()

    def after_dispatch(self) -> None:
        if self._has_begun and self._executor.live.value.counts.step >= self._steps[-1]:
            self._stop()

    def close(self, status: str) -> None:
        self._stop()
        if self._steps and not self._has_begun and status == "finished":
            warn(f"The fit ended before step {self._steps[0]:,}, so nothing was profiled.")

    def _start(self) -> None:
        self._has_begun, options = True, jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing every call would make the host look slow
        with self._at_rest("started"), contextlib.ExitStack() as stack:
            self._draft = stack.enter_context(tempfile.TemporaryDirectory(prefix="nbtrain-"))
            jax.profiler.start_trace(self._draft, profiler_options=options)
            self._executor.marks_steps, self._cleanup = True, stack.pop_all()

    def _stop(self) -> None:
        if not self._executor.marks_steps:
            return
        self._executor.marks_steps = False
        first, last = self._steps[0], min(self._steps[-1], self._executor.live.value.counts.step)
        folder = f"{PROFILES}/steps-{first}-{last}"  # JAX's name is the second, which two may share
        with self._at_rest("saved"), self._cleanup:
            jax.profiler.stop_trace()
            for path in Path(self._draft).glob(f"{PROFILES}/*/*"):
                self._run.publish(f"{folder}/{path.name}", path)
            if hosts.is_first():
                notice(
                    f"steps {first:,} to {last:,} are profiled in {self._run.path(folder)}. "
                    "XProf opens the run's folder, and Perfetto the .trace.json.gz."
                )

    @contextlib.contextmanager
    def _at_rest(self, done: str) -> Iterator[None]:
        """The host waits for the device here. Training goes on without its profile."""
        with contextlib.suppress(RuntimeError):  # the loop tells of a device's error
            jax.block_until_ready(self._executor.live.value.leaves)
        try:
            with self._executor.clock.spending(PROFILING):
                yield
        except Exception as error:  # such as another trace under way, or a store's own
            warn(f"The profile could not be {done}: {error}")
