"""Each call runs the code and reads the arrays as they are then, whatever JAX has kept."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from tests.jobs import line_data, line_trainer, mesh, squared_error

DATA = line_data()


def seen(trainer):
    return trainer.fit(DATA, steps=1, save_every=False).summary["seen"]


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.float32])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_an_array_that_is_changed_in_place(dtype, wrap):
    weights = np.ones(8, dtype)
    level = wrap(lambda x: (x * weights + jnp.asarray(weights)).mean() / 2)
    held = jax.make_jaxpr(lambda x: x * weights)(1.0)  # as a `jit` of the user's own holds one

    def loss_fn(params, batch):
        return squared_error(params, batch), {"seen": level(jnp.ones(8))}

    trainer = line_trainer(loss_fn=loss_fn)
    assert seen(trainer) == 1 and held.consts
    weights[:] = 5
    assert trainer.evaluate(DATA).metrics["seen"] == trainer.debug(DATA)[1]["seen"] == 5
    assert seen(trainer) == seen(line_trainer(loss_fn=loss_fn)) == 5
    assert trainer.run.changes().values.tolist() == [[1, "code", "edited"]]


def test_the_users_own_jax_calls_see_an_edit_after_a_fit():
    weights = np.ones(8)
    trainer = line_trainer(loss_fn=lambda p, b: (squared_error(p, b), {"seen": b["y"] * weights}))
    seen(trainer)
    weights[:] = 5
    assert jnp.mean(weights) == 5


def at_compile_time(f, x):
    with jax.ensure_compile_time_eval():
        return len(jax.jit(f)(np.ones(4)))


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: jax.eval_shape(f, x).shape[0],
        lambda f, x: len(jax.jit(f, inline=True)(x)),
        at_compile_time,
    ],
    ids=["eval_shape", "inline", "compile time"],
)
def test_code_that_leaves_no_trace_in_the_step(use):
    def features(x):
        return x[:width] * 2

    def loss_fn(params, batch):
        return squared_error(params, batch), {"seen": use(features, params["w"])}

    width = 1
    use(features, jnp.zeros(4))
    for width in 2, 3:
        assert seen(line_trainer(loss_fn=loss_fn)) == width


@dataclasses.dataclass(frozen=True)
class Setting:
    value: float = dataclasses.field(compare=False)


class Plain(nnx.Module):
    def __init__(self, setting):
        self.w, self.setting = nnx.Param(jnp.zeros(4)), setting


class Static(eqx.Module):
    w: jax.Array
    setting: object = eqx.field(static=True)


@pytest.mark.parametrize(
    ("old", "new"), [(1, True), (1, 1.0), (0.0, -0.0), (Setting(1), Setting(2))]
)
@pytest.mark.parametrize("kind", ["nnx", "equinox"])
def test_an_attribute_that_is_equal_and_not_the_same(old, new, kind):
    def loss_fn(model, batch):
        return batch["x"] @ model.w[...], {"seen": repr(model.setting) == repr(new)}

    model = Plain(old) if kind == "nnx" else Static(jnp.zeros(4), old)
    trainer = nbtrain.Trainer(model, optax.sgd(0.1), loss_fn, mesh=mesh(1))
    assert seen(trainer) == 0
    if kind == "nnx":
        model.setting = new
    else:
        trainer.model = Static(trainer.model.w, new)
    assert seen(trainer) == 1


def test_from_step_keeps_weak_types():
    def step(state, batch):
        def count(n, _):
            return n + 0.5, None

        counts = jax.vmap(lambda n: jax.lax.scan(count, n, length=2)[0])(state["counts"])
        new = {
            "w": state["w"] - state["rate"],
            "rate": state["rate"] * 0.5,
            "counts": state["counts"],
        }
        return new, {"loss": counts.sum() + state["w"].sum()}

    def start():
        return {
            "w": jnp.ones(2, jnp.bfloat16),
            "rate": 0.25,
            "counts": jax.vmap(lambda _: 0)(jnp.ones(3)),
        }

    def make(state, **options):
        return nbtrain.Trainer.from_step(state, step, mesh=mesh(1), **options)

    expected = start()
    for _ in range(3):
        expected, _ = jax.jit(step)(expected, None)
    (first := make(start(), name="a")).fit(DATA, steps=2)
    loaded = nbtrain.load(start(), first.run)
    for trainer in (
        first.fork(),
        make(first.model),
        make(loaded),
        make(start(), name="a", resume=True),
    ):
        trainer.fit(DATA, steps=1)
        assert jax.tree.map(jax.typeof, trainer.model)["w"].dtype == jnp.bfloat16
        assert trainer.model["w"].tolist() == expected["w"].tolist()
