"""What it costs that a run knows its recipe."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.timing import figure, in_kernel, interleave, seconds, table

_SECONDS, _ROWS = 10, 65_536  # of 784 floats: 205 MB


def readme_job(rounds: int) -> list[float]:
    """Milliseconds that the job takes longer with its recipe than without, round by round."""
    import optax

    import nbtrain
    from benchmarks.workloads import loss_fn, mlp
    from nbtrain.engine.user_code import UserCode
    from nbtrain.session.recipe.book import RecipeBook

    train, test = nbtrain.datasets.digits()

    def job() -> None:
        data, held_out = nbtrain.Arrays(train, 64, shuffle=True), nbtrain.Arrays(test, 256)
        trainer = nbtrain.Trainer(mlp(64, 64), optax.adam(3e-3), loss_fn, name="digits")
        trainer.fit(data, epochs=20, eval_data=held_out, display="widget")

    def without() -> float:
        with (
            mock.patch.object(RecipeBook, "before_program", lambda *arguments: None),
            mock.patch.object(UserCode, "watching", lambda *arguments: contextlib.nullcontext()),
        ):
            return seconds(job)

    contenders = {"with": functools.partial(seconds, job), "without": without}
    interleave(contenders, 2)
    found = interleave(contenders, 12 * rounds)
    return [1000 * (a - b) for a, b in zip(found["with"], found["without"], strict=True)]


def large_data(rounds: int) -> list[float]:
    """The percentage of a fit's time that goes into its recipe and the checksum of its data. The
    two are timed within the fit, since whole fits differ by more than that."""
    import numpy as np
    import optax

    import nbtrain
    from benchmarks.workloads import loss_fn, mlp
    from nbtrain.engine.data import arrays
    from nbtrain.session.recipe.book import RecipeBook

    random, spent = np.random.default_rng(0), list[float]()
    rows = {"image": random.random((_ROWS, 784), np.float32), "label": np.arange(_ROWS) % 10}

    @contextlib.contextmanager
    def timed(owner: Any, name: str) -> Iterator[None]:
        real = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = real(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        with mock.patch.object(owner, name, call):
            yield

    def share() -> float:
        spent.clear()
        trainer = nbtrain.Trainer(mlp(784, 128), optax.adam(1e-3), loss_fn)
        data = nbtrain.Arrays(rows, 128, shuffle=True)
        with timed(RecipeBook, "before_program"), timed(arrays, "digest_of"):
            whole = seconds(lambda: trainer.fit(data, max_time=_SECONDS, display="none"))
        return 100 * sum(spent) / whole

    return [share() for _ in range(min(rounds, 3))]


def run(rounds: int) -> str:
    small, large = (in_kernel("recipe", name, rounds) for name in ("readme_job", "large_data"))
    rows = [
        ["The README's job, run again: ms more than without", figure(small, ceiling=10)],
        ["A fit of 10 s on 205 MB of `Arrays`: % of its time", figure(large, ceiling=2)],
    ]
    return table(["The recipe", "Costs"], rows)
