"""Ends and saves the fits that are still under way when the process ends."""

import os
import weakref

from nbtrain.session.runners.runner import Runner
from nbtrain.tracking.storage import shutdown

_pids: weakref.WeakKeyDictionary[Runner, int] = weakref.WeakKeyDictionary()


def register(runner: Runner) -> None:
    _pids[runner] = os.getpid()
    shutdown.register_early(_end_all)  # at `atexit`, Python starts no more threads for a save


def under_way() -> list[Runner]:
    """The registered fits of this process. A forked child has none of its parent's."""
    return [one for one, pid in list(_pids.items()) if pid == os.getpid() and not one.is_over()]


def _end_all() -> None:
    for runner in (runners := under_way()):
        runner.stop()
    for runner in runners:
        runner.give_way("exit")
