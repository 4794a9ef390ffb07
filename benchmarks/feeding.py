"""Batches that come from the host."""

from benchmarks.racing import Row, race

ROWS = {
    "generator": Row("MLP 64-64-10, from a generator"),
    "transformer": Row("Small transformer, from a generator"),
    "grain": Row("Image batches of 3 MiB, from Grain"),
}


def run(rounds: int) -> str:
    return race(ROWS, rounds)[0]
