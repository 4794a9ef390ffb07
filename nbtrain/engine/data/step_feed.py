"""The feed of a job that draws its own examples. It only counts the steps."""

import jax

from nbtrain.engine.batch_nodes import NoBatch
from nbtrain.engine.data.feed import Feed, GiveUp
from nbtrain.engine.data.sources import NoData
from nbtrain.engine.data.spec import BatchSlice, BatchSpec
from nbtrain.engine.state import DataPosition

_STEPS_AT_ONCE = 4096


class StepFeed(Feed):
    never_waits = True

    def __init__(self, data: NoData) -> None:
        super().__init__(data)
        self._spec = BatchSpec(jax.tree.structure(NoBatch()), (), (), data.value or _STEPS_AT_ONCE)

    def position(self) -> DataPosition:
        return super().position()._replace(without_data=True)

    def spec(self) -> BatchSpec | None:
        return None if self.at_end() else self._spec

    def specs(self, count: int) -> list[BatchSpec]:
        return [self._spec] * (count > 0)

    def peek(self, limit: int, give_up: GiveUp | None = None) -> BatchSlice | None:
        size = min(limit, self._spec.capacity)
        return None if self.at_end() else BatchSlice(self._spec, [], [], 0, size)

    def at_end(self) -> bool:
        return bool(self.index == self.data.value)

    def prefetch(self, count: int, give_up: GiveUp, *, last: bool) -> bool:
        return True
