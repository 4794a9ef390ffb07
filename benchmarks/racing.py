"""Steps per second with tracking and the dashboard on, beside each peer at its best setting."""

from __future__ import annotations

import functools
import gc
import math
import statistics
from collections.abc import Collection
from typing import Any, NamedTuple

from benchmarks.timing import figure, in_kernel, interleave, interval, ratios, seconds, table

PEERS = {"bare": "bare loop", "keras": "Keras", "torch": "PyTorch"}
_TRIALS = 3  # fewer let the noise pick a peer's second-best setting, which flatters nbtrain
_ROUND_SECONDS = 0.4  # beside a fit's fixed cost and its first epoch
_ROUNDS = 3  # for each one that the command line asks for
_CONTROL = 0.03  # a row counts if the bare loop's speed beside itself is this close to 1
_WITH_A_FIXED_COST = "nbtrain", "keras"
_TUTORIAL_STEPS, _PINN_STEPS = 400, 250


class Row(NamedTuple):
    title: str
    devices: int = 1
    floor: float = 0.95  # against the bare loop


def candidates(name: str, peers: Collection[str]) -> tuple[int, dict[str, dict[str, Any]]]:
    """The steps of an epoch, and each contender's loops by their settings."""
    from benchmarks import loops
    from benchmarks.workloads import WORKLOADS

    if name == "pinn":
        ours, bare = loops.pinn(_PINN_STEPS)
        return _PINN_STEPS, {"nbtrain": {"": ours}, "bare": {"": bare}}
    work = WORKLOADS[name]
    on_device = ["gather ahead", "gather inside"] + ["steps"] * (name != "eight")
    styles = ["stacked", "steps"] if work.from_generator else on_device
    sizes = {"small": [200, 1000], "eight": [50, 250], "digits": [22, 44]}.get(name, [1, 16])
    if name in ("strided", "pooled", "deep"):  # XLA's convolutions are far slower in a loop
        styles, sizes = ["steps"], [1]
    job = work, *work.data()
    found = {
        "nbtrain": {"auto": loops.with_nbtrain(*job, "widget")},
        "bare": {style: loops.bare(*job, style) for style in styles},
    }
    if work.keras_model is not None and "keras" in peers:
        found["keras"] = {str(size): loops.with_keras(*job, size) for size in sizes}
    if work.torch_model is not None and "torch" in peers:
        found["torch"] = {"": loops.with_torch(work, job[1])}
    return -(-len(job[1]["label"]) // work.batch_size), found


def measure(name: str, rounds: int, peers: Collection[str]) -> dict[str, Any]:
    """A fit of one epoch beside a longer one tells a contender's fixed cost from its speed."""
    import jax

    from benchmarks import loops
    from nbtrain.engine.execute import cache

    cache.clear()  # no row gains from what the rows before it compiled
    jax.clear_caches()
    gc.collect()
    loops.import_everything("keras" in peers)
    steps, found = candidates(name, peers)
    settings, cold, counted, contenders = {}, {}, {}, {}
    for peer, options in found.items():
        first = {setting: seconds(loop, 1) for setting, loop in options.items()}
        count = _TRIALS if len(options) > 1 else 1
        trials = {k: [_epoch_seconds(loop) for _ in range(count)] for k, loop in options.items()}
        best = settings[peer] = min(trials, key=lambda setting: statistics.median(trials[setting]))
        epochs = math.ceil(_ROUND_SECONDS / statistics.median(trials[best]))
        counted[peer] = steps * epochs
        if peer in _WITH_A_FIXED_COST:
            contenders[f"{peer}, short"] = functools.partial(seconds, options[best], 1)
            cold[peer], epochs = first[best], epochs + 1
        contenders[peer] = functools.partial(seconds, options[best], epochs)
    counted["control"], contenders["control"] = counted["bare"], contenders["bare"]
    times = interleave(contenders, rounds)  # the short fits too, as the machine's speed drifts
    short = {peer: statistics.median(times[f"{peer}, short"]) for peer in cold}
    speeds = {k: [n / (x - short.get(k, 0)) for x in times[k]] for k, n in counted.items()}
    compiling = {peer: cold[peer] - short[peer] for peer in cold}
    fixed = short["nbtrain"] - steps / statistics.median(speeds["nbtrain"])
    return {"speeds": speeds, "settings": settings, "compiling": compiling, "fixed": fixed}


def tutorial_speed() -> float:
    from benchmarks import loops
    from benchmarks.workloads import WORKLOADS, many_digits

    loop = loops.tutorial(WORKLOADS["small"], *many_digits(_TUTORIAL_STEPS))
    return _TUTORIAL_STEPS / min(seconds(loop, 1) for _ in range(4))


def race(
    rows: dict[str, Row], rounds: int, peers: Collection[str] = tuple(PEERS)
) -> tuple[str, dict[str, dict[str, list[float]]]]:
    """A table, and each row's speeds. A row whose control fails is measured once more."""
    lines, all_speeds = [], {}
    for name, row in rows.items():
        for _ in range(2):
            arguments = name, _ROUNDS * rounds, peers
            found = in_kernel("racing", "measure", *arguments, devices=row.devices)
            speeds = all_speeds[name] = found["speeds"]
            control = statistics.median(ratios(speeds["control"], speeds["bare"]))
            if counts := abs(control - 1) <= _CONTROL:
                break
        print(f"  {row.title}: the peers' best settings are {found['settings']}", flush=True)
        floors = {"bare": row.floor, "keras": max(1, row.floor)}
        against = [
            figure(ratios(speeds["nbtrain"], speeds[peer]), floors.get(peer), spread=interval)
            if peer in speeds
            else "–"
            for peer in peers
        ]
        compiling = (found["compiling"].get(peer) for peer in ("nbtrain", "keras"))
        lines.append(
            [
                row.title,
                f"{statistics.median(speeds['nbtrain']):,.0f}",
                *against,
                f"{control:.2f}" + ("" if counts else ": too noisy"),
                f"{1000 * found['fixed']:.0f}",
                " / ".join("–" if one is None else f"{one:.1f}" for one in compiling),
            ]
        )
    head = ["Workload", "Steps/s", *(f"× {PEERS[peer]}" for peer in peers), "Control"]
    return table([*head, "Fixed cost, ms", "Compiling, s: nbtrain / Keras"], lines), all_speeds


def _epoch_seconds(loop: Any) -> float:
    """Roughly, from a fit that is at least a tenth of a second longer than one of one epoch."""
    one, more = seconds(loop, 1), 1
    while (extra := seconds(loop, 1 + more) - one) < 0.1:
        more *= 4
    return extra / more
