"""Errors that leave the public functions show the user's frames, and not ours."""

import contextlib
import dis
import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

import jax

from nbtrain.engine import errors

P = ParamSpec("P")
T = TypeVar("T")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_BETWEEN = _OURS, os.path.dirname(jax.__file__) + os.sep, contextlib.__file__


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps a public function, and tells the ways out of a lack of memory. All frames show under
    `JAX_TRACEBACK_FILTERING=off`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True  # for IPython and pytest
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if (explained := errors.explained(error)) is not error:
                raise explained from error
            if jax.config.values["jax_traceback_filtering"] != "off":
                of_a_device = isinstance(error, jax.errors.JaxRuntimeError)
                error.__traceback__ = None if of_a_device else _trimmed(error.__traceback__)
            raise

    return call


def _trimmed(whole: TracebackType | None) -> TracebackType | None:
    """The frames from the user's first on. Without one, a refusal gets none, and a fault all."""
    at = last = whole
    while at is not None and at.tb_frame.f_code.co_filename.startswith(_BETWEEN):
        last, at = at, at.tb_next
    if at is not None or last is None:
        return at
    code = last.tb_frame.f_code
    raised = code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return None if raised and code.co_filename.startswith(_OURS) else whole
