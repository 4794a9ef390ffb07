"""The peak memory of what can be done to a large run, beside that of training it."""

from __future__ import annotations

import resource
import tempfile
from typing import Any

from benchmarks.timing import in_process, table

_WIDTH = 2048
_DEPTHS = {"All train": 12, "One layer trains": 34}  # either state takes 576 MiB
_CALLS = {
    "resume": "A resume",
    "restore": "`restore`",
    "load": "`load`",
    "explain": "`explain`",
    "origin": "`explain` of a NaN",
    "fork": "`fork`, less its own state",
}


def peak(call: str, kind: str, folder: str) -> float:
    """The process's peak in MiB. Each call but "train" begins with a resume."""
    import jax.numpy as jnp
    import numpy as np
    import optax
    from flax import nnx

    import nbtrain

    def loss_fn(model: Any, batch: Any) -> Any:
        return jnp.sqrt(jnp.abs(model(batch)).sum(1))

    rows = np.random.default_rng(0).normal(size=(48, _WIDTH)).astype(np.float32)
    rows[35] = 0  # in step 5, the root has no gradient
    rngs, data = nnx.Rngs(0), nbtrain.Arrays(rows, 8)
    layers = (nnx.Linear(_WIDTH, _WIDTH, use_bias=False, rngs=rngs) for _ in range(_DEPTHS[kind]))
    trainable = nnx.Param if kind == "All train" else nnx.PathContains(0)
    options: Any = {"trainable": trainable, "dir": folder, "resume": True}
    trainer = nbtrain.Trainer(nnx.Sequential(*layers), optax.adam(1e-5), loss_fn, **options)
    own = 0
    if call == "train":
        trainer.fit(data, steps=6, save_every=3, skip=[5], display="none")
    elif call == "restore":
        trainer.restore(3)
        trainer.restore(6)
    elif call == "load":
        nbtrain.load(trainer.model, trainer.run, which=3)
    elif call in ("explain", "origin"):
        why = trainer.explain(5 if call == "origin" else 2, data)
        assert why.exact and bool(why.origin) == (call == "origin")
    elif call == "fork":
        state = trainer.fork(2, data=data)._session.live.value
        own = sum(x.nbytes for i, x in enumerate(state.leaves) if i not in state.frozen())
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - own) / 2**20


def run(rounds: int) -> str:
    columns = []
    for kind in _DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            base, *others = (
                in_process("memory", "peak", x, kind, folder) for x in ("train", *_CALLS)
            )
        columns.append([f"{base:,.0f} MiB", *(f"{x / base:.2f} ×; limit 1.4" for x in others)])
    rows = zip(["Training with a save", *_CALLS.values()], *columns, strict=True)
    return table(["The process's peak", *_DEPTHS], list(rows))
