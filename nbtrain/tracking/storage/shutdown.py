"""Work that is due when the process ends, be it a script or a `multiprocessing.Process`."""

import atexit
import os
import sys
import threading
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


@atexit.register
def _run() -> None:
    for order in sorted(_due):
        _due[order]()
