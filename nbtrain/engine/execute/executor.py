"""Dispatching programs on the live state, with only a few in flight."""

from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.spec import BatchSlice, BatchSpec
from nbtrain.engine.execute.clock import COMPILING, Clock
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.execute.program_set import EarlierCalls, ProgramSet
from nbtrain.engine.execute.results import Dispatch, check_same_shape
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import put
from nbtrain.engine.step.steps import Step

_IN_FLIGHT = 28  # JAX itself makes the host wait at 32
_IN_FLIGHT_BYTES = 32 * 2**20  # of their results, unless there are only two


class Executor:
    """Runs the programs of one call, such as a fit. `guard` skips the steps that are not finite."""

    def __init__(
        self, live: LiveState, earlier: EarlierCalls | None = None, *, guard: bool = False
    ) -> None:
        self.live, self.clock = live, Clock()
        self.programs = ProgramSet(live, earlier or EarlierCalls(), guard)
        self.marks_steps = False  # for a profile: each is a dispatch of its own, with its number
        self.trained: dict[ChunkProgram, int] = {}  # the programs that have, and their first steps
        self.on_phase: Callable[[str | None], None] | None = None  # COMPILING, and None after it
        self._lr_scale: tuple[float, jax.Array] | None = None
        self._in_flight: deque[Dispatch] = deque()
        # Virtual CPU devices share a few threads, and a longer queue deadlocks their collectives.
        virtual = live.mesh.platform == "cpu" and live.mesh.jax_mesh.size > 1
        self._max_in_flight = 2 if virtual else _IN_FLIGHT

    def is_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1].is_ready()

    def run(
        self, step: Step, feed: Feed, batches: BatchSlice, carry: dict[str, Any], skip: bool = False
    ) -> Dispatch:
        """Dispatch as many of the batches as one program takes, and move the feed on past them.

        `carry` holds the tensors that are summed on the device, and is updated. With `skip`, the
        program runs on copies, of which only the random streams are kept.
        """
        program = self.prepare(step, batches.spec)
        if self.marks_steps and step.training:
            number = self.live.value.counts.step + 1
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                dispatch = self.dispatch(program, batches._replace(size=1), 0, carry, skip)
        else:
            index = 0 if step.training else feed.index
            dispatch = self.dispatch(program, batches, index, carry, skip)
        feed.advance(dispatch.count)
        return dispatch

    def prepare(self, step: Step, spec: BatchSpec) -> ChunkProgram:
        """The compiled program."""
        program = self.programs.find(step, spec)
        if program is None or not program.compiled:
            tell = self.on_phase or (lambda name: None)
            with self.clock.spending(COMPILING):
                tell(COMPILING)
                program = self.programs.trace(step, spec)
                self.programs.compile(step, program)
                tell(None)
        return program

    def dispatch(
        self,
        program: ChunkProgram,
        batches: BatchSlice,
        index: int,
        carry: dict[str, Any],
        skip: bool,
    ) -> Dispatch:
        room = min(self._max_in_flight, max(2, _IN_FLIGHT_BYTES // max(1, program.output_bytes)))
        if batches.is_bulky:  # no more than two such stacks are in use
            room = min(room, max(2, batches.spec.capacity // program.capacity))
        while len(self._in_flight) >= room:
            self._in_flight.popleft().fetch()
        carried = {k: self._carried(k, carry.get(k), like) for k, like in program.carried.items()}
        with self.live.dispatching:
            dispatch = self._call(program, batches, index, carried, skip)
        if not skip:
            carry.update((name, dispatch.tensors[name]) for name in carried)
        if self.live.mesh.platform != "cpu":
            jax.copy_to_host_async((dispatch.table, dispatch.tensors))
        self._in_flight.append(dispatch)
        return dispatch

    def _call(
        self, program: ChunkProgram, batches: BatchSlice, index: int, carried: Any, skip: bool
    ) -> Dispatch:
        self.live.make_donatable(program.written)
        state, count = self.live.value, min(batches.size, program.capacity)
        leaves = self.live.copies(program.written) if skip else state.leaves
        written, table, tensors = program.compiled(
            [leaves[i] for i in program.written],
            [leaves[i] for i in program.unwritten],
            (program.constants, state.key, self._on_the_devices(state.lr_scale)),
            (batches.stack, batches.pool),
            carried,
            np.array([batches.start, count, state.counts.step, index], np.int32),
        )
        if skip:
            streams, pairs = state.graph.streams(), zip(program.written, written, strict=True)
            written = [new if i in streams else state.leaves[i] for i, new in pairs]
        if program.training:
            self.trained.setdefault(program, state.counts.step + 1)
            self.live.advance(count, program.written, written)
        return Dispatch(program, count, table, tensors, state.changes, skip)

    def _on_the_devices(self, lr_scale: float) -> jax.Array:
        if self._lr_scale is None or self._lr_scale[0] != lr_scale:
            value = np.array(lr_scale, jax.dtypes.canonicalize_dtype(float))
            self._lr_scale = lr_scale, put(value, self.live.mesh.replicated)
        return self._lr_scale[1]

    def _carried(self, name: str, held: Any, like: jax.ShapeDtypeStruct) -> Any:
        if held is None:
            held = np.zeros(like.shape, like.dtype)
        check_same_shape(name, held.shape, like.shape)
        return put(held, like.sharding) if self.live.mesh.several_hosts else held
