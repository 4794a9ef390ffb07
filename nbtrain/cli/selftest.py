"""`nbtrain selftest`: the promises of exactness, and the overhead, on the devices at hand."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import nbtrain
from nbtrain.cli.demo import Classifier, loss_fn
from nbtrain.engine import hosts
from nbtrain.engine.mesh import MeshConfig, put
from nbtrain.engine.models.nnx_leaves import named_leaves
from nbtrain.tracking.storage import locations
from nbtrain.views.render import plain

_STEPS = 12
_ROWS = 499  # a short last batch, which no number of replicas divides
_TIMED_STEPS = 500
_ROUNDS = 5


def run(dir: str | None) -> bool:
    """Run the checks in a temporary folder, under `dir` if that is given. True if all pass."""
    under = None if dir is None else locations.at(dir).mounted_path()
    if under is not None:
        locations.at(under).prepare()
    with tempfile.TemporaryDirectory(prefix=".selftest-", dir=under) as folder:
        suite = _Suite(hosts.from_first(lambda: folder))
        facts = suite.trainer().run.provenance
        versions = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
        plain.write(f"{versions}\nPython {facts['python']}, {facts['platform']}")
        plain.write(
            f"{jax.device_count()} x {facts['devices'][0]}, in {jax.process_count()} process(es)\n"
        )
        checks = {
            "each example counts once": suite.counting,
            "steps and replicas match a plain loop": suite.plain_loop,
            "any chunk size gives the same bits": suite.chunk_sizes,
            "a resume gives the same bits": suite.resuming,
        }
        passed = [_report(name, check) for name, check in checks.items()]
        passed.append(_report("speed beside a bare compiled loop", suite.overhead))
        hosts.wait_for_all()
    return all(passed)


def _report(name: str, check: Callable[[], str | None]) -> bool:
    try:
        detail = check()
    except Exception as error:
        plain.write(f"FAILED  {name}: {type(error).__name__}: {str(error).strip()[:600]}")
        return False
    plain.write(f"ok      {name}" + (f": {detail}" if detail else ""))
    return True


def _weights(trainer: nbtrain.Trainer) -> dict[str, np.ndarray]:
    leaves = named_leaves(nnx.state(trainer.model, nnx.Not(nnx.RngState)))
    return {name: np.asarray(leaf) for name, leaf in leaves.items()}


def _plain_loss(model: Classifier, batch: Any) -> Any:
    return loss_fn(model, batch)[0]


class _Suite:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._rows = {key: x[:_ROWS] for key, x in nbtrain.datasets.digits()[0].items()}
        self._data = nbtrain.Arrays(self._rows, 64, shuffle=True)

    def trainer(self, loss: Any = loss_fn, **options: Any) -> nbtrain.Trainer:
        model, optimizer = Classifier(nnx.Rngs(0)), optax.sgd(0.05, momentum=0.9)
        return nbtrain.Trainer(model, optimizer, loss, dir=self._folder, **options)

    def fit(self, trainer: nbtrain.Trainer, steps: int = _STEPS, **options: Any) -> Any:
        history = trainer.fit(self._data, max_steps=steps, display="none", **options).history()
        return _weights(trainer) | {key: history[key].to_numpy() for key in history}

    @functools.cached_property
    def _reference(self) -> Any:
        return self.fit(self.trainer(), steps_per_chunk=1000)

    def counting(self) -> None:
        result = self.trainer().evaluate(self._data)
        np.testing.assert_equal(
            [result.num_examples, result.tensors["confusion"].sum()], [_ROWS] * 2
        )
        expected = np.bincount(self._rows["label"])
        np.testing.assert_array_equal(result.tensors["confusion"].sum(axis=1), expected)

    def plain_loop(self) -> None:
        model = Classifier(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)

        @nnx.jit
        def step(model: Classifier, optimizer: Any, batch: Any) -> Any:
            def mean(model: Classifier) -> Any:
                losses = _plain_loss(model, batch)
                return losses.mean(), losses

            grads, losses = nnx.grad(mean, has_aux=True)(model)
            optimizer.update(model, grads)
            return losses

        with jax.default_matmul_precision("highest"):  # or an accelerator's rounding hides faults
            losses = [np.asarray(step(model, optimizer, batch)) for batch in self._data]
            run = self.trainer().fit(self._data, epochs=1, display="none")
        np.testing.assert_allclose(run.history()["loss"], [x.mean() for x in losses], rtol=1e-3)
        first_replica = [x[: -(-len(x) // jax.device_count())].mean() for x in losses]
        np.testing.assert_allclose(run.replicas("loss")[0], first_replica, rtol=1e-3)

    def chunk_sizes(self) -> None:
        for size in (3, "auto"):
            np.testing.assert_equal(self.fit(self.trainer(), steps_per_chunk=size), self._reference)

    def resuming(self) -> None:
        self.fit(self.trainer(name="split"), steps=5)
        np.testing.assert_equal(self.fit(self.trainer(name="split", resume=True)), self._reference)

    def overhead(self) -> str:
        mesh, size = MeshConfig(None, False), 32 * jax.device_count()
        picks = np.arange(_TIMED_STEPS * size) % _ROWS
        rows = {key: x[picks] for key, x in self._rows.items()}
        trainer, data = self.trainer(_plain_loss), nbtrain.Arrays(rows, size)
        graphdef, state = nnx.split(nnx.clone((trainer.model, trainer.optimizer)))
        stacked = {
            k: put(x.reshape(-1, size, *x.shape[1:]), mesh.by_rows(1)) for k, x in rows.items()
        }

        def step(state: Any, batch: Any) -> Any:
            model, optimizer = nnx.merge(graphdef, state)
            optimizer.update(model, nnx.grad(lambda m: _plain_loss(m, batch).mean())(model))
            return nnx.state((model, optimizer)), None

        bare = jax.jit(lambda state, stacked: jax.lax.scan(step, state, stacked)[0])
        ratios, speeds = [], []
        for _ in range(_ROUNDS + 1):
            began = time.perf_counter()
            for _ in range(2):
                jax.block_until_ready(bare(state, stacked))
            middle = time.perf_counter()
            trainer.fit(data, steps=2 * _TIMED_STEPS, save_every=False, display="none")
            ratios.append((middle - began) / (time.perf_counter() - middle))
            speeds.append(2 * _TIMED_STEPS / (time.perf_counter() - middle))
        ratios, speed = ratios[1:], statistics.median(speeds[1:])  # the first round compiles
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {_ROUNDS} rounds"
        return f"{statistics.median(ratios):.2f} ({spread}), at {speed:,.0f} steps/s"
