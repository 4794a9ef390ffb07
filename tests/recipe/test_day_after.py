"""Runs from edited cells, with no config, and what a new process without JAX says of them."""

import json

import pytest

from tests.kernel import kernel
from tests.support import output_of, script

START = """
    import functools, jax, jax.numpy as jnp, numpy as np, optax
    from flax import nnx
    import nbtrain
    from tests import jobs
"""
CELL = """
SCALE, TOKEN = 1.0, "hunter2"

def helper(x):
    return x * SCALE if TOKEN else x

class Head(nnx.Module):
    def __init__(self, width, rngs):
        self.out = nnx.Linear(width, 4, rngs=rngs)

    def __call__(self, x):
        return self.out(x)

def unused():
    return "swordfish"

def loss_fn(model, batch, alpha=0.0):
    logits = model(helper(batch["x"]))
    targets = optax.smooth_labels(jax.nn.one_hot(batch["y"], 4), 0.0)
    loss = optax.softmax_cross_entropy(logits, targets) * weights[batch["y"]]
    return loss + alpha * (logits**2).mean(-1), {"accuracy": logits.argmax(-1) == batch["y"]}

weights, rngs, width = jnp.ones(4), nnx.Rngs(0), 16
layers = [nnx.Linear(8, width, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs), Head(width, rngs)]
rows = jobs.rows(64)
data = nbtrain.Arrays(rows, 8, shuffle=False)
tx = optax.adamw(1e-2, weight_decay=0.01)
trainer = nbtrain.Trainer(nnx.Sequential(*layers), tx, loss_fn, name=NAME, mesh=jobs.mesh(1))
trainer.fit(data, steps=6, save_every=False)
"""
SHUFFLED = "shuffle=False", "shuffle=True"
SCHEDULE = "1e-2, w", "optax.linear_schedule(1e-2, 0, 50), w"
SGD = "adamw(1e-2, weight_decay=0.01)", "sgd(1e-2, 0.9)"  # Adam's b1 may round its first update
# The edit, the edit that both runs have, the first step that differs, and the words for the cause.
EDITS = {
    "rate": ("1e-2, w", "3e-2, w", None, 2, "optimizer.learning_rate is 0.01 in"),
    "schedule": (*SCHEDULE, None, 3, "0.01 in base and polynomial_schedule in"),
    "its length": ("0, 50", "0, 10", SCHEDULE, 3, "learning_rate.transition_steps is 50 in"),
    "own schedule": ("0.5**", "0.9**", ("1e-2, w", "lambda n: 0.5**n / 99, w"), 3, "in <lambda>"),
    "decay": ("decay=0.01", "decay=0.5", None, 2, "optimizer.weight_decay is 0.01 in"),
    "momentum": ("2, 0.9)", "2, 0.5)", SGD, 3, "optimizer.momentum is 0.9 in"),
    "optimizer": ("adamw", "lion", None, 2, "and lion+"),
    "activation": ("nnx.relu", "nnx.gelu", None, 1, "model.layers.1 is relu in base and gelu in"),
    "width": ("(0), 16", "(0), 24", None, 1, "model.layers.0.out_features is 16 in base and 24"),
    "dropout": ("Dropout(0.1", "Dropout(0.5", None, 1, "model.layers.2.rate is 0.1 in"),
    "method": ("out(x)", "out(x) / 2", None, 1, "computed differently, in Head"),
    "helper": ("x * SCALE", "x * x * SCALE", None, 1, "computed differently, in helper"),
    "global": ("= 1.0,", "= 2.0,", None, 1, "globals.SCALE is 1.0 in base and 2.0 in"),
    "partial": (
        "tx, loss_fn",
        "tx, functools.partial(loss_fn, alpha=0.5)",
        None,
        1,
        "globals.alpha is 0.0 in",
    ),
    "smoothing": ("4), 0.0)", "4), 0.1)", None, 1, "computed differently, in loss_fn"),
    "class weights": ("jnp.ones(4)", "jnp.arange(4.0)", None, 1, "the loss closes over"),
    "label": ("rows(64)", "rows(64); rows['y'][26] ^= 1", None, 4, "the data holds other values"),
    "batch size": ("rows, 8", "rows, 16", None, 1, "data.batch_size is 8 in base and 16 in"),
    "shuffling": (*SHUFFLED, None, 1, "data.shuffle is False in"),
    "its seed": ("shuffle=True", "shuffle=True, seed=1", SHUFFLED, 1, "data.seed is 0 in"),
    "first weights": ("Rngs(0)", "Rngs(1)", None, 1, "the first weights differ"),
    "frozen": ("NAME,", "NAME, trainable=nnx.PathContains(3),", None, 2, "trainable is not set in"),
}
REWORDINGS = {
    "variable": ("logits", "scores"),
    "global's name": ("SCALE", "FACTOR"),
    "class's name": ("Head", "Top"),
    "comment": ("    targets =", "    # Smooth them.\n    targets ="),
    "further metric": ('{"accuracy"', '{"largest": jnp.abs(logits).max(-1), "accuracy"'),
}
ASK = """
    import json, sys, nbtrain
    found = {}
    for a, b in json.loads(sys.argv[2]):
        diff = nbtrain.diff(a, b, dir=sys.argv[1])
        found[b] = [repr(diff), diff.first_step, diff.same, diff.code, diff._repr_html_()]
        found[b].append(list(diff.settings.index))
    assert "jax" not in sys.modules
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cells")


@pytest.fixture(scope="module")
def answers(folder):
    def edited(text, old, new):
        assert old in text
        return text.replace(old, new)

    cells, pairs = {"base": CELL}, []
    for name, (old, new, shared, *_) in EDITS.items():
        before = f"before {name}" if shared else "base"
        cells[before] = edited(CELL, *shared) if shared else CELL
        cells[name] = edited(cells[before], old, new)
        pairs.append((before, name))
    cells |= {name: edited(CELL, *edit) for name, edit in REWORDINGS.items()}
    pairs += [("base", name) for name in REWORDINGS]
    with kernel(folder) as running:
        running.run(START)
        for name, cell in cells.items():
            running.run(f"NAME = {name!r}\n{cell}")
    return json.loads(output_of(script(ASK, folder / "runs", json.dumps(pairs))))


@pytest.mark.slow
def test_the_day_after(answers, folder):
    for name, (*_, step, cause) in EDITS.items():
        text, first_step, same, _, html, settings = answers[name]
        sentence = text.splitlines()[0]
        assert sentence.startswith(f"They part at step {step}: ") and cause in sentence, name
        assert ";" not in sentence or name in ("optimizer", "shuffling"), sentence
        assert (first_step, same) == (step, False) and settings and "<img" in html
    assert "-    return x * SCALE if" in answers["helper"][3] and not answers["rate"][3]
    for name in REWORDINGS:
        text, first_step, same, code, *_ = answers[name]
        assert "the computation is the same" in text.splitlines()[0], text
        assert (first_step, same, bool(code)) == (None, True, True)
    stored = b"".join(x.read_bytes() for x in folder.glob("runs/*/run.json"))
    assert b"hunter2" not in stored and b"SCALE" in stored
    code = output_of(script("import nbtrain; print(nbtrain.Run('runs/base').code)", cwd=folder))
    assert list(eval(code)) == ["loss_fn", "helper", "Head"]
    assert "hunter2" not in code and "swordfish" not in code
