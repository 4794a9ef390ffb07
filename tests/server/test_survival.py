"""A cell's dashboard and a run's tab, in a real JupyterLab, when things around them go wrong."""

import os
import re
import shutil
import signal

import numpy as np
import pytest

import nbtrain
from tests.browser import command, jupyter
from tests.server.test_lab import SETUP, save, shown_step, wait_for_movement
from tests.support import eventually, slow
from tests.views import reading

ENDLESS = "make(name={!r}{}).fit(data, steps=10**6, **slowly)"


def start(page, server, name, options=""):
    server.open(page, f"{name}.ipynb", [SETUP, ENDLESS.format(name, options)])
    command(page, "notebook:run-all-cells")
    wait_for_movement(page)


def restart(page):
    page.evaluate("void jupyterapp.shell.currentWidget.sessionContext.restartKernel()")


@pytest.mark.slow
def test_after_a_reload_the_cell_follows_the_run_and_stops_it(page, server, expect):
    start(page, server, "again")
    (output,) = save(page, server.root / "again.ipynb")["cells"][1]["outputs"]
    assert set(output["data"]) == {"text/html", "text/plain"}
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    wait_for_movement(page)
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.locator(".status")).to_have_text("■ stopped")
    assert shown_step(page) == nbtrain.Run(server.root / "runs/again").step
    expect(page.get_by_text("model not found")).to_have_count(0)


@pytest.mark.slow
def test_after_a_restart_the_cell_does_not_say_training(page, server, expect):
    start(page, server, "restart")
    restart(page)
    # A restart interrupts the fit first, and kills it if that takes too long.
    expect(page.locator(".status")).to_have_text(re.compile("stopped|crashed"))
    expect(page.get_by_role("button", name="Stop", exact=True)).to_be_hidden()


@pytest.mark.parametrize("inside", [True, *slow(False)])
@pytest.mark.slow
def test_after_a_kernels_death_the_cell_says_what_it_knows(page, server, expect, inside, tmp_path):
    start(page, server, f"death-{inside}", "" if inside else f", dir={str(tmp_path)!r}")
    run = nbtrain.Run((server.root / "runs" if inside else tmp_path) / f"death-{inside}")
    os.kill(run._source.known.writer["pid"], signal.SIGKILL)
    expect(page.locator(".status")).to_have_text("✕ crashed" if inside else "? out of reach")
    if not inside:
        expect(page.locator(".problem[role=alert]")).to_contain_text("as it was last seen")


@pytest.mark.slow
def test_zoom_and_scale_outlast_the_fit_and_ctrl_s_saves(page, server, expect):
    start(page, server, "zoom")
    page.get_by_role("button", name="Log scale").click()
    page.locator(".u-over").first.click()
    page.keyboard.press("+")
    path = server.root / "zoom.ipynb"
    before = path.stat().st_mtime_ns
    page.keyboard.press("Control+s")
    eventually(lambda: path.stat().st_mtime_ns != before)
    page.keyboard.press("b")
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.locator(".nbtrain-static")).to_contain_text("stopped")
    expect(page.locator(".status")).to_have_text("■ stopped")
    expect(page.get_by_role("button", name="Log scale")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_role("button", name="Reset zoom")).to_be_enabled()
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(2)


@pytest.mark.slow
def test_every_number_of_a_live_dashboard_is_the_stored_one(page, server, expect):
    cells = [
        f"""
        import pathlib, time, nbtrain
        from tests.views import reading
        with nbtrain.track("live-{shape}") as run:
            reading.write(run._source.writer, "{shape}")
            while not pathlib.Path("{shape}.done").exists():
                time.sleep(0.1)
        """
        for shape in reading.SHAPES
    ]
    server.open(page, "live.ipynb", cells)
    command(page, "notebook:run-all-cells")
    for shape in reading.SHAPES:
        dashboard = page.locator(".dashboard", has_text=f"live-{shape}")
        expect(dashboard.get_by_label("Step of cube")).to_have_attribute("max", "4")
        eventually(lambda s=shape: len(nbtrain.Run(server.root / f"runs/live-{s}").tensors()) == 5)
        reader = reading.Reader(page, dashboard, nbtrain.Run(server.root / f"runs/live-{shape}"))
        reader.sweep(15)
        reader.tensor("cube", 4)
        (server.root / f"{shape}.done").touch()


@pytest.mark.slow
def test_a_tab_reads_what_its_snapshot_has_left_out(page, server, expect):
    big = np.random.default_rng(0).random((900, 900), np.float32)
    with nbtrain.track("deep", dir=server.root / "runs") as run:
        for key in range(7):
            values = np.random.default_rng(key).random(100_000)
            run._source.writer.add("scalar", f"k{key}", range(1, 100_001), values)
        run.log({"big": big}, step=5)
    server.open(page, "empty.ipynb", [""])
    command(page, "nbtrain:open", paths=["runs/deep"])
    page.wait_for_function("jupyterapp.shell.currentWidget.id.endsWith('deep')")
    page.locator(".u-over").first.hover()
    expect(page.locator(".legend b", has_text="–")).to_have_count(0)
    row = run.history().loc[int(page.locator(".at").first.inner_text()[5:].replace(",", ""))]
    for text, value in zip(page.locator(".legend b").all_inner_texts(), row, strict=True):
        reading.assert_shows(text, value)
    card = page.locator(".tensor")
    card.locator(".cells").focus()
    for _ in range(4):
        page.keyboard.press("+")
    expect(card).not_to_contain_text("Blocks of cells")
    _, index, text = reading.point_at_cell(page, card, 0.5, 0.5)
    reading.assert_shows(text, big[index])


@pytest.mark.slow
def test_a_tab_says_that_its_folder_is_gone_and_takes_up_a_new_run(page, expect, tmp_path):
    with jupyter(tmp_path) as server:
        gone, stays = (nbtrain.track(x, config={"v": "old"}, dir=server.root) for x in "ab")
        for run in gone, stays:
            run.log({"loss": 1})
        server.open(page, "empty.ipynb", [""])
        command(page, "nbtrain:open", paths=["a", "b"])
        both = page.locator('[id="nbtrain-a%0Ab"]')
        expect(both.locator(".runs tbody tr")).to_have_count(2)
        gone.finish()
        shutil.move(gone.path, tmp_path / "elsewhere")
        stays.log({"loss": 77})
        expect(both.locator(".problem[role=alert]")).to_contain_text(
            "There is no run in a. Its folder may be"
        )
        expect(both.locator(".runs tbody")).to_contain_text("77")

        command(page, "nbtrain:open", paths=["b"])
        tab = page.locator("#nbtrain-b")
        expect(tab.locator(".status")).to_contain_text("running")
        stays.finish()
        shutil.rmtree(stays.path)
        expect(tab.locator(".problem[role=alert]")).to_contain_text("There is no run in b")
        expect(tab.locator(".status")).to_have_text("? out of reach")
        with nbtrain.track("b", config={"v": "new"}, dir=server.root) as run:
            run.log({"loss": 5})
        expect(tab.locator(".settings dd").first).to_have_text("new")
        expect(tab.locator(".problem[role=alert]")).to_be_hidden()
    expect(tab.locator(".problem[role=alert]")).to_have_text("The Jupyter server does not answer.")
    expect(page.locator("#nbtrain-runs > p")).to_have_text(re.compile("does not answer"))
