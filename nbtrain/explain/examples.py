"""A batch's rows as a table, the worst first, and what makes some of them stand out."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

from nbtrain.replay.rereading import HostBatch
from nbtrain.views.model import row_columns

_OUTLIER = 20  # times the size of the typical row's values
_FEW = 3
_LEAST_SHARE = 0.1


class Outlier(NamedTuple):
    rows: np.ndarray
    column: str
    factor: float


class Examples:
    """A batch's rows, by their places in it. `losses` are each row's sum, if that is known."""

    def __init__(
        self, batch: HostBatch, by_row: dict[str, np.ndarray], loss: str | None, shows_data: bool
    ) -> None:
        self.batch, self._by_row, self.count = batch, by_row, len(batch.rows)
        pairs = zip(batch.columns.names, batch.columns.arrays, strict=True)
        columns = {name: x for name, x in pairs if x.shape[:1] == (self.count,)}
        self._columns = columns if shows_data else {}  # those that texts and tables may have
        self.loss, self.losses = loss, by_row[loss][:, 0] if loss else np.zeros(self.count)
        self._floats = {
            name: np.abs(x).reshape(self.count, -1)
            for name, x in columns.items()
            if x.size and x.dtype.kind not in "OUSMm" and jnp.issubdtype(x.dtype, jnp.inexact)
        }

    def outliers(self) -> list[Outlier]:
        """For some columns, the few rows whose values dwarf the others'. The largest first."""
        found = []
        for name, values in self._floats.items() if self.count >= 4 else ():
            sizes = np.where(np.isfinite(values), values, 0).max(1).astype(float)
            ordered = np.sort(sizes)
            typical = ordered[max(self.count // 2, self.count - 1 - _FEW)]
            if typical and ordered[-1] > _OUTLIER * typical:
                rows = np.flatnonzero(sizes > _OUTLIER * typical)
                found.append(Outlier(rows, f"batch{name}", ordered[-1] / typical))
        return sorted(found, key=lambda one: -one.factor)[:_FEW]

    def share(self, rows: np.ndarray) -> float | None:
        """These rows' share of the loss, or None if any row's is negative or not finite."""
        losses = self.losses
        if np.isfinite(losses).all() and losses.any() and losses.min() >= -1e-6 * losses.max():
            return float(losses[rows].sum() / losses.sum())
        return None

    def dominant(self) -> np.ndarray:
        """The few rows that give much of the loss, each three times as much as any other."""
        order = np.argsort(-self.losses, kind="stable")
        for count in range(1, self.count // 4 + 1):
            last, following = self.losses[order[count - 1 : count + 1]]
            if (self.share(order[:count]) or 0) >= _LEAST_SHARE and last > 3 * following:
                return order[:count]
        return order[:0]

    def order(self, blamed: np.ndarray) -> np.ndarray:
        bad_input = np.zeros(self.count, bool)
        for values in self._floats.values():
            bad_input |= ~np.isfinite(values).all(1)
        losses = np.where(np.isfinite(self.losses), self.losses, np.inf)
        return np.lexsort((-losses, ~bad_input, ~np.isin(np.arange(self.count), blamed)))

    def table(self, order: np.ndarray, rows_per_replica: int) -> pd.DataFrame:
        """The rows as a table, indexed by their places in the batch."""
        table = {"row": self.batch.rows, "replica": np.arange(self.count) // rows_per_replica}
        with np.errstate(all="ignore"):
            metrics = {name: x[:, 0] / x[:, 1] for name, x in self._by_row.items()}
        table["loss"] = metrics.get(self.loss or "", np.full(self.count, np.nan))
        metrics.pop("loss", None)
        columns = *table.items(), *metrics.items(), *row_columns.single(self._columns)
        return pd.DataFrame(row_columns.joined(*columns)).iloc[order]

    def name(self, row: int) -> str:
        """A row's name, such as "777 (id a41)", with the column likeliest to tell rows apart."""
        for name, values in self._columns.items():
            is_text = values.ndim == 1 and isinstance(values[row], str | bytes)
            is_id = values.ndim == 1 and re.search(r"(\b|_)(id|idx|uid|file|path)\b", name.lower())
            is_own = (is_text or is_id) and len({str(x) for x in values}) > self.count // 2
            if is_own and len(text := str(values[row])) <= 60:
                return f"{self.batch.rows[row]} ({row_columns.short(name)} {text})"
        return str(self.batch.rows[row])

    def pictures(self) -> np.ndarray | None:
        return (row_columns.pictures(self._columns) or ("", None))[1]
