"""What a thread prints goes to the cell that started it, whichever cell is running.

Recent kernels see to that themselves, in a copy of the cell's context. Colab's is older.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbtrain.views.hosts import environment

_cells: dict[int, dict[str, Any]] = {}  # the request of each such thread's cell


class _Stream:
    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name

    def write(self, text: str) -> Any:
        if (request := _cells.get(threading.get_ident())) is None:
            return self._stream.write(text)
        kernel, content = environment.kernel().kernel, {"name": self._name, "text": text}
        kernel.session.send(kernel.iopub_socket, "stream", content, parent=request)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def of_this_cell() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context in which another thread's output goes to the cell that is running now."""
    request = environment.request()
    for name in ("stdout", "stderr") if request else ():
        stream = getattr(sys, name)
        if hasattr(stream, "pub_thread") and not hasattr(stream, "_parent_header"):
            setattr(sys, name, stream if isinstance(stream, _Stream) else _Stream(stream, name))

    def readdress(message: dict[str, Any]) -> dict[str, Any]:
        return message | {"parent_header": request["header"]}

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        if request:
            _cells[threading.get_ident()] = request
            # Such hooks belong to a thread. This one is for `display`, and so for figures.
            getattr(environment.kernel().display_pub, "register_hook", id)(readdress)
        try:
            yield
        finally:
            _cells.pop(threading.get_ident(), None)

    return context
