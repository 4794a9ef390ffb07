"""Ends and saves the fits that are still under way when the process ends."""

import concurrent.futures.thread  # noqa: F401 (its hook for the exit must come before ours)
import functools
import os
import threading
import weakref

from nbtrain.session.runners.runner import Runner

_pids: weakref.WeakKeyDictionary[Runner, int] = weakref.WeakKeyDictionary()


def register(runner: Runner) -> None:
    _pids[runner] = os.getpid()
    _hook(os.getpid())


def under_way() -> list[Runner]:
    """The registered fits of this process. A forked child has none of its parent's."""
    return [one for one, pid in list(_pids.items()) if pid == os.getpid() and not one.is_over()]


@functools.cache
def _hook(pid: int) -> None:
    # At `atexit` it would be too late to save: Python then starts no more threads.
    threading._register_atexit(_end_all)  # type: ignore[attr-defined]


def _end_all() -> None:
    for runner in (runners := under_way()):
        runner.stop()
    for runner in runners:
        runner.give_way("exit")
