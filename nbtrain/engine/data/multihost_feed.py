"""Batches from several hosts, each of which reads its own rows.

Each process stages its rows on its own devices, which needs no word with the others. Between two
chunks all tell what they have staged, in the exchange that the loop makes anyway.
"""

import functools
import itertools
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from nbtrain._checks import notice
from nbtrain.engine import hosts
from nbtrain.engine.data.feed import GiveUp
from nbtrain.engine.data.host_feed import HostFeed
from nbtrain.engine.data.spec import BatchSlice, BatchSpec
from nbtrain.engine.data.staging import StagingBuffer
from nbtrain.engine.mesh import MeshConfig, put

_OFFERED_STACKS = 32
_UNKNOWN, _MORE, _ENDED, _FAILED = range(4)  # what comes after the stacks that a process offers


@dataclass
class _Stack:
    """A process's staging buffer, as the others know it."""

    taken: int
    count: int
    capacity: int
    rows: int
    kind: int  # a hash of all else about its batches


class MultihostFeed(HostFeed):
    """Feeds the processes' rows in order as one batch. All take each slice together. A training
    pass ends for all when it ends for one. In any other, one that has ended gives no more rows."""

    def __init__(self, data: Any, mesh: MeshConfig, before_reading: Callable[[], None]) -> None:
        self._whole_mesh, self._by_process = mesh, _by_process(mesh)
        self._own_mesh = _own_replicas(self._by_process)
        if self._own_mesh is None and hosts.is_first():
            _say_once_that_it_is_slow(mesh.jax_mesh, mesh.axis)
        alone = MeshConfig(jax.sharding.Mesh(jax.local_devices()[:1], ("data",)), False)
        super().__init__(data, self._own_mesh or alone, before_reading)

    def identify(self) -> tuple[dict[str, Any] | None, int | None]:
        """The settings and the shortest length, so that all processes judge a resume alike."""
        settings, own = super().identify()
        lengths = hosts.from_each(lambda: own)
        return settings, None if None in lengths else min(lengths)

    def offer(self) -> list[int]:
        closed = itertools.takewhile(lambda staged: not staged.open, self._buffers)
        stacks = [_describe(staged) for staged in itertools.islice(closed, _OFFERED_STACKS)]
        after = _FAILED if self._error is not None else _ENDED if self._ended else _UNKNOWN
        after = _MORE if len(stacks) < len(self._buffers) else after
        unused = [0] * 5 * (_OFFERED_STACKS - len(stacks))
        return [after, *itertools.chain(*stacks), *unused]

    def accept(self, offers: np.ndarray) -> None:
        tables = offers[:, 1:].reshape(len(offers), _OFFERED_STACKS, -1).tolist()
        self._offered = [deque(_Stack(*row) for row in table if any(row)) for table in tables]
        self._after = offers[:, 0].tolist()

    def agreed(self) -> int | None:
        return min(sum(one.count - one.taken for one in own) for own in self._offered) or None

    def peek(self, limit: int, give_up: GiveUp | None = None) -> BatchSlice | None:
        coming, final = self._next_comes(), {_FAILED, _ENDED} if self.sets_epochs else {_FAILED}
        if coming - {_ENDED} and not coming & final:
            if (staged := self._head(limit, None)) is not None:
                self._stage(staged)
            if not self.one_shot:
                self._look_ahead()
            self.accept(hosts.exchange(self.offer()))
        if _FAILED in self._next_comes():
            process = self._after.index(_FAILED)
            self._forget_offers()
            self._raise_error()
            raise RuntimeError(f"The data failed on process {process}. See its error.")
        if not (all if self.sets_epochs else any)(self._offered):
            return None
        if self._buffers:
            self._newest = self._buffers[0]
        if all(self._offered):
            self._newest_stacks = [own[0] for own in self._offered]
        staged, pairs = self._newest, zip(self._offered, self._newest_stacks, strict=True)
        stacks = [own[0] if own else replace(last, rows=0) for own, last in pairs]
        if len({one.kind for one in stacks}) > 1:
            raise ValueError(
                "The processes' batches differ in more than their rows. This one's is "
                f"{staged.spec.describe()}. Pad them to one shape."
            )
        if len({one.rows for one in stacks}) > 1 or not self._lies_at_home(staged):
            return self._gathered_slice(staged, [one.rows for one in stacks])
        count = min(limit, *(one.count - one.taken for one in stacks))
        return self._local_slice(staged, stacks, count)

    def spec(self) -> BatchSpec | None:
        batches = self.peek(1)
        return None if batches is None else batches.spec

    def specs(self, count: int) -> list[BatchSpec]:
        return []  # only all processes together know a batch's rows

    def advance(self, count: int) -> None:
        if self._buffers:
            super().advance(count)
        else:
            self.index += count
        for own in filter(None, self._offered):
            own[0].taken += count
            if own[0].taken == own[0].count:
                own.popleft()

    def at_end(self) -> bool:
        if _UNKNOWN in (coming := self._next_comes()) and _ENDED not in coming:
            self._head(1, None)
            self.accept(hosts.exchange(self.offer()))
        if ended := _ENDED in (coming := self._next_comes()) and _FAILED not in coming:
            self.length = None if self.one_shot else self.index
        return ended

    def prefetch(self, count: int, give_up: GiveUp, *, last: bool) -> bool:
        """Stage the batches without giving up, so that all processes cut their stacks alike."""
        staged = super().prefetch(count, lambda: False, last=last)
        if staged and not (last and self.one_shot):
            self._look_ahead()
        return staged

    def seek(self, passes: int, index: int, iterator_state: Any = None) -> None:
        super().seek(passes, index, iterator_state)
        self._forget_offers()

    def recover(self, *, signalled: bool) -> None:
        super().recover(signalled=signalled)
        self._forget_offers()

    def _end_pass(self) -> None:
        """End the pass, but leave the length to `at_end`: another process's data may end sooner."""
        length = self.length
        super()._end_pass()
        self.length = length

    def _forget_offers(self) -> None:
        self._offered, self._after = [deque[_Stack]()], [_UNKNOWN]

    def _next_comes(self) -> set[int]:
        """What comes next for the processes whose offers are used up."""
        return {after for own, after in zip(self._offered, self._after, strict=True) if not own}

    def _look_ahead(self) -> None:
        """Read one batch more, which tells whether the pass ends with the staged ones."""
        if self._can_read() and not (self._buffers and self._buffers[-1].open):
            self._read(1, None)

    def _stage(self, staged: StagingBuffer) -> None:
        try:
            staged.close()
        except ValueError as error:  # it takes the place of this buffer and the later ones
            self._buffers = deque(itertools.takewhile(lambda x: x is not staged, self._buffers))
            self._error = error
        else:
            if self._lies_at_home(staged):
                staged.send()

    def _lies_at_home(self, staged: StagingBuffer) -> bool:
        return self._own_mesh is not None and staged.spec.rows % self._own_mesh.num_replicas == 0

    def _local_slice(self, staged: StagingBuffer, stacks: list[_Stack], count: int) -> BatchSlice:
        rows, capacity = staged.spec.rows, min(one.capacity for one in stacks)
        spec = staged.spec.with_rows(rows * len(stacks), capacity)
        own, start = staged.send(), staged.taken
        if len({(one.taken, one.capacity) for one in stacks}) > 1:  # as after uneven rows
            moved = (np.roll(buffer, -start, axis=0)[:capacity] for buffer in staged.buffers)
            own, start = [jax.device_put(x, y.sharding) for x, y in zip(moved, own, strict=True)], 0
        joined = [
            jax.make_array_from_single_device_arrays(
                struct.shape, struct.sharding, [shard.data for shard in array.addressable_shards]
            )
            for array, struct in zip(own, spec.stack(self._by_process), strict=True)
        ]
        # If the mesh has its replicas in another order, the devices swap their rows.
        structs = spec.stack(self._whole_mesh)
        stack = [put(array, struct.sharding) for array, struct in zip(joined, structs, strict=True)]
        return BatchSlice(spec, stack, [], start, count, staged.is_bulky)

    def _gathered_slice(self, staged: StagingBuffer, rows: list[int]) -> BatchSlice:
        """One whole batch on all processes, since uneven rows belong to other ones' replicas."""
        leaves = []
        for buffer in staged.buffers:
            own = buffer[min(staged.taken, staged.count - 1), ...]  # if ended, for its shape
            if own.ndim:
                padded = np.resize(own[: staged.spec.rows], (max(rows), *own.shape[1:]))
                parts = zip(hosts.gather(padded), rows, strict=True)
                own = np.concatenate([part[:count] for part, count in parts])
            leaves.append(own)
        spec = staged.spec._replace(shapes=tuple(leaf.shape for leaf in leaves))
        whole = StagingBuffer(leaves, spec, self._whole_mesh, None, capacity=1)
        return BatchSlice(whole.spec, whole.send(), [], 0, 1)


def _describe(staged: StagingBuffer) -> list[int]:
    """The fields of a `_Stack`."""
    spec = staged.spec
    rest = spec.treedef, [shape[1:] for shape in spec.shapes], spec.dtypes
    kind = zlib.crc32(repr(rest).encode()) >> 1
    return [staged.taken, staged.count, spec.capacity, spec.rows, kind]


def _by_process(mesh: MeshConfig) -> MeshConfig:
    """The mesh with its replicas in the order of their processes. On a pod, `jax.make_mesh` has
    them in the order of the chips' links."""
    order = np.argsort([devices[0].process_index for devices in mesh.replicas], kind="stable")
    names = mesh.jax_mesh.axis_names
    devices = mesh.jax_mesh.devices.take(order, names.index(mesh.axis))
    return MeshConfig(jax.sharding.Mesh(devices, names), False, mesh.axis)


@functools.cache
def _say_once_that_it_is_slow(mesh: jax.sharding.Mesh, axis: str) -> None:
    notice(
        f"on the mesh {dict(mesh.shape)}, an iterable's batches travel one at a time, which is "
        f"slow. For whole chunks, each position on the axis {axis!r} must lie within one process, "
        "and all processes must hold equally many. Pass such a mesh, or use nbtrain.Arrays."
    )


def _own_replicas(mesh: MeshConfig) -> MeshConfig | None:
    """This process's part of the mesh, if the processes hold equal shares of it, in order."""
    each, rest = divmod(mesh.num_replicas, jax.process_count())
    if rest or any(
        device.process_index != replica // each
        for replica, devices in enumerate(mesh.replicas)
        for device in devices
    ):
        return None
    own = mesh.replicas[jax.process_index() * each :][:each]
    return MeshConfig(jax.sharding.Mesh(np.array(own), ("data", "rest")), False)
