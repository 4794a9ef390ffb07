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

    name, bounds = sys.argv[1:]
    topology = topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=json.loads(bounds))
    mesh = jax.sharding.Mesh(np.array(topology.devices), ("data",))
    rows = 8 * mesh.size

    def images(*shape):
        return {
            "image": np.zeros((4 * rows, *shape), np.float32),
            "label": np.zeros(4 * rows, np.int32),
        }

    text = {
        "tokens": np.zeros((4 * rows, 129), np.int32),
        "mask": np.ones((4 * rows, 129), np.int32),
    }

    def in_bfloat16():
        graph, state = nnx.split(workloads.Transformer())
        return nnx.merge(graph, jax.tree.map(lambda x: x.astype("bfloat16"), state))

    def next_token(model, batch):
        logits = model(batch["tokens"][:, :-1]).astype("float32")
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
        return nbtrain.Weighted(loss, batch["mask"][:, 1:])

    tuning = functools.partial(nnx.eval_shape, in_bfloat16), next_token, text
    jobs = {
        "mlp": (lambda: workloads.mlp(784, 256), workloads.loss_fn, images(784), {}),
        "cnn": (workloads.WORKLOADS["strided"].model, workloads.loss_fn, images(28, 28, 1), {}),
        "language model": (*tuning, {"trainable": nnx.PathContains("attention")}),
    }
    if mesh.size == 8:
        jobs["fsdp"] = *tuning, {"fsdp": True, "accumulate": 2}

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
        arrays = nbtrain.Arrays(data, rows, shuffle=True)
        skip = "non-finite" if job == "guard" else ()
        report = trainer.dry_run(list(arrays) if job == "host-fed" else arrays, skip=skip)
        transfers = ("outfeed(", "infeed(", "is_host_transfer=true", "callback", "MoveToHost")
        data_bytes = arrays._contents.whole.device_bytes(trainer._session.live.mesh)
        found[job] = {
            "devices": mesh.size,
            "loops": report.hlo.count(" while("),
            "host transfers": [
                word for word in transfers if word in report.hlo.split("StackFrames")[-1]
            ],
            "collectives": report.collectives,
            "data MiB": round(data_bytes / 2**20),
            "MiB": round(report.memory_per_device / 2**20),
        }
    print("RESULT", json.dumps(found), jax.__version__)
