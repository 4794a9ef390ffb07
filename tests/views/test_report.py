"""Reports in Chromium. They hold the widget's dashboard, so its controls are tested here."""

import numpy as np
import pytest

import nbtrain
from tests.browser import HOSTILE
from tests.views.runs import spiky, synthetic


def drag(page, start, stop):
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * start, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * stop, box["y"] + 50, steps=4)
    page.mouse.up()


def painted_columns(page, top, bottom, colour="blue"):
    """How many separate marks of a colour cross a strip of the first chart."""
    return page.locator("canvas").first.evaluate(
        """(canvas, [top, bottom, colour]) => {
            const {width, height} = canvas, copy = new OffscreenCanvas(width, height);
            copy.getContext("2d").drawImage(canvas, 0, 0);
            const {data} = copy.getContext("2d").getImageData(0, top, width, bottom - top);
            const hit = Array(width).fill(false), sign = colour == "blue" ? 1 : -1;
            for (let i = 0; i < data.length; i += 4)
                hit[i / 4 % width] ||= data[i + 3] > 30 && sign * (data[i + 2] - data[i]) > 80;
            return hit.filter((here, x) => here && !hit[x - 1]).length;
        }""",
        [top, bottom, colour],
    )


@pytest.mark.slow
def test_a_long_run_is_small_offline_and_zooms(page, show, expect, tmp_path):
    key = "</script>" + HOSTILE
    path = show(synthetic(steps=600_000, config={key: key}))
    assert path.stat().st_size < 8_100_000
    assert str(tmp_path) not in path.read_text()
    expect(page.locator(".settings dt").first).to_have_text(key)
    drag(page, 0.5, 0.6)
    expect(page.locator(".foot")).to_contain_text("stays within the thinned data")
    for chart in page.locator(".plot").all():
        chart.hover()
        assert 299_000 < int(page.locator(".at").first.inner_text()[5:].replace(",", "")) < 361_000
    page.get_by_role("button", name="Reset zoom").click()
    expect(page.locator(".foot")).to_contain_text("Drag to zoom")


def test_all_twenty_spikes_are_drawn_with_and_without_smoothing(page, show):
    show(spiky())
    for amount in ("0", "1"):
        page.get_by_label("Smoothing").fill(amount)
        assert painted_columns(page, 30, 60) == 20


def test_values_that_are_not_finite_are_marked_and_leave_the_axis_alone(page, show, expect):
    with nbtrain.track() as run:
        for value in (1, np.nan, 2, np.inf, 1, -np.inf, 2):
            run.log({HOSTILE: value})
    show(run)
    expect(page.locator("figcaption > b")).to_have_text(HOSTILE)
    assert (painted_columns(page, 6, 20, "red"), painted_columns(page, 140, 158, "red")) == (2, 1)
    assert painted_columns(page, 80, 82) == 3
    page.locator(".plot").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("figcaption")).to_contain_text("step 6-inf")


def test_the_replica_table_follows_the_cursor_and_marks_a_stray(page, show, expect):
    run = synthetic(steps=200, replicas=256, odd=200)
    show(run)
    first = page.locator(".replicas tbody tr").first
    expect(page.locator(".replicas tbody tr")).to_have_count(256)
    expect(first).to_contain_text(f"200cpu:200▲ {run.replicas('loss')[200][200]:.4f}")
    expect(first).to_contain_text("1.5 / 16.0 GiB")
    page.locator(".plot").first.focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".replicas thead")).to_contain_text("step 199")
    expect(first).to_contain_text(f"{run.replicas('loss')[200][199]:.4f}")


def test_the_filter_and_the_scales(page, show, expect):
    show(synthetic(steps=50, metrics=300, replicas=2))
    expect(page.locator(".chart")).to_have_count(12)
    page.get_by_label("Filter metrics").fill("metric 299")
    expect(page.locator("figcaption > b")).to_have_text(["metric 299"])
    drawings = set()
    for name in ("Log scale", "Log scale"):
        page.get_by_role("button", name=name).click()
        drawings.add(page.locator("canvas").evaluate("canvas => canvas.toDataURL()"))
    assert len(drawings) == 2


def test_a_comparison_sorts_and_shows_what_differs(page, show, expect):
    for name, lr in (("a", 0.01), (HOSTILE, 10), ("c", 9)):
        with nbtrain.track(name, config={"lr": lr, "same": 1}) as run:
            run.log({"loss": 1 / lr})
    show(nbtrain.runs())
    expect(page.locator(".runs th")).to_have_text(
        ["run", "status", "lr", "step", "best loss ↑", "last loss"]
    )
    page.locator(".runs").get_by_role("button", name="lr").click()
    expect(page.locator(".runs label")).to_have_text(["a", "c", HOSTILE])
    expect(page.locator(".effects circle")).to_have_count(3)
    page.get_by_role("checkbox").first.uncheck()
    expect(page.locator(".effects")).to_be_hidden()


def test_without_scripts_and_in_print(browser, page, show, expect):
    if browser.browser_type.name == "firefox":
        pytest.skip("WebDriver BiDi can neither turn off Firefox's scripts nor emulate print")
    path = show(synthetic(config={"lr": HOSTILE}))
    page.emulate_media(media="print")
    with browser.new_context(java_script_enabled=False) as context:
        plain = context.new_page()
        plain.goto(path.as_uri())
        for one in (page, plain):
            expect(one.get_by_alt_text("loss")).to_be_visible()
            expect(one.get_by_role("cell", name="cpu:7")).to_be_visible()
            expect(one.get_by_role("cell", name=HOSTILE)).to_be_visible()
    assert page.get_by_alt_text("loss").evaluate("image => image.naturalWidth") == 400
