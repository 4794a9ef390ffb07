"""One save, from the copy to the host until its commit, in one process or in several."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from nbtrain.checkpoints import array_store, orbax_internals
from nbtrain.checkpoints.parts import FAILED, WRITTEN, parts_of
from nbtrain.engine import hosts
from nbtrain.tracking.storage.folder import Folder

_THREAD = "nbtrain-save"
_PATIENCE = 1200.0  # for the other processes to write their parts


class PendingSave:
    """Writes arrays into draft folders on a thread. It returns once they are copied to the host.

    Every process writes its part, and then leaves a mark. The first process waits for all
    marks, and calls `commit`. Only the caller's thread may talk to the others.
    """

    def __init__(
        self, run: Folder, drafts: dict[Path, dict[str, Any]], commit: Callable[[], None]
    ) -> None:
        self.failure: Exception | None = None
        self._commit = commit
        self._copied, self._written = threading.Event(), threading.Event()
        self._all_written: bool | None = None
        trees = {
            folder: {name: array_store.storable(x) for name, x in arrays.items()}
            for folder, arrays in drafts.items()
        }
        self._parts = parts_of(run, list(drafts))
        self._thread = threading.Thread(target=self._work, args=(trees,), name=_THREAD)
        self._thread.start()
        self._copied.wait()

    def wait(self, *, together: bool = True) -> Exception | None:
        """The error, if it has failed anywhere. Without `together`, the others may be gone."""
        self._written.wait()
        try:
            self._all_written = not hosts.several() or (together and not self._failed_anywhere())
        finally:
            self._all_written = bool(self._all_written)
            self._thread.join()
        if together:
            self._failed_anywhere()
        return self.failure

    def _failed_anywhere(self) -> bool:
        failed = hosts.exchange([self.failure is not None])[:, 0]
        if failed.any():
            self.failure = self.failure or OSError(f"process {failed.argmax()} could not write")
        return bool(failed.any())

    def _work(self, trees: dict[Path, dict[str, Any]]) -> None:
        try:
            with orbax_internals.quietly():
                self._write(trees)
            if hosts.is_first():
                self._wait_for_the_others()
                self._parts.collect()
                for folder in self._parts.drafts:
                    orbax_internals.finish(folder)
                self._commit()
        except Exception as error:  # Orbax and TensorStore raise many kinds
            self.failure = self.failure or error
        if hosts.is_first():
            self._parts.clear()

    def _write(self, trees: dict[Path, dict[str, Any]]) -> None:
        futures = []
        try:
            for folder in self._parts.drafts:
                futures += array_store.start_writing(folder, trees.pop(folder))
        except Exception as error:
            self.failure = error
        self._copied.set()
        for future in futures:  # all of them, so that none writes into a later draft
            try:
                future.result()
            except Exception as error:
                self.failure = self.failure or error
        if hosts.several():
            self._hand_in()
        self._written.set()
        if self.failure is not None:
            raise self.failure

    def _hand_in(self) -> None:
        try:
            if self.failure is None:
                self._parts.hand_in()
        except Exception as error:  # each store has errors of its own
            self.failure = error
        with contextlib.suppress(Exception):  # `wait` tells the first process, too
            self._parts.mark(WRITTEN if self.failure is None else FAILED)

    def _wait_for_the_others(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while hosts.several() and not self._all_written:
            marks = self._parts.marks()
            if marks.count(WRITTEN) == jax.process_count():
                break
            if self._all_written is False or FAILED in marks or time.monotonic() > deadline:
                raise OSError("another process could not write its part")
            time.sleep(self._parts.period)


def wait_for_saves() -> None:
    """Wait for this process's saves, so that the checkpoints of a run stand still."""
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()
