"""Dense models, with their data on one device."""

import statistics

from benchmarks.racing import Row, race
from benchmarks.timing import in_kernel

ROWS = {
    "small": Row("MLP 64-64-10, batch 32"),
    "wide": Row("Fashion-MNIST MLP 784-256-10, batch 128"),
    "digits": Row("Digits, with an evaluation each epoch"),
}


def run(rounds: int) -> str:
    text, speeds = race(ROWS, rounds)
    share = in_kernel("racing", "tutorial_speed") / statistics.median(speeds["small"]["bare"])
    return f"{text}\n\nOn the first row, the Flax tutorial's loop reaches {share:.2f} × bare."
