"""The arguments of a parent's last fit for its fork, which shares nothing that has a state."""

import contextlib
import copy
import dis
import functools
import types
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from nbtrain._checks import warn
from nbtrain.engine.data import sources
from nbtrain.engine.live import LiveState
from nbtrain.fit.args import FitArgs

_DEPTH, _MAX_OBJECTS = 4, 5000


def arguments(
    last: FitArgs, data: Any, trainer: Any, live: LiveState
) -> tuple[FitArgs, dict[str, str]]:
    """The fork's arguments, and the reason for each that its `fit` must be given anew."""
    found, lacking = replace(last, data=data), {}
    if data is None and sources.bears_rereading(last.data):
        found = replace(found, data=_own_loader(last.data))
    elif data is None and last.data is not None:
        lacking["data"] = (
            "The parent's data may have a state of its own, so the fork does not share it. Pass "
            "it to fit, best a fresh one, which starts from its beginning."
        )
    parents = {id(trainer), id(live.adapter.model), id(live.adapter.optimizer)} - {id(None)}
    callbacks = [x for x in last.callbacks if not parents & _reachable(x, parents).keys()]
    if len(callbacks) < len(last.callbacks):
        warn(
            "A callback of the last fit names the parent's Trainer, model or optimizer, so the "
            "fork's fit() leaves it out. Have it use the trainer that it is called with, and pass "
            "it in callbacks=."
        )
    try:
        found = replace(found, callbacks=tuple(_own_callbacks(callbacks)))
    except Exception as error:  # copying runs the user's own code
        lacking["callbacks"] = (
            "A fork gets copies of its parent's callbacks, and one cannot be copied: "
            f"{error!s:.200}. Pass new ones to fit, or callbacks=()."
        )
    return found, lacking


def _own_loader(data: Any) -> Any:
    """PyTorch's has a sampler, a generator and perhaps workers. Its data set is shared."""
    if not hasattr(data, "batch_sampler"):
        return data
    shared = data.dataset, data.collate_fn, data.worker_init_fn, data.multiprocessing_context
    return copy.deepcopy(data, {id(x): x for x in shared} | {id(data._iterator): None})


def _own_callbacks(callbacks: list[Any]) -> list[Any]:
    """Objects are copied whole. A function gets its own variables for what it binds `nonlocal`."""
    memo: dict[int, Any] = {}
    cells: dict[int, types.CellType] = {}
    near = (x for callback in callbacks for x in _reachable(callback).values())
    functions = [x for x in near if isinstance(x, types.FunctionType)]
    for function in functions:
        bound = {x.argval for x in dis.get_instructions(function) if x.opname == "STORE_DEREF"}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name in bound:
                cells.setdefault(id(cell), types.CellType(cell.cell_contents))
    for function in (x for x in functions if cells.keys() & set(map(id, x.__closure__ or ()))):
        closure = tuple(cells.get(id(cell), cell) for cell in function.__closure__ or ())
        own = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, closure
        )
        own.__kwdefaults__, memo[id(function)] = function.__kwdefaults__, own
    return copy.deepcopy(callbacks, memo)


def _reachable(start: Any, stop_at: Container[int] = ()) -> dict[int, Any]:
    """By their ids, the objects that a function names or an object holds, and a few steps on."""
    found, newest = {id(start): start}, [start]
    for _ in range(_DEPTH):
        inner = (x for one in newest if id(one) not in stop_at for x in _parts(one))
        newest = list({id(x): x for x in inner if id(x) not in found}.values())[:_MAX_OBJECTS]
        found |= {id(x): x for x in newest}
    return found


def _parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, types.FunctionType):
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                yield cell.cell_contents
        yield from thing.__defaults__ or ()
        yield from (thing.__globals__.get(name) for name in _globals(thing.__code__))
    elif isinstance(thing, types.MethodType):
        yield from (thing.__self__, thing.__func__)
    elif isinstance(thing, functools.partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif not isinstance(thing, type | types.ModuleType):
        yield from list(getattr(thing, "__dict__", {}).values())
        yield from (vars(type(thing)).get(name) for name in ("__iter__", "__call__"))


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, types.CodeType) else ()
