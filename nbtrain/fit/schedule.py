"""Where the next chunk ends, and what is due there. Numbers only."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from nbtrain.engine.state import Counts

CHUNK_SECONDS = 0.25
MAX_STEP = 2**31 - 1  # the device counts in int32


@dataclass(frozen=True)
class Schedule:
    """At most one of `last_step` and `last_epoch` is the budget. `pauses` are further periods.

    Each of the `skipped` steps, which are in order, is a chunk of its own. At the budget of `halt`
    the fit evaluates and stops, as a sweep's members do before some are pruned.
    """

    last_step: int | None = None
    last_epoch: int | None = None
    steps_per_epoch: int | None = None
    eval_every: int | None = None
    save_every: int | None = None
    pauses: tuple[int, ...] = ()
    skipped: tuple[int, ...] = ()
    halt: "Schedule | None" = None
    profiled: range = range(0)
    ends_a_fit: bool = True  # else nothing is due at the budget, as in the middle of a replay

    def is_met(self, at: Counts) -> bool:
        if at.step >= (MAX_STEP if self.last_step is None else self.last_step):
            return True
        return self.last_epoch is not None and at.epoch >= self.last_epoch

    def is_last(self, at: Counts) -> bool:
        """Whether the budget is met once this step is counted, whatever the data does."""
        return self.is_met(at.next_epoch() if self.ends_epoch(at, False) else at)

    def is_past(self, at: Counts) -> bool:
        """Whether the run has gone further than this budget would take it."""
        if self.last_step is not None:
            return at.step > self.last_step
        return self.last_epoch is not None and (at.epoch, at.epoch_step) > (self.last_epoch, 0)

    def chunk_length(self, at: Counts, wanted: int) -> int:
        """At most `wanted` steps, and never across a boundary. The data can end it earlier."""
        limits = [wanted, MAX_STEP - at.step]
        if self.last_step is not None:
            limits.append(self.last_step - at.step)
        if self.steps_per_epoch is not None:
            limits.append(self.steps_per_epoch - at.epoch_step)
        periods = (self.eval_every, self.save_every, *self.pauses)
        limits += [period - at.step % period for period in periods if period]
        edges = self.profiled.start - 1, self.profiled.stop - 1
        limits += [edge - at.step for edge in edges if edge > at.step]
        if self.halt is not None:
            limits.append(self.halt.chunk_length(at, wanted))
        if (skip := self._next_skipped(at)) is not None:
            limits.append(max(1, skip - 1 - at.step))
        return 0 if self.is_met(at) else max(0, min(limits))

    def halts(self, at: Counts) -> bool:
        return self.halt is not None and self.halt.is_met(at)

    def skips_next(self, at: Counts) -> bool:
        return self._next_skipped(at) == at.step + 1

    def ends_epoch(self, at: Counts, pass_ended: bool) -> bool:
        if self.steps_per_epoch is None:
            return pass_ended and at.epoch_step > 0
        return at.epoch_step >= self.steps_per_epoch

    def evaluates(self, at: Counts, epoch_ended: bool) -> bool:
        return epoch_ended if self.eval_every is None else at.step % self.eval_every == 0

    def saves(self, at: Counts) -> bool:
        return self.save_every is not None and at.step % self.save_every == 0

    def total_steps(self, at: Counts, pass_length: int | None, in_pass: int) -> int | None:
        """The step at which the budget is met, if that can be known."""
        if self.last_epoch is None:
            return self.last_step
        length, done = self.steps_per_epoch, at.epoch_step
        if length is None:
            length, done = pass_length, in_pass
        if length is None:
            return None
        return at.step + (self.last_epoch - at.epoch) * length - min(done, length)

    def _next_skipped(self, at: Counts) -> int | None:
        i = bisect.bisect(self.skipped, at.step)
        return self.skipped[i] if i < len(self.skipped) else None


@dataclass
class ChunkSizer:
    """One program's recent speed, from which `steps_per_chunk="auto"` takes its length."""

    steps: float = 0.0
    seconds: float = 0.0

    def observe(self, steps: int, seconds: float) -> None:
        """Add a chunk. Older ones fade by time, as of several read at once the first has it all."""
        kept = 0.5 ** (seconds / CHUNK_SECONDS)
        self.steps = self.steps * kept + steps
        self.seconds = self.seconds * kept + seconds

    def duration(self, steps: int) -> float:
        return steps * self.seconds / self.steps if self.steps else float("inf")

    def length(self) -> int:
        """One step at first, so that the first point shows at once. Then it grows by bounds."""
        return max(1, int(min(CHUNK_SECONDS / max(self.duration(1), 1e-9), 64 * self.steps)))


Sizers = defaultdict[int, ChunkSizer]  # by the programs' identities
