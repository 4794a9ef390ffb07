"""The losses of a run's training rows: their file, and the note from which a dashboard draws.

The file is replaced as the run goes on. It counts while a note has its token, so a rewind drops
it with the steps that it holds. docs/reference/run-format.md specifies both.
"""

import io
import json
import math
import zipfile
from collections.abc import Collection
from dataclasses import asdict, dataclass

import numpy as np

from nbtrain.tracking.format.manifest import EXAMPLES_FILE, NewerFormatError

FORMAT = 1
SHOWN_ROWS = 12
_NAMES = ("total", "visits", "last", "curve", "span", "data")

Arrays = dict[str, np.ndarray]


def dumps(arrays: Arrays, token: str) -> bytes:
    np.savez(file := io.BytesIO(), format=FORMAT, token=token, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def loads(data: bytes | None, tokens: Collection[str]) -> Arrays | None:
    """The arrays, or None if they are missing, damaged, or of steps that the run has given up."""
    try:
        with np.load(io.BytesIO(data or b""), allow_pickle=False) as file:
            if (version := int(file["format"])) <= FORMAT:
                return {k: file[k] for k in _NAMES} if str(file["token"]) in tokens else None
    except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile):
        return None
    raise NewerFormatError(f"The run's {EXAMPLES_FILE}", version, FORMAT)


def steps_in(arrays: Arrays | None) -> int:
    return 0 if arrays is None else int(arrays["span"][2])


@np.errstate(all="ignore")
def mean_losses(arrays: Arrays) -> np.ndarray:
    return np.asarray(arrays["total"] / arrays["visits"])


def worst_first(losses: np.ndarray, is_known: np.ndarray | bool = True) -> np.ndarray:
    """The rows' order. NaN is the worst loss, and rows without a loss come last."""
    ranks = np.where(is_known, np.where(np.isnan(losses), -np.inf, -losses), np.inf)
    return np.argsort(ranks, kind="stable")


@dataclass(frozen=True)
class Unlearned:
    """The `count` rows, of `visited`, whose loss was never as low as the present mean, `level`.

    Of the worst it has the numbers, the mean losses, and the curves: the losses at some visits,
    counted from 1, of which the last is the row's newest.
    """

    data: str
    visited: int
    count: int
    level: float
    rows: list[int]
    losses: list[float]
    curves: list[tuple[list[int], list[float]]]

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, arrays: Arrays) -> "Unlearned":
        visits, last, curve = arrays["visits"], arrays["last"], arrays["curve"]
        finite = last[np.isfinite(last)]
        level = float(finite.mean(dtype=float)) if finite.size else math.nan
        never = np.flatnonzero((visits > 0) & ~(np.fmin(np.fmin.reduce(curve), last) <= level))
        means, stride = mean_losses(arrays), int(arrays["span"][3])
        rows, curves = never[worst_first(means[never])[:SHOWN_ROWS]].tolist(), []
        for row in rows:
            at = [*range(1, int(visits[row]), stride), int(visits[row])]
            curves.append((at, [*curve[: len(at) - 1, row].tolist(), float(last[row])]))
        counts = int(np.count_nonzero(visits)), len(never)
        return cls(
            arrays["data"].tobytes().decode(), *counts, level, rows, means[rows].tolist(), curves
        )

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Unlearned | None":
        """The summary in a note, or None if it is damaged."""
        try:
            own = json.loads(text)
            triples = list(zip(own["rows"], own["losses"], own["curves"], strict=True))
            return cls(
                str(own["data"]),
                int(own["visited"]),
                int(own["count"]),
                float(own["level"]),
                [int(row) for row, *_ in triples],
                [float(loss) for _, loss, _ in triples],
                [(list(map(int, at)), list(map(float, values))) for *_, (at, values) in triples],
            )
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return None
