"""A fit in the background beside a blocking one, and how long an order takes."""

from __future__ import annotations

import functools
import time

from benchmarks.timing import figure, in_kernel, interleave, ratios, seconds, table


def measure(rounds: int) -> dict[str, list[float]]:
    import optax

    import nbtrain
    from benchmarks.workloads import WORKLOADS, loss_fn
    from nbtrain.tracking.format import manifest, orders

    work = WORKLOADS["small"]
    data = nbtrain.Arrays(work.data()[0], work.batch_size, shuffle=True)
    trainer = nbtrain.Trainer(work.model(), optax.adam(1e-3), loss_fn)
    fit = functools.partial(trainer.fit, data, save_every=False, display="widget")

    def timed(background: bool) -> float:
        steps = work.epochs * len(data) * 2 // 3
        return seconds(lambda: (fit(steps=steps, background=background), trainer.wait()))

    def obeyed(value: float) -> None:
        """As from another process: a file in, and run.json out."""
        folder, order = trainer.run._source.folder, orders.Order.new(orders.LR_SCALE, value)
        orders.leave(folder.local, trainer.run._source.manifest().progress.fit, order)
        while order.id.encode() not in (folder.read(manifest.FILE) or b""):
            time.sleep(0.005)

    contenders = {"blocking": lambda: timed(False), "background": lambda: timed(True)}
    interleave(contenders, 1)  # compiles
    found = interleave(contenders, rounds)
    fit(steps=10**9, background=True)
    found["order"] = [(time.sleep(0.37), seconds(obeyed, 1 / n))[1] for n in range(2, rounds + 2)]
    trainer.stop()
    trainer.wait()
    return found


def run(rounds: int) -> str:
    found = in_kernel("steering", "measure", rounds)
    speed = figure(ratios(found["blocking"], found["background"]), floor=0.97)
    delay = f"{figure(found['order'], ceiling=1)}; the worst: {max(found['order']):.2f}"
    rows = [
        ["Speed in the background, × that of a blocking fit", speed],
        ["From an order's file to its receipt in `run.json`, s", delay],
    ]
    return table(["What", "Figure"], rows)
