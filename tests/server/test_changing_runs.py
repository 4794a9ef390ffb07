"""Runs are deleted, made again, renamed and extended while a page shows them."""

import io
import os
import time

import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain.server.index import RunIndex
from nbtrain.tracking.format import records
from tests import jobs, support
from tests.browser import download
from tests.server.test_runs_list import logged, open_list, standalone
from tests.views.reading import assert_shows
from tests.views.test_report import drag


@pytest.fixture
def server(tmp_path):
    with standalone(tmp_path) as server:
        yield server


@pytest.fixture
def expect(browser):
    return support.need_module("playwright.sync_api").expect


class Three:
    """Three runs. Each stretch of values that is written has a level of its own."""

    def __init__(self, root, seed):
        self.root, self.random, self.level = root, np.random.default_rng(seed), 0
        self.runs = [self.start(name, 60_000) for name in "abc"]

    def start(self, name, count):
        run = nbtrain.track(name, dir=self.root, display="none")
        self.write(run, count)
        return run

    def write(self, run, count):
        self.level += 1
        steps, values = range(run.step + 1, run.step + count + 1), self.random.random(count)
        run._source.writer.add(records.SCALAR, "loss", steps, self.level + values / 2)
        run._source.writer.flush()

    def rerun(self, i):
        name = self.runs[i].name
        self.runs[i].finish()
        self.runs[i].delete()
        self.runs[i] = self.start(name, 29_950)  # it ends within the zoom

    def rename(self, i):
        self.runs[i].finish()
        self.runs[i].rename(name := f"{self.runs[i].name}x")
        self.runs[i] = nbtrain.track(name, dir=self.root, resume=True, display="none")

    def extend(self, i):
        self.write(self.runs[i], 40)

    def rewind(self, i):
        self.runs[i].rewind(29_900)
        self.write(self.runs[i], 60)

    def delete(self, i):
        self.runs[i].finish()
        self.runs.pop(i).delete()


@pytest.mark.parametrize("seed", [0, *support.slow(1, 2, 3)])
def test_a_zoomed_comparison_has_only_stored_numbers(page, server, expect, seed):
    three = Three(server.root, seed)
    page.goto(f"{server.url}/?token={server.token}#run=a&run=b&run=c")
    for _ in range(2):
        expect(page.locator(".foot")).to_contain_text("thinned")
        drag(page, 0.45, 0.55)
    expect(page.locator(".foot")).to_contain_text("Every step is shown")
    shown = pd.read_csv(io.StringIO(download(page, "Download loss as CSV"))).step
    low, high = shown.min() + 2, shown.max() - 2
    assert low < 29_900 and high > 30_100

    def csv_is(stored):
        table = pd.read_csv(io.StringIO(download(page, "Download loss as CSV")))
        found = table[table.step.between(low, high)].set_index(["line", "step"])["value"]
        found, wanted = found.sort_index(), stored.loc[:, low:high]
        return found.index.equals(wanted.index) and np.allclose(found, wanted, 1e-12)

    def table_is(stored):
        rows = page.locator(".runs tbody tr").evaluate_all(
            "rows => rows.map(x => [x.querySelector('label'), ...x.cells].map(x => x.innerText))"
        )
        found = {row[0]: list(map(float, row[-2:])) for row in rows}
        wanted = stored.groupby("run").agg(["min", "last"])
        return sorted(found) == list(wanted.index) and np.allclose(
            [found[name] for name in wanted.index], wanted, 0, 0.000501
        )

    changes = [
        "rerun",
        *three.random.permutation(["extend", "rename", "rewind", "rerun"]),
        "delete",
    ]
    for change in changes:
        getattr(three, change)(0 if change == "extend" else three.random.integers(3))
        stored = nbtrain.runs(server.root).history().set_index(["run", "step"]).loss.sort_index()
        support.eventually(lambda stored=stored: csv_is(stored) and table_is(stored))
        box = page.locator(".u-over").bounding_box()
        for x, y in three.random.uniform(0.05, 0.95, (6, 2)):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            legend = page.locator(".legend > span").first.locator("span, b")
            name, text = legend.all_inner_texts()[-2:]
            step = int(page.locator(".at").inner_text()[5:].replace(",", ""))
            assert_shows(text, stored[name, step])
    for run in three.runs:
        run.finish()


def test_a_fit_whose_folder_is_renamed_goes_on_there_and_stops(page, server, expect):
    trainer = jobs.counter_trainer(name="job", dir=server.root)
    slowly = nbtrain.Every(5, lambda trainer: time.sleep(0.02))
    run = trainer.fit(jobs.numbered(100), epochs=10**5, callbacks=[slowly], background=True)
    try:
        page.goto(f"{server.url}/?token={server.token}#run=job")
        expect(page.get_by_role("button", name="Stop", exact=True)).to_be_visible()
        (server.root / "job").rename(server.root / "moved")
        page.wait_for_url("**#run=moved")
        page.get_by_role("button", name="Stop", exact=True).click()
        assert trainer.wait(90).status == "stopped"
    finally:
        trainer.stop()
    expect(page.locator("[data-fact=Step] dd")).to_contain_text(f"{run.step:,} ")
    (stored,) = nbtrain.runs(server.root)
    assert (stored.path.name, len(stored.history())) == ("moved", trainer.step)
    assert (stored.path / f"state/{trainer.step}").is_dir()


def test_edit_loses_no_notes(page, server, expect):
    run, live = logged("a", server.root), nbtrain.track("b", dir=server.root, display="none")
    run.notes = "first"
    panel = open_list(page, server)
    dialog = panel.locator("dialog")

    def press(label, scope=panel):
        scope.get_by_role("button", name=label, exact=True).click()

    panel.get_by_label("Select a", exact=True).click()
    panel.get_by_label("Filter runs").fill("running")
    expect(panel.locator("li")).to_have_count(1)
    press("Edit")
    expect(dialog.get_by_label("Notes")).to_have_value("first")
    run.notes = "from another page"
    dialog.get_by_label("Notes").fill("mine")
    press("Save", dialog)
    expect(dialog.get_by_role("alert")).to_contain_text("changed its notes meanwhile")
    assert run.notes == "from another page"

    marks = {"name": "b", "notes": ""}, {"name": "c", "notes": "x"}
    with pytest.raises(RuntimeError, match="being written"):
        RunIndex(server.root).edit("b", live._source.known.id, *marks)
    assert live.notes == ""
    live.finish()


@pytest.mark.slow
def test_a_live_sweep_is_one_row_that_stops_it_and_its_table_keeps_its_rows(page, server, expect):
    job = """
        import sys, time, nbtrain
        from tests import jobs

        slowly = lambda trainer, event: time.sleep(0.02)
        nbtrain.sweep(
            lambda lr: jobs.counter_trainer(), {"lr": [1e-5, 2, 3]}, jobs.numbered(99),
            name="rates", epochs=10**5, steps_per_chunk=5, callbacks=[slowly], dir=sys.argv[1],
        )
    """
    with support.script(job, server.root) as child:
        panel = open_list(page, server)
        expect(panel.locator("li")).to_contain_text(["0 of 3 have ended"])
        panel.locator("li b").click()
        stop = page.get_by_role("button", name="Stop rates-lr=1e-05").element_handle()
        row = page.locator(".runs tbody tr").first
        for _ in range(2):
            expect(row).not_to_have_text(row.text_content())
        stop.click()  # the very element of some frames ago
        expect(panel.locator("li")).to_contain_text(["1 of 3 have ended"])
        panel.get_by_role("button", name="Runs of rates").click()
        expect(panel.locator("li")).to_have_count(3)
        assert "lr=1e-05" in panel.locator("li b span").all_inner_texts()
        panel.get_by_role("button", name="Stop the sweep").click()
        child.wait(90)
    expect(panel.locator("li").first).to_contain_text("sweep · 2 stopped")


def test_filters_know_an_old_tensorboard_folder():
    with support.need_module("tensorboardX").SummaryWriter("logs/old") as writer:
        writer.add_scalar("loss", 0.25, 7, walltime=1e9)
    for file in os.scandir("logs/old"):
        os.utime(file, (1e9, 1e9))
    index = RunIndex("logs")
    for text, count in ("loss<0.5", 1), ("step=7", 1), ("loss>0.5", 0):
        assert len(index.listing(text, "")["runs"]) == count
