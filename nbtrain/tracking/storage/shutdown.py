"""Work that is due when the process ends, be it a script or a `multiprocessing.Process`."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable

exiting = threading.Event()  # once it is set, writers end their threads and start none
_due: dict[int, Callable[[], None]] = {}
_hooked: set[int] = set()  # process ids


def register(function: Callable[[], None], *, order: int) -> None:
    _due[order] = function
    if os.getpid() not in _hooked:
        _hooked.add(os.getpid())
        # In a worker the module is whole. Elsewhere it may be absent, or half imported.
        if getattr(sys.modules.get("multiprocessing"), "parent_process", bool)():
            from multiprocessing.util import Finalize

            Finalize(None, _run, exitpriority=0)  # a forked worker skips `atexit`


@functools.cache
def register_early(function: Callable[[], None]) -> None:
    """Have `function` run before Python ends its thread pools, and so before all the rest."""
    with contextlib.suppress(RuntimeError):  # they have ended already
        import concurrent.futures.thread  # noqa: F401 (its hook must come before ours)

        threading._register_atexit(function)  # type: ignore[attr-defined]


# gcsfs closes its session in a finalizer. All of those run from one hook, which the first of them
# registers. Hooks run last to first, so with this one they run after ours.
weakref.finalize(exiting, lambda: None)


@atexit.register
def _run() -> None:
    for order in sorted(_due):
        _due[order]()
