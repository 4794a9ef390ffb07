"""Long and wide runs, written without training."""

import numpy as np

import nbtrain
from nbtrain.tracking.format import records

SPIKES = np.arange(20) * 49_000 + 20_011


def spiky(**options):
    values = np.random.default_rng(0).random(1_000_000)
    values[SPIKES - 1] = 10
    with nbtrain.track("spiky", display="none", **options) as run:
        run._source.writer.add(records.SCALAR, "loss", range(1, 10**6 + 1), values)
    return run


def synthetic(steps=500, replicas=8, metrics=2, odd=None, spike=None, kinds=None, **options):
    """Replica `odd` stays high in the loss, and `spike` is a step and a replica."""
    random = np.random.default_rng(0)
    with nbtrain.track("synthetic", display="none", **options) as run:
        writer = run._source.writer
        devices = [f"cpu:{r}" for r in range(replicas)]
        writer.report(devices=devices, memory=[[3 * 2**29, 2**34]] * replicas)
        for key in ["loss", *(f"metric {i}" for i in range(1, metrics))]:
            curve = 0.3 + 2 / np.linspace(1, 20, steps, dtype=np.float32)[:, None]
            rows = curve * (0.7 + 0.6 * random.random((steps, replicas), np.float32))
            if odd is not None and key == "loss":
                rows[:, odd] += 0.5
            if spike is not None:
                rows[spike[0] - 1, spike[1]] = 30
            for kind, values in ((records.SCALAR, rows.mean(1)), (records.REPLICAS, rows)):
                if kind in (kinds or [kind]):
                    writer.add(kind, key, range(1, steps + 1), values)
    return run
