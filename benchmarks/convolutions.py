"""Three CNNs."""

import statistics

from benchmarks.racing import PEERS, Row, race
from benchmarks.timing import ratios

ROWS = {
    "strided": Row("28 × 28, channels 1-16-32, stride 2", floor=2),
    "pooled": Row("28 × 28, channels 1-32-64, max-pooled", floor=2),
    "deep": Row("32 × 32, channels 3-32-64-64, max-pooled", floor=2),
}


def run(rounds: int) -> str:
    def mean(peer: str) -> float:
        each = (statistics.median(ratios(own["nbtrain"], own[peer])) for own in speeds.values())
        return statistics.geometric_mean(each)

    text, speeds = race(ROWS, rounds)
    means = ", ".join(f"{mean(peer):.2f} × {title}" for peer, title in PEERS.items())
    return f"{text}\n\nGeometric means: {means}."
