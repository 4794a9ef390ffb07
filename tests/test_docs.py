"""The docs' examples run, each page's in order: a guide's alone, and others after the README's."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from tests import jobs
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return f"{page.parent.name}/{page.name}" if page.parent != ROOT else page.name


def examples(page):
    """A block fenced as `py` needs something that a test does not have, such as a TPU."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(blocks, name="", *, alone=False, **replaced):
    scope = {"__name__": "example"}
    exec("" if alone else examples(PAGES[0])[0].partition("trainer = ")[0], scope)
    scope |= replaced
    for block in blocks:
        exec(compile(block, name, "exec"), scope)
    return scope


def recipe(page, word):
    """An example, run on a model with Dropout and BatchNorm."""
    data = [jobs.rows(8, seed) for seed in range(3)]
    blocks = [block for block in examples(ROOT / "docs/reference" / page) if word in block]
    model = functools.partial(jobs.Net, noisy=True)
    return run(blocks, make_model=model, loss_fn=jobs.classify, data=data, held_out=data)


SLOW = {f"guides/{name}.md" for name in ("moving", "without-data", "fine-tuning")}
SLOW |= {f"reference/{name}.md" for name in ("tpu", "metrics", "backfills", "changing")}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] * (name_of(page) in SLOW))
        for page in PAGES
        if examples(page)
    ],
)
def test_examples_run(page):
    scope = run(examples(page), page.name, alone=page.parent.name == "guides")
    if "study" in scope:
        fates = {"COMPLETE": "finished", "PRUNED": "stopped"}
        trials = [fates[trial.state.name] for trial in scope["study"].trials]
        assert [one.status for one in nbtrain.runs(name="trial")] == trials and "stopped" in trials


@pytest.mark.slow
def test_the_ema_recipe_averages_weights_and_batch_statistics():
    scope, weights = recipe("metrics.md", "class Pair"), nnx.Any(nnx.Param, nnx.BatchStat)
    net = jobs.Net(noisy=True)
    optimizer = nnx.Optimizer(net, optax.adam(3e-3), wrt=nnx.Param)
    average = jax.tree.map(np.array, nnx.state(net, weights))
    for batch in scope["data"] * 2:
        optimizer.update(net, nnx.grad(lambda m, b: jobs.classify(m, b)[0].mean())(net, batch))
        average = jax.tree.map(lambda a, x: 0.9 * a + 0.1 * x, average, nnx.state(net, weights))
    found = nnx.state(scope["trainer"].model.average, weights)
    for state in found, average:  # BatchNorm cancels this bias, so Adam moves it by rounding noise
        del state["body"]["bias"], state["norm"]["mean"]
    jobs.assert_close(found, average)


def test_the_halving_recipe_holds_under_a_schedule_in_a_chain():
    tx = optax.chain(optax.clip(0.5), optax.sgd(lambda count: 2.0 * (count + 1)))
    trainer = nbtrain.Trainer(jobs.Counter(), tx, jobs.echo)
    halve = recipe("callbacks.md", "def halve_the_rate")["halve_the_rate"]
    trainer.fit(jobs.numbered(2, size=8), epochs=3, callbacks=[halve])
    assert jobs.updates(trainer) == (1 + 2) + (3 + 4) / 2 + (5 + 6) / 4


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]
