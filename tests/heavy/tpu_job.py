"""Compiles real chunk programs for TPU topologies. Run it only as test_tpu.py does."""

import functools
import json
import socket
import sys

if __name__ == "__main__":
    # libtpu would ask the cloud's metadata address for its settings.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "needs a namespace without a network"
    )

    import jax
    import numpy as np
    import optax
    from flax import nnx
    from jax.experimental import topologies

    import nbtrain
    from benchmarks import workloads
    from tests.heavy.language_model import run_cells

    name, bounds = sys.argv[1:]
    topology = topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=json.loads(bounds))
    mesh = jax.sharding.Mesh(np.array(topology.devices), ("data",))
    gpt2, rows = run_cells("class Gpt2"), 8 * mesh.size

    def images(*shape):
        return {
            "image": np.zeros((4 * rows, *shape), np.float32),
            "label": np.zeros(4 * rows, np.int32),
        }

    text = {
        "tokens": np.zeros((4 * rows, 129), np.int32),
        "mask": np.ones((4 * rows, 129), np.int32),
    }
    language_model = functools.partial(nnx.eval_shape, lambda: gpt2["Gpt2"](nnx.Rngs(0)))
    jobs = {
        "mlp": (lambda: workloads.mlp(784, 256), workloads.loss_fn, images(784), {}),
        "cnn": (workloads.Cnn, workloads.loss_fn, images(28, 28, 1), {}),
        "language model": (language_model, gpt2["loss_fn"], text, {"trainable": nnx.LoRAParam}),
    }
    if mesh.size == 8:
        jobs["fsdp"] = language_model, gpt2["loss_fn"], text, {"fsdp": True, "accumulate": 2}

    def loss_alone(model, batch):
        return workloads.loss_fn(model, batch)[0]

    jobs["mlp without metrics"] = jobs["mlp"][0], loss_alone, *jobs["mlp"][2:]
    jobs["layers"] = *jobs["mlp"][:3], {"watch": "layers"}
    jobs["guard"] = jobs["host-fed"] = jobs["mlp"]
    if mesh.size == 1:
        cifar = {"image": np.zeros((50_000, 32, 32, 3), np.float32), "label": np.zeros(50_000, int)}
        jobs["cifar"] = (
            lambda: nnx.Sequential(flat, workloads.mlp(3072, 16)),
            workloads.loss_fn,
            cifar,
            {},
        )

    def flat(x):
        return x.reshape(len(x), -1)

    found = {}
    for job, (model, loss_fn, data, options) in jobs.items():
        trainer = nbtrain.Trainer(model(), optax.adam(1e-3), loss_fn, mesh=mesh, **options)
        if job == "guard":  # as under fit(skip="non-finite")
            trainer._session.executor = functools.partial(trainer._session.executor, guard=True)
        arrays = nbtrain.Arrays(data, rows, shuffle=True)
        report = trainer.dry_run(list(arrays) if job == "host-fed" else arrays)
        transfers = ("outfeed(", "infeed(", "is_host_transfer=true", "callback", "MoveToHost")
        found[job] = {
            "devices": mesh.size,
            "loops": report.hlo.count(" while("),
            "host transfers": [
                word for word in transfers if word in report.hlo.split("StackFrames")[-1]
            ],
            "collectives": report.collectives,
            "data MiB": round(arrays._whole.device_bytes(trainer._session.live.mesh) / 2**20),
            "MiB": round(report.memory_per_device / 2**20),
        }
    print("RESULT", json.dumps(found), jax.__version__)
