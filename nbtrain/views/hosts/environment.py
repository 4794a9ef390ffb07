"""Where the output goes: a notebook, a headless kernel, a terminal or a file."""

import functools
import os
import sys
from typing import Any

from nbtrain._checks import notice, one_of
from nbtrain.tracking.storage.folder import Folder

HAS_WIDGETS = "NBTRAIN_SERVER_HAS_WIDGETS"  # nbtrain/server/jupyter.py sets it
_MODES = ("auto", "widget", "text", "summary", "none")
_said_ephemeral: set[str] = set()


def shell() -> Any:
    """IPython's running shell, or None. `get_ipython` would import a module, which another
    thread may be in the middle of importing."""
    shells = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return shells.instance() if shells is not None and shells.initialized() else None


def is_a_terminal() -> bool:
    """A script may have replaced its output by an object that can only write."""
    return bool(getattr(sys.stdout, "isatty", bool)())


def kernel() -> Any:
    return shell() if getattr(shell(), "kernel", None) is not None else None


def marimo() -> Any:
    """marimo's module, if one of its notebooks is running this thread."""
    module = sys.modules.get("marimo")
    return module if getattr(module, "running_in_notebook", bool)() else None


def may_assign_again() -> bool:
    """Whether a new cell may assign to `run`. marimo allows one cell for each name."""
    return marimo() is None


def has_widgets() -> bool:
    """Whether the server that has started this kernel is known to serve anywidget."""
    return os.environ.get(HAS_WIDGETS) == "1"


def is_jupyterlab() -> bool:
    """Whether the front end is JupyterLab or Notebook 7. No other sends this with a cell."""
    return "deletedCells" in request().get("metadata", {})


def variables() -> dict[str, Any]:
    """The variables that the user can type next. A script has none."""
    if shell() is not None:
        return dict(shell().user_ns)
    return dict(vars(sys.modules["__main__"])) if hasattr(sys, "ps1") or marimo() else {}


def cell_name(file: str) -> str | None:
    """The name of the cell that a file stands for, such as "In[3]"."""
    found = getattr(getattr(shell(), "compile", None), "format_code_name", lambda _: None)(file)
    return found[1] if found else None


def cell_id() -> str | None:
    """Names the execution under way. The prompt's number would not: nbval never raises it."""
    return request().get("header", {}).get("msg_id")


def display_mode(display: object) -> str:
    """`display`, with "auto" decided. "static" is a kernel that nobody watches, as nbconvert's."""
    one_of("display", display, _MODES)
    if display == "auto":
        display = os.environ.get("NBTRAIN_DISPLAY") or "auto"
        one_of("$NBTRAIN_DISPLAY", display, _MODES)
    if marimo() is not None:
        return "widget" if display == "auto" else str(display)
    if kernel() is None:
        return "text" if display in ("auto", "widget") else str(display)
    if display != "auto":
        return str(display)
    # Front ends allow input(), and programs that execute notebooks do not.
    if request().get("content", {}).get("allow_stdin", True):
        return "widget"
    return "summary" if _is_tested() else "static"


def notice_if_ephemeral(root: Folder) -> None:
    location = root.location
    lasting = not root.is_shared or "/drive/" in location or "/gdrive/" in location
    if "google.colab" in sys.modules and not lasting and location not in _said_ephemeral:
        _said_ephemeral.add(location)
        notice(
            f"{location} is lost with this Colab machine. To keep runs, mount Drive and pass "
            'dir="/content/drive/MyDrive/runs".'
        )


def add_note(error: BaseException, note: str) -> None:
    """Add a note that shows in Colab too, whose IPython is older than 8.14 and ignores notes."""
    error.add_note(note)
    if shell() is not None:
        import IPython

        if IPython.version_info < (8, 14):
            vars(error)["_render_traceback_"] = functools.partial(_traceback_with_notes, error)


def _traceback_with_notes(error: BaseException) -> list[str]:
    lines = shell().InteractiveTB.structured_traceback(type(error), error, error.__traceback__)
    return [*lines, *error.__notes__]


def request() -> dict[str, Any]:
    """The message that runs the current cell. Outside a kernel it is empty."""
    return getattr(kernel(), "parent_header", None) or {}


def _is_tested() -> bool:
    import psutil

    if ".ipynb::" in os.environ.get("PYTEST_CURRENT_TEST", ""):
        return True
    try:
        command = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return False
    return any(
        os.path.basename(word) == "papermill" or word.startswith("--nbval") for word in command
    )
