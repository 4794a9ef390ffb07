"""Dispatching programs: each is compiled once, and only a few are in flight."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nbtrain._checks import warn
from nbtrain.engine import hosts
from nbtrain.engine.batches import Block, Form
from nbtrain.engine.control import breakable
from nbtrain.engine.layout import Layout, put
from nbtrain.engine.program import Program
from nbtrain.engine.state import State
from nbtrain.engine.steps import SURGERY, Task

_COMPILATIONS_BEFORE_WARNING = 6


class Launch:
    """The results of one dispatch, which may still be on their way."""

    __slots__ = ("_fetched", "count", "program", "table", "tensors")

    def __init__(self, program: Program, count: int, table: Any, tensors: dict[str, Any]) -> None:
        self.program, self.count, self.table, self.tensors = program, count, table, tensors
        self._fetched = False

    def is_ready(self) -> bool:
        return self._fetched or bool(self.table.is_ready())

    def fetch(self) -> None:
        """The host waits for the device here."""
        if self._fetched:
            return
        table = hosts.to_numpy(self.table)[: self.count]
        tensors = {name: np.asarray(self.tensors[name]) for name in self.program.tensors}
        for name, tensor in self.program.tensors.items():
            if tensor.reduce == "each":
                tensors[name] = tensors[name][: self.count].copy()
        self.table, self.tensors, self._fetched = table, tensors, True


class Runner:
    def __init__(self, state: State, layout: Layout) -> None:
        self.on_compile: Callable[[bool], None] = lambda compiling: None
        self.written: set[int] = set()  # the leaves that some training step changes
        self._state, self._layout = state, layout
        self._programs: dict[Task, dict[Form, Program]] = {}
        self._compiled: dict[Task, list[Program]] = {}  # since `begin`
        self._compile_seconds = 0.0
        self._in_flight: deque[Launch] = deque()
        # Virtual CPU devices share a few threads, and a longer queue deadlocks their collectives.
        self._max_in_flight = 2 if layout.platform == "cpu" and layout.mesh.size > 1 else 12

    def begin(self) -> None:
        self._compiled.clear()
        self._in_flight.clear()

    def forget(self, task: Task) -> None:
        self._programs.pop(task, None)

    def clock(self) -> float:
        """Seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self._compile_seconds

    def is_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1].is_ready()

    def trace(self, task: Task, form: Form) -> Program:
        """The program for a form, not yet compiled. Errors in the user's function come up here."""
        programs = self._programs.setdefault(task, {})
        program = programs.get(form)
        if program is None or program.graph is not self._state.graph:
            program = breakable(Program, task, self._state.graph, form, self._layout)
            while self._promote(program):
                program = breakable(Program, task, self._state.graph, form, self._layout)
            programs[form] = program
            self.written.update(program.written)
        return program

    def launch(
        self, task: Task, block: Block, step: int, index: int, carry: dict[str, Any]
    ) -> Launch:
        """Dispatch as many of the block's steps as one program takes. It updates `carry`."""
        program, state = self._ready(task, block.form), self._state
        while len(self._in_flight) >= self._max_in_flight:
            self._in_flight.popleft().fetch()
        count = min(block.count, program.capacity)
        carried = {k: self._carried(k, carry.get(k), like) for k, like in program.carried.items()}
        state.make_donatable(program.written)
        leaves = state.leaves
        written, table, tensors = program.compiled(
            [leaves[i] for i in program.written],
            [leaves[i] for i in program.unwritten],
            block.stack,
            block.pool,
            carried,
            np.array([block.start, count, step, index], np.int32),
        )
        if task.training:
            state.advance(program.written, written)
        for name in carried:
            carry[name] = tensors[name]
        if self._layout.platform != "cpu":
            jax.copy_to_host_async((table, tensors) if table.is_fully_addressable else tensors)
        self._in_flight.append(Launch(program, count, table, tensors))
        return self._in_flight[-1]

    def _ready(self, task: Task, form: Form) -> Program:
        program = self._programs.get(task, {}).get(form)
        if program is not None and program.compiled and program.graph is self._state.graph:
            return program
        started = time.perf_counter()
        self.on_compile(True)
        try:
            program = self.trace(task, form)
            breakable(program.compile)
        finally:
            self._compile_seconds += time.perf_counter() - started
            self.on_compile(False)
        earlier = self._compiled.setdefault(task, [])
        earlier.append(program)
        if len(earlier) == _COMPILATIONS_BEFORE_WARNING:
            warn(
                f"{task.function.role} has been compiled {len(earlier)} times, last because "
                + _difference(earlier[-2], program)
            )
        return program

    def _promote(self, program: Program) -> bool:
        """A loop's state keeps its dtypes, so a variable gets now the one that a step gives it."""
        graph, casts = program.graph, {}
        for i, new in program.step.changes.items():
            old = graph.structs[i]
            if new.shape != old.shape:
                raise ValueError(
                    f"A step changes the shape of {graph.names[i]} from {old.shape} to "
                    f"{new.shape}. Create it with the shape that it will have. {SURGERY}"
                )
            if new.dtype != old.dtype:
                leaf = self._state.leaves[i]
                abstract = isinstance(leaf, jax.ShapeDtypeStruct)
                casts[i] = leaf.update(dtype=new.dtype) if abstract else leaf.astype(new.dtype)
        if casts:
            self._state.assign(casts)
        return bool(casts)

    def _carried(self, name: str, held: Any, like: jax.ShapeDtypeStruct) -> Any:
        if held is None:
            held = np.zeros(like.shape, like.dtype)
        check_same_shape(name, held.shape, like.shape)
        return put(held, like.sharding) if self._layout.several_hosts else held


def check_same_shape(name: str, before: tuple[int, ...], now: tuple[int, ...]) -> None:
    if before != now:
        raise ValueError(
            f"Tensor {name!r} changed its shape from {before} to {now}, so it cannot be added up. "
            'Give it a fixed shape, or use reduce="each".'
        )


def _difference(before: Program, now: Program) -> str:
    old, new = before.form.describe(), now.form.describe()
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    if not changed:
        return (
            "a plain attribute of the model or the optimizer changed. Keep values that change in "
            "an nnx.Variable, or in optax.inject_hyperparams."
        )
    name = changed[0]
    return (
        f"{name} changed from {old.get(name, 'absent')} to {new.get(name, 'absent')}. Each new "
        "shape compiles once: pad the batches to a few fixed shapes."
    )
