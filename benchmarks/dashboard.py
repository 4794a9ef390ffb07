"""What the dashboard costs: training speed, bytes per update, and the delay of Stop."""

from __future__ import annotations

import functools
import tempfile
import time
from pathlib import Path

from benchmarks.timing import figure, in_kernel, interleave, ratios, seconds, table

FIT = """
    from benchmarks import loops, workloads
    work = workloads.WORKLOADS["small"]
    loops.with_nbtrain(work, *work.data(), "widget", save_every=None)(10**5)
"""


def cost(rounds: int) -> dict[str, list[float]]:
    """Seconds for one fit with and without the widget, and the share of it spent on drawing."""
    from benchmarks import loops
    from benchmarks.workloads import WORKLOADS
    from nbtrain.views.hosts import display

    work, drawing = WORKLOADS["small"], []
    draw = display._Live._draw_safely
    display._Live._draw_safely = lambda self: drawing.append(draw(self)) or drawing[-1]  # type: ignore[method-assign, func-returns-value]
    fits = {mode: loops.with_nbtrain(work, *work.data(), mode) for mode in ("widget", "none")}
    shares = []

    def timed(mode: str) -> float:
        drawing.clear()
        spent = seconds(fits[mode], 25)
        shares.extend([100 * sum(drawing) / spent] * (mode == "widget"))
        return spent

    for fit in fits.values():
        fit(1)
    return interleave({mode: functools.partial(timed, mode) for mode in fits}, rounds) | {
        "share": shares
    }


def update_bytes(steps: int, folder: str) -> int:
    from nbtrain.views.model import wire
    from nbtrain.views.model.view_model import ViewModel
    from tests.views.runs import synthetic

    view_model = ViewModel([synthetic(steps, dir=folder)._source], compare=False)
    view_model.update()
    return len(wire.encode(view_model.snapshot()))


def stop_delays(rounds: int) -> list[float]:
    """From the click in JupyterLab to the cell's final output, with the checkpoint saved."""
    from tests.browser import command, jupyter, launch

    delays = []
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter(Path(folder)) as server,
        launch() as browser,
    ):
        page = browser.new_page()
        server.open(page, "stop.ipynb", [FIT])
        for _ in range(rounds):
            command(page, "notebook:run-all-cells")
            page.locator(".status", has_text="training").wait_for(timeout=120_000)
            time.sleep(2)
            began = time.perf_counter()
            page.get_by_role("button", name="Stop", exact=True).click()
            page.wait_for_function(
                "document.querySelector('.nbtrain-static')?.textContent.includes('stopped')"
            )
            delays.append(time.perf_counter() - began)
    return delays


def run(rounds: int) -> str:
    found = in_kernel("dashboard", "cost", rounds)
    with tempfile.TemporaryDirectory() as folder:
        short, long = (update_bytes(steps, folder) for steps in (10**4, 10**7))
    rows = [
        [
            "Speed with the widget, × that without (small MLP)",
            figure(ratios(found["none"], found["widget"]), 0.98),
        ],
        ["Time that the fit's thread spends drawing, %", figure(found["share"], ceiling=2)],
        [
            "One update at 10 million steps (2 metrics, 8 replicas)",
            f"{long / 1000:.0f} KB, {long / short:.2f} × that at 10,000",
        ],
        [
            "From a click on Stop to the saved run's final output, s",
            figure(stop_delays(3), ceiling=2),
        ],
    ]
    return table(["What", "Figure"], rows)
