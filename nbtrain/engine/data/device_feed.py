"""The feed of an `Arrays` that lies on the devices. Only row numbers travel."""

import functools
from typing import Any

import numpy as np

from nbtrain.engine import disk_cache
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.feed import Feed, GiveUp
from nbtrain.engine.data.spec import BatchSlice, BatchSpec, take_rows
from nbtrain.engine.mesh import MeshConfig, no_context_mesh, put

# Small batches are gathered once for the whole pass: inside the loop a gather's fixed cost would
# weigh on a short step. Larger ones are gathered step by step, which needs no second copy.
_DEALT_BATCH_BYTES = 64 * 2**10
_DEALT_BYTES = 64 * 2**20


class DeviceFeed(Feed):
    never_waits = True

    arrays: Arrays

    def __init__(self, given: Arrays, data: Arrays, mesh: MeshConfig) -> None:
        super().__init__(given, data)
        self._mesh, self._count = mesh, len(data)
        self._dealt: tuple[int, list[list[Any]]] | None = None
        whole = data._contents.whole
        full, rest = divmod(data._rows, data._batch_size)
        # A pass is its full batches, and then perhaps a short one: their counts and their rows.
        parts = (full, data._batch_size), (len(data) - full, rest)
        self._parts = [part for part in parts if part[0]]
        batch_bytes = whole.batch_bytes * self._parts[0][1] / data._rows
        dealt = batch_bytes <= _DEALT_BATCH_BYTES * mesh.num_replicas
        dealt = dealt and self.resident_bytes <= _DEALT_BYTES
        base = whole._replace(pool_rows=None if dealt else data._rows)
        self._specs = [base.with_rows(rows, n) for n, rows in self._parts]

    @property
    def resident_bytes(self) -> int:
        return int(self.arrays._contents.whole.device_bytes(self._mesh))

    def spec(self) -> BatchSpec | None:
        return None if self.at_end() else self._specs[self.index >= self._parts[0][0]]

    def specs(self, count: int) -> list[BatchSpec]:
        full = self._parts[0][0]
        firsts = (self.index, max(self.index, full), self._count)  # of a stretch of one spec
        coming = (index for index in firsts if index < self.index + count)
        return list(dict.fromkeys(self._specs[index % self._count >= full] for index in coming))

    def peek(self, limit: int, give_up: GiveUp | None = None) -> BatchSlice | None:
        if self.at_end():
            return None
        which = int(self.index >= self._parts[0][0])
        spec, size = self._specs[which], self._parts[which][0]
        begin = self.index - which * self._parts[0][0]
        pool = [] if spec.pool_rows is None else self.arrays._contents.pool.on(self._mesh)
        return BatchSlice(spec, self._stacks()[which], pool, begin, min(limit, size - begin))

    def at_end(self) -> bool:
        return self.index >= self._count

    def prefetch(self, count: int, give_up: GiveUp, *, last: bool) -> bool:
        self._stacks()
        return True

    def _stacks(self) -> list[list[Any]]:
        number = self.passes if self.arrays._shuffle else 0
        if self._dealt is None or self._dealt[0] != number:
            mesh, self._dealt = self._mesh, None
            order, tables = self.arrays._order(number), []
            for count, size in self._parts:
                table = np.zeros((count, mesh.padded(size)), np.int32)
                table[:, :size] = order[: count * size].reshape(-1, size)
                tables.append(table)
                order = order[count * size :]
            rows = mesh.by_rows(1)
            if self._specs[0].pool_rows is not None:
                stacks = [[put(table, rows)] for table in tables]
            else:
                given = [put(table, rows) for table in tables] if mesh.several_hosts else tables
                deal = _dealer(mesh.replicated, rows, self.arrays._contents.whole.shapes)
                with no_context_mesh():
                    stacks = deal(self.arrays._contents.pool.on(mesh), given)
            self._dealt = number, stacks
        return self._dealt[1]


@functools.lru_cache(16)
def _dealer(replicated: Any, rows: Any, shapes: tuple[tuple[int, ...], ...]) -> Any:
    def deal(pool: list[Any], tables: list[Any]) -> list[list[Any]]:
        return [take_rows(pool, table, shapes) for table in tables]

    return disk_cache.jit(deal, in_shardings=(replicated, rows), out_shardings=rows)
