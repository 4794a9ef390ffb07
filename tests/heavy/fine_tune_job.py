"""Runs the fine-tuning notebook's own cells, in Tunix's environment, and stores what came of them.

Its weights come from the folder that the first argument names. With "unbroken" it ends after the
fit. With "late" too, and there the fit's clock jumps past `max_time` on the way.
"""

import hashlib
import json
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from nbtrain.fit import deadline

NOTEBOOK = Path(__file__).parents[2] / "notebooks/fine-tune.ipynb"
LATE_FROM = 5  # a step


def cells():
    """The user's part: all code but the installation."""
    code = [c for c in json.loads(NOTEBOOK.read_text())["cells"] if c["cell_type"] == "code"]
    return ["".join(cell["source"]) for cell in code[1:]]


def digests(trainer):
    arrays = jax.tree.leaves(nnx.state((trainer.model, trainer.optimizer)))
    return [hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for x in arrays]


def logits_in_float32(model, tokens):
    """In bfloat16, the rounding of each layer would hide a small mistake."""
    graph, state = nnx.split(model)
    wide = nnx.merge(graph, jax.tree.map(lambda x: x.astype("float32"), state))
    length = tokens.shape[1]
    return wide(tokens, np.arange(length)[None], None, np.tri(length, dtype=bool)[None])[0]


def main(folder, mode):
    import huggingface_hub

    def late():
        return time.monotonic() + 9 * 3600 * (scope["trainer"].step >= LATE_FROM)

    scope = {"__name__": "notebook"}
    huggingface_hub.snapshot_download = lambda name: folder
    if mode == "late":
        deadline.time = types.SimpleNamespace(monotonic=late)
    for cell in cells():
        exec(cell, scope)
        if "run" in scope and mode != "all":
            break
    trainer = scope["trainer"]
    found = {"digests": digests(trainer)}
    if mode == "all":
        why, rows = scope["why"], scope["rows"][:16]
        found |= {"exact": why.exact, "row_losses": why.examples["loss"], "held_out": rows}
        found["logits"] = logits_in_float32(trainer.model, rows[:2, :-1])
    np.savez("found.npz", **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
