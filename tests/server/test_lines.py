"""The line on a dashboard is run as it stands, and the run that it is shown for goes on."""

import os
import signal

import pytest

import nbtrain
from tests import jobs, support
from tests.browser import command, execute
from tests.server.test_lab import SETUP

STOP = "def stop(trainer): trainer.stop()"
IS_IDLE = "jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'idle'"
# Each leaves the run `name` unfinished, beside another that `trainer` holds.
ENDINGS = {
    "fork": """
        trainer = make(name="parent")
        trainer.fit(data, steps=40, display="none")
        fixed = trainer.fork(10, name="fork")
        fixed.fit(data, max_steps=30, callbacks=[nbtrain.Every(20, stop)])
    """,
    "interrupted": """
        def interrupt(trainer): __import__("signal").raise_signal(2)
        mine, trainer = make(name="interrupted"), make(name="other")
        mine.fit(data, steps=30, callbacks=[nbtrain.Every(20, interrupt)])
    """,
    "failed": """
        def fail(trainer): assert trainer.step != 20
        t, trainer = make(name="failed"), make(name="other")
        t.fit(data, steps=30, callbacks=[nbtrain.Every(20, fail)])
    """,
    "timed": """
        def wait(trainer): __import__("time").sleep(15 * (trainer.step == 20))
        late, trainer = make(name="timed"), make(name="other")
        late.fit(data, steps=30, max_time=15, callbacks=[nbtrain.Every(20, wait)])
    """,
    "background": """
        behind, trainer = make(name="background"), make(name="other")
        behind.fit(data, steps=30, callbacks=[nbtrain.Every(20, stop)], background=True);
    """,
}


def run_cell(page, index):
    page.evaluate("i => void (jupyterapp.shell.currentWidget.content.activeCellIndex = i)", index)
    command(page, "notebook:run-cell")


def steps(server):
    return {run.name: (run.status, run.step) for run in nbtrain.runs(server.root / "runs")}


def goes_on(page, server, line, name):
    before = steps(server)
    execute(page, line)
    support.eventually(lambda: steps(server)[name][0] == "finished")
    assert steps(server) == before | {name: ("finished", 30)}


@pytest.mark.slow
def test_after_each_ending_with_forks_namesakes_and_other_variables(page, server, expect):
    page.set_viewport_size({"width": 1280, "height": 4000})
    namesakes = """
        trainer = make(name="dup")
        trainer.fit(data, steps=30, callbacks=[nbtrain.Every(20, stop)])
    """
    server.open(page, "endings.ipynb", [f"{SETUP}\n    {STOP}", *ENDINGS.values(), namesakes])
    run_cell(page, 0)
    for index, (name, variable) in enumerate(
        zip(ENDINGS, ("fixed", "mine", "t", "late", "behind"), strict=True), 1
    ):
        run_cell(page, index)
        line = page.locator(".jp-Cell").nth(index).locator("header .way code")
        expect(line).to_contain_text(f"run = {variable}.fit(")
        page.wait_for_function(IS_IDLE)
        goes_on(page, server, line.inner_text(), name)
        expect(line).to_be_hidden()

    run_cell(page, 6)
    line = page.locator(".jp-Cell").nth(6).locator("header .way code")
    expect(line).to_have_text("run = trainer.fit()")
    execute(page, "first = trainer; trainer = make(name='dup'); trainer.fit(data, steps=5)")
    expect(line).to_have_text("run = first.fit()")
    execute(page, "del first")
    expect(line).to_contain_text("resume=")
    goes_on(page, server, f"make({line.inner_text()}).fit(data, max_steps=30, callbacks=())", "dup")
    assert steps(server)["dup-2"] == ("finished", 5)


@pytest.mark.slow
def test_a_divergence_is_explained_and_repaired_by_the_lines_in_its_cell(page, server, expect):
    fit = """
        values = np.ones(60); values[41] = np.nan
        trainer, sick = make(name="other"), make(name="sick")
        sick.fit(nbtrain.Arrays(values, 2), epochs=1)
    """
    page.set_viewport_size({"width": 1280, "height": 2000})
    server.open(page, "sick.ipynb", [SETUP, fit, "print('all', 'done')"])
    command(page, "notebook:run-all-cells")
    page.get_by_text("all done").wait_for()
    lines = page.locator(".explanation pre").last
    expect(lines).to_contain_text("nbtrain.Runs([sick.run, fixed.run])")
    execute(page, lines.inner_text())
    (fork,) = (x for x in nbtrain.runs(server.root / "runs") if x.parent == ("sick", 20))
    assert (fork.status, fork.step) == ("finished", 30)


@pytest.mark.slow
def test_a_failure_has_its_line_after_a_reload(page, server, expect):
    page.set_viewport_size({"width": 1280, "height": 2000})
    server.open(page, "again.ipynb", [SETUP, ENDINGS["failed"].replace('"failed"', '"reloaded"')])
    command(page, "notebook:run-all-cells")
    expect(line := page.locator("header .way code")).to_contain_text("run = t.fit(")
    page.wait_for_function(IS_IDLE)
    page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(line).to_contain_text("run = t.fit(")
    page.wait_for_function(IS_IDLE)
    goes_on(page, server, line.inner_text(), "reloaded")


@pytest.mark.slow
def test_a_later_explanation_outlasts_a_reload(page, server, expect):
    fit = "t = make(name='asked'); t.fit(data, steps=30); print('all', 'done')"
    page.set_viewport_size({"width": 1280, "height": 2000})
    server.open(page, "asked.ipynb", [SETUP, fit])
    command(page, "notebook:run-all-cells")
    page.get_by_text("all done").wait_for()
    page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    execute(page, "t.explain(7)")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator(".explanation summary")).to_contain_text("7")


@pytest.mark.parametrize("ending", ["crashed", *support.slow("stopped", "failed")])
@pytest.mark.slow
def test_a_scripts_tab_gives_the_argument_that_resumes_it(page, server, expect, ending):
    job = """
        import os, sys, nbtrain
        from tests import jobs

        def end(trainer):
            trainer.save()
            {"stopped": trainer.stop, "crashed": lambda: os.kill(os.getpid(), 9)}[sys.argv[2]]()

        trainer = jobs.counter_trainer(name="script", dir=sys.argv[1])
        trainer.fit(jobs.numbered(30), epochs=1, callbacks=[nbtrain.Every(20, end)])
    """
    folder, code = server.root / ending, {"crashed": -signal.SIGKILL, "stopped": 0, "failed": 1}
    support.output_of(support.script(job, folder, ending), code[ending])
    jobs.counter_trainer(name="script", dir=folder).fit(jobs.numbered(2), epochs=1)
    page.goto(f"{server.url}/lab/workspaces/{ending}{os.getpid()}?token={server.token}")
    page.wait_for_function("window.jupyterapp?.commands.hasCommand('nbtrain:open')")
    command(page, "nbtrain:open", paths=[f"{ending}/script"])
    expect(way := page.locator("header .way")).to_contain_text("fit with epochs=1")
    argument = way.locator("code").inner_text()
    trainer = eval(f"jobs.counter_trainer(name='script', dir=folder, {argument})")
    trainer.fit(jobs.numbered(30), epochs=1, callbacks=())
    assert [(run.name, run.step) for run in nbtrain.runs(folder)] == [
        ("script", 30),
        ("script-2", 2),
    ]
