"""Every number that a page shows is the stored one, for the step that stands beside it."""

from pathlib import Path

import jax
import numpy as np
import pytest

import nbtrain
from nbtrain.engine import chips
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import page as pages
from tests import jobs
from tests.support import slow
from tests.views import reading
from tests.views.reading import SPIKE, Reader


class Saved:
    """A cell's output, alone in a file."""

    def __init__(self, run):
        self._view_model = ViewModel([run._source], compare=False)

    def report(self, name):
        self._view_model.update()
        Path(name).write_text("<!doctype html>" + pages.lasting(self._view_model)["text/html"])
        return Path(name)


@pytest.mark.parametrize("shape", ["broken", "long", *slow("short", "sparse")])
@pytest.mark.first_case
def test_in_a_report_and_in_a_saved_output(shape, page, show):
    run = reading.stored(shape)
    reader, count = Reader(page, page.locator(".dashboard"), run), run.step
    for what in run, Saved(run):
        show(what)
        reader.sweep(25)
        reader.tensor("cube", 6)
        step, found = reader.point(0, SPIKE % count / count, 0.3)
        assert step == SPIKE % count and "–" not in [row[3] for row in found["table"]]
        assert page.locator("tr.stray td:first-child").all_inner_texts() == ["2"]
        if shape != "sparse":
            assert reader.point(1, 1 / 3, 0.8)[0] == count // 3
        if shape == "broken":
            assert [reader.point(0, x, 0.02)[0] for x in (0.2, 0.8, 0.9)] == [1000, 4000, 4500]
    assert shape == "long" or shape == "sparse" or reader.dashes == 0


def test_the_share_of_peak_is_of_all_devices_and_needs_a_known_chip(page, show, monkeypatch):
    def fit():
        data = nbtrain.Arrays(jobs.rows(64), 16)
        return jobs.net_trainer(jax.device_count()).fit(data, epochs=3, save_every=False)

    show(fit())
    assert "Of peak" not in page.locator(".dashboard").text_content()
    monkeypatch.setattr(chips, "peak_flops", lambda kind: 1e6)
    show(run := fit())
    share = run._source.manifest().progress.flops_per_second / (1e6 * jax.device_count())
    assert share > 0 and f"Of peak{share:.1%}" in page.locator(".dashboard").text_content()


def test_a_run_that_has_ended_has_no_value_at_later_steps(page, show, expect):
    for name, steps in ("short", 200), ("long", 800):
        with nbtrain.track(name) as run:
            for step in range(steps):
                run.log({"loss": step + 1})
    show(nbtrain.runs())
    box = page.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 1, box["y"] + 10)
    step = page.locator(".at").inner_text().removeprefix("step ")
    expect(page.locator(".legend > span")).to_have_text([f"long{step}"])


@pytest.mark.parametrize(
    ("values", "tick", "last"),
    [
        ([1, 1e35, 3e38], "2e+38", "3.000e+38"),
        ([0.99992, 0.99994, 0.9999253], "0.999925", "0.9999253"),
    ],
)
def test_the_axis_and_the_digits_follow_the_values(values, tick, last, page, show, expect):
    with nbtrain.track() as run:
        for value in values:
            run.log({"x": value})
    show(run)
    expect(page.locator(".legend b")).to_have_text(last)
    assert tick in page.locator(".plot").get_attribute("data-ticks").split()
    page.get_by_role("button", name="Log scale").click()
    ticks = page.locator(".plot").get_attribute("data-ticks").split()
    assert ("1e+16" if values[0] == 1 else tick) in ticks


def test_on_a_phone_a_tap_gives_a_value_and_nothing_overflows(browser):
    if browser.browser_type.name == "firefox":
        pytest.skip("WebDriver BiDi gives Firefox no touch screen")
    run = reading.stored("short")
    with browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True) as context:
        (page := context.new_page()).goto(run.report("report.html").resolve().as_uri())
        page.locator(".u-over").first.tap()
        step = int(page.locator(".at").first.inner_text().removeprefix("step "))
        reading.assert_shows(
            page.locator(".legend b").first.inner_text(), run.history()["loss"][step]
        )
        page.touchscreen.tap(*reading.cell_position(page.locator(".tensor"), 0.99, 0.99))
        assert (
            page.locator(".readout").inner_text()
            == f"step 60: [0, 5, 6] = {np.float32(41 * 5 / 7000)!s}"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
