"""The tensor viewer, in a browser and on paper."""

import base64
import io
import re

import numpy as np
import PIL.Image
import pytest

import nbtrain
from nbtrain.tracking.format import images, records
from nbtrain.views.model.snapshot import Query
from nbtrain.views.render import static
from tests import jobs
from tests.browser import HOSTILE
from tests.views.reading import CUBE, assert_shows, cell_position, point_at_cell
from tests.views.test_snapshot import snapshot_of


def logged(values, steps=1):
    with nbtrain.track() as run:
        for step in range(1, steps + 1):
            run.log(values(step) if callable(values) else values)
    return run


def drag(page, card, start, stop):
    page.mouse.move(*cell_position(card, *start))
    page.mouse.down()
    page.mouse.move(*cell_position(card, *stop), steps=3)
    page.mouse.up()


def test_a_confusion_matrix_has_true_indices_names_zoom_and_a_cells_curve(page, show, expect):
    base, names = (
        np.random.default_rng(0).integers(0, 14, (100, 100)),
        [f"c{i}" for i in range(100)],
    )
    labels = {HOSTILE: names, "predicted": names}
    run = logged(lambda step: {"confusion": nbtrain.Tensor(base * step, labels=labels)}, steps=100)
    show(run)
    card = page.locator(".tensor")
    expect(card.get_by_label("Step of confusion")).to_have_attribute("max", "99")
    assert point_at_cell(page, card, 0.035, 0.575) == (100, (57, 3), f"{100 * base[57, 3]:,}")
    drag(page, card, (0.005, 0.555), (0.045, 0.595))
    card.get_by_label("Step of confusion").fill("41")
    assert point_at_cell(page, card, 0.7, 0.5) == (42, (57, 3), f"{42 * base[57, 3]}")
    expect(card.locator(".readout")).to_contain_text("[57 c57, 3 c3]")
    card.get_by_role("button", name="Normalise rows").click()
    page.mouse.click(*cell_position(card, 0.7, 0.5))
    share = re.search(r"\((.*)% of its row", card.locator(".readout").inner_text())[1]
    assert_shows(share, 100 * base[57, 3] / base[57].sum())
    card.locator(".u-over").hover()
    step = int(card.locator(".at").inner_text().removeprefix("step "))
    assert_shows(card.locator(".legend b").inner_text(), step * base[57, 3])
    expect(card.get_by_label("Rows of confusion").locator("option").nth(1)).to_have_text(HOSTILE)


def test_any_two_axes_or_the_steps(page, show):
    show(logged(lambda step: {"cube": CUBE + 1000 * step, "vector": np.arange(200.0) / 8}, steps=3))
    cube, vector = (page.locator(".tensor").nth(i) for i in range(2))
    cube.get_by_label("axis 0 of cube").fill("2")
    assert point_at_cell(page, cube, 0.99, 0.01) == (3, (2, 0, 6), f"{3000 + CUBE[2, 0, 6]:,}")
    cube.get_by_label("Rows of cube").select_option("axis 0")
    cube.get_by_label("Columns of cube").select_option("step")
    cube.get_by_label("axis 1 of cube").fill("5")
    assert point_at_cell(page, cube, 0.01, 0.99) == (1, (3, 5, 0), f"{1000 + CUBE[3, 5, 0]:,}")
    assert point_at_cell(page, vector, 0.7575, 0.5) == (3, (151,), "18.875")


def test_what_a_page_leaves_out_it_says(page, show, expect):
    big = np.random.default_rng(0).random((2, 900, 900), np.float32)
    big[0, 899, 0] = np.nan
    run = logged(
        lambda step: {"note": f"a  b\n{HOSTILE}" * 50} | ({"big": big} if step < 3 else {}),
        steps=9000,
    )
    show(run)
    note, card = (page.locator(".tensor").nth(i) for i in range(2))
    expect(note.locator(".stats")).to_contain_text("of 9,000 steps are here")
    expect(note.locator("pre")).to_have_css("white-space", "pre")
    page.mouse.move(*cell_position(card, 0.001, 0.999))
    expect(card.locator(".readout")).to_have_text("step 2: [0, 896:900, 0:16] reaches NaN")
    card.get_by_label("axis 0 of big").fill("1")
    expect(card).to_contain_text("This slice is left out")

    window = ((1, 2), (10, 20), (30, 35))
    (part,) = (
        snapshot_of(run, 10**5, Query(tensor="big", step=1, window=window))
        .runs[0]
        .tensors[0]
        .pictures
    )
    np.testing.assert_equal(part.values, big[1:, 10:20, 30:35])
    (curve,) = snapshot_of(run, 10**5, Query(tensor="big", window=window)).runs[0].series
    assert curve.values.tolist() == [big[1, 10, 30]] * 2


def test_histograms_show_all_steps_with_their_own_buckets(page, show):
    with nbtrain.track() as run:
        for step in range(1, 11):
            buckets = np.array([[0, 1, step], [1, 4, 10 * step]], float)
            run._source.writer.add(records.HISTOGRAM, "weights", step, buckets)
    show(run)
    box, read = page.locator(".cells").bounding_box(), []
    for x, y in (50, 150), (box["width"] - 90, 20):
        page.mouse.move(box["x"] + x, box["y"] + y)
        read.append(page.locator(".readout").inner_text())
    assert read == ["step 1: 1 from 0 to 1", "step 10: 100 from 1 to 4"]


def test_a_fit_stores_its_tensors_labels_and_a_new_name_compiles_nothing(compilations):
    for names in "ab", "cd":

        def loss_fn(model, batch, names=names):
            pair = nbtrain.Tensor(batch[:1].repeat(2), "sum", labels=list(names))
            return jobs.echo(model, batch), {"pair": pair}

        trainer = jobs.counter_trainer(loss_fn=loss_fn, accumulate=2)
        trainer.fit(jobs.numbered(4), steps=4, eval_data=jobs.numbered(1), save_every=2)
        trainer.restore(2)
        found = snapshot_of(trainer.fit(jobs.numbered(4), steps=1, eval_data=jobs.numbered(1)))
        assert [view.labels for view in found.runs[0].tensors] == [[("", list(names))]] * 2
    assert sum("chunk" in name for name in compilations) == 2


@pytest.mark.parametrize(
    "labels", [["a"], "ab", {"rows": ["a", "b"]}, {"a": None, "b": ["x", "y"]}, 3]
)
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises((TypeError, ValueError), match="labels"):
        nbtrain.Tensor(np.zeros((2, 3)), labels=labels)


def test_palettes_masks_and_a_batch_of_four_are_seen_for_what_they_are():
    classes = np.arange(64).reshape(8, 8) % 3
    palette = PIL.Image.fromarray(classes.astype(np.uint8))
    palette.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255])
    assert images.pixels(nbtrain.Image(palette).array)[0, :3].tolist() == (255 * np.eye(3)).tolist()
    for dtype in np.uint8, np.int64:
        black, one, two = images.pixels(classes.astype(dtype))[0, :3].astype(int)
        assert min(np.abs(a - b).max() for a, b in [(black, one), (black, two), (one, two)]) > 100
    assert images.pixels((classes > 0).astype(np.uint8)).max() == 255
    digits = nbtrain.datasets.digits()[0]["image"][:4].reshape(4, 8, 8)
    assert images.pixels(digits).shape == (8, 35, 1)
    assert images.pixels(np.concatenate([digits[:3], np.ones((1, 8, 8))])).shape == (8, 8, 4)


def test_a_caption_stands_with_its_step(page, show, expect):
    show(logged(lambda step: {"x": nbtrain.Image(np.eye(3), caption=f"{HOSTILE} {step}")}, steps=3))
    page.get_by_label("Step of x").fill("1")
    expect(page.locator(".caption")).to_have_text(f"{HOSTILE} 2")


def test_on_paper_a_checkerboard_is_one_with_a_scale_and_no_metric_is_dropped():
    board = np.indices((20, 20)).sum(0) % 2 * 2 - 1
    metrics = {f"a/very/long/prefix/that/all/of/the/names/share/{i}": i for i in range(12)}
    run = logged({"board": board} | metrics)
    html = static.html(snapshot_of(run), 200, report=True)
    svg = base64.b64decode(re.search('base64,([^"]+)" alt="board"', html)[1]).decode()
    pixels = np.asarray(
        PIL.Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', svg)[1])))
    )
    blue = pixels[::6, ::6, 2] > pixels[::6, ::6, 0]
    assert (blue == (board > 0)).all() and ">1</text>" in svg and ">-1</text>" in svg
    assert all(f"<b>{name}</b>" in html for name in metrics)
    path = nbtrain.Runs([run, run]).report("both.html")
    tables = re.findall("<thead>(.*?)</thead>", path.read_text().partition("<script")[0])
    assert max(head.count("<th") for head in tables) <= 7
    assert all(any(f">{name}<" in head for head in tables) for name in metrics)


def test_each_step_has_its_own_labels(page, show, expect):
    show(logged(lambda step: {"t": nbtrain.Tensor(np.eye(2), labels=[f"a{step}", f"b{step}"])}, 3))
    card = page.locator(".tensor")
    for step in 1, 3, 2:
        card.get_by_label("Step of t").fill(str(step - 1))
        point_at_cell(page, card, 0.75, 0.25)
        expect(card.locator(".readout")).to_have_text(f"step {step}: [0 a{step}, 1 b{step}] = 0")


def test_steps_that_are_left_out_are_counted_and_can_be_asked_for(page, show, expect):
    run = logged(lambda step: {"v": np.random.default_rng(step).random(3000)}, 600)
    show(run)
    page.get_by_label("Rows of v").select_option(label="step")
    expect(page.locator(".array .note")).to_contain_text(re.compile(r"Only \d+ of 600 steps"))
    (found,) = snapshot_of(run, query=Query(steps=(298, 301), tensor="v")).runs[0].tensors
    assert [picture.step for picture in found.pictures] == [298, 299, 300, 301]
    np.testing.assert_equal(found.pictures[1].values, run.tensor("v", 299))


def test_a_list_of_palette_images_keeps_its_colours_and_a_doubtful_shape_is_named():
    image = PIL.Image.new("P", (5, 5), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    assert nbtrain.Image([image, image]).array[1, 0, 0].tolist() == [255, 0, 0]
    assert "read as RGBA" in images.reading(np.ones((4, 8, 8)))
    assert images.reading(np.ones((4, 8, 8, 1))) == images.reading(np.ones((8, 8, 3))) == ""
