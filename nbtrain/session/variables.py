"""The notebook's names for things. A run notes that of its Trainer, for as long as it is true."""

import contextlib
import weakref
from typing import Any

from nbtrain.tracking.write.folder_writer import FolderWriter
from nbtrain.tracking.write.writer import RunWriter
from nbtrain.views.hosts import environment

_CELL_END = "post_run_cell"
_named: dict[FolderWriter, weakref.ref[Any]] = {}  # the Trainers of these writers


def name_of(thing: Any) -> str | None:
    """The notebook's variable that holds it."""
    names = environment.variables().items()
    return next((name for name, value in names if value is thing and name[0] != "_"), None)


def note(trainer: Any, writer: RunWriter) -> None:
    """Call it when a fit begins. Only IPython tells when a variable may have been given away."""
    shell = environment.shell()
    name = shell and name_of(trainer)
    writer.report(variable=name or "")
    if name and isinstance(writer, FolderWriter):
        _named[writer] = weakref.ref(trainer)
        if _after_cell not in shell.events.callbacks[_CELL_END]:
            shell.events.register(_CELL_END, _after_cell)


def _after_cell(result: Any) -> None:
    for writer, reference in list(_named.items()):
        name = None if (trainer := reference()) is None else name_of(trainer)
        if name is None:
            del _named[writer]
        if (name or "") != writer.progress().variable:
            with contextlib.suppress(OSError):
                writer.amend(variable=name or "")
