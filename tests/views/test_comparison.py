"""Grouped means and spreads are pandas's: in the table, in the figure, on screen and in files."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain.tracking.format import records
from tests.browser import HOSTILE, download
from tests.jobs import counter_trainer, numbered
from tests.support import need_module, slow
from tests.views.reading import assert_shows

RATES = 0.01, 0.1, 1.0


def logged(name, values, key="loss", **options):
    with nbtrain.track(name, display="none", **options) as run:
        run._source.writer.add(records.SCALAR, key, range(1, len(values) + 1), np.array(values))
    return run


def seeds(length):
    """Of unequal length. The last one diverges."""
    random = np.random.default_rng(0)
    for lr in RATES:
        for seed in range(3):
            count = length - seed * length // 4
            values = lr + 2 / np.linspace(1, 9, count) + 0.3 * random.random(count)
            if (lr, seed) == (1, 2):
                values[-3:] = 1e9, 1e20, np.nan
            logged(f"{lr}-{seed}", values, config={"lr": lr, "seed": seed})
    runs = nbtrain.runs()
    sound = runs[:-1].history().join(runs.table()["lr"], on="run")
    return runs, sound, sound.groupby(["lr", "step"])["loss"].agg(["mean", "std", "count"])


def test_the_table_and_the_figure():
    need_module("matplotlib").use("agg")
    runs, sound, truth = seeds(40)
    for best, values in (None, "last"), (("loss", "min"), "min"):
        table = runs.table(best, group_by="lr")
        wanted = sound.groupby(["lr", "run"])["loss"].agg(values).groupby("lr").agg(["mean", "std"])
        np.testing.assert_allclose(table[["loss", "loss std"]], wanted)
        assert table[["runs", "diverged"]].values.tolist() == [[3, 0], [3, 0], [3, 1]]
    axes = runs.plot("loss", group_by="lr")
    for lr, line, band in zip(RATES, axes.lines, axes.collections, strict=False):
        np.testing.assert_allclose(line.get_xydata(), truth.loc[lr, "mean"].reset_index())
        edges = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1].agg(np.ptp)
        np.testing.assert_allclose(edges / 2, truth.loc[lr, "std"].dropna())
    assert axes.get_ylim()[1] < 5 and "1 diverged" in axes.get_legend().texts[-1].get_text()
    np.testing.assert_array_equal(runs[0].plot("loss").lines[0].get_ydata(), runs[0].history().loss)
    with pytest.raises(KeyError, match="in no config.*'lr'"):
        runs.table(group_by="rate")


@pytest.mark.parametrize("length", [40, *slow(200_000)], ids=["whole", "thinned"])
def test_on_screen_and_as_csv(page, show, expect, length):
    runs, sound, truth = seeds(length)
    show(runs)
    expect(page.locator(".title")).to_contain_text("9 runs in 3 groups")
    expect(page.locator(".title")).to_contain_text("1 diverged, and not averaged in")
    for lr, row in zip(RATES, page.locator(".runs tbody tr").all(), strict=True):
        own = sound[sound.lr == lr].groupby("run")["loss"]
        for cell, values in zip(row.locator("td").all()[-2:], (own.min(), own.last()), strict=True):
            mean, spread = cell.inner_text().split(" ± ")
            assert_shows(mean, values.mean()), assert_shows(spread, values.std())
    expect(page.locator(".beyond")).to_contain_text("1.0-2")
    assert max(map(float, page.locator(".plot").get_attribute("data-ticks").split())) < 5

    box, read = page.locator(".u-over").bounding_box(), set()
    for x, y in np.random.default_rng(1).uniform(0.02, 0.98, (25, 2)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        label, text = page.locator(".legend > span").first.locator("span, b").all_inner_texts()[-2:]
        step = int(page.locator(".at").inner_text()[5:].replace(",", ""))
        if label.startswith("lr="):
            expect(page.locator(".runs tr.lit")).to_contain_text(label)
            row = truth.loc[float(label[3:]), step]
            for shown, value in zip(text.split(" ± "), row.dropna()[:-1], strict=True):
                assert_shows(shown, value)
            read.add((label, step))
    assert len(read) > 10

    table = pd.read_csv(io.StringIO(download(page, "Download loss as CSV")))
    table = table[table.line.str.startswith("lr=")]
    wanted = truth.loc[list(zip(table.line.str[3:].astype(float), table.step, strict=True))]
    np.testing.assert_allclose(table[["value", "std", "runs"]], wanted, rtol=1e-9)
    assert len(table) >= 120


@pytest.mark.slow
def test_rows_light_curves_and_the_sort_outlasts_the_filter(page, show, expect):
    for i in range(260):
        with nbtrain.track(f"run {i}", config={"width": i}, display="none") as run:
            for step in range(3):
                run.log({"loss": (i - 100) ** 2 + abs(step - 1), "other": -i})
    show(nbtrain.runs())
    names = page.locator(".runs tbody label")
    expect(names).to_have_count(260)
    expect(names.first).to_have_text("run 100")
    page.get_by_role("button", name="width", exact=True).last.click()
    page.get_by_label("Filter metrics").fill("other")
    expect(page.locator("[aria-sort=ascending]")).to_contain_text("width")
    names.last.hover()
    expect(page.locator(".legend")).to_contain_text("run 259-259")
    expect(page.locator(".effects circle:not(.dim)")).to_have_count(1)


def test_keys_share_a_chart_and_namesakes_are_told_apart(page, show, expect):
    for folder, key in ("a", "loss"), ("b", "train_loss"), ("c", "train/epoch_loss"):
        logged("version_0", [2, 1.0], key, dir=f"logs/{folder}")
    logged("=" + HOSTILE, [3, 2.0], "nll", dir="logs")
    show(nbtrain.Runs([nbtrain.Run(run.path) for run in nbtrain.runs("logs")]))
    expect(page.locator(".runs label")).to_contain_text([f"{x}/version_0" for x in "abc"])
    expect(page.locator(".chart figcaption > b")).to_have_text(
        ["loss · train_loss · train/epoch_loss", "nll"]
    )
    page.get_by_label("Filter metrics").fill("loss + nll")
    expect(page.locator(".chart")).to_have_count(1)
    image = ElementTree.fromstring(download(page, "as SVG"))
    assert len(image.findall(".//{*}polyline")) == 4
    assert f"={HOSTILE} (nll)" in [text.text for text in image.findall(".//{*}text")]
    assert pd.read_csv(io.StringIO(download(page, "as CSV"))).line.iloc[-1].startswith("'=")


def test_a_runaway_curve_does_not_flatten_the_figure():
    for top in (1, 2, 3, 1e12):
        with nbtrain.track(config={"top": top}) as run:
            run.log({"loss": 0})
            run.log({"loss": top})
    nbtrain.track(config={"top": None}).finish()
    axes = nbtrain.runs().plot("loss", group_by="top")
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert 3 < axes.get_ylim()[1] < 4 and labels[0] == "top=1 (1 run)"
    assert ["beyond" in label for label in labels] == [False, False, False, True]


def test_a_still_picture_of_groups_accounts_for_an_abandoned_run_and_promises_no_marks():
    logged("other", [3.0, 2.0], config={"lr": 1})
    trainer = counter_trainer(config={"lr": 1})
    trainer.fit(numbered(100), steps=4, save_every=2)
    trainer.restore(2)
    trainer.update(lr_scale=0.5)
    trainer.fit(numbered(100), steps=4, save_every=False)
    grouped, alone = (
        nbtrain.runs().report("report.html", group_by=by).read_text().partition("<script")[0]
        for by in ("lr", None)
    )
    assert "3 runs" in grouped and "2 finished" in grouped and "1 abandoned, and in no" in grouped
    assert "lr_scale" in grouped and "Dashed upright" not in grouped
    assert "Dashed upright" in alone and "in no group" not in alone
