"""Takes the pictures in docs/images from a real JupyterLab: `make screenshots`."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.browser import command, jupyter, launch
from tests.support import ROOT
from tests.test_docs import examples

SETUP = """
    import optax, numpy as np, nbtrain
    from flax import nnx
    from nbtrain.cli.demo import Classifier, loss_fn

    train, test = nbtrain.datasets.digits()
    data, held_out = nbtrain.Arrays(train, 64, shuffle=True), nbtrain.Arrays(test, 120)

    def make(name, lr=3e-4, **options):
        model, config = Classifier(nnx.Rngs(0)), {"lr": lr, "width": 128}
        return nbtrain.Trainer(model, optax.adam(lr), loss_fn, name=name, config=config, **options)

    def train_fn(model, batch):
        loss, metrics = loss_fn(model, batch)
        return loss, {"accuracy": metrics["accuracy"]}

    model, optimizer = Classifier(nnx.Rngs(0)), optax.adam(3e-4)
    trainer = nbtrain.Trainer(model, optimizer, train_fn, eval_fn=loss_fn, name="digits")
"""
FIT = "run = trainer.fit(data, epochs=120, eval_data=held_out, save_every=500)"
FAULTS = """
    def batches():
        random = np.random.default_rng(0)
        for step in range(1, 601):
            rows = random.integers(1437, size=128)
            image, label = train["image"][rows], train["label"][rows]
            label[80:96] = (label[80:96] + 1) % 10
            yield {"image": image, "label": np.roll(label, step == 437)}

    def show(trainer):
        pictures = nbtrain.Image(test["image"][:32].reshape(-1, 8, 8))
        return {"samples": pictures, "note": f"Epoch {trainer.epoch}, step {trainer.step}."}

    suspect = make("suspect", 2e-3, watch="weights")
    suspect.fit(batches(), epochs=3, steps_per_epoch=200, callbacks=[nbtrain.Every(200, show)],
                display="none")
    for lr in (1e-4, 3e-4, 1e-3, 1e-2):
        make(f"sweep-{lr}", lr).fit(data, epochs=12, eval_data=held_out, display="none")
    print("all", "done")
"""


def picture_guides(page, server, out):
    """A guide's picture is the output of its last block."""
    page.set_viewport_size({"width": 1180, "height": 3000})
    for guide in sorted(ROOT.glob("docs/guides/*.md")):
        if f"images/{guide.stem}.png" in guide.read_text():
            (server.root / guide.stem).mkdir()
            *first, last = examples(guide)
            cells = ["%%capture\n" + "\n".join(first), last, "print('all', 'done')"]
            server.open(page, f"{guide.stem}/{guide.stem}.ipynb", cells)
            command(page, "notebook:hide-all-cell-code")
            command(page, "notebook:run-all-cells")
            page.get_by_text("all done").wait_for()
            time.sleep(2)
            output = page.locator(".jp-Cell").nth(1).locator(".jp-OutputArea-output").last
            output.screenshot(path=out / f"{guide.stem}.png")
            server.shut_down_kernels()
            shutil.rmtree(server.root / guide.stem)
    page.set_viewport_size({"width": 1180, "height": 900})


if __name__ == "__main__":
    out = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/images"
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter(Path(folder), env={"JAX_NUM_CPU_DEVICES": "8"}) as server,
        launch() as browser,
    ):
        page = browser.new_page(viewport={"width": 1180, "height": 900}, device_scale_factor=1.5)
        page.set_default_timeout(240_000)
        picture_guides(page, server, out)
        server.open(page, "digits.ipynb", [SETUP, FIT])
        command(page, "application:toggle-left-area")
        command(page, "notebook:hide-cell-code")
        command(page, "notebook:run-all-cells")
        page.wait_for_function(
            "parseInt(document.querySelector('.nbtrain-live')?.shadowRoot.querySelector('.percent')"
            ".textContent) > 55"
        )
        page.screenshot(path=out / "live.png")
        page.locator(".nbtrain-output .dashboard").wait_for()

        cells = json.loads((ROOT / "notebooks/why.ipynb").read_text())["cells"]
        code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        server.open(page, "why.ipynb", ["\n".join(code[:2]), code[2]])
        page.set_viewport_size({"width": 1480, "height": 1400})
        command(page, "application:toggle-left-area")
        command(page, "notebook:hide-all-cell-code")
        command(page, "notebook:run-all-cells")
        page.locator(".status:visible", has_text="finished").wait_for()
        time.sleep(2)
        page.locator(".spikes button:visible").first.click()
        page.locator(".explanation").wait_for()
        page.locator(".tools:visible [type=range]").fill("0")
        top, bottom = (page.locator(f"{x}:visible").bounding_box() for x in (".charts", ".layers"))
        height = bottom["y"] + bottom["height"] - top["y"]
        clip = {"x": top["x"] - 12, "y": top["y"] - 8, "width": top["width"] + 24}
        page.screenshot(path=out / "spike.png", clip=clip | {"height": height + 16})
        page.set_viewport_size({"width": 1180, "height": 900})

        server.open(page, "more.ipynb", [SETUP, FAULTS])
        command(page, "notebook:run-all-cells")
        page.get_by_text("all done").wait_for()
        command(page, "nbtrain:show-runs")
        command(page, "nbtrain:open", paths=[f"runs/sweep-{lr}" for lr in (1e-4, 3e-4, 1e-3, 1e-2)])
        time.sleep(3)
        page.screenshot(path=out / "comparison.png")
        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        command(page, "application:toggle-left-area")
        command(page, "nbtrain:open", paths=["runs/suspect"])
        time.sleep(6)
        page.screenshot(path=out / "dark.png")
        if sys.argv[1:]:
            page.set_viewport_size({"width": 440, "height": 1000})
            time.sleep(2)
            page.screenshot(path=out / "narrow.png")
