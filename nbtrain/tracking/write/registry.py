"""The writers that are alive in this process. It imports no numpy, so listing runs stays quick."""

import os
import weakref
from typing import Protocol

from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.storage import shutdown
from nbtrain.tracking.storage.folder import Folder


class LiveWriter(Protocol):
    folder: Folder
    pid: int  # a forked child inherits the writers, but not their threads

    def send(self, order: Order) -> bool: ...
    def flush(self) -> None: ...
    def settle(self) -> None: ...
    def catch_up(self) -> None: ...
    def shut_down(self) -> None: ...


_writers: weakref.WeakSet[LiveWriter] = weakref.WeakSet()


def add(writer: LiveWriter) -> None:
    _writers.add(writer)
    shutdown.register(_shut_down_all, order=2)
    if not writer.folder.is_shared:
        shutdown.register_early(_upload_all)


def writers_of(folder: Folder) -> list[LiveWriter]:
    """This process's writers of a run, so that a reader here sees values at once."""
    return [writer for writer in _own() if writer.folder.location == folder.location]


def _own() -> list[LiveWriter]:
    return [writer for writer in list(_writers) if writer.pid == os.getpid()]


def _upload_all() -> None:
    """Upload while a client can still connect: aiohttp looks up a host in a thread pool. The run's
    end follows over the same connection."""
    for writer in _own():
        if not writer.folder.is_shared:
            writer.catch_up()


def _shut_down_all() -> None:
    shutdown.exiting.set()
    for writer in _own():
        writer.shut_down()
