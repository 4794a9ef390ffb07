"""All that nbtrain relies on beyond the documented calls of Orbax and TensorStore.

tests/checkpoints/test_orbax_internals.py watches it. The names of Orbax's files are with the run's
format, in tracking/format/metadata.py, since deleting a run needs them and must not import Orbax.
"""

import asyncio
import contextlib
import functools
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.metadata import array_metadata_store

from nbtrain.tracking.format.metadata import ORBAX_COMMIT_FILE

_saves: set[object] = set()  # those that are inside `quietly`
_lock = threading.Lock()  # guards that set and the hook; no other lock is taken inside it


def start_writing(folder: Path, tree: dict[str, Any]) -> list[Any]:
    """Copy this process's part to the host. Returns futures that are done once it is written.

    It calls Orbax's handler and not its checkpointer, whose barriers make all processes wait for
    minutes when one of them cannot write. Here each only writes its part, and the caller agrees.
    """
    saving = _handler().async_save(epath.Path(folder), args=ocp.args.PyTreeSave(tree))
    return asyncio.run(saving) or []


def finish(folder: Path) -> None:
    """Join the parts that all processes have written."""
    _handler().finalize(epath.Path(folder))
    (folder / ORBAX_COMMIT_FILE).touch()


def _handler() -> Any:
    """Orbax's handler, with a registry of its own, so that the user's saves stay as they are."""
    arrays = ocp.type_handlers.ArrayHandler(
        # Each replica would write a slice, at one compilation for each device and shape. That pays
        # only among several hosts, where None leaves it to Orbax.
        use_replica_parallel=None if jax.process_count() > 1 else False,
        array_metadata_store=array_metadata_store.Store(),
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays),
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
        (np.number, ocp.type_handlers.ScalarHandler()),
    )
    # On a GPU, a copy would go through pinned memory, which XLA then keeps in a pool.
    return ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, enable_pinned_host_transfer=False
    )


def reason(failure: Exception | None) -> str:
    """Why a save has failed. TensorStore puts that between a file's name and pages of detail."""
    code = re.search(r"os_error_code='(\d+)'", str(failure))
    return os.strerror(int(code[1])) if code else str(failure)[:300]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Write inside this. Orbax raises a save's fault, and also prints it once for each array.

    The log filters drop only what names one of our drafts, and a fault of Orbax's own writing that
    names no file, as on a full disk. The hook drops only a complaint of the event loop that Orbax
    closed on a fault. Those come late, so after an error it stays until a save has succeeded.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    with _lock:
        _saves.add(save := object())
        if _replaced_hook() is None:
            sys.unraisablehook = functools.partial(_on_unraisable, sys.unraisablehook)
    try:
        yield
    finally:
        _saves.discard(save)
    with _lock:
        if not _saves and (hook := _replaced_hook()) is not None:
            sys.unraisablehook = hook


def _replaced_hook() -> Any:
    """The hook that ours stands in for, or None if ours is not the one in place."""
    hook: Any = sys.unraisablehook
    return hook.args[0] if getattr(hook, "func", None) is _on_unraisable else None


def _on_unraisable(hook: Any, report: Any) -> None:
    if not (report.object is None and str(report.exc_value) == "Event loop is closed"):
        hook(report)


def _is_news(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, OSError) and error.filename is None and "orbax" in record.pathname:
        return False
    return not re.search(r"state.\.[\w-]+\.new", str(error))
