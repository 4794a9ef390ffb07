"""With default settings, every step of a run with a state of 600 MB stays in reach."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.heavy

JOB = """
import sys
import jax, numpy as np, optax
from flax import nnx
import nbtrain

rows = np.random.default_rng(0).normal(size=(480, 2048)).astype(np.float32)
rows[38] *= 300
rngs, data = nnx.Rngs(int(sys.argv[1])), nbtrain.Arrays(rows, 4)
model = nnx.Sequential(*(nnx.Linear(2048, 2048, rngs=rngs) for _ in range(12)))
mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
trainer = nbtrain.Trainer(model, optax.adam(1e-5), lambda m, x: m(x) ** 2, resume=True, mesh=mesh)
assert sum(x.nbytes for x in jax.tree.leaves((model, trainer.optimizer))) > 6e8
trainer.fit(data, epochs=1, save_every=4)
why = trainer.explain(data=data)
print("found", trainer.step, why.step, why.exact, why.examples["row"][0])
"""


def test_an_early_spike_is_explained_after_30_checkpoints():
    for seed in "0", "1":  # the second process's own first weights are of no use
        done = subprocess.run([sys.executable, "-c", JOB, seed], capture_output=True, text=True)
        assert "found 120 10 True 38" in done.stdout, done.stdout + done.stderr
