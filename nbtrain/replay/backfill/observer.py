"""Steps that give further values, while the run's own program moves the state."""

from typing import Any

import numpy as np

from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.spec import BatchSlice
from nbtrain.engine.execute import results
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.execute.results import Dispatch
from nbtrain.engine.step.steps import Step
from nbtrain.replay.history import History

_GROWTH = 1.25


class Observer(Executor):
    """Runs each slice of batches twice: with the step that it is given, on a copy of the state, and
    with the run's own step `train`, under `mover`.

    Further outputs can change how XLA fuses a step, and so its last bits. The copy would drift from
    the run, so a slice ends where its metrics leave the record, and the next takes a new copy.
    """

    def __init__(self, mover: Executor, train: Step, history: History, *, guard: bool) -> None:
        super().__init__(mover.live, guard=guard)
        self.mover, self._train, self._history = mover, train, history
        self.made: list[Dispatch] = []  # by the mover, and not yet checked
        self.redefined: str | None = None  # a metric that the two steps compute differently
        self.tolerance = 0.0  # by more than this share
        self._limit: float = np.inf

    def run(
        self, step: Step, feed: Feed, batches: BatchSlice, carry: dict[str, Any], skip: bool = False
    ) -> Dispatch:
        if not step.training:
            return super().run(step, feed, batches, carry, skip)
        own, program = (
            self.mover.prepare(self._train, batches.spec),
            self.prepare(step, batches.spec),
        )
        before, sums = self.live.value.counts.step, dict(carry)
        size = int(min(batches.size, own.capacity, self._limit))
        seen = self._look(program, batches._replace(size=size), carry, skip)
        values = {k: x for k, x in _per_step(seen).items() if k in own.means}
        if (departure := self._history.first_departure(before + seen.count, values)) is None:
            self._limit = self._limit * _GROWTH + 0.25
        elif (count := max(1, departure - 1 - before)) < seen.count:
            carry.clear()
            carry.update(sums)
            seen, self._limit = (
                self._look(program, batches._replace(size=count), carry, skip),
                count,
            )
        self.made.append(
            self.mover.run(self._train, feed, batches._replace(size=seen.count), {}, skip)
        )
        if departure == before + 1 and step.function is not self._train.function:
            true = _per_step(self.made[-1])
            for name, x in values.items():
                if not np.isclose(x[0], true[name][0], self.tolerance, equal_nan=True):
                    self.redefined = self.redefined or name
        return seen

    def _look(
        self, program: ChunkProgram, batches: BatchSlice, carry: dict[str, Any], skip: bool
    ) -> Dispatch:
        live = self.live
        live.make_donatable(program.written)
        before = live.value
        try:
            live.update(leaves=live.copies(program.written))
            return self.dispatch(program, batches, 0, carry, skip)
        finally:
            live.value = before


@np.errstate(all="ignore")
def _per_step(dispatch: Dispatch) -> dict[str, np.ndarray]:
    return results.read([dispatch]).per_step()
