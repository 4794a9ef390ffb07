"""A job on several devices, and one without data."""

from benchmarks.racing import Row, race

ROWS = {
    "eight": Row("MLP 64-64-10 on 8 virtual devices", devices=8),
    "pinn": Row("A physics-informed network, without data"),
}


def run(rounds: int) -> str:
    return race(ROWS, rounds, ("bare", "keras"))[0]
