"""A run's records as pandas tables."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from nbtrain._checks import suggest
from nbtrain.tracking.format import examples as row_losses
from nbtrain.tracking.format import records
from nbtrain.tracking.format.changes import Change
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.read.reader import Reader, at_once
from nbtrain.tracking.read.spikes import SpikeFinder


@at_once
def history(reader: Reader, keys: Iterable[str] | None, *, strict: bool = True) -> pd.DataFrame:
    wanted = reader.keys(records.SCALAR) if keys is None else keys
    read = {k: reader.series(records.SCALAR, k) or reader.series(records.TEXT, k) for k in wanted}
    found = []
    for key, series in read.items():
        if series is not None:
            found.append(series)
        elif strict and keys is not None and key not in reader.keys(records.SCALAR):
            if any(key in reader.keys(kind) for kind in records.PICTURED):
                raise KeyError(f"{key!r} is a tensor. Read it with run.tensor({key!r}).")
            check_known(reader, key)
    steps = max((series.steps for series in found), key=len, default=np.zeros(0, np.int64))
    extra = [series.steps[~_within(series.steps, steps)] for series in found]
    if any(map(len, extra)):
        steps = np.sort(np.concatenate([steps, np.unique(np.concatenate(extra))]), kind="stable")
    index = pd.Index(steps, name="step", copy=True)
    columns = {series.key: _column(series, index) for series in found}
    return pd.DataFrame(columns, index=index, copy=False)


def check_known(reader: Reader, key: str) -> None:
    if key not in (known := reader.keys(records.SCALAR)):
        raise KeyError(f"No metric is named {key!r}. {suggest(key, known)}")


def curve(reader: Reader, key: str) -> pd.Series:
    """A metric as floats by step. It is empty if the run has no such metric."""
    series = reader.series(records.SCALAR, key, keep=False)
    return pd.Series(series and records.as_floats(series.values), series and series.steps, float)


def replicas(reader: Reader, key: str) -> pd.DataFrame:
    series = reader.series(records.REPLICAS, key)
    if series is None:
        if key in reader.keys(records.SCALAR):
            raise KeyError(
                f"{key!r} was recorded as one number per step, so it has no replicas. "
                "Have loss_fn return one value per example, without taking the mean."
            )
        raise KeyError(f"No metric is named {key!r}. {suggest(key, reader.keys(records.REPLICAS))}")
    return pd.DataFrame(
        series.values.astype(np.float64),
        index=pd.Index(series.steps, name="step", copy=True),
        columns=pd.RangeIndex(series.values.shape[1], name="replica"),
        copy=False,
    )


def tensors(reader: Reader) -> pd.DataFrame:
    rows = [
        (
            key,
            step,
            *(_of_table(reader, key, step) if kind == records.TABLE else (shape, dtype)),
            kind,
        )
        for kind in records.PICTURED
        for key in reader.keys(kind)
        for step, (_, shape, dtype) in sorted(reader.outline(kind, key).items())
    ]
    return pd.DataFrame(rows, columns=["key", "step", "shape", "dtype", "kind"])


def examples(arrays: row_losses.Arrays) -> pd.DataFrame:
    losses, visits = row_losses.mean_losses(arrays), arrays["visits"]
    order = row_losses.worst_first(losses, visits > 0)
    columns = {"loss": losses[order], "last": arrays["last"][order], "visits": visits[order]}
    return pd.DataFrame(columns, pd.Index(order, name="row"), copy=False)


def changes(found: list[Change]) -> pd.DataFrame:
    kinds = {"step": np.int64, "name": str, "value": object}
    return pd.DataFrame(
        {
            name: pd.Series([getattr(one, name) for one in found], dtype=kind)
            for name, kind in kinds.items()
        }
    )


def spikes(reader: Reader, key: str) -> pd.DataFrame:
    finder, series = SpikeFinder(), reader.series(records.SCALAR, key)
    if series is not None:
        finder.add(series.steps, records.as_floats(series.values))
    else:
        check_known(reader, key)
    steps, values = finder.spikes()
    worst = pd.Series(dtype="Int64")
    if (rows := reader.series(records.REPLICAS, key)) is not None:
        rows = rows.where(np.isin(rows.steps, steps))
        own, is_finite = rows.values.astype(float), np.isin(rows.steps, steps[np.isfinite(values)])
        # Where the whole is finite, NaN stands for a replica without rows.
        own = np.where(np.isfinite(own), own, np.where(is_finite, -np.inf, np.inf)[:, None])
        worst = pd.Series(own.argmax(axis=1), rows.steps, "Int64")
    return pd.DataFrame({"step": steps, "value": values, "replica": worst.reindex(steps).array})


def best(reader: Reader, manifest: Manifest, key: str, mode: str) -> tuple[Any, dict[str, Any]]:
    """The step at which `key` was best, and the values recorded at that step. The steps that a
    fork has copied from its parent do not compete."""
    series = reader.series(records.SCALAR, key) if key in manifest.summary else None
    if series is not None and manifest.parent is not None:
        series = series.where(series.steps >= min(manifest.parent["step"] + 1, series.steps[-1]))
    scores = np.zeros(0) if series is None else records.as_floats(series.values)
    if series is None or np.isnan(scores).all():
        return np.nan, {}
    step = int(series.steps[np.nanargmin(scores) if mode == "min" else np.nanargmax(scores)])
    found = (
        reader.series(records.SCALAR, name, keep=False) for name in reader.keys(records.SCALAR)
    )
    at_step = (one.where(one.steps == step) for one in found if one is not None)
    return step, {one.key: one.values.tolist()[0] for one in at_step if len(one.steps)}


def table(
    runs: list[tuple[str, str, dict[str, Any]]], results: list[tuple[Any, dict[str, Any]]]
) -> pd.DataFrame:
    """Each run's name, status and config, beside a step and the metrics at it."""
    own = ("status", "step")
    metrics = dict.fromkeys(key for _, values in results for key in values)
    columns = {"status": [status for _, status, _ in runs], "step": [step for step, _ in results]}
    for key in dict.fromkeys(key for *_, config in runs for key in config):
        name = f"config.{key}" if key in metrics or key in own else key
        columns[name] = [config.get(key, np.nan) for *_, config in runs]
    for key in metrics:
        columns[column_name(key, own)] = [values.get(key, np.nan) for _, values in results]
    index = pd.Index([name for name, *_ in runs], name="run")
    return pd.DataFrame({name: _exact(values, index) for name, values in columns.items()}, index)


def long_form(names: list[str], histories: list[pd.DataFrame]) -> pd.DataFrame:
    own = ("run", "step")
    huge = {k for h in histories for k in h if not records.fits_float(h[k].to_numpy())}
    frames = []
    for name, history in zip(names, histories, strict=True):
        frame = history.astype({key: object for key in history if key in huge})
        frame = frame.rename(columns=lambda key: column_name(key, own)).reset_index()
        frame.insert(0, "run", name)
        frames += [frame] if len(frame) else []
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=list(own))


def _of_table(reader: Reader, key: str, step: int) -> tuple[tuple[int, ...], str]:
    from nbtrain.tracking.format import frames

    return frames.as_frame(reader.tensor(records.TABLE, key, step)).shape, "object"


def column_name(key: str, own: tuple[str, ...]) -> str:
    """A metric's column, in a table that has some columns of its `own`."""
    return f"metric.{key}" if key in own else key


def _exact(values: list[Any], index: pd.Index) -> pd.Series:
    """A column in which no large int is rounded to fill a gap, and None stays None."""
    column = pd.Series(values, index=index, dtype=object)
    fragile = any(value is None or (type(value) is int and abs(value) > 2**53) for value in values)
    return column if fragile else column.infer_objects()


def _within(steps: np.ndarray, others: np.ndarray) -> np.ndarray:
    if steps is others or np.array_equal(steps, others):
        return np.ones(len(steps), bool)
    return np.asarray(others[np.searchsorted(others, steps).clip(max=len(others) - 1)] == steps)


def _column(series: Record, index: pd.Index) -> pd.Series:
    values = records.widen(series.values)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        if len(values) == len(index):
            column = values.astype(np.float64 if values.dtype.kind == "f" else values.dtype)
        else:
            column = np.full(len(index), np.nan, float if records.fits_float(values) else object)
            column[np.searchsorted(index.to_numpy(), series.steps)] = values
    return pd.Series(column, index=index, dtype=column.dtype, copy=False)
