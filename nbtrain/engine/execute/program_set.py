"""The programs of one call, such as a fit. Each call traces the user's code as it is then."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from nbtrain._checks import warn
from nbtrain.engine import errors
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.cache import Executable
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.interrupts import interruptible
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import retyped
from nbtrain.engine.step import reuse
from nbtrain.engine.step.steps import Step

THREAD = "nbtrain-compile"
EDITED = "code", "edited"  # as a change of the run
_COMPILATIONS_BEFORE_WARNING = 6
_HELD_PROGRAMS = 256


@dataclass
class EarlierCalls:
    """What a Trainer keeps from one call to the next."""

    executables: dict[tuple[str, bool, BatchSpec], Executable] = field(default_factory=dict)
    trained: dict[BatchSpec, ChunkProgram] = field(default_factory=dict)  # to tell an edit
    evaluated: BatchSpec | None = None  # in the last fit


class ProgramSet:
    """Traces and compiles a call's programs. Tracing stays on the caller's thread, whose JAX
    settings the user's function must see. Only XLA's part, which needs no GIL, goes to another."""

    def __init__(self, live: LiveState, earlier: EarlierCalls, guard: bool = False) -> None:
        self._live, self._earlier, self._guard = live, earlier, guard
        self._programs: dict[tuple[Step, BatchSpec], ChunkProgram] = {}
        self._compiled: dict[Step, list[BatchSpec]] = {}
        self._in_a_fit = False
        self._updates: reuse.Updates = {}
        self._worker = ThreadPoolExecutor(1, THREAD)  # it starts no thread before its first job

    def find(self, step: Step, spec: BatchSpec) -> ChunkProgram | None:
        program = self._programs.get((step, spec))
        return program if program is not None and program.graph is self._live.value.graph else None

    def trace(self, step: Step, spec: BatchSpec) -> ChunkProgram:
        """The program, perhaps not yet compiled. Errors in the user's function come up here."""
        if (program := self.find(step, spec)) is not None:
            return program
        live = self._live
        while (program := self._trace(step, spec)).casts:
            arrays = live.value.arrays()
            cast = {k: retyped(arrays[k], x.dtype, x.weak_type) for k, x in program.casts.items()}
            live.assign(live.value.with_arrays(cast))
        live.update(written=live.value.written.union(program.written))
        self._programs = {
            (other, its_spec): one
            for (other, its_spec), one in self._programs.items()
            if one.graph is program.graph and (other is step or other.training != step.training)
        }
        if self._in_a_fit:
            self._keep_one_objective(step)
        self._programs[step, spec] = program
        if self._in_a_fit and step.training:
            self._note_an_edit()
        return program

    def labels(self, name: str, *, training: bool) -> Any:
        """The labels of the `Tensor` of this name."""
        own = (one for (step, _), one in self._programs.items() if step.training == training)
        return next((one.tensors[name].labels for one in own if name in one.tensors), None)

    def trace_ahead(self, upcoming: Iterable[tuple[Step, BatchSpec]]) -> None:
        for step, spec in upcoming:
            with contextlib.suppress(Exception):  # it comes up again at the program's own turn
                self.trace(step, spec)

    def compile(self, step: Step, program: ChunkProgram) -> None:
        executable = self._executable(step, program)
        is_new = not executable.has_begun
        program.compiled = interruptible(executable.compiled, program.lower)
        if is_new:
            self._count(step, program.spec)

    def begin_fit(self, upcoming: Iterable[tuple[Step, BatchSpec]]) -> None:
        """Start compiling the programs that a fit will need, one after another in this order, while
        the data goes to the devices, the display opens, and the first of them already trains."""
        self._earlier.evaluated = None
        for step, spec in upcoming:
            self._earlier.evaluated = self._earlier.evaluated if step.training else spec
            with contextlib.suppress(Exception):
                program = self.trace(step, spec)
                if not (executable := self._executable(step, program)).has_begun:
                    executable.begin(interruptible(program.lower), self._worker)
                    self._compiled.setdefault(step, []).append(spec)
        self._in_a_fit = True
        self._note_an_edit()

    def end_fit(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)
        self._worker = ThreadPoolExecutor(1, THREAD)  # a replay is several fits

    def is_edited(self, step: Step) -> bool:
        """Whether the training step is another than in the last fit, with the same arrays."""
        before = next(iter(self._earlier.trained.values()), None)
        if before is None or not before.is_comparable(self._live.value):
            return False
        return not self._is_unchanged(step, before)

    def _trace(self, step: Step, spec: BatchSpec) -> ChunkProgram:
        live = self._live
        live.push()  # the function may close over the user's model
        known = (self.find(step, its_spec) for _, its_spec in self._programs)
        twin = next((one.forward for one in known if one is not None), None)
        shared = ({}, None) if self._in_a_fit else (self._updates, twin)  # a callback may edit
        options = self._guard, *shared
        with errors.arising_in(errors.TRACE):
            program = interruptible(ChunkProgram, step, live.value, spec, live.mesh, *options)
        if program.step.consts:
            live.assign(live.value)  # so none of them is donated
        return program

    def _executable(self, step: Step, program: ChunkProgram) -> Executable:
        executable, held = interruptible(program.executable), self._earlier.executables
        held[step.function.role, step.training, program.spec] = executable
        if len(held) > _HELD_PROGRAMS:
            del held[next(iter(held))]
        return executable

    def _keep_one_objective(self, step: Step) -> None:
        """Switch all shapes to the new code, if an earlier shape would now be traced differently.
        A new shape is traced late, and gets the code as it is then."""
        for other, spec in sorted(self._programs, key=lambda pair: pair[0] is not step)[:1]:
            if not self._is_unchanged(other, self._programs[other, spec]):
                self._programs, self._earlier.trained = {}, {}
                self._live.note(*EDITED)

    def _note_an_edit(self) -> None:
        """Compare the training programs with those that made the earlier steps."""
        now = {pair: one for pair, one in self._programs.items() if pair[0].training}
        if not now:
            return
        earlier, self._earlier.trained = self._earlier.trained, {x.spec: x for x in now.values()}
        shared = [spec for spec in earlier if spec in self._earlier.trained]
        for spec in (shared or list(earlier))[:1]:
            comparable = earlier[spec].is_comparable(self._live.value)
            if comparable and not self._is_unchanged(next(iter(now))[0], earlier[spec], own=True):
                self._live.note(*EDITED)

    def _is_unchanged(self, step: Step, before: ChunkProgram, *, own: bool = False) -> bool:
        """Whether the code still gives that program. With `own`, this call's traces count."""
        try:
            now = (own and self.find(step, before.spec)) or self._trace(step, before.spec)
        except Exception:  # it could be traced then
            return False
        return now.computes_as(before)

    def _count(self, step: Step, spec: BatchSpec) -> None:
        earlier = self._compiled.setdefault(step, [])
        earlier.append(spec)
        if len(earlier) == _COMPILATIONS_BEFORE_WARNING:
            warn(
                f"{step.function.role} has been compiled {len(earlier)} times, last because "
                + _difference(earlier[-2].describe(), spec.describe())
            )


def _difference(old: dict[str, str], new: dict[str, str]) -> str:
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    if not changed:
        return "a plain attribute of the model changed. Keep values that change in an nnx.Variable."
    name = changed[0]
    return (
        f"{name} changed from {old.get(name, 'absent')} to {new.get(name, 'absent')}. Each new "
        "shape compiles once: pad the batches to a few fixed shapes."
    )
