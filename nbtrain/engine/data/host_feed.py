"""Batches from the host, stacked and sent to the devices while these work.

A blocking fit runs the loader on its own thread, between a dispatch and the wait for it. So its
exceptions, its signals and its connections behave as they do in a plain loop.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from nbtrain._checks import warn
from nbtrain.engine import errors, jax_internals
from nbtrain.engine.data import epochs, sources
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.batches import Columns
from nbtrain.engine.data.feed import Feed, GiveUp
from nbtrain.engine.data.spec import BatchSlice, BatchSpec
from nbtrain.engine.data.staging import StagingBuffer
from nbtrain.engine.interrupts import StalledError, interruptible, read_from_a_loader
from nbtrain.engine.mesh import MeshConfig
from nbtrain.engine.state import DataPosition

_STAGED_BYTES = 256 * 2**20  # or two stacks, if those are more
_ASKING_PERIOD = 0.001
_END: Any = object()


class HostFeed(Feed):
    """Feeds any iterable. What it has read ahead stays here for the next chunk, or the next fit.

    `before_reading` makes the user's model current, since a loader may read it, as in self-play.
    """

    def __init__(
        self,
        data: Any,
        mesh: MeshConfig,
        before_reading: Callable[[], None],
        arrays: Arrays | None = None,
    ) -> None:
        super().__init__(data, arrays)
        self._buffers: deque[StagingBuffer] = deque()
        self._mesh, self._before_reading = mesh, before_reading
        self._interrupted = self._has_met_empty = False
        self._iterator: Iterator[Any] | None = None
        self.seek(0, 0)

    @property
    def holds_batches(self) -> bool:
        return bool(self._buffers)

    def position(self) -> DataPosition:
        at = super().position()._replace(iterator_state=self.iterator_state)
        if at.loader_random or at.batch:
            return at
        return at._replace(loader_random=epochs.random_states(self.data))  # the pass is yet to open

    def spec(self) -> BatchSpec | None:
        staged = self._head(1, None)
        if staged is None:
            self._raise_error()
        return None if staged is None else staged.spec

    def specs(self, count: int) -> list[BatchSpec]:
        return [self._buffers[0].spec] if self._buffers and count > 0 else []

    def peek(self, limit: int, give_up: GiveUp | None = None) -> BatchSlice | None:
        """Up to `limit` staged batches. A loader's error comes after the batches before it."""
        staged = self._head(limit, give_up)
        if staged is None:
            self._raise_error()
            return None
        size = min(limit, staged.count - staged.taken)
        stack = staged.send()  # first, since that settles the spec
        return BatchSlice(staged.spec, stack, [], staged.taken, size, staged.is_bulky)

    def advance(self, count: int) -> None:
        self.index += count
        staged = self._buffers[0]
        staged.taken += count
        self._iterator_state = staged.iterator_state
        if staged.taken == staged.count:
            self._buffers.popleft()
            if self.held is not None:
                self.held.retire(staged)

    def next_pass(self) -> None:
        super().next_pass()
        if self.sets_epochs:
            interruptible(epochs.end_epoch, self.data)

    def at_end(self) -> bool:
        return self._head(1, None) is None and self._error is None

    def prefetch(self, count: int, give_up: GiveUp, *, last: bool) -> bool:
        room = max(_STAGED_BYTES, 2 * self._mesh.room_for_a_stack() * self._mesh.num_replicas)
        while self._can_read() and self._read_index - self.index < count:
            if give_up() or sum(staged.nbytes for staged in self._buffers) > room:
                return False
            self._read(count - (self._read_index - self.index), give_up)
            for staged in list(self._buffers):
                if not staged.open and staged.stack is None:
                    self._stage(staged)
        if self._buffers:
            self._stage(self._buffers[-1])
        return True

    def seek(self, passes: int, index: int, iterator_state: Any = None) -> None:
        if self.one_shot and self._iterator is not None and iterator_state is None:
            return  # it cannot go back, and skipping would lose batches
        super().seek(passes, index)
        self._read_index, self._iterator_state = index, iterator_state
        self._buffers = deque()
        self._iterator, self._ended = None, False
        self._error: BaseException | None = None

    @property
    def iterator_state(self) -> Any:
        return self._buffers[0].iterator_state if self._buffers else self._iterator_state

    def recover(self, *, signalled: bool) -> None:
        self._interrupted |= signalled and not self.one_shot
        if self._error is not None and (signalled or isinstance(self._error, StalledError)):
            self._error, self._iterator = None, self._iterator if self.one_shot else None

    def _stage(self, staged: StagingBuffer) -> None:
        with contextlib.suppress(ValueError):  # it is raised again when the buffer's turn comes
            staged.send()

    def _can_read(self) -> bool:
        return not self._ended and self._error is None

    def _head(self, limit: int, give_up: GiveUp | None) -> StagingBuffer | None:
        if not self._buffers and self._can_read():
            self._read(1, None)
        if self._buffers and (staged := self._buffers[0]).open and self._can_read():
            self._read(min(limit + staged.taken, staged.spec.capacity) - staged.count, give_up)
        return self._buffers[0] if self._buffers else None

    def _read(self, count: int, give_up: GiveUp | None) -> None:
        """Read up to `count` batches. It returns early once a buffer has been started."""
        try:
            read_from_a_loader(self._read_batches, count, give_up)
        except BaseException as error:
            if self._interrupted and isinstance(error, Exception):
                self._iterator = None
                return self._read(1, give_up)
            self._error = error

    def _read_batches(self, count: int, give_up: GiveUp | None) -> None:
        staged = self._buffers[-1] if self._buffers and self._buffers[-1].open else None
        self._before_reading()
        if self._iterator is None:
            self._interrupted = False
            self._iterator = interruptible(self._open_pass)
        iterator = self._iterator
        at = staged.iterator_state if staged else sources.state_of(iterator, self._read_index)
        ask_at = math.inf if give_up is None else 0.0
        last = self._read_index + count
        while self._read_index < last:
            if (now := time.perf_counter()) > ask_at:  # asking costs more than a small batch
                ask_at = now + _ASKING_PERIOD
                if give_up is not None and give_up():
                    return
            batch = interruptible(next, iterator, _END)
            if batch is _END:
                return self._end_pass()
            self.last_read = batch
            if staged is None or not staged.add(*jax_internals.flatten(batch)):
                if (columns := Columns.of(batch)).is_empty:
                    self._pass_over()
                    continue
                leaves, spec = columns.for_the_devices("batch")
                is_first = staged is None or not staged.add(leaves, spec.treedef)
                if is_first:
                    self._start_buffer(leaves, spec, at)
                if self.held is not None:
                    self._buffers[-1].keep_on_the_host(columns)
                if is_first:
                    return
            assert staged is not None
            self._read_index += 1
            if not staged.open:
                return

    def _open_pass(self) -> Iterator[Any]:
        """The pass's iterator. A begun pass keeps its loader's epoch of then, or is left alone."""
        iterable = sources.iterable_of(self.data) if self.arrays is None else self.arrays
        if self.sets_epochs and not self.one_shot:
            epochs.catch_up(iterable, self.passes)
            wanted = self.loader_epoch if self._read_index else self.passes
            self.loader_epoch = epochs.set_epoch(iterable, wanted)
            if self.loader_random is not None:
                epochs.set_random_states(iterable, self.loader_random, self.passes)
            else:
                self.loader_random = epochs.random_states(iterable)
        return sources.open_pass(iterable, self.passes, self._read_index, self.iterator_state)

    def _pass_over(self) -> None:
        if not self._has_met_empty:
            self._has_met_empty = True
            warn(
                f"The data yielded a batch with nothing in it, after {self._read_index} others. "
                "Such batches are passed over, and are no steps."
            )

    def _start_buffer(self, leaves: list[Any], spec: BatchSpec, iterator_state: Any) -> None:
        if self._buffers:
            self._buffers[-1].open = False
        self._buffers.append(StagingBuffer(leaves, spec, self._mesh, iterator_state))
        if self.held is not None:
            self.held.add(self.passes, self._read_index, self._buffers[-1])
        self._read_index += 1

    def _end_pass(self) -> None:
        if self._read_index == 0 and self._has_met_empty:
            raise ValueError("Every batch of the data was empty. Check its filter or collate_fn.")
        if self._read_index == 0:
            raise ValueError(
                "The data yielded no batch. If it is an iterator that was used up, make a new "
                "one, or pass a function that does."
            )
        self._ended = True
        if self.held is not None:
            self.held.end_pass(self.passes, self._read_index)
        self.length = None if self.one_shot else self._read_index

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            if not self.one_shot:  # a generator that raised is dead: the next fit opens it anew
                self._iterator = None
            with errors.arising_in(errors.DATA):
                raise error
