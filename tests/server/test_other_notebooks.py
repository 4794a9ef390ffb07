"""A fit in marimo, and in a JupyterLab that has no extension, as on Kaggle."""

import re
import sys
import textwrap

import pytest

import nbtrain
from tests import support
from tests.browser import Server, command, jupyter
from tests.server.test_lab import SETUP, save, shown_step, wait_for_movement
from tests.views.reading import assert_shows

WIDGETS = "anywidget", "@jupyter-widgets/jupyterlab-manager"


def assert_true_numbers(page, scope):
    """Under `SETUP`, the loss of a step is known without the run."""
    area = scope.locator(".charts .u-over").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    for x in 0.2, 0.5, 0.8:
        page.mouse.move(box["x"] + x * box["width"], box["y"] + box["height"] / 2)
        at, text = scope.locator(".charts figcaption").first.evaluate(
            "x => [x.querySelector('.at').innerText, x.querySelector('[data-key] b').innerText]"
        )
        assert_shows(text, 2 * ((int(re.sub(r"\D", "", at)) - 1) % 1000) + 0.5)


@pytest.mark.slow
def test_without_extensions_a_fit_is_live(page, expect, tmp_path):
    with jupyter(tmp_path, disabled=["nbtrain", *WIDGETS]) as server:
        fit = "trainer = make(name='bare'); trainer.fit(data, steps=10**6, **slowly)"
        server.open(page, "bare.ipynb", [SETUP, fit])
        command(page, "notebook:run-all-cells")
        for _ in range(5):  # more often than the HTML is renewed in the time of a test
            wait_for_movement(page)
        expect(page.locator(".controls .note")).to_contain_text("Use Interrupt")
        assert "reach" not in page.locator(".status").inner_text()
        assert_true_numbers(page, page)
        command(page, "notebook:interrupt-kernel")
        expect(page.locator(".status")).to_have_text("■ stopped")
        assert shown_step(page) == nbtrain.Run(server.root / "runs/bare").step
        assert "<script>dispatchEvent" not in str(save(page, server.root / "bare.ipynb"))


@pytest.mark.slow
def test_a_saved_widget_shows_after_a_restart_and_in_nbconverts_html(page, server, expect):
    with nbtrain.track("kept", dir=server.root / "runs", display="none") as run:
        run.log({"loss": 1}, step=77)
    server.open(page, "kept.ipynb", ["import nbtrain; nbtrain.Run('runs/kept').widget()"])
    command(page, "notebook:run-all-cells")
    expect(step := page.locator("[data-fact=Step] dd")).to_have_text("77")
    save(page, server.root / "kept.ipynb")
    server.shut_down_kernels()
    server.open(page, "kept.ipynb")
    expect(step).to_have_text("77")
    expect(page.get_by_text("model not found")).to_have_count(0)

    words = sys.executable, "-m", "nbconvert", "--to", "html", server.root / "kept.ipynb"
    support.output_of(support.process(words))
    page.route("http*://**", lambda route: route.abort())  # its template asks for MathJax
    page.goto((server.root / "kept.html").as_uri())
    expect(step).to_have_text("77")


def marimo_notebook(cells):
    body = (textwrap.indent(textwrap.dedent(cell).strip(), "    ") for cell in cells)
    return "import marimo\napp = marimo.App()\n" + "".join(
        f"\n@app.cell\ndef _():\n{code}\n    return\n" for code in body
    )


@pytest.fixture
def marimo(page, tmp_path):
    """Opens cells in marimo's editor, which runs them. It may reach only its own server."""
    support.need_module("marimo")
    server = Server(tmp_path, port := support.free_port())
    (tmp_path / ".marimo.toml").write_text("[runtime]\nauto_instantiate = true\n")
    (notebook := tmp_path / "job.py").write_text(marimo_notebook(CELLS))
    words = f"-m marimo edit --headless --no-token --skip-update-check --host 127.0.0.1 -p {port}"
    env = {"NBTRAIN_DISPLAY": "auto", "HOME": str(tmp_path)}
    with support.process([sys.executable, *words.split(), notebook], env=env) as child:
        support.eventually(lambda: server.request("/health")[0] == 200)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page.set_viewport_size({"width": 1280, "height": 5000})
        page.goto(server.url)
        yield server
        child.terminate()
        child.wait(30)


CELLS = [
    SETUP,
    """
    values = np.ones(80); values[51] = 50
    spiky, calm = make(name="spiky"), make(name="calm")
    spiky.fit(nbtrain.Arrays(values, 2), epochs=1, display="none")
    calm.fit(data, steps=9, display="none")
    calm.run
    """,
    "nbtrain.Runs([spiky.run, calm.run])",
    "spiky.explain(26)",
    "nbtrain.diff(spiky.run, calm.run)",
    "seen = calm.examples(nbtrain.Arrays(values, 2)); seen",
    "seen, print('on', 'we go'); trainer = make(name='live')\n"
    "run = trainer.fit(data, steps=10**6, **slowly)",
    "print('it', 'has', run.status)",
]


@pytest.mark.slow
def test_in_marimo_all_draws_and_a_fit_is_live_and_stops(page, marimo):
    expect = support.need_module("playwright.sync_api").expect
    cells = page.locator(".marimo-cell")
    live = cells.nth(6)
    wait_for_movement(live)
    assert_true_numbers(page, live)
    live.get_by_role("button", name="Stop", exact=True).click()
    expect(cells.nth(7)).to_contain_text("it has stopped")
    expect(live.locator(".status")).to_have_text("■ stopped")
    run = nbtrain.Run(marimo.root / "runs/live")
    assert (run.status, run.step) == ("stopped", shown_step(live))
    assert (run.path / f"state/{run.step}").is_dir()

    assert shown_step(cells.nth(1)) == 9
    expect(cells.nth(2).locator(".runs tbody tr")).to_have_count(2)
    expect(cells.nth(3)).to_contain_text("Row 51 gave 98% of the loss")
    expect(cells.nth(4)).to_contain_text("They part at step 1")
    expect(cells.nth(5).locator("table tr").nth(1)).to_contain_text("51")
