"""Tracking for a loop of the user's own."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from nbtrain._checks import one_of, step_number
from nbtrain.api.run import Run
from nbtrain.tracking.format import records
from nbtrain.tracking.format.config import plain_config
from nbtrain.tracking.manage.amending import Amendment
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog
from nbtrain.tracking.read.record_reader import warn_of_lost_records
from nbtrain.tracking.storage import locations, shutdown
from nbtrain.tracking.write import folder_writer, ownership
from nbtrain.tracking.write.folder_writer import FolderWriter
from nbtrain.tracking.write.writer import status_after
from nbtrain.views.hosts import display as displays
from nbtrain.views.hosts import environment

_TICK = 0.05
_CELL_END = "post_run_cell"
_unfinished: set[_Tracker] = set()


def track(
    name: str | None = None,
    *,
    config: Any = None,
    dir: str | os.PathLike[str] | None = None,
    resume: bool | str = False,
    display: str = "auto",
) -> Run:
    """Start a run for your own loop, in any framework. End it with `finish()`, or use `with`.

    `name`, `config` and `dir` are as for `Trainer`, and `display` is as for its `fit`.
    With `resume=True` it goes on with the newest run of this name, and drops nothing. A loop that
    goes back to its checkpoint calls `run.rewind(step)`.

    >>> with track("sketch", config={"lr": 0.1}, display="none") as run:
    ...     for loss in (0.9, 0.5):
    ...         run.log({"loss": loss})
    >>> run.history()["loss"].to_dict()
    {1: 0.9, 2: 0.5}
    """
    name, settings, root = catalog.check_name(name), plain_config(config), locations.root(dir)
    one_of("resume", resume, (False, True, "force"))
    mode = environment.display_mode(display)
    root.check_reachable()
    folder = catalog.newest(root, name, "track") if resume else None
    if folder is None:
        environment.notice_if_ephemeral(root)
        writer = FolderWriter(*ownership.new_run(root, name, settings, "track", []))
    else:
        own = [one for one in _unfinished if one.writer.folder.location == folder.location]
        if resume is True and config is not None:
            ownership.check_config(catalog.read(folder), settings)
        for tracker in own:  # the cell was run again
            tracker.finish("stopped" if tracker.held else tracker.writer.status)
        writer = folder_writer.resume(folder, "track")
        warn_of_lost_records(folder, manifest := writer.manifest())
        if config is not None and not ownership.is_known(manifest, settings):
            writer.set_fields(config=settings, first_config=None)
    source = RunSource(writer.folder, writer.manifest(), writer)
    return Run._of(source, _Tracker(source, writer, mode, resumed=folder is not None))


class _Tracker:
    def __init__(self, source: RunSource, writer: FolderWriter, mode: str, resumed: bool) -> None:
        self.writer = writer
        self._pid = os.getpid()
        self._step = writer.last_step() + 1
        self._keys_at_step: set[str] = set()
        self._is_blank = not resumed  # so its first step may be 0
        self._next_tick = 0.0
        self._rate_from: tuple[float, int] | None = None
        self._source, self._mode = source, mode
        self._display = displays.Display()
        self.held = self._went_on = self.used_in_cell = False
        self._hold()
        _unfinished.add(self)
        shutdown.register(_finish_all, order=1)
        if (shell := environment.shell()) and _after_cell not in shell.events.callbacks[_CELL_END]:
            shell.events.register(_CELL_END, _after_cell)

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        if not (self.held and self._went_on) and not self._take_up():
            return Amendment(self._source).log(values, step)
        self.used_in_cell = True
        if step is None:
            step = self._step if self._keys_at_step.isdisjoint(values) else self._step + 1
        else:
            step = step_number(step)
        if step == self._step:
            self._keys_at_step.update(values)
        elif step > self._step or (self._is_blank and not self._keys_at_step):
            self._step, self._keys_at_step = step, set(values)
        self.writer.log(values, step)
        if (now := time.monotonic()) > self._next_tick:
            self._next_tick = now + _TICK
            self._note_time(now)
            self._display.tick()

    def rewind(self, step: int) -> None:
        if not self._take_up():
            return Amendment(self._source).rewind(step)
        self.writer.flush()
        if step < self.writer.last_step():
            self.writer.rewind(step)
            self.writer.go_on()
        self._step, self._keys_at_step, self._is_blank = step + 1, set(), False
        self._rate_from, self.used_in_cell = None, True

    def merge_config(self, config: dict[str, Any]) -> None:
        (self.writer if self.held else Amendment(self._source)).merge_config(config)

    def set_config(self, config: dict[str, Any]) -> None:
        (self.writer if self.held else Amendment(self._source)).set_config(config)

    def rest(self, status: str) -> None:
        if self.held:
            self.release(status)

    def finish(self, status: str) -> None:
        if self in _unfinished and self._pid == os.getpid():
            _unfinished.discard(self)
            self.release(status)
        else:
            Amendment(self._source).finish(status)

    def release(self, status: str) -> None:
        """Let go of the run. Unless it is finished, a further `log` takes it up again."""
        held, self.held = self.held, False
        if held and self._keys_at_step:
            self._note_time(time.monotonic())
        self.writer.release(status)
        if held:
            self._display.close()

    def _hold(self) -> None:
        self._began = time.monotonic() - self.writer.progress().seconds
        self._rate_from = None
        self._went_on, self.used_in_cell = False, True
        self.writer.hold()
        self.held = True
        self._display = displays.open_display(self._mode, self._source)

    def _take_up(self) -> bool:
        """Hold the run for new values. False if it was finished."""
        if not self.held:
            if self not in _unfinished:
                return False
            self._hold()
        self._went_on = True
        self.writer.go_on()
        return True

    def _note_time(self, now: float) -> None:
        self.writer.report(seconds=now - self._began)
        self.writer.add(records.NOTE, records.CLOCK, self._step, now - self._began)
        since, step = self._rate_from = self._rate_from or (now, self._step)
        if now - since > 1:
            self.writer.report(steps_per_second=max(0, self._step - step) / (now - since))
            self._rate_from = now, self._step


def _status(error: BaseException | None) -> str:
    return status_after(None if error is None else type(error))


def _after_cell(result: Any) -> None:
    """Release the runs of a cell that has raised. Without `with`, nothing else tells them."""
    error = getattr(result, "error_in_exec", None)
    for tracker in list(_unfinished):
        if error is not None and tracker.used_in_cell and tracker.held:
            tracker.release(_status(error))
        tracker.used_in_cell = False


def _finish_all() -> None:
    # A script's last exception is kept in `sys`, and a worker process is still handling its own.
    error = None if environment.shell() else sys.exception() or getattr(sys, "last_value", None)
    status = _status(error)
    if isinstance(error, SystemExit):
        status = "failed" if error.code else "finished"
    for tracker in list(_unfinished):
        if tracker.held:
            tracker.finish(status)
