"""The stated limits, the checks of arguments, and the messages that all parts share."""

import contextlib
import difflib
import operator
import os
import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Any

MAX_TENSOR_BYTES = 256 * 2**20
MAX_KEYS = 10_000
MAX_KEY_LENGTH = 1_000
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 100_000

_OWN_FILES = os.path.dirname(__file__) + os.sep, contextlib.__file__


class Default:
    """Stands in a signature for an argument that was left out, and shows as its `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


def default(value: Any) -> Any:
    """A `Default` that passes for the parameter's own type."""
    return Default(value)


def check_int(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or an error that names the argument. Takes `1e4`, as people type it."""
    try:
        number = int(value) if isinstance(value, float) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        number = None
    if number is None or isinstance(value, bool) or number != value or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return number


def step_number(step: Any) -> int:
    """A step given to `log`: any whole number, or an array of one in any framework."""
    number = step
    if type(step) is not int:
        try:
            value = step.item() if hasattr(step, "item") else step
            is_whole = not isinstance(value, bool | str | bytes) and int(value) == value
            number = int(value) if is_whole else -1
        except (TypeError, ValueError, ArithmeticError, RuntimeError):
            number = -1
    if not 0 <= number < 2**62:
        raise ValueError(
            f"step must be a whole number from 0 to 2**62, not {step!r:.80}. To log several "
            "times in an epoch, count batches."
        )
    return number


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def goal(name: str, value: Any) -> tuple[str, str]:
    """A pair such as `("eval/loss", "min")`."""
    match value:
        case [str(key), "min" | "max" as mode]:
            return key, mode
    raise ValueError(
        f'{name} must be a key and "min" or "max", such as ("eval/loss", "min"), not {value!r}.'
    )


def suggest(wanted: object, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: what there is, the nearest names first."""
    names = list(known)
    if not names:
        return "There are none."
    near = difflib.get_close_matches(str(wanted), names)
    listed = near + [name for name in names if name not in near]
    more = f" and {len(listed) - 12} more" if len(listed) > 12 else ""
    return f"There are: {', '.join(map(repr, listed[:12]))}{more}."


def notice(message: str) -> None:
    print(f"nbtrain: {message}", flush=True)


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        level, frame = level + 1, frame.f_back
    if frame.f_code.co_filename == threading.__file__:  # on our own thread no line is the user's
        warnings.warn_explicit(message, UserWarning, "<nbtrain>", 0, module="threading")
    else:
        warnings.warn(message, stacklevel=level)
