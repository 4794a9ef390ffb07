"""Tables, and other tools' charts, in a browser."""

import numpy as np
import pandas as pd

import nbtrain
from nbtrain.tracking.format import frames
from nbtrain.views.model import table_pictures
from tests.browser import HOSTILE


def test_a_table_is_sorted_by_a_click(page, show, expect):
    frame = pd.DataFrame({HOSTILE: ["b10", HOSTILE, "b9", None], "p": [10, -np.inf, np.nan, 9.5]})
    with nbtrain.track() as run:
        run.log({"wrong": frame})
    show(run)
    table = page.locator(".dashboard .logged")
    for label, column, expected in (
        ("p", 2, ["-inf", "9.500", "10", "–"]),
        ("p ▲", 2, ["10", "9.500", "-inf", "–"]),
        (HOSTILE, 1, [HOSTILE, "b9", "b10", "–"]),
    ):
        table.get_by_role("button", name=label, exact=True).click()
        expect(table.locator(f"td:nth-child({column})")).to_have_text(expected)


def test_a_table_shows_its_pictures(page, show, expect):
    picture = nbtrain.Image(np.eye(3), caption=HOSTILE)
    with nbtrain.track() as run:
        run.log({"wrong": pd.DataFrame({"image": [picture, None], "p": [1, 2]})})
    show(run)
    table = page.locator(".dashboard .logged")
    table.get_by_role("button", name="image", exact=True).click()
    expect(table.locator("td:first-child")).to_have_text([HOSTILE, "–"])
    expect(table.locator("img")).to_have_js_property("naturalWidth", 3)


def test_a_long_table_says_how_much_of_it_is_shown():
    picture = table_pictures.draw(1, frames.encode([f"row {i}" for i in range(1000)]), 500)
    rows = table_pictures.rows(picture)[1:]
    assert rows == [[f"row {i}"] for i in range(len(rows))] and picture.size < 1000
    assert f"first {len(rows)} of 1,000 rows" in picture.note


def test_keras_charts_by_iterations_have_their_own_axes(page, show, expect):
    with nbtrain.track() as run:
        for epoch in range(11):
            run.log({"epoch_loss": -epoch}, step=epoch)
            run.log({"evaluation_loss_vs_iterations": -epoch}, step=650 * epoch)
    show(run)
    for title, middle in ("epoch_loss", "step 5"), ("vs_iterations", "step 3,250"):
        (chart := page.locator(".dashboard .chart", has_text=title)).locator(".u-over").hover()
        assert sorted(page.locator(".dashboard .at").all_inner_texts()) == ["", middle]
        expect(chart.locator(".legend b")).to_have_text("-5")
