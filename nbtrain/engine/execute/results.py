"""From the device's sums to the values in events: one reduction for training and evaluation.

Every sum here is in float64 and strictly in order, so that no value depends on where chunks end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.state import Change, MetricAccumulator
from nbtrain.engine.step.probes import ROW_LOSSES


@dataclass(slots=True)
class Dispatch:
    """The results of one call of a program, which may still be on their way."""

    program: ChunkProgram
    count: int
    table: Any
    tensors: dict[str, Any]
    changes: tuple[Change, ...]  # of the run, which its first step is the first to have
    discarded: bool = False

    def skipped(self) -> np.ndarray:
        """For each step, whether its update was left out."""
        return (self.faults() != 0) | self.discarded

    def faults(self) -> np.ndarray:
        """For each step, why the program has skipped it, or 0."""
        self.fetch()
        return self.table[:, 0, -1] if self.program.may_skip else np.zeros(self.count)

    def is_ready(self) -> bool:
        return isinstance(self.table, np.ndarray) or bool(self.table.is_ready())

    def fetch(self) -> None:
        """Bring the results to the host, which waits for the device here."""
        if isinstance(self.table, np.ndarray):
            return
        table = np.asarray(self.table)[: self.count]
        tensors = {name: np.asarray(self.tensors[name]) for name in self.program.tensors}
        for name, tensor in self.program.tensors.items():
            if tensor.reduce == "each":
                tensors[name] = tensors[name][: self.count].copy()
        self.table, self.tensors = table, tensors


def _add_up(values: np.ndarray, axis: Literal[2, -1]) -> np.ndarray:
    if values.shape[axis] > 1:
        values = np.add.accumulate(values, axis=axis)  # np.sum picks its order by the shape
    return values[..., -1] if axis == -1 else values[:, :, -1]


@dataclass(frozen=True)
class Readout:
    """Consecutive steps. `by_replica` is `[2, metrics, replicas, steps]`: sums, then weights."""

    names: dict[str, bool]  # whether each metric is known for each replica
    by_replica: np.ndarray
    pooled: np.ndarray  # [2, metrics, steps]
    rows: np.ndarray
    each: dict[str, np.ndarray]
    dtype: Any
    skipped: np.ndarray  # bools

    def per_step(self) -> dict[str, np.ndarray]:
        return dict(zip(self.names, _ratio(self.pooled).astype(self.dtype), strict=True))

    def weightless(self) -> dict[str, np.ndarray]:
        """For each metric that has steps whose weights are all zero, which those are."""
        empty = self.pooled[1] == 0
        return (
            {k: x for k, x in zip(self.names, empty, strict=True) if x.any()} if empty.any() else {}
        )

    def per_step_and_replica(self) -> dict[str, np.ndarray]:
        values = _ratio(self.by_replica).transpose(0, 2, 1)
        return self._local(values.astype(self.dtype, order="C"))

    def means(self) -> dict[str, float]:
        return dict(zip(self.names, _ratio(_add_up(self.pooled, -1)).tolist(), strict=True))

    def replica_means(self) -> dict[str, np.ndarray]:
        return self._local(_ratio(_add_up(self.by_replica, -1)))

    def first_divergence(self, is_loss: Callable[[str], bool]) -> tuple[int, str, list[int]] | None:
        """The index of the first step with a non-finite loss, that loss, and its replicas."""
        if np.isfinite(self.pooled).all():
            return None
        found = []
        for i, (name, local) in enumerate(self.names.items()):
            bad = np.flatnonzero(~np.isfinite(self.pooled[:, i]).all(axis=0) & ~self.skipped)
            if is_loss(name) and len(bad):
                replicas = ~np.isfinite(self.by_replica[:, i, :, bad[0]]).all(axis=0)
                found.append((int(bad[0]), name, np.flatnonzero(replicas & local).tolist()))
        return min(found, key=lambda one: one[0], default=None)

    def head(self, count: int) -> Readout:
        return replace(
            self,
            by_replica=self.by_replica[..., :count],
            pooled=self.pooled[..., :count],
            rows=self.rows[:count],
            skipped=self.skipped[:count],
            each={name: values[:count] for name, values in self.each.items()},
        )

    def _local(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[i] for i, (name, local) in enumerate(self.names.items()) if local}


def _ratio(pairs: np.ndarray) -> np.ndarray:
    """Sums over weights. No weight gives NaN, as 0 / 0."""
    return pairs[0] / pairs[1]


def read(dispatches: Sequence[Dispatch]) -> Readout:
    names = dispatches[0].program.names
    for dispatch in dispatches:
        dispatch.fetch()
        if (own := dispatch.program.names) != names:
            names = {name: names.get(name, True) and own.get(name, True) for name in names | own}
    table, start = dispatches[0].table, 0
    rows = np.empty(sum(dispatch.count for dispatch in dispatches), np.int64)
    skipped = np.zeros(len(rows), bool)
    by_replica = np.zeros((2, len(names), table.shape[1], len(rows)))
    for dispatch in dispatches:
        program, steps = dispatch.program, slice(start, start := start + dispatch.count)
        rows[steps] = program.rows.total
        if program.may_skip or dispatch.discarded:
            skipped[steps] = dispatch.skipped()
        if list(program.names) == list(names):
            program.unpack(dispatch.table, by_replica[..., steps])
        else:  # a metric that only some batch specs have gets no weight in the others
            part = np.empty((2, len(program.names), table.shape[1], dispatch.count))
            program.unpack(dispatch.table, part)
            by_replica[:, [list(names).index(name) for name in program.names], :, steps] = part
    pooled, each = _add_up(by_replica, 2), _each(dispatches)
    return Readout(names, by_replica, pooled, rows, each, table.dtype, skipped)


def _each(dispatches: Sequence[Dispatch]) -> dict[str, np.ndarray]:
    """The "each" tensors by step. Where their shapes differ, as an array of arrays."""
    found = {}
    for name, tensor in dispatches[0].program.tensors.items():
        if tensor.reduce != "each" or name == ROW_LOSSES:
            continue
        parts = [one.tensors.get(name, np.zeros((one.count, 0))) for one in dispatches]
        if len({part.shape[1:] for part in parts}) == 1:
            found[name] = np.concatenate(parts)
        else:
            steps = (part[i, ...] for part in parts for i in range(len(part)))
            found[name] = np.fromiter(steps, object)
    return found


def join_batches(batches: np.ndarray) -> np.ndarray:
    """Join batches along their first axes. Rows of different shapes give one entry for each."""
    if batches.dtype != object:
        return batches.reshape(-1, *batches.shape[2:]) if batches.ndim > 1 else batches
    parts = [np.atleast_1d(batch) for batch in batches]
    if len({part.shape[1:] for part in parts}) > 1:
        return np.fromiter((row for part in parts for row in part), object)
    return np.concatenate(parts)


def add_means(sums: MetricAccumulator, readout: Readout) -> MetricAccumulator:
    before = np.array([sums.means.get(name, (0.0, 0.0)) for name in readout.names])
    taken = readout.pooled[..., ~readout.skipped] if readout.skipped.any() else readout.pooled
    steps = np.concatenate([before.reshape(-1, 2).T[..., None], taken], axis=-1)
    added = dict(zip(readout.names, _add_up(steps, -1).T.tolist(), strict=True))
    return sums._replace(means=sums.means | added)


def add_tensors(sums: MetricAccumulator, dispatches: Sequence[Dispatch]) -> MetricAccumulator:
    tensors, rows = dict(sums.tensors), dict(sums.rows)
    for dispatch in dispatches:
        program = dispatch.program
        for name, tensor in program.tensors.items():
            value = dispatch.tensors[name]
            if dispatch.discarded and tensor.reduce != "last":
                continue
            if tensor.reduce == "sum" and name not in program.carried:
                high, low = value.astype(np.int64)
                before = tensors.get(name, np.zeros_like(low))
                check_same_shape(name, before.shape, low.shape)
                value = np.asarray(before + (high << 16) + low)
            elif tensor.reduce == "mean":
                rows[name] = (
                    rows.get(name, 0) + int((~dispatch.skipped()).sum()) * program.rows.weight
                )
            if tensor.reduce != "each":
                tensors[name] = value
    return MetricAccumulator(sums.means, tensors, rows)


def check_same_shape(name: str, before: tuple[int, ...], now: tuple[int, ...]) -> None:
    if before != now:
        raise ValueError(
            f"Tensor {name!r} changed its shape from {before} to {now}, so it cannot be added up. "
            'Give it a fixed shape, or use reduce="each".'
        )
