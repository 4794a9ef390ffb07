"""The newest batches that a loader has given, which a replay can have without asking it again."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbtrain.engine.data.staging import StagingBuffer
from nbtrain.engine.errors import UnreachableError

MAX_BYTES = 64 * 2**20
_MAX_STACKS = 4096


class _Held(NamedTuple):
    passes: int
    first: int
    staged: StagingBuffer


class HeldBatches:
    """The staging buffers of one feed, by their place in the data. It stands in for that data."""

    def __init__(self) -> None:
        self._stacks: deque[_Held] = deque()
        self._lengths: dict[int, int] = {}  # of the passes that have ended
        self._retired: deque[tuple[StagingBuffer, int]] = deque()
        self._retired_bytes = 0

    def __iter__(self) -> Iterator[Any]:
        return self._batches(0, 0)

    def add(self, passes: int, first: int, staged: StagingBuffer) -> None:
        self._stacks.append(_Held(passes, first, staged))

    def retire(self, staged: StagingBuffer) -> None:
        """Count a buffer that the feed is done with against the budget, and drop the oldest."""
        self._retired.append((staged, nbytes := staged.retire()))
        self._retired_bytes += nbytes
        while self._retired_bytes > MAX_BYTES or len(self._retired) > _MAX_STACKS:
            oldest, nbytes = self._retired.popleft()
            self._retired_bytes -= nbytes
            while self._stacks and (gone := self._stacks.popleft()).staged is not oldest:
                self._lengths.pop(gone.passes - 1, None)

    def end_pass(self, passes: int, length: int) -> None:
        self._lengths[passes] = length

    def _batches(self, number: int, index: int) -> Iterator[Any]:
        while index != self._lengths.get(number):
            held = (x for x in reversed(self._stacks) if x.passes == number and x.first <= index)
            if (found := next((x for x in held if index < x.first + x.staged.count), None)) is None:
                raise UnreachableError(
                    "A replay needs the training data again, and those batches are no longer held. "
                    "Reading this kind of data again could change it, so pass it as data=: best a "
                    "fresh one, which starts from its beginning."
                )
            yield from map(found.staged.batch, range(index - found.first, found.staged.count))
            index = found.first + found.staged.count
