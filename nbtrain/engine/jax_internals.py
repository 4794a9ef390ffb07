"""The private names of JAX that nbtrain needs. tests/engine/test_jax_internals.py watches them."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import dtypes
from jax._src.interpreters import partial_eval
from jax.extend import core

_canonicalize, _begin_trace = dtypes.canonicalize_value, partial_eval.DynamicJaxprTrace.__init__


class _Watch(threading.local):
    on_trace: Callable[[str], None] | None = None
    views: dict[
        int, tuple[np.ndarray, np.ndarray]
    ]  # by id: the array, which so keeps it, and a view


_watch, _lock, _watchers = _Watch(), threading.Lock(), set[int]()


@contextlib.contextmanager
def watching_traces(on_trace: Callable[[str], None]) -> Iterator[None]:
    """Inside, on this thread, JAX reads each numpy array anew, and tells `on_trace` the file of
    each function that it traces for one of its caches.

    Otherwise JAX reuses its 32-bit copy of a 64-bit array for as long as any jaxpr holds that.
    """
    with _lock:
        if not _watchers:
            _install(_read_anew, _tell)
        _watchers.add(threading.get_ident())
    _watch.on_trace, _watch.views = on_trace, {}
    try:
        yield
    finally:
        _watch.on_trace, _watch.views = None, {}
        with _lock:
            _watchers.discard(threading.get_ident())
            if not _watchers:
                _install(_canonicalize, _begin_trace)


def source_file(debug_info: Any) -> str:
    return str(debug_info.func_src_info).partition(" at ")[2]


def retyped(array: jax.Array, dtype: Any, weak: bool) -> jax.Array:
    """As `astype`, which can give no weak type."""
    convert = core.primitives.convert_element_type_p
    return convert.bind(array, new_dtype=np.dtype(dtype), weak_type=weak, sharding=None)


def _install(canonicalize: Any, begin_trace: Any) -> None:
    dtypes.canonicalize_value = canonicalize
    partial_eval.DynamicJaxprTrace.__init__ = begin_trace  # type: ignore[method-assign]


def _read_anew(value: Any) -> Any:
    """JAX knows an array by its id, and a view has another. One view keeps it one constant."""
    if type(value) in (np.ndarray, np.memmap) and _watch.on_trace is not None:
        value = _watch.views.setdefault(id(value), (value, value.view()))[1]
    return _canonicalize(value)


def _tell(trace: Any, debug_info: Any, *more: Any, **options: Any) -> None:
    _begin_trace(trace, debug_info, *more, **options)
    # Differentiation begins traces too, and keeps none.
    is_kept = sys._getframe(1).f_code.co_name.startswith("trace_to_jaxpr")
    if _watch.on_trace is not None and is_kept and debug_info is not None:
        _watch.on_trace(source_file(debug_info))
