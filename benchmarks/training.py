"""Steps per second with tracking and the dashboard on, beside each peer at its best setting."""

from __future__ import annotations

import functools
import statistics
from typing import Any

from benchmarks.timing import ROOT, figure, in_kernel, interleave, ratios, seconds, table

# Title, devices, and the floors against the bare loop, Keras and the tutorial's loop.
ROWS: dict[str, tuple[str, int, float, float | None, float | None]] = {
    "small": ("MLP 64-64-10, batch 32, 2,000 steps an epoch", 1, 0.9, 1.0, 15),
    "wide": ("Fashion-MNIST MLP 784-256-10, batch 128", 1, 0.95, 1.25, None),
    "cnn": ("Fashion-MNIST CNN, batch 64", 1, 0.95, 0.95, 1),
    "transformer": ("Small transformer, from a generator", 1, 0.95, 0.95, None),
    "eight": ("The first row on 8 virtual devices", 8, 0.9, 1.2, None),
    "digits": ("Digits, 200 epochs, each with an evaluation", 1, 0.8, 3.5, None),
    "generator": ("The first row's model, from a generator", 1, 1.0, None, None),
}
# Fewer let the noise pick a peer's second-best setting, which flatters nbtrain.
_TRIALS = 11


def measure(name: str, rounds: int, peers: list[str]) -> dict[str, Any]:
    from benchmarks import loops
    from benchmarks.workloads import WORKLOADS

    work = WORKLOADS[name]
    train, test = work.data()
    steps = -(-len(train["label"]) // work.batch_size)
    on_device = ["gather ahead", "gather inside"] + ["steps"] * (name != "eight")
    styles = ["stacked", "steps"] if work.from_generator else on_device
    sizes = {"small": [200, 1000], "eight": [200, 1000], "digits": [11, 22, 44]}.get(name, [1, 16])
    if name == "cnn":  # a convolution inside a loop is many times slower here, for everyone
        styles, sizes = ["steps"], [1]
    job = work, train, test
    candidates = {
        "nbtrain": {"auto": loops.with_nbtrain(*job, "widget")},
        "bare": {style: loops.bare(*job, style) for style in styles},
    }
    if "keras" in peers and work.keras_model is not None:
        candidates["keras"] = {str(size): loops.with_keras(*job, size) for size in sizes}
    if "tutorial" in peers and name not in ("eight", "generator"):
        candidates["tutorial"] = {"": loops.tutorial(*job)}

    def speed(loop: Any, epochs: int) -> float:
        return epochs * steps / seconds(loop, epochs)

    settings, compiling, contenders = {}, {}, {}
    for peer, options in candidates.items():
        first = {setting: seconds(loop, 1) for setting, loop in options.items()}
        pilot = max(1, work.epochs // 10)
        trials = interleave(
            {k: functools.partial(speed, v, pilot) for k, v in options.items()},
            _TRIALS if len(options) > 1 else 1,
        )
        best = settings[peer] = max(trials, key=lambda setting: statistics.median(trials[setting]))
        compiling[peer] = first[best] - steps / statistics.median(trials[best])
        epochs = max(1, work.epochs // {"tutorial": 40, "keras": 4 if test else 1}.get(peer, 1))
        contenders[peer] = functools.partial(speed, options[best], epochs)
    return {"speeds": interleave(contenders, rounds), "settings": settings, "compiling": compiling}


def run(rounds: int) -> str:
    results = {
        name: in_kernel("training", "measure", name, rounds, ["keras", "tutorial"], devices=row[1])
        for name, row in ROWS.items()
    }
    rows, details = [], []
    for name, (title, _, *floors) in ROWS.items():
        speeds, settings, compiling = results[name].values()
        against = [
            figure(ratios(speeds["nbtrain"], speeds[peer]), floor) if peer in speeds else "–"
            for peer, floor in zip(("bare", "keras", "tutorial"), floors, strict=True)
        ]
        rows.append([title, figure(speeds["nbtrain"]), *against])
        times = [
            f"{compiling[p]:.1f}" if p in compiling else "–" for p in ("nbtrain", "bare", "keras")
        ]
        peers = figure(ratios(speeds["bare"], speeds["keras"])) if "keras" in speeds else "–"
        details.append([title, *(settings.get(p, "–") for p in ("bare", "keras")), peers])
        details[-1].append(" / ".join(times))
    (ROOT / "docs/images/speed.svg").write_text(_chart(results))
    head = ["Workload", "Steps/s", "× bare loop", "× Keras", "× Flax tutorial"]
    more = [
        "Workload",
        "Best bare loop",
        "Best `steps_per_execution`",
        "Bare loop × Keras",
        "Compiling, s: nbtrain / bare / Keras",
    ]
    picture = "![Speed relative to the bare loop](images/speed.svg)"
    return "\n\n".join([table(head, rows), picture, table(more, details)])


def _chart(results: dict[str, Any]) -> str:
    peers = {
        "nbtrain": ("nbtrain", "#2b83c6"),
        "keras": ("Keras", "#e0760a"),
        "tutorial": ("Flax tutorial", "#8c8c8c"),
    }
    left, unit, y, parts = 290, 300, 24, []
    for name, result in results.items():
        parts.append(f'<text x="{left - 10}" y="{y + 10}" text-anchor="end">{ROWS[name][0]}</text>')
        for peer in (peer for peer in peers if peer in result["speeds"]):
            share = statistics.median(ratios(result["speeds"][peer], result["speeds"]["bare"]))
            label, colour = peers[peer]
            parts.append(
                f'<rect x="{left}" y="{y}" width="{unit * share:.0f}" height="11" fill="{colour}"/>'
            )
            parts.append(
                f'<text x="{left + unit * share + 5:.0f}" y="{y + 10}">{share:.2f} {label}</text>'
            )
            y += 14
        y += 12
    bare = left + unit
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{y}" '
        'font-family="sans-serif" font-size="11" fill="#808690">'
        f'<path d="M{bare} 16V{y}" stroke="#8888" stroke-dasharray="3"/>'
        f'<text x="{bare}" y="11" text-anchor="middle">bare loop</text>{"".join(parts)}</svg>\n'
    )
