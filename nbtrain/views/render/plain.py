"""Aligned text that is safe for a terminal. It imports little, so that `nbtrain ls` is quick."""

import contextlib
import math
import sys


def printable(text: str) -> str:
    """The text with control characters escaped: it cannot move the cursor or change colours."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float, digits: int = 4) -> str:
    if abs(value) > sys.float_info.max or math.isnan(value):
        return "inf" if value > 0 else "-inf" if value < 0 else "NaN"
    if abs(value) < 1e9 and (value == round(value) or abs(value) >= 10 ** (digits - 1) - 0.5):
        return f"{round(value):,}"
    return f"{value:#.{digits}g}"


def align(rows: list[list[str]], labels: int) -> str:
    """The rows as a table, with the first `labels` columns to the left and the others right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if i < labels else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def write(text: str) -> None:
    """Print, also where the output's encoding lacks a character, or its reader has gone."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
