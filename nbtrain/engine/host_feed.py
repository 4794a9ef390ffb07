"""Batches from the host, stacked and sent to the devices while these work.

The loader runs on the fit's own thread, between a dispatch and the wait for it. So its exceptions,
its signals and its connections behave as they do in a plain loop.
"""

from __future__ import annotations

import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nbtrain.engine import hosts, sources
from nbtrain.engine.batches import Block, Form, check_range, to_arrays
from nbtrain.engine.control import breakable
from nbtrain.engine.layout import Layout, put

_STACK_BYTES = 4 * 2**20
_STACK_BATCHES = 1024
_STAGED_BYTES = 256 * 2**20
_ASKING_PERIOD = 0.001
_END: Any = object()


class _Pile:
    """Consecutive batches of one form. Each is copied at once: a loader may reuse its buffers."""

    def __init__(self, leaves: list[Any], form: Form, layout: Layout, anchor: Any) -> None:
        capacity = min(_STACK_BATCHES, max(1, _STACK_BYTES // max(1, form.batch_bytes)))
        self.form = form._replace(capacity=capacity)
        self.anchor = anchor
        self.count = self.taken = 0
        self.open = True
        self.stack: list[Any] | None = None
        self.structs = self.form.stack(layout)
        self.buffers = [_aligned(struct.shape, struct.dtype) for struct in self.structs]
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers)
        self._slots = [
            (buffer[:, : leaf.shape[0]] if leaf.ndim else buffer, leaf.shape, leaf.dtype)
            for buffer, leaf in zip(self.buffers, leaves, strict=True)
        ]
        # Integers are narrowed only when the pile is full, where one check covers all of them.
        self._wide = [
            i for i, x in enumerate(leaves) if x.dtype.kind in "iu" and x.dtype != form.dtypes[i]
        ]
        self._narrow = [self._slots[i][0] for i in self._wide]
        for i in self._wide:
            slot, shape, dtype = self._slots[i]
            self._slots[i] = np.empty(slot.shape, dtype), shape, dtype

    def add(self, leaves: list[Any], treedef: Any) -> bool:
        if not self.open or treedef != self.form.treedef:
            return False
        count = self.count
        for leaf, (slot, shape, dtype) in zip(leaves, self._slots):  # noqa: B905 (hot; same tree)
            if type(leaf) is not np.ndarray or leaf.shape != shape or leaf.dtype != dtype:
                return False
            slot[count] = leaf
        self.count = count + 1
        self.open = self.count < self.form.capacity
        return True

    def close(self) -> None:
        self.open = False
        for i, narrow in zip(self._wide, self._narrow, strict=True):
            values = self._slots[i][0][: self.count]
            check_range(list(self.form.describe())[i], values, narrow.dtype)
            narrow[: self.count] = values
        self._wide, self._narrow = [], []

    def send(self) -> list[Any]:
        if self.stack is None:
            self.close()
            pairs = zip(self.buffers, self.structs, strict=True)
            self.stack = [put(buffer, struct.sharding) for buffer, struct in pairs]
        return self.stack


class HostFeed:
    """Feeds any iterable. What it has read ahead stays here for the next chunk, or the next fit."""

    def __init__(self, data: Any, layout: Layout) -> None:
        self.data = data
        self.one_shot = isinstance(data, Iterator)
        self.length = sources.length(data)
        self.before_reading: Callable[[], None] = lambda: None
        self._layout = layout
        self._interrupted = False
        self._iterator: Iterator[Any] | None = None
        self.seek(0, 0)

    @property
    def holds_batches(self) -> bool:
        return bool(self._piles)

    def form(self) -> Form | None:
        """The next batch's, or None at the pass's end."""
        pile = self._head(1, None)
        if pile is None:
            self._raise_error()
        return None if pile is None else pile.form

    def forms(self, count: int) -> list[Form]:
        """Those of the next `count` batches, as far as they are known without reading."""
        return [self._piles[0].form] if self._piles and count > 0 else []

    def peek(self, limit: int, give_up: Callable[[], bool] | None = None) -> Block | None:
        """Up to `limit` of the next batches, or None at the pass's end. `give_up` is asked between
        batches. A loader's error comes after the batches before it."""
        pile = self._head(limit, give_up)
        if pile is None:
            self._raise_error()
            return None
        return Block(pile.form, pile.send(), [], pile.taken, min(limit, pile.count - pile.taken))

    def advance(self, count: int) -> None:
        self.index += count
        pile = self._piles[0]
        pile.taken += count
        self._anchor = pile.anchor
        if pile.taken == pile.count:
            self._piles.popleft()

    def at_end(self) -> bool:
        return self._head(1, None) is None and self._error is None

    def prefetch(self, count: int, give_up: Callable[[], bool]) -> bool:
        """Stage the next `count` batches. False if it gave up first."""
        while self._can_read() and self._read_index - self.index < count:
            if give_up() or sum(pile.nbytes for pile in self._piles) > _STAGED_BYTES:
                return False
            self._read(count - (self._read_index - self.index), give_up)
            for pile in self._piles:
                if not pile.open and pile.stack is None:
                    self._stage(pile)
        if self._piles:
            self._stage(self._piles[-1])
        return True

    def seek(self, passes: int, index: int, anchor: Any = None) -> None:
        if self.one_shot and self._iterator is not None and anchor is None:
            return  # it cannot go back, and skipping would lose batches
        self.passes, self.index, self._read_index, self._anchor = passes, index, index, anchor
        self._piles: deque[_Pile] = deque()
        self._iterator, self._ended = None, False
        self._error: BaseException | None = None

    def anchor(self) -> Any:
        return self._piles[0].anchor if self._piles else self._anchor

    def recover(self) -> None:
        """A signal has ended the fit. It may have hit the loader or its workers too."""
        self._interrupted = not self.one_shot
        if self._error is not None:
            self._error, self._iterator = None, self._iterator if self.one_shot else None

    def _stage(self, pile: _Pile) -> None:
        try:
            pile.send()
        except ValueError:  # raised again when the pile's turn comes
            return

    def _can_read(self) -> bool:
        return not self._ended and self._error is None

    def _head(self, limit: int, give_up: Callable[[], bool] | None) -> _Pile | None:
        if not self._piles and self._can_read():
            self._read(1, None)
        if self._piles and (pile := self._piles[0]).open and self._can_read():
            self._read(min(limit + pile.taken, pile.form.capacity) - pile.count, give_up)
        return self._piles[0] if self._piles else None

    def _read(self, count: int, give_up: Callable[[], bool] | None) -> None:
        """Read up to `count` batches. It returns early once a pile has been started."""
        flatten = jax.tree_util.default_registry.flatten
        pile = self._piles[-1] if self._piles and self._piles[-1].open else None
        try:
            self.before_reading()
            if self._iterator is None:
                self._interrupted = False
                start = self.data, self.passes, self._read_index, self.anchor()
                self._iterator = breakable(sources.open_pass, *start)
            iterator = self._iterator
            anchor = pile.anchor if pile else sources.anchor_of(iterator, self._read_index)
            ask_at = math.inf if give_up is None else 0.0
            for _ in range(count):
                if (now := time.perf_counter()) > ask_at:  # asking costs more than a small batch
                    ask_at = now + _ASKING_PERIOD
                    if give_up is not None and give_up():
                        return
                batch = breakable(next, iterator, _END)
                if batch is _END:
                    return self._end_pass()
                if pile is None or not pile.add(*flatten(batch)):
                    leaves, form = to_arrays(batch, "batch")
                    if pile is None or not pile.add(leaves, form.treedef):
                        return self._start_pile(leaves, form, anchor)
                self._read_index += 1
                if not pile.open:
                    return
        except BaseException as error:
            if self._interrupted and isinstance(error, Exception):
                self._iterator = None
                return self._read(1, give_up)
            self._error = error

    def _start_pile(self, leaves: list[Any], form: Form, anchor: Any) -> None:
        if self._piles:
            self._piles[-1].open = False
        self._piles.append(_Pile(leaves, form, self._layout, anchor))
        self._piles[-1].add(leaves, form.treedef)
        self._read_index += 1

    def _end_pass(self) -> None:
        if self._read_index == 0:
            raise ValueError(
                "The data yielded no batch. If it is an iterator that was used up, make a new "
                "one, or pass a function that does."
            )
        self._ended = True
        self.length = None if self.one_shot else self._read_index

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            if not self.one_shot:  # a generator that raised is dead: the next fit opens it anew
                self._iterator = None
            raise error


class HostsFeed(HostFeed):
    """Each process reads its own rows, and a batch is theirs in order. All take each block
    together, so a pass ends for all when it ends for one."""

    def peek(self, limit: int, give_up: Callable[[], bool] | None = None) -> Block | None:
        pile = self._head(limit, None)
        mine = [0, 0, 0, self._error is not None]
        if pile is not None:
            try:
                pile.close()
                rest = pile.form.treedef, [s[1:] for s in pile.form.shapes], pile.form.dtypes
                kind = zlib.crc32(repr(rest).encode()) >> 1
                mine = [min(limit, pile.count - pile.taken), pile.form.rows, kind, False]
            except ValueError as error:
                self._error, mine[3] = error, True
        counts, rows, kinds, failed = hosts.exchange(mine).T
        if failed.any():
            self._raise_error()
            raise RuntimeError(f"The data failed on process {failed.argmax()}. See its error.")
        if pile is None or not counts.all():
            return None
        if (kinds != kinds[0]).any():
            raise ValueError(
                "The processes' batches differ in more than their rows. This one's is "
                f"{pile.form.describe()}. Pad them to one shape."
            )
        if (rows == rows[0]).all() and self._rows_lie_at_home(int(rows[0])):
            return self._local_block(pile, int(counts.min()))
        return self._gathered_block(pile, rows)

    def form(self) -> Form | None:
        block = self.peek(1)
        return None if block is None else block.form

    def at_end(self) -> bool:
        return hosts.anyone(super().at_end())

    def anchor(self) -> Any:
        return None  # each process has its own state, and a checkpoint has one position

    def _stage(self, pile: _Pile) -> None:
        """Nothing can be sent before the processes have agreed on the block."""

    def _rows_lie_at_home(self, rows: int) -> bool:
        layout, processes = self._layout, jax.process_count()
        return (
            rows * processes % layout.num_replicas == 0 == layout.num_replicas % processes
            and all(
                device.process_index == r * processes // layout.num_replicas
                for r, devices in enumerate(layout.replicas)
                for device in devices
            )
        )

    def _local_block(self, pile: _Pile, count: int) -> Block:
        rows = pile.form.rows
        form = pile.form.with_rows(rows * jax.process_count(), pile.form.capacity)
        stack = []
        for buffer, struct in zip(pile.buffers, form.stack(self._layout), strict=True):
            local = np.roll(buffer[:, :rows] if buffer.ndim > 1 else buffer, -pile.taken, axis=0)
            stack.append(
                jax.make_array_from_process_local_data(struct.sharding, local, struct.shape)
            )
        return Block(form, stack, [], 0, count)

    def _gathered_block(self, pile: _Pile, rows: np.ndarray) -> Block:
        """Uneven rows belong to other processes' replicas, so all get the whole batch."""
        leaves = []
        for buffer in pile.buffers:
            own = buffer[pile.taken, ...]
            if own.ndim:
                padded = np.resize(own[: pile.form.rows], (rows.max(), *own.shape[1:]))
                parts = zip(hosts.gather(padded), rows, strict=True)
                own = np.concatenate([part[:count] for part, count in parts])
            leaves.append(own)
        form = pile.form._replace(shapes=tuple(leaf.shape for leaf in leaves))
        whole = _Pile(leaves, form, self._layout, None)
        whole.add(leaves, form.treedef)
        return Block(whole.form, whole.send(), [], 0, 1)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes a buffer at a multiple of 64 bytes without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
