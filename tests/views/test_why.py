"""Spikes, explanations, layers and forks, in a report."""

import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nbtrain
from nbtrain.tracking.format.records import Record
from nbtrain.views.model.layer_history import LayerHistory
from tests import jobs
from tests.browser import HOSTILE
from tests.views.reading import cell_position
from tests.views.test_snapshot import snapshot_of


def spiky():
    image = np.random.default_rng(0).random((400, 8, 8), np.float32)
    image[301] *= 50
    data = nbtrain.Arrays({"image": image, "id": [f"{HOSTILE}{i}" for i in range(400)]}, 4)
    params = {HOSTILE: jnp.ones((8, 8)), "b": jnp.zeros(())}

    def loss_fn(params, batch):
        return ((batch["image"] * params[HOSTILE]).mean((1, 2)) + params["b"]) ** 2

    trainer = nbtrain.Trainer(params, optax.sgd(1e-4), loss_fn, watch="layers", mesh=jobs.mesh(2))
    trainer.fit(data, epochs=1)
    return trainer


@pytest.mark.slow
def test_a_report_has_the_spikes_the_explanation_and_the_layers(page, show, expect):
    trainer = spiky()
    why, run = trainer.explain(), trainer.run
    path = show(run)
    expect(page.locator(".spikes button")).to_have_text([re.compile("at step 76$")])
    expect(page.locator(".explanation summary")).to_have_text(str(why).splitlines()[0])
    first = page.locator(".explanation tbody tr").first
    assert (
        first.locator("td").all_inner_texts()[1:3] == ["301", "0"] and HOSTILE in first.inner_text()
    )
    assert first.locator("img").evaluate("image => image.naturalWidth") == 8
    assert "Row 301" in path.read_text().partition("<script")[0]  # for print, too

    layers = page.locator(".layers")
    assert page.locator(".tensor").count() == 0
    for kind, across, row in (0, 0.755, 0), (1, 0.3, 1), (2, 0.99, 0):
        layers.locator("select").select_option(index=kind)
        page.mouse.move(*cell_position(layers, across, 0.25 + row / 2))
        step, name, value = re.fullmatch(
            r"step (\d+): \w+ norm of (.*) = (.*)", layers.locator(".readout").inner_text()
        ).groups()
        assert (name, np.float32(value)) == (
            [HOSTILE, "b"][row],
            run.tensor("layers/norms", int(step))[kind, row],
        )

    page.locator(".u-over").first.click(position={"x": 60, "y": 150})
    step = page.locator(".at").first.inner_text().removeprefix("step ")
    expect(page.locator(".question code")).to_have_text(f"trainer.explain({step}, data=data)")


def test_a_comparison_draws_a_fork_from_where_it_branches():
    (trainer := jobs.counter_trainer(2)).fit(jobs.numbered(9), steps=9)
    (fork := trainer.fork(4)).fit(skip=[6])
    parent, branch = snapshot_of([trainer.run, fork.run]).runs
    assert (parent.series[0].steps[0], branch.series[0].steps.tolist()) == (1, [*range(4, 10)])
    assert [(x.step, x.name) for x in branch.changes] == [(4, "fork"), (6, "skip")]
    (alone,) = snapshot_of(fork.run).runs
    assert (alone.series[0].steps[0], alone.parent) == (1, ("run", 4))


def test_the_layers_keep_every_jump_in_bounded_memory():
    values, history = np.ones((100_000, 3, 5), np.float32), LayerHistory(60_000)
    values[[776, 54_320], 0, [1, 4]] = 9, np.nan
    for start in range(0, len(values), 7000):
        part = values[start : start + 7000]
        history.add(Record("tensor", "", np.arange(len(part)) + start + 1, part))
    view = history.view(3000)
    assert len(view.steps) <= 51 and {777, 54_321} <= set(view.steps.tolist())
    np.testing.assert_equal(view.values, values[view.steps - 1])
