"""Edit a cell, and call again: training, evaluation and prediction all run the new code."""

import json

import jax
import numpy as np
import pytest

import nbtrain
from tests import jobs
from tests.jobs import counter_trainer, echo, losses, numbered
from tests.kernel import kernel

START = """
    import importlib, json, pathlib, sys
    import jax, jax.numpy as jnp, numpy as np, optax
    from flax import nnx
    import nbtrain
    from tests import jobs

    sys.path.insert(0, ".")
    sys.dont_write_bytecode = True

    def loss_fn(model, batch):
        return jobs.echo(model, shifted(model, batch))

    def output(model, batch):
        return shifted(model, batch)

    def seen(rows):
        data = nbtrain.Arrays(np.zeros(rows, np.float32), 4)
        history = trainer.fit(data, steps=2, eval_data=data, save_every=False).history()
        values = {
            "fit": history["loss"].tail(2),
            "its evaluation": history["eval/loss"].tail(1),
            "evaluate": trainer.evaluate(data).batches["loss"],
            "predict": trainer.predict(data, output),
            "debug": trainer.debug(data),
        }
        return {name: np.unique(x).tolist() for name, x in values.items()}
"""
INNER = "SHIFT = 1.0\n{}\ndef shifted(model, x): return {}", "SHIFT = 101.0"
EDITS = {
    "helper": (
        "def helper(x): return x + 1\ndef shifted(model, x): return helper(x)",
        "def helper(x): return x + 101",
    ),
    "global number": ("SHIFT = 1\ndef shifted(model, x): return x + SHIFT", "SHIFT = 101"),
    "closed-over array": (
        "table = jnp.ones(3)\ndef shifted(model, x): return x + table[1]",
        "table = table.at[1].set(101)",
    ),
    "numpy array, in place": (
        "table = np.ones(4, np.float32)\ndef shifted(model, x): return x + jnp.max(table)",
        "table[1] = 101",
    ),
    "reloaded module": (
        "pathlib.Path('edited.py').write_text('def add(x): return x + 1')\n"
        "importlib.invalidate_caches()\nimport edited\n"
        "def shifted(model, x): return edited.add(x)",
        "pathlib.Path('edited.py').write_text('def add(x): return x + 101')\n"
        "importlib.reload(edited)",
    ),
    "attribute of the model": (
        "model.shift = 1\ndef shifted(model, x): return x + model.shift",
        "model.shift = 101",
    ),
    "method of the model": (
        "type(model).add = lambda self, x: x + 1\ndef shifted(model, x): return model.add(x)",
        "type(model).add = lambda self, x: x + 101",
    ),
    "debug.print": (
        "def shifted(model, x):\n jax.debug.print('old {}', len(x))\n return x + 1",
        "def shifted(model, x):\n jax.debug.print('new {}', len(x))\n return x + 101",
    ),
    "only the text of debug.print": (
        "WORD = 'old'\ndef shifted(model, x):\n jax.debug.print(WORD + ' {}', x[0])\n return x + 1",
        "WORD = 'new'",
    ),
    "pure_callback": (
        "def add(x): return x + 1\ndef shifted(model, x): return jax.pure_callback(add, x, x)",
        "def add(x): return x + 101",
    ),
} | {
    name: (INNER[0].format(*parts), INNER[1])
    for name, parts in {
        "jax.jit": ("add = jax.jit(lambda x: x + SHIFT)", "add(x)"),
        "nnx.jit": ("add = nnx.jit(lambda model, x: x + SHIFT)", "add(model, x)"),
        "checkpoint": ("add = jax.checkpoint(lambda x: x + SHIFT)", "add(x)"),
        "scan": ("def add(x, _): return x + SHIFT, None", "jax.lax.scan(add, x, length=1)[0]"),
        "cond": ("def add(x): return x + SHIFT", "jax.lax.cond(x[0] < 1, add, jnp.sin, x)"),
        "piecewise": ("def add(x): return x + SHIFT", "jnp.piecewise(x, [x < 1], [add, add])"),
        "closure_convert": ("def add(x): return x + SHIFT", "jax.closure_convert(add, x)[0](x)"),
        "custom_jvp": (
            "add = jax.custom_jvp(lambda x: x + SHIFT)\nadd.defjvps(lambda t, y, x: t)",
            "add(x + 0 * model.w[...])",
        ),
    }.items()
}


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    with kernel(tmp_path_factory.mktemp("kernel")) as running:
        running.run(START)
        yield running.run


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.first_case
def test_an_edit_counts_everywhere_from_the_next_call(cell, kind):
    def seen(rows):
        *prints, last = cell(
            f"found = seen({rows}); jax.effects_barrier(); print(json.dumps(found))"
        ).splitlines()
        return json.loads(last), {line.split()[0] for line in prints}

    first, edit = EDITS[kind]
    cell(f"model = jobs.Counter()\n{first}")
    cell("trainer = nbtrain.Trainer(model, optax.sgd(1.0), loss_fn, mesh=jobs.mesh(1))")
    before, old_words = seen(8)
    cell(edit)
    after, new_words = seen(7)  # a shape that was compiled before, and one that was not
    shift = 1 if kind.startswith("only") else 101
    assert (before, after) == ({name: [1] for name in before}, {name: [shift] for name in before})
    if "print" in kind:
        assert (old_words, new_words) == ({"old"}, {"new"})
    elif kind != "pure_callback":  # what Python does with the values is not in the program
        assert cell("print(jobs.changes(trainer.run))") == "[[2, 'code', 'edited']]\n"


def test_a_bug_under_jit_is_gone_once_it_is_fixed():
    width, cut = 3, jax.jit(lambda x: x[:, :width])
    trainer = jobs.net_trainer(loss_fn=lambda m, b: jobs.classify(m, b | {"x": cut(b["x"])}))
    with pytest.raises(TypeError, match="dot_general"):
        trainer.fit([jobs.rows(4)], steps=1, save_every=False)
    width = 8
    assert trainer.fit([jobs.rows(4)], steps=1, save_every=False).step == 1


def test_an_ordinary_model_is_traced_once_for_each_call():
    calls = []
    trainer = jobs.net_trainer(noisy=True, loss_fn=lambda *x: calls.append(1) or jobs.classify(*x))
    for _ in range(2):
        trainer.fit([jobs.rows(4)], steps=1, eval_data=[jobs.rows(4)], save_every=False)
    assert len(calls) == 4


def test_an_edit_beside_an_update_is_recorded():
    trainer, shift = counter_trainer(loss_fn=lambda model, batch: echo(model, batch + shift)), 1
    trainer.fit(numbered(2), steps=1, save_every=False)
    shift = 2
    trainer.update(reset=True)
    made = trainer.fit(numbered(2), steps=1, save_every=False).changes()
    assert made["name"].tolist() == ["code", "reset", "recipe.globals.shift"]


def test_dry_run_sees_an_edit():
    def loss_fn(model, batch):
        x = batch["x"]
        return jobs.classify(model, batch | {"x": x @ np.eye(8) if mixed else x})

    trainer, data, mixed = jobs.net_trainer(loss_fn=loss_fn), [jobs.rows(4)], False
    before, mixed = trainer.dry_run(data).flops_per_step, True
    assert trainer.dry_run(data).flops_per_step == before + 2 * 4 * 8 * 8


def test_an_edit_of_a_backward_rule_counts():
    scale, same = 1.0, jax.custom_vjp(lambda w: w)
    same.defvjp(lambda w: (w, None), lambda _, g: (scale * g,))
    trainer = counter_trainer(loss_fn=lambda model, batch: batch - same(model.w[...]))
    trainer.fit(numbered(1), steps=1, save_every=False)
    scale = 10.0
    trainer.fit(numbered(1), steps=1, save_every=False)
    assert jobs.updates(trainer) == 11


def test_a_further_fit_without_an_edit_records_none_and_compiles_nothing(compilations):
    weights = np.linspace(1, 2, 4, dtype=np.float32)
    weighted = jax.jit(lambda loss, y: loss * jax.numpy.asarray(weights)[y])

    def loss_fn(model, batch):
        return weighted(jobs.classify(model, batch)[0], batch["y"])

    trainer = jobs.net_trainer(2, noisy=True, loss_fn=loss_fn)
    data = nbtrain.Arrays(jobs.rows(21), 8)
    trainer.fit(data, epochs=1, eval_data=data, save_every=False)
    compilations.clear()
    assert trainer.fit(data, epochs=2, eval_data=data, save_every=False).changes().empty
    assert compilations == []


@pytest.mark.parametrize("known", [True, False])
def test_one_fit_has_one_objective_when_a_callback_changes_a_global(known):
    def edit(trainer, event):
        shift[0] = 100 * (event.step >= 1)

    shift, zeros = [0], np.zeros(10, np.float32)
    data = nbtrain.Arrays(zeros, 4) if known else np.split(zeros, [4, 8])
    trainer = counter_trainer(loss_fn=lambda model, batch: echo(model, batch + shift[0]))
    run = trainer.fit(data, epochs=2, steps_per_chunk=1, callbacks=[edit], save_every=False)
    assert losses(trainer) == ([0] * 6 if known else [0, 0, 100, 100, 100, 100])
    edited = [[2, "code", "edited"], [2, "recipe.globals.shift", [[0], [100]]]]
    assert run.changes().values.tolist() == ([] if known else edited)


@pytest.mark.parametrize(
    ("name", "way"),
    [("loss_fn", r"update\(loss_fn=...\)"), ("optimizer", "update"), ("seed", "a new Trainer")],
)
def test_assigning_to_an_argument_raises_and_changes_nothing(name, way):
    trainer = counter_trainer()
    with pytest.raises(
        AttributeError, match=f"trainer.{name} would not change the training.*{way}"
    ):
        setattr(trainer, name, lambda model, batch: echo(model, batch + 100))
    trainer.fit(numbered(2), steps=2)
    assert losses(trainer) == [0, 1]
    trainer.mine = 1  # any other name is the user's
