"""A real JupyterLab, in Chromium."""

import json
import os
import re

import pytest

import nbtrain
from tests import support
from tests.browser import HOSTILE, command, jupyter
from tests.support import eventually, slow

SETUP = f"""
    import time, numpy as np, nbtrain
    from tests import jobs

    def make(**options):
        loss_fn = lambda model, x: (jobs.echo(model, x), {{{HOSTILE!r}: 2 * x}})
        return jobs.counter_trainer(2, loss_fn=loss_fn, **options)

    data = nbtrain.Arrays(np.arange(2000.0), 2)
    slowly = dict(steps_per_chunk=5, callbacks=[lambda trainer, event: time.sleep(0.02)])
"""


def shown_step(scope):
    return int(scope.locator("[data-fact=Step] dd").first.inner_text().split()[0].replace(",", ""))


def wait_for_movement(scope):
    first = eventually(lambda: shown_step(scope))
    eventually(lambda: shown_step(scope) > first)


def save(page, path):
    before = path.stat().st_mtime_ns
    command(page, "docmanager:save")
    eventually(lambda: path.stat().st_mtime_ns != before and path.read_text().endswith("}\n"))
    return json.loads(path.read_text())


def test_a_blocking_fit_moves_stops_and_survives_reopening(page, server, expect):
    server.open(page, "stop.ipynb", [SETUP, "make(name='stop').fit(data, steps=10**6, **slowly)"])
    command(page, "notebook:run-all-cells")
    wait_for_movement(page)
    expect(page.locator("figcaption > b")).to_have_text(["loss", HOSTILE])
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.locator(".nbtrain-output .status")).to_have_text("■ stopped")

    run = nbtrain.Run(server.root / "runs/stop")
    assert (run.status, shown_step(page)) == ("stopped", run.step)
    assert (run.path / "state" / str(run.step)).is_dir()
    last = 2 * ((run.step - 1) % 1000)
    expected = [re.compile(rf"^{value:,}(\.0+)?$") for value in (last, last + 1)]
    values = page.locator(".replicas tbody td:nth-child(3)")
    expect(values).to_have_text(expected)
    expect(page.locator(".dashboard")).to_have_count(1)

    notebook = save(page, server.root / "stop.ipynb")
    output, advice = notebook["cells"][1]["outputs"]
    assert f'resume="{run._source.known.id}"' in "".join(advice["text"])
    assert (set(output["data"]), "widgets" in notebook["metadata"]) == (
        {"text/html", "text/plain"},
        False,
    )
    server.shut_down_kernels()
    server.open(page, "stop.ipynb")
    expect(values).to_have_text(expected)

    notebook["metadata"]["changed"] = True  # its signature no longer holds
    for cell in notebook["cells"]:
        cell["metadata"].pop("trusted", None)
    (server.root / "untrusted.ipynb").write_text(json.dumps(notebook))
    server.open(page, "untrusted.ipynb")
    expect(page.get_by_role("cell", name="cpu:1")).to_be_visible()
    assert (
        page.get_by_alt_text("loss").evaluate("image => image.decode().then(() => image.width)") > 0
    )
    expect(page.locator(".dashboard")).to_have_count(0)
    expect(page.get_by_text("trust this notebook")).to_be_visible()


@pytest.mark.slow
def test_after_a_reload_the_panel_shows_the_run_live(page, server, expect):
    server.open(
        page, "reload.ipynb", [SETUP, "make(name='reload').fit(data, steps=10**6, **slowly)"]
    )
    command(page, "notebook:run-all-cells")
    wait_for_movement(page)
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator(".nbtrain-status")).to_contain_text("reload")
    page.evaluate("jupyterapp.restored.then(() => null)")
    command(page, "nbtrain:show-runs")
    page.locator("#nbtrain-runs").get_by_role("button", name=re.compile("reload.*running")).click()
    tab = page.locator("[id^=nbtrain-runs][id$=reload]")
    wait_for_movement(tab)
    tab.get_by_role("button", name="Stop", exact=True).click()
    expect(tab.locator(".status")).to_have_text("■ stopped")


@pytest.mark.slow
def test_interrupt_where_stop_cannot_reach(page, server, expect, tmp_path):
    fit = f"trainer = make(dir={str(tmp_path)!r}); trainer.fit(data, steps=10**6, **slowly)"
    again = """
        before = trainer.step
        assert jobs.updates(trainer) == before
        trainer.fit(data, steps=3, display="none")
        assert jobs.losses(trainer) == [2 * (i % 1000) + 0.5 for i in range(before + 3)]
        print("went", "on")
    """
    server.open(page, "outside.ipynb", [SETUP, fit, again])
    command(page, "notebook:run-all-cells")
    wait_for_movement(page)
    expect(page.locator(".controls .note")).to_contain_text("Use Interrupt")
    expect(page.locator(".controls button:visible")).to_have_count(0)
    command(page, "notebook:interrupt-kernel")
    error = page.locator(".jp-OutputArea-output[data-mime-type*=stderr], [data-mime-type*=error]")
    expect(error).to_have_text(
        re.compile(
            r"^\s*Interrupted at step [\d,]+, and saved\. To go on,.*\s+run = trainer.fit\(\)\s*$"
        )
    )
    expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text("[ ]:")
    page.locator(".jp-Cell .cm-content").nth(2).click()
    command(page, "notebook:run-cell")
    expect(page.get_by_text("went on")).to_be_visible()


@pytest.mark.slow
def test_the_widget_follows_another_process_and_zooms_to_single_steps(page, server, expect):
    with nbtrain.track("followed", dir=server.root / "runs") as run:
        for step in range(50_000):
            run.log({"loss": step % 7})
        server.open(page, "follow.ipynb", ["import nbtrain; nbtrain.Run('runs/followed').widget()"])
        command(page, "notebook:run-all-cells")
        expect(page.locator("[data-fact=Step] dd")).to_have_text("50,000")
        run.log({"loss": 0})
        expect(page.locator("[data-fact=Step] dd")).to_have_text("50,001")
    expect(page.locator(".foot")).to_contain_text("thinned")
    page.locator(".plot").focus()
    for _ in range(8):
        page.keyboard.press("+")
    expect(page.locator(".foot")).to_contain_text("Every step is shown")


@pytest.mark.slow
def test_ten_thousand_chunks_flood_nothing(page, server, expect):
    fit = "make(name='flood').fit(data, steps=10_000, steps_per_chunk=1)"
    server.open(page, "flood.ipynb", [SETUP, fit])
    command(page, "notebook:run-all-cells")
    expect(page.locator(".nbtrain-output .percent")).to_have_text("100%")
    assert "IOPub" not in (server.root.parent / "server.log").read_text()
    expect(page.locator(".jp-OutputArea-output")).to_have_count(1)


@pytest.mark.heavy
def test_fifty_fits_leave_the_kernel_and_the_page_flat(page, server, expect):
    fits = """
        import gc, threading, ipywidgets, psutil
        sizes = []
        for _ in range(50):
            make(name="many").fit(data, steps=2000)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        alive = sum(isinstance(thing, ipywidgets.Widget) for thing in gc.get_objects())
        with open("result.txt", "w") as file:
            print(alive, round(sizes[-1] - sizes[19]), threading.active_count(), file=file)
    """
    server.open(page, "many.ipynb", [SETUP, fits])
    command(page, "notebook:run-all-cells")
    result = server.root / "result.txt"
    figures = eventually(lambda: result.exists() and result.read_text().split(), timeout=300)
    print("widgets, MiB of growth, threads:", figures)
    widgets, growth, threads = map(int, figures)
    expect(page.locator(".jp-InputPrompt").nth(1)).to_have_text("[2]:")
    assert widgets == 0 and growth < 40 and threads < 30, (widgets, growth, threads)
    outputs = save(page, server.root / "many.ipynb")["cells"][1]["outputs"]
    assert len(outputs) == 50 and max(len(json.dumps(output)) for output in outputs) < 500_000
    session = page.context.new_cdp_session(page)
    session.send("HeapProfiler.collectGarbage")
    assert session.send("Runtime.getHeapUsage")["usedSize"] < 250e6


@pytest.mark.heavy
def test_notebook_7(page, expect, tmp_path):
    support.need_module("notebook")
    with jupyter(tmp_path, app="notebook") as server:
        cells = [SETUP, "make().fit(data, steps=10**6, **slowly)"]
        server.open(page, "seven.ipynb", cells, app="notebook")
        command(page, "notebook:run-all-cells")
        wait_for_movement(page)
        page.get_by_role("button", name="Stop", exact=True).click()
        expect(page.locator(".nbtrain-output .status")).to_have_text("■ stopped")
        command(page, "nbtrain:open", paths=["runs/run"])
        expect(page.locator("[id^=nbtrain-runs][id$=run] .status")).to_be_visible()


@pytest.mark.heavy
def test_under_ipywidgets_7_without_the_extension(page, expect, tmp_path):
    """Colab's kernel packages, with the JupyterLab 3 whose widget manager they were made for."""
    python = support.ROOT / ".venv-widgets7/bin/python"
    support.need(os.path.exists(python), "make .venv-widgets7")
    check = "import ipywidgets; assert ipywidgets.__version__ == '7.7.1'"
    with jupyter(tmp_path, python=python) as server:
        server.open(page, "seven.ipynb", [check, SETUP, "make().fit(data, steps=10**6, **slowly)"])
        command(page, "notebook:run-all-cells")
        wait_for_movement(page)
        expect(page.locator(".controls .note")).to_contain_text("Use Interrupt")
        command(page, "notebook:interrupt-kernel")
        expect(page.locator(".nbtrain-output .status")).to_have_text("■ stopped")
        steer_in_the_background(page, server, expect, "steered")


def steer(scope, expect, run):
    def click(label, said):
        scope.get_by_role("button", name=label, exact=True).click()
        expect(scope.locator(".controls .note")).to_contain_text(said)
        return int(re.sub(r".* step |\D", "", scope.locator(".controls .note").inner_text()))

    step = click("Pause", "Paused at step")
    expect(scope.locator(".status")).to_have_text("‖ paused")
    expect(scope.get_by_role("button", name="Evaluate now")).to_be_hidden()
    (field := scope.get_by_label("Learning rate")).press("ControlOrMeta+A")
    field.press_sequentially("0.25")  # in Firefox, `fill` appends to a number
    assert click("Apply", "Set lr_scale to 0.25") == click("Save now", "Saved") == step
    assert click("Go on", "Went on") == step and (run.path / f"state/{step}").is_dir()
    wait_for_movement(scope)
    scope.get_by_role("button", name="Stop", exact=True).click()
    expect(scope.locator(".status")).to_have_text("■ stopped")
    expect(scope.locator(".foot")).to_contain_text("Upright dashes mark changes")
    expect(scope.locator(".changes td")).to_have_text([f"{step:,}", "lr_scale", "0.25"])
    assert run.changes().values.tolist() == [[step, "lr_scale", 0.25]]


def steer_in_the_background(page, server, expect, name, options=""):
    fit = f"""
        def chatter(trainer):
            time.sleep(0.02)
            if "other" in globals() and not said:
                said.append(print("from", "the fit"))

        said, trainer = [], make(name={name!r}{options})
        run = trainer.fit(data, steps=10**6, callbacks=[nbtrain.Every(5, chatter)], background=True)
    """
    other = "other = 1\nwhile not said: time.sleep(0.1)\nprint('other', run.status, run.path)"
    server.open(page, f"{name}.ipynb", [SETUP, fit, other])
    command(page, "notebook:run-all-cells")
    cells = page.locator(".jp-Cell-outputArea")
    expect(cells.nth(2)).to_have_text(re.compile(r"^\s*other running \S+\s*$"))
    expect(cells.nth(1)).to_contain_text("from the fit")
    wait_for_movement(page)
    steer(page, expect, nbtrain.Run(cells.nth(2).inner_text().split()[-1]))


@pytest.mark.slow
def test_a_fit_in_the_background_is_steered_from_its_cell(page, server, expect):
    steer_in_the_background(page, server, expect, "background")


@pytest.mark.slow
def test_it_is_steered_without_the_extension_too(page, expect, tmp_path):
    with jupyter(tmp_path, disabled=["nbtrain"]) as server:
        steer_in_the_background(page, server, expect, "alone")
        expect(page.locator(".nbtrain-status")).to_have_count(0)


@pytest.mark.slow
def test_a_blocking_fit_is_steered_through_the_extension(page, server, expect):
    server.open(page, "block.ipynb", [SETUP, "make(name='block').fit(data, steps=10**6, **slowly)"])
    command(page, "notebook:run-all-cells")
    wait_for_movement(page)
    steer(page, expect, nbtrain.Run(server.root / "runs/block"))
    with nbtrain.track("loop", dir=server.root / "runs"):
        command(page, "nbtrain:open", paths=["runs/loop"])
        expect(page.locator("[id$=loop] .controls")).to_contain_text("only where it runs")


@pytest.mark.parametrize("shown", ["run", *slow("run.widget()")])
@pytest.mark.slow
def test_a_click_on_a_spike_has_the_kernel_explain_it(page, server, expect, shown):
    fit = """
        values = np.ones(800)
        values[501] = 50
        trainer = make()
        run = trainer.fit(nbtrain.Arrays(values, 8), epochs=1, display="none")
    """
    server.open(page, f"why{len(shown)}.ipynb", [SETUP, fit, shown, "print('all', 'done')"])
    command(page, "notebook:run-all-cells")
    page.get_by_text("all done").wait_for()
    page.wait_for_function(
        "jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'idle'"
    )
    page.set_viewport_size({"width": 1366, "height": 768})
    page.get_by_role("button", name="7.125 at step 63").click()
    expect(page.locator(".explanation summary")).to_contain_text("Row 501 has values 50 times")
    expect(page.locator(".explanation summary")).to_be_in_viewport()
    expect(page.locator(".explanation pre")).to_contain_text("fixed = trainer.fork(62)")


@pytest.mark.slow
def test_a_sweep_is_one_live_comparison_from_which_it_is_stopped(page, server, expect):
    sweep = """
        configs = {"lr": [1, 2], "seed": [0, 1]}
        runs = nbtrain.sweep(lambda lr, seed: make(), configs, data, steps=10**6, **slowly)
    """
    server.open(page, "sweep.ipynb", [SETUP, sweep])
    command(page, "notebook:run-all-cells")
    page.get_by_role("button", name="Stop sweep-lr=1,seed=0").click()
    expect(page.locator(".title")).to_contain_text("1 of 4 members have ended")
    expect(page.locator(".title")).to_contain_text("2 runs")
    expect(page.locator(".runs")).to_contain_text("running")
    page.get_by_role("button", name="Stop the sweep").click()
    expect(page.get_by_text("name='sweep', resume=True")).to_be_visible()
    expect(page.locator(".dashboard")).to_have_count(1)
    assert [run.status for run in nbtrain.runs(server.root / "runs/sweep")] == ["stopped"] * 2
