"""The private names of JAX that nbtrain needs. tests/engine/test_jax_internals.py watches them."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache, config, dtypes
from jax._src.interpreters import partial_eval
from jax.extend import core
from jax.sharding import Mesh

# Classes of equations' parameters that can be compared, and that JAX does not export.
PLAIN_CLASSES = ("UnspecifiedValue", "ArrayCopySemantics")
# By primitive, the parameters that only differentiation reads. A step is traced after that.
DERIVATIVE_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
    "checkpoint": ("policy",),
}
NO_MESH = Mesh(np.empty((), object), ())
_JAX = os.path.dirname(jax.__file__) + os.sep

flatten = jax.tree_util.default_registry.flatten  # `jax.tree.flatten` without its Python calls
_canonicalize, _begin_trace = dtypes.canonicalize_value, partial_eval.DynamicJaxprTrace.__init__


class _Watch(threading.local):
    on_trace: Callable[[str], None] | None = None
    views: dict[int, tuple[np.ndarray, np.ndarray]]  # by id: the array, to keep its id, and a view


class _Caching(threading.local):
    store: Any = None


_watch, _lock, _watchers = _Watch(), threading.Lock(), set[int]()
_caching, _get_cache, _is_cache_used = (
    _Caching(),
    compilation_cache._get_cache,
    compilation_cache.is_cache_used,
)


@contextlib.contextmanager
def watching_traces(on_trace: Callable[[str], None]) -> Iterator[None]:
    """A context in which, on this thread, JAX reads each numpy array anew, and tells `on_trace` the
    file of each function that it traces for one of its caches.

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


@contextlib.contextmanager
def caching_in(store: Any) -> Iterator[None]:
    """A context in which this thread's programs, however small, are kept through the `get` and the
    `put` of `store`. With None, and on other threads, JAX does as it would."""
    if store is None:
        yield
        return
    compilation_cache._get_cache = lambda backend: _store_for(backend) or _get_cache(backend)
    compilation_cache.is_cache_used = lambda backend: (
        bool(_store_for(backend)) or _is_cache_used(backend)
    )
    before, _caching.store = _caching.store, store
    try:
        with config.persistent_cache_min_compile_time_secs(0.0):
            yield
    finally:
        _caching.store = before


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    for value in eqn.params.values():
        for inner in value if isinstance(value, tuple) else (value,):
            if hasattr(inner, "eqns"):
                yield inner


def walk(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from walk(inner)


def params_of(eqn: Any) -> dict[str, Any]:
    """An equation's parameters. Of the trees that a newer `scan` has, only the sizes count."""
    trees = (name for name in ("ft_in", "ft_out") if name in eqn.params)
    return dict(eqn.params, **{k: tuple(map(len, eqn.params[k].unpack())) for k in trees})


def stack(eqn: Any) -> tuple[Sequence[CodeType], Sequence[int]]:
    """The Python stack that made an equation, from the inside out: its code and instructions."""
    traceback = eqn.source_info.traceback
    return traceback.raw_frames() if traceback else ((), ())


def begins_kept_trace(code: CodeType) -> bool:
    """Whether this function of JAX's traces for a cache. Differentiation keeps no trace."""
    return code.co_name.startswith("trace_to_jaxpr") and "nounits" not in code.co_name


def jitted_file(jaxpr: Any) -> str | None:
    """The file of the function that `jit` has traced into this jaxpr. None for any other jaxpr."""
    return _source_file(jaxpr.debug_info) if jaxpr.debug_info.traced_for == "jit" else None


def has_own_rule(eqn: Any) -> bool:
    """Whether the equation has a derivative's rule that may not be one of JAX's own functions."""
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive.name == "custom_vjp_call"
    parts = eqn.params["call_jaxpr"].jaxpr, eqn.params["jvp_jaxpr_fun"]
    return not all(_source_file(part.debug_info).startswith(_JAX) for part in parts)


def rules_of(eqn: Any) -> list[Any]:
    """The closed jaxpr of a `custom_jvp`'s rule. Another equation has none."""
    if eqn.primitive.name != "custom_jvp_call":
        return []
    are_zero = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    return [core.ClosedJaxpr(*eqn.params["jvp_jaxpr_fun"].call_wrapped(*are_zero)[:2])]


def shows_its_derivative(eqn: Any) -> bool:
    """Whether the equation and `rules_of` it tell what differentiation makes of it."""
    is_hidden = any(map(eqn.params.get, ("bwd", "policy", "symbolic_zeros")))
    return not is_hidden and eqn.primitive in _own_primitives()


@functools.cache
def _own_primitives() -> set[Any]:
    modules = [one for name, one in list(sys.modules.items()) if name.startswith("jax._src.")]
    return {x for one in modules for x in vars(one).values() if isinstance(x, core.Primitive)}


def pruned(closed: Any, wanted: Sequence[bool]) -> tuple[Any, list[Any], list[bool]]:
    """The jaxpr of the wanted outputs alone, its constants, and which inputs it still takes."""
    jaxpr, consts, inputs = partial_eval.dce_jaxpr_consts(closed.jaxpr, wanted)
    return jaxpr, list(itertools.compress(closed.consts, consts)), list(inputs)


def only(closed: Any, output: int) -> Any:
    """The closed jaxpr of one of the outputs, with all the inputs."""
    wanted = [i == output for i in range(len(closed.out_avals))]
    jaxpr = partial_eval.dce_jaxpr_consts(closed.jaxpr, wanted, instantiate=True)[0]
    return core.ClosedJaxpr(jaxpr, closed.consts)


def is_recomputed(eqn: Any) -> bool:
    return "rematted_computation" in str(eqn.source_info.name_stack)


def is_bound_to_a_function(primitive: Any) -> bool:
    return type(primitive).get_bind_params is not core.Primitive.get_bind_params


def settings() -> list[Any]:
    """The settings that a thread can have its own values of, whether JAX exports them or not."""
    holders = jax.config._value_holders.values()
    return [one for one in holders if isinstance(one, type(jax.debug_nans))]


def context_mesh() -> Mesh:
    """The mesh of `jax.set_mesh`, for which the oldest supported JAX has no getter."""
    setter = jax.set_mesh(NO_MESH)
    with setter:
        return setter.prev_mesh if isinstance(setter.prev_mesh, Mesh) else NO_MESH


def is_compile_only(device: Any) -> bool:
    """Whether the device is of a topology: it can be compiled for, and can hold no array."""
    return "compile_only" in device.client.runtime_type


def retyped(array: jax.Array, dtype: Any, weak: bool) -> jax.Array:
    """The array in this dtype, and weakly typed or not, which `astype` cannot choose."""
    convert = core.primitives.convert_element_type_p
    return convert.bind(array, new_dtype=np.dtype(dtype), weak_type=weak, sharding=None)


def _store_for(backend: Any) -> Any:
    can_load = backend.platform in ("cpu", "gpu", "tpu") and "only" not in backend.runtime_type
    return _caching.store if can_load else None


def _source_file(debug_info: Any) -> str:
    return str(debug_info.func_src_info).partition(" at ")[2]


def _install(canonicalize: Any, begin_trace: Any) -> None:
    dtypes.canonicalize_value = canonicalize
    partial_eval.DynamicJaxprTrace.__init__ = begin_trace  # type: ignore[method-assign]


def _read_anew(value: Any) -> Any:
    """Give JAX a view, since it knows an array by its id. One view keeps it one constant."""
    if type(value) in (np.ndarray, np.memmap) and _watch.on_trace is not None:
        value = _watch.views.setdefault(id(value), (value, value.view()))[1]
    return _canonicalize(value)


def _tell(trace: Any, debug_info: Any, *more: Any, **options: Any) -> None:
    _begin_trace(trace, debug_info, *more, **options)
    is_kept = begins_kept_trace(sys._getframe(1).f_code)
    if _watch.on_trace is not None and is_kept and debug_info is not None:
        is_argmax = "op_val_index[0]" in (debug_info.arg_names or ())  # its reducer has no file
        _watch.on_trace(_JAX if is_argmax else _source_file(debug_info))
