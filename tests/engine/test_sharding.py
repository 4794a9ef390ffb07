import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import nbtrain
from tests import jobs
from tests.support import slow

ROWS = jobs.rows(147) | {"mask": (np.random.default_rng(1).random(147) < 0.6).astype(np.float32)}
DATA = nbtrain.Arrays(ROWS, 64)


def masked(model, batch):
    loss, metrics = jobs.classify(model, batch)
    return nbtrain.Weighted(loss, batch["mask"]), metrics | {
        "scalar": loss.mean(),
        "y": nbtrain.Tensor(batch["y"], "each"),
        "sum": nbtrain.Tensor(batch["x"].sum(0), "sum"),
        "mean": nbtrain.Tensor(batch["x"].mean(0), "mean"),
    }


def annotated(mesh):
    model = jobs.Net()
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(mesh):
        model.body = nnx.Linear(8, 16, kernel_init=init, rngs=nnx.Rngs(0))
    return model


def share(tree):
    """The largest part of the bytes that one device holds."""
    leaves = jax.tree.leaves(nnx.state(tree))
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize("layout", ["all", *slow("accumulate", "accumulate by 3", "fsdp", "4x2")])
def test_layouts_match_the_plain_run(layout):
    reference = jobs.Net()
    expected = jobs.plain_loop(reference, jobs.sgd(), masked, [*DATA, *DATA])
    grid = jobs.mesh(4, 2, names=("data", "model"))
    options = {
        "accumulate": {"accumulate": 4, "mesh": jobs.mesh(8)},
        "accumulate by 3": {"accumulate": 3, "mesh": jobs.mesh(2)},
        "fsdp": {"fsdp": True, "mesh": jobs.mesh(8)},
        "4x2": {"mesh": grid},
        "all": {"mesh": grid, "fsdp": True, "accumulate": 4},
    }[layout]
    model = annotated(grid) if options["mesh"] is grid else jobs.Net()
    run = nbtrain.Trainer(model, jobs.sgd(), masked, **options).fit(
        DATA, epochs=2, save_every=False
    )
    np.testing.assert_allclose(run.history()["loss"], expected, rtol=1e-4)
    jobs.assert_close(model, reference)
    plain = jobs.net_trainer(options["mesh"].shape["data"], loss_fn=masked).fit(
        DATA, epochs=2, save_every=False
    )
    np.testing.assert_allclose(run.history(), plain.history(), rtol=1e-4)
    np.testing.assert_allclose(run.replicas("loss"), plain.replicas("loss"), rtol=1e-3)
    for key in ("y", "sum", "mean"):
        np.testing.assert_allclose(run.tensor(key), plain.tensor(key), atol=1e-4)
    if layout == "4x2":
        assert model.body.kernel[...].sharding.spec == PartitionSpec(None, "model")


def test_accumulate_threads_state_and_keys_through_its_parts():
    def loss_fn(model, x, key):
        model.calls[...] += 1
        return jobs.echo(model, x), {"draw": nbtrain.Tensor(jax.random.uniform(key), "each")}

    model = jobs.Counter()
    model.calls = nnx.Variable(jnp.int32(0))
    trainer = nbtrain.Trainer(model, optax.sgd(1.0), loss_fn, accumulate=4, mesh=jobs.mesh(1))
    run = trainer.fit([np.zeros(8), np.zeros(3)], epochs=1)
    assert (model.calls[...], jobs.updates(trainer)) == (7, 2)
    assert len(set(run.tensor("draw", 1))) == 4


@pytest.mark.slow
def test_fsdp_holds_an_eighth_and_moves_between_layouts():
    def make(**options):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(8, 256, rngs=rngs), jnp.tanh, nnx.Linear(256, 4, rngs=rngs)
        )
        return nbtrain.Trainer(model, optax.adam(0.01), jobs.classify, **options)

    sharded = make(fsdp=True, mesh=jobs.mesh(8))
    assert share(sharded.optimizer) < 0.13
    sharded.fit(DATA, steps=2)
    assert max(share(sharded.model), share(sharded.optimizer)) < 0.13
    jobs.assert_same_bits(make(mesh=jobs.mesh(1), resume=True).optimizer, sharded.optimizer)
    for options in ({"resume": True}, {"warm_start": sharded.export("w.safetensors")}):
        other = make(fsdp=True, mesh=jobs.mesh(4), **options)
        jobs.assert_same_bits(other.model, sharded.model)
        assert share(other.model) == 0.25


def test_a_mesh_from_make_mesh_with_the_data_axis_second():
    jobs.mesh(8)
    run = jobs.net_trainer(mesh=jax.make_mesh((2, 4), ("model", "data"))).fit(
        DATA, steps=1, save_every=False
    )
    assert run.replicas("loss").shape == (1, 4)


def test_dry_run_reports_and_runs_nothing(tmp_path, compilations):
    trainer = jobs.net_trainer(8)
    report = trainer.dry_run(DATA)
    forward, backward = 8 * 16 + 16 * 4, 8 * 16 + 2 * 16 * 4
    assert report.flops_per_step == 2 * 64 * (forward + backward)
    assert report.memory_per_device > 2 * 4 * (8 * 16 + 16 * 4)
    assert (report.fits, trainer.step, (tmp_path / "runs").exists()) == (None, 0, False)
    assert "all-reduce" in repr(report)
    compilations.clear()
    trainer.fit(DATA, steps=2, save_every=False)
    assert not any("_chunk" in name for name in compilations)


def test_dry_run_says_whether_it_fits(monkeypatch):
    from nbtrain.engine.mesh import MeshConfig

    for limit, fits in ((10**9, True), (1000, False)):
        stats = {"bytes_limit": limit, "peak_bytes_in_use": 7}
        monkeypatch.setattr(MeshConfig, "_memory_stats", lambda self, device, stats=stats: stats)
        assert jobs.net_trainer().dry_run(DATA).fits is fits


@pytest.mark.parametrize("accumulate", [1, 4])
def test_per_replica_metrics_add_no_collective(accumulate):
    def many(model, batch):
        loss, metrics = jobs.classify(model, batch)
        return loss, metrics | {"squared": loss**2, "masked": nbtrain.Weighted(loss, batch["mask"])}

    for loss_fn in (many, lambda model, batch: jobs.classify(model, batch)[0]):
        trainer = jobs.net_trainer(8, loss_fn=loss_fn, accumulate=accumulate)
        assert trainer.dry_run(DATA).collectives == {"all-reduce": 1}
