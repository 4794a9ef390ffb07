"""Pictures that could mislead, and what a page could leave out, on screen and in print."""

import base64
import io
import json
import math
import re
import urllib.parse

import numpy as np
import pandas as pd
import PIL.Image
import pytest

import nbtrain
from nbtrain.views.render import static, svg_tensors
from tests import jobs
from tests.support import eventually, need_module
from tests.views.test_comparison import logged as curve
from tests.views.test_report import painted_columns
from tests.views.test_snapshot import snapshot_of
from tests.views.test_tensors import logged

CDFS = {
    "standard_normal": np.vectorize(lambda x: (1 + math.erf(x / 2**0.5)) / 2),
    "standard_exponential": lambda x: 1 - np.exp(-x.clip(0)),
    "random": lambda x: x.clip(0, 1),
}


def assert_density(name, left, right, heights):
    """The heights are those of the distribution, to 12% of its peak."""
    wanted = (CDFS[name](right) - CDFS[name](left)) / (right - left)
    np.testing.assert_allclose(heights / heights.max(), wanted / wanted.max(), atol=0.12)


@pytest.mark.parametrize("name", CDFS)
def test_a_histogram_has_the_density_of_its_distribution(page, show, name):
    with nbtrain.track(display="none") as run:
        values = getattr(np.random.default_rng(0), name)(200_000)
        run.summary_writer().add_histogram("weights", values, 1)
    show(run)
    drawn = json.loads(page.locator(".cells[data-bars]").get_attribute("data-bars"))
    (low, high), box, shares = drawn["range"], drawn["box"], np.array(drawn["bars"])[:, 2]
    (picture,) = snapshot_of(run, 10**5).runs[0].tensors[0].pictures
    left, right, _ = picture.values.T
    assert_density(name, left, right, shares)
    tops = box["top"] + box["height"] * (high - right) / (high - low)
    np.testing.assert_allclose(np.array(drawn["bars"])[:, 0], tops, atol=0.51)

    head, _, body = svg_tensors.picture(picture, [])[0].partition(",")
    svg = base64.b64decode(body).decode() if "base64" in head else urllib.parse.unquote(body)
    bars = np.array(re.findall(r"M([\d.]+) ([\d.]+)V([\d.]+)h", svg), float)
    assert_density(name, left, right, bars[:, 1] - bars[:, 2])
    np.testing.assert_allclose(np.corrcoef(bars[:, 0], left)[0, 1], 1, atol=1e-4)


def test_one_blown_up_step_flattens_no_other_histogram(page, show, expect):
    with nbtrain.track(display="none") as run:
        writer, values = run.summary_writer(), np.random.default_rng(0).normal(size=2000)
        for step in range(1, 11):
            writer.add_histogram("weights", values * (1e6 if step == 4 else 1), step)
    show(run)
    expect(page.locator(".tensor")).to_contain_text("beyond the axis: step 4")
    assert json.loads(page.locator(".cells").get_attribute("data-bars"))["range"][1] < 5


def test_a_group_does_not_hide_a_members_spike(page, show):
    for seed in range(8):
        values = np.where((np.arange(200) == 99) & (seed == 3), 500, 1 + seed / 100)
        curve(f"seed {seed}", values, config={"lr": 1, "seed": seed})
    curve("other", np.ones(200), config={"lr": 2, "seed": 0})
    show(nbtrain.runs())
    ticks = page.locator(".plot").get_attribute("data-ticks").replace(",", "").split()
    assert max(map(float, ticks)) >= 400 or "seed 3" in page.locator(".beyond").inner_text()
    assert painted_columns(page, 25, 40) == 1


def test_a_mask_has_colours_a_legend_and_a_readout_at_every_step(page, show, expect):
    mask = np.repeat([[0, 1, 255]], 3, 0).astype(np.uint8)
    show(logged(lambda step: {"mask": nbtrain.Image(mask if step > 1 else 0 * mask)}, steps=2))
    card = page.locator(".tensor")
    expect(card.locator(".classes span")).to_have_text(["class 0", "class 1", "no label"])
    box = card.locator("img").bounding_box()
    side = min(box["width"], box["height"])
    for column, name in enumerate(["class 0", "class 1", "no label"]):
        card.locator("img").hover(position={"x": side * (column + 0.5) / 3, "y": box["height"] / 2})
        expect(card.locator(".readout")).to_have_text(f"[1, {column}]: {name}")
    card.get_by_label("Step of mask").fill("0")
    expect(card.locator(".classes span")).to_have_text(["class 0"])


def test_keras_epochs_have_their_own_chart_and_the_result_is_a_shared_metric(page, show, expect):
    with need_module("tensorboardX").SummaryWriter("runs/keras/train") as writer:
        for epoch in range(3):
            writer.add_scalar("epoch_loss", 1 / (1 + epoch), epoch)
    for name, own in ("a", {"eval/rare_error": 1}), ("b", {}), ("c", {}):
        with nbtrain.track(name, display="none") as run:
            for step in 1, 5000:
                run.log({"grad/l0": 1, "loss": 2} | own, step)
    show(nbtrain.runs())
    expect(page.locator(".chart figcaption > b", has_text="(by epoch)")).to_have_count(1)
    assert "loss" in snapshot_of(list(nbtrain.runs()), 10**5).metrics[0].keys


def test_values_far_from_zero_get_the_whole_scale():
    run = logged({"gain": np.linspace(0.99, 1.01, 16).reshape(4, 4)})
    (picture,) = snapshot_of(run, 10**5).runs[0].tensors[0].pictures
    head, _, body = svg_tensors.picture(picture, [])[0].partition(",")
    svg = base64.b64decode(body).decode() if "base64" in head else urllib.parse.unquote(body)
    cells = PIL.Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', svg)[1])))
    assert np.ptp(np.asarray(cells)[..., 3]) > 200
    assert min(map(float, re.findall(r">([01]\.\d+)<", svg))) == 0.99


def test_an_empty_list_hides_no_earlier_step():
    run = logged(lambda step: {"samples": ["a", "b"] * (step != 19)}, steps=20)
    for shown in run, nbtrain.Run(run.path):
        (tensor,) = snapshot_of(shown, 10**5).runs[0].tensors
        assert [one.step for one in tensor.pictures] == list(range(1, 21))


def test_a_report_uses_its_room_and_enlarges_a_figure(page, show, expect):
    figure = np.random.default_rng(0).integers(0, 255, (49, 103, 3), np.uint8)
    figure = nbtrain.Image(figure.repeat(8, 0).repeat(8, 1)[:, :820])
    run = logged(lambda step: {"confusion": np.eye(150, dtype=int) * step}, steps=130)
    run.log({"figure": figure})
    show(run)
    expect(page.get_by_label("Step of confusion")).to_have_attribute("max", "129")
    (image := page.locator(".dashboard").get_by_alt_text("figure")).click()
    assert image.evaluate("x => [x.naturalWidth, x.clientWidth >= 820]") == [820, True]


def test_print_has_every_column_marks_what_it_cuts_and_sorts_a_sweep():
    table = pd.DataFrame({f"column{i}": ["x" * 400 if i == 3 else i] for i in range(20)})
    html = static.html(snapshot_of(logged({"table": table}), 10**5), 9, report=True)
    assert all(name in html for name in table) and "xxx…" in html
    for rate in 3, 1, 2:
        curve(f"rate{rate}", [rate], config={"rate": rate, "shared": "everywhere"}, dir="sweep")
    html = static.html(snapshot_of(list(nbtrain.runs("sweep")), 10**5), 9, report=True)
    assert list(dict.fromkeys(re.findall(r"rate\d", html))) == ["rate1", "rate2", "rate3"]
    assert html.count("everywhere") == 1


def test_a_tracked_run_that_ends_in_nan_has_diverged_everywhere(page, show, expect):
    run = curve("broken", [1, np.nan])
    assert run.status == nbtrain.runs().table()["status"].item() == "diverged"
    assert "diverged" in show(run).read_text()
    expect(page.locator(".dashboard .status")).to_contain_text("diverged")


def test_examples_are_counted_in_a_pause_and_one_device_has_no_replica_table(page, show, expect):
    trainer = jobs.counter_trainer()
    pause = nbtrain.Every(10, lambda trainer: trainer.pause())
    run = trainer.fit(jobs.numbered(99), epochs=1, callbacks=[pause], background=True)
    try:
        eventually(lambda: nbtrain.Run(run.path)._source.manifest().progress.phase == "paused")
        show(nbtrain.Run(run.path))
    finally:
        trainer.stop()
        trainer.wait()
    expect(page.locator("[data-fact=Examples] dd")).to_have_text("20")
    expect(page.locator(".replicas")).to_be_hidden()
