"""A table of runs as a CSV or Parquet file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.tracking.storage import locations


def writer_for(location: str) -> Callable[[pd.DataFrame], None]:
    """A function that writes a table there. The name is checked now, before any run is read."""
    write = {".csv": _csv, ".parquet": _parquet}.get(Path(location).suffix.lower())
    if write is None:
        raise ValueError(f"Cannot tell the format of {location}. End its name in .csv or .parquet.")

    def atomically(table: pd.DataFrame) -> None:
        with locations.writing(location) as draft:
            write(table, draft)

    return atomically


def _csv(table: pd.DataFrame, path: Path) -> None:
    names = {name: _as_text(name) for name in table["run"].unique()}
    safe = table.assign(run=table["run"].map(names))
    header = [_as_text(key) for key in table]
    safe.to_csv(path, index=False, header=header, errors="replace", lineterminator="\r\n")


def _parquet(table: pd.DataFrame, path: Path) -> None:
    def column(values: pd.Series) -> Any:
        """A column that Parquet takes. It mixes no numbers, so large ints become nullable ones."""
        if values.dtype != object or values.name == "run":
            return values
        known = values.dropna()
        if all(abs(value) <= 2**53 or isinstance(value, float) for value in known):
            return values.astype(float)
        whole = all(isinstance(value, int) and abs(value) < 2**63 for value in known)
        return values.astype("Int64") if whole else known.map(repr).reindex(values.index)

    pd.DataFrame({key: column(table[key]) for key in table}).to_parquet(path, index=False)


def _as_text(text: str) -> str:
    """The text with an apostrophe before each formula, which a spreadsheet would otherwise run.

    Where the separator is a semicolon or a tab, a cell also starts after one of these.
    """
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@])", r"\1'", text)
