"""Which of the user's functions run during a trace, and which numbers they read from outside."""

import argparse
import contextlib
import dis
import enum
import functools
import gc
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import jax
import numpy as np

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = sysconfig.get_path("stdlib") + os.sep, _OURS, "<frozen"
_GENERATED = "__create_fn__"  # how the name of a dataclass's own method begins
_LISTENED_TO = {"jax._src.monitoring", "logging"}  # the user's code that these call is no step
_MAX_LISTED, _MAX_SETTINGS, _SETTINGS_DEPTH = 16, 50, 2
# A global or a variable, and the attributes and items that are taken from it at once.
Chain = tuple[str, tuple[tuple[bool, Any], ...]]
T = TypeVar("T")


class UserCode:
    """What has run. It holds no object of the user's but code and optimizers.

    Attributes:
        functions: The user's own, in the order of their first calls.
        numbers: What those read from globals and closures, by names such as `cfg.smoothing`.
        others: For the texts and functions that they read, checksums too short to give them away.
        optimizers: The Optax transformations that they read from there.
        packages: The names of the libraries whose code has run.
        keys: Those of the dicts that were read whole. They are strings from outside the code.
    """

    def __init__(self) -> None:
        self.functions: dict[tuple[str, CodeType], None] = {}
        self.numbers: dict[str, Any] = {}
        self.others: dict[str, str] = {}
        self.optimizers: dict[str, Any] = {}
        self.packages: set[str] = set()
        self.keys: set[str] = set()
        self.is_incomplete = False  # an optimizer has more than numbers, or code of the user's

    @contextlib.contextmanager
    def watching(self, fixed: Mapping[str, Any], on_call: Callable[[Any], None]) -> Iterator[None]:
        """Note what this thread runs inside. `fixed` are the first function's arguments that are
        the same in each call. `on_call` gets each object that is called, in Flax or by the user."""
        ignored: set[str] = set()
        collector: dict[int, str] = {}  # by thread. It runs anybody's finalizers, at any time

        def on_collection(phase: str, info: Any) -> None:
            collector[threading.get_ident()] = phase

        def see(frame: FrameType, event: str, value: Any) -> None:
            is_new = frame.f_code.co_filename not in ignored and event == "call"
            if is_new and collector.get(threading.get_ident()) != "start":
                with contextlib.suppress(Exception):  # it would surface in the user's function
                    self._see(frame, ignored, {} if self.functions else fixed, on_call)

        # A debugger may have the one hook, and a profiler the other.
        hooks = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
        with contextlib.ExitStack() as stack:
            gc.callbacks.append(on_collection)
            stack.callback(gc.callbacks.remove, on_collection)
            for current, install in [pair for pair in hooks if pair[0]() is None][:1]:
                stack.callback(lambda: current() is see and install(None))  # noqa: B023
                install(see)
            yield

    def add(self, function: Any) -> bool:
        """Note a function that runs outside of the watch. False if it is not the user's."""
        code = getattr(function, "__code__", None)
        if code is None or not is_users(code.co_filename):
            return False
        self._note(code, function.__globals__, closure_of(function) | fixed_arguments(function))
        self.is_incomplete = True
        return True

    def without_foreign_keys(self, named: dict[str, T]) -> dict[str, T]:
        """`numbers` or `others`, with a checksum in place of each key that no function spells."""
        foreign = self.keys.difference(*(_words(code) for _, code in self.functions))

        def hidden(word: re.Match[str]) -> str:
            return f"key_{_checksum(word[0])}" if word[0] in foreign else word[0]

        return {re.sub(r"(?<=\.)\w+", hidden, name): value for name, value in named.items()}

    def _see(
        self, frame: FrameType, ignored: set[str], fixed: Mapping[str, Any], on_call: Any
    ) -> None:
        code, file = frame.f_code, frame.f_code.co_filename
        if code.co_name == "__call__":
            on_call(frame.f_locals.get("self"))
        caller = frame.f_back.f_code if frame.f_back else code
        is_given = caller.co_filename.startswith(_OURS) and caller.co_name == "__call__"
        module = frame.f_globals.get("__name__", "__main__" if is_given else "")
        is_a_cell = file in linecache.cache and file != "<string>"  # as `python -c` puts that there
        is_generated = file[0] == "<" and module != "__main__" and not is_a_cell
        if is_generated or not is_users(file):
            self.packages.add(module.partition(".")[0])
            if not (is_generated or module.startswith("flax.linen")):
                ignored.add(file)
        elif (file, code) not in self.functions and _is_a_function(code) and not _listens(frame):
            outer = code.co_qualname.rpartition(".<locals>.")[0]
            is_made_inside = any(one.co_qualname == outer for _, one in self.functions)
            values = {} if is_made_inside else frame.f_locals  # else they are the step's own
            closure = {name: values[name] for name in code.co_freevars if name in values}
            self._note(code, frame.f_globals, closure | dict(fixed))

    def _note(self, code: CodeType, globals: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        self.functions[code.co_filename, code] = None
        for is_global, chain in _chains(code):
            if chain[0] in (space := globals if is_global else own):
                self._read(*_follow(space[chain[0]], chain), _SETTINGS_DEPTH)

    def _read(self, name: str, value: Any, depth: int) -> None:
        if is_optimizer(value):
            self.optimizers.setdefault(name, value)
        elif (number := plain_number(value)) is not None:
            while repr(self.numbers.setdefault(name, number)) != repr(number):
                name += "'"
        elif isinstance(value, str | enum.Enum) or callable(value):
            text = value if isinstance(value, str | enum.Enum) else getattr(value, "__name__", "")
            self.others[name] = _checksum(str(text))
        for key, inner in itertools.islice(
            _settings_in(value).items(), _MAX_SETTINGS * bool(depth)
        ):
            if isinstance(key, str) and key.isidentifier():
                if isinstance(value, Mapping):
                    self.keys.add(key)
                self._read(f"{name}.{key}", inner, depth - 1)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')) % 2**16:04x}"


def _words(code: CodeType) -> Iterator[Any]:
    """Its names and its constants, also those within a tuple."""
    yield from code.co_names + code.co_varnames + code.co_cellvars
    for constant in code.co_consts:
        yield from constant if isinstance(constant, tuple | frozenset) else [constant]


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    return not (file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file)


def _listens(frame: FrameType) -> bool:
    callers = (one.f_globals.get("__name__") for one, _ in traceback.walk_stack(frame))
    return not _LISTENED_TO.isdisjoint(callers)


def is_optimizer(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "init") and hasattr(kind, "update")


def plain_number(value: Any) -> Any:
    """A number, a boolean or a short list of them, as JSON takes it. None for all else."""
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, tuple | list) and 0 < len(value) <= _MAX_LISTED:
        found = [None if isinstance(x, tuple | list) else plain_number(x) for x in value]
        return None if None in found else found
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return None
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not value.shape:
        if jax.numpy.issubdtype(value.dtype, np.floating):
            return float(str(np.asarray(value)[()]))  # 0.1, and not 0.10000000149
        return value.item() if getattr(value.dtype, "kind", "") in ("b", "i", "u") else None
    return None


def closure_of(function: Any) -> dict[str, Any]:
    found, code = {}, getattr(function, "__code__", None)
    for name, cell in (
        zip(code.co_freevars, function.__closure__ or (), strict=True) if code else ()
    ):
        with contextlib.suppress(ValueError):  # an empty one
            found[name] = cell.cell_contents
    return found


def fixed_arguments(function: Any) -> dict[str, Any]:
    """A function's defaults, what a `partial` has fixed, and a method's `self`."""
    if isinstance(function, functools.partial):
        by_position = inspect.signature(function.func).bind_partial(*function.args).arguments
        return fixed_arguments(function.func) | by_position | function.keywords
    parameters = inspect.signature(function).parameters.values()
    found = {one.name: one.default for one in parameters if one.default is not one.empty}
    is_plain = inspect.isfunction(function)
    return found if is_plain else found | {"self": getattr(function, "__self__", function)}


def _settings_in(value: Any) -> Mapping[Any, Any]:
    """What a function may read of an object that it takes as a whole, or of one that it calls."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):
        return value.keywords
    if inspect.isfunction(value):
        return fixed_arguments(value) if is_users(value.__code__.co_filename) else {}
    kind = value if isinstance(value, type) else type(value)
    module = sys.modules.get(kind.__module__)
    is_own = kind.__module__ != "builtins" and is_users(getattr(module, "__file__", None) or "")
    is_own &= not isinstance(value, enum.Enum)
    if is_own or isinstance(value, SimpleNamespace | argparse.Namespace):
        is_named = isinstance(value, tuple) and hasattr(value, "_asdict")
        own = value._asdict() if is_named else getattr(value, "__dict__", {})
        return {name: x for name, x in own.items() if name[0] != "_" and not inspect.isroutine(x)}
    return {}


def _is_a_function(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and _GENERATED not in code.co_qualname


@functools.lru_cache(1024)
def _chains(code: CodeType) -> list[tuple[bool, Chain]]:
    """What the code loads, and whether each is a global. A name that it assigns is left out."""
    steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    assigned = {one.argval for one in steps if one.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    found: dict[tuple[bool, Chain], None] = {}
    for i, one in enumerate(steps):
        if one.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in one.opname:
            *others, last = one.argval if isinstance(one.argval, tuple) else (one.argval,)
            for chain in (*((name, ()) for name in others), (last, _links(steps[i + 1 : i + 9]))):
                if chain[0] not in assigned:
                    found[one.opname == "LOAD_GLOBAL", chain] = None
    return list(found)


def _links(steps: list[dis.Instruction]) -> tuple[tuple[bool, Any], ...]:
    """The attributes and the constant items that these instructions begin by taking."""
    match steps:
        case [first, *rest] if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return (True, first.argval), *_links(rest)
        case [first, second, *rest] if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            is_item = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
            if is_item and isinstance(first.argval, str | int):
                return (False, first.argval), *_links(rest)
    return ()


def _follow(value: Any, chain: Chain) -> tuple[str, Any]:
    name, links = chain
    for is_attribute, key in links:
        if is_optimizer(value) or plain_number(value) is not None:
            break
        if isinstance(value, ModuleType) and not is_users(vars(value).get("__file__") or "<frozen"):
            return name, None
        if hasattr(type(value), "shape"):  # a look at an array would be traced
            return name, None
        if is_attribute and isinstance(value, Mapping) and hasattr(Mapping, key):
            break  # such as `get`
        if is_attribute:
            value = getattr(value, key, None)
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
        name += f".{key}"
    return name, value
