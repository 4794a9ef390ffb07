"""The program cache of the process: what it shares, what it tells apart, and what it lets go."""

import gc
import json
import os
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nbtrain
from nbtrain.engine import disk_cache
from nbtrain.engine.execute import cache
from nbtrain.fit import schedule
from tests import jobs
from tests.fit.test_loop import chunk_programs
from tests.support import flip_a_bit, output_of, script


def cosine(x):
    rate = optax.warmup_cosine_decay_schedule(x / 100, x, int(1000 * x), int(4000 * x), x / 10)
    return optax.chain(optax.clip_by_global_norm(50 * x), optax.adamw(rate, weight_decay=3 * x))


OPTIMIZERS = {
    "adam": optax.adam,
    "sgd": lambda x: optax.sgd(x, momentum=0.9 - x, nesterov=True),
    "adamw": lambda x: optax.adamw(x, b2=0.999 - x, weight_decay=x / 3),
    "cosine": cosine,
    "own schedule": lambda x: optax.adam(lambda count: x * 0.9**count),
    "injected": lambda x: optax.inject_hyperparams(optax.adam)(x),
    "guarded": lambda x: optax.apply_if_finite(optax.adam(x), 3),
    "multi-step": lambda x: optax.MultiSteps(optax.adam(x), 2),
}


def job(rate, seed, optimizer=cosine, devices=2):
    model = jobs.Net(noisy=True, seed=seed)
    trainer = nbtrain.Trainer(
        model, optimizer(rate), jobs.classify, seed=seed, mesh=jobs.mesh(devices)
    )
    data = nbtrain.Arrays(jobs.rows(21), 8, shuffle=True, seed=seed)
    trainer.fit(data, epochs=3, eval_data=data)
    return trainer


@pytest.mark.slow
def test_a_second_trainer_compiles_nothing_and_has_the_bits_of_a_fresh_process(compilations):
    job(0.01, seed=0)
    assert chunk_programs(compilations) == 4
    compilations.clear()
    second = job(0.003, seed=1)
    assert compilations == []
    code = f"from {__name__} import job; print(job(0.003, seed=1).run.path)"
    fresh, model = nbtrain.Run(output_of(script(code)).splitlines()[-1]), jobs.Net(noisy=True)
    assert second.run.history().equals(fresh.history())
    nbtrain.load(model, fresh)
    weights = nnx.Not(nnx.RngState)
    jobs.assert_same_bits(nnx.state(second.model, weights), nnx.state(model, weights))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.first_case
def test_other_numbers_in_an_optimizer_compile_nothing_and_take_effect(name, compilations):
    batches, make = [jobs.rows(8, seed) for seed in range(8)], OPTIMIZERS[name]
    jobs.net_trainer(optimizer=make(0.01)).fit(batches, epochs=1, save_every=False)
    trainer, reference = jobs.net_trainer(optimizer=make(0.004)), jobs.Net()
    trainer.fit(batches, epochs=1, save_every=False)
    assert chunk_programs(compilations) == 1
    jobs.plain_loop(reference, make(0.004), jobs.classify, batches)
    jobs.assert_close(trainer.model, reference)


def test_the_optimizers_of_a_step_fn_are_shared_too(compilations):
    def step_fn(pair, batch):
        pair.optimizer.update(pair.net, nnx.grad(lambda m: jobs.echo(m, batch).mean())(pair.net))
        return {"loss": batch}

    for rate in (0.5, 0.25):
        pair = nnx.Module()
        pair.net = jobs.Counter()
        pair.optimizer = nnx.Optimizer(pair.net, optax.sgd(rate), wrt=nnx.Param)
        nbtrain.Trainer.from_step(pair, step_fn).fit(
            jobs.numbered(4, size=8), epochs=1, save_every=False
        )
        assert pair.net.w[...] == 4 * rate
    assert chunk_programs(compilations) == 1


def test_programs_that_differ_in_any_one_thing_are_told_apart():
    table, x = np.arange(4, dtype=np.float32), np.float32([[1, 2], [3, 5]])
    functions = [
        *(lambda x, k=k: x * k for k in (0.0, -0.0, 1.0, 1 + 2**-20)),
        *(lambda x, k=k: x**k for k in (2, 3, 2.5)),
        *(lambda x, k=k: jnp.cumsum(x, k) for k in (0, 1)),
        *(lambda x, k=k: x + table[k : k + 2] for k in (0, 1)),
        *(jax.jit(lambda x, k=k: x + table[k : k + 2]) for k in (0, 2)),
        *(lambda x, t=t: (x / 3).astype(t).astype(x.dtype) for t in (jnp.bfloat16, jnp.float16)),
        *(lambda x, k=k: jax.random.uniform(jax.random.key(k), x.shape) for k in (0, 1)),
        *(lambda x, f=f: jax.lax.map(f, x) for f in (jnp.negative, jnp.square)),
        lambda x: x - x.T,
        lambda x: x.T - x,
    ]
    trainer = jobs.counter_trainer()
    for function in functions:
        found = trainer.predict([x], lambda model, x, function=function: function(x))
        assert found.tobytes() == np.asarray(jax.jit(function)(x)).tobytes()


def test_metrics_keep_their_own_names_and_reductions_in_a_shared_program():
    for name, reduce, expected in ("a", "sum", 6), ("b", "sum", 6), ("b", "last", 3):

        def loss_fn(model, batch, name=name, reduce=reduce):
            return jobs.echo(model, batch), {name: nbtrain.Tensor(batch, reduce)}

        run = jobs.counter_trainer(loss_fn=loss_fn).fit(jobs.numbered(4), epochs=1)
        assert run.tensor(name).tolist() == [expected] * 2


def test_a_setting_of_jax_is_part_of_the_program(compilations):
    trainer, data = jobs.net_trainer(), [jobs.rows(4)]
    plain = trainer.dry_run(data).hlo
    with jax.default_matmul_precision("highest"):
        assert "highest" in trainer.dry_run(data).hlo.lower().replace(plain.lower(), "")
    assert chunk_programs(compilations) == 2


@pytest.mark.parametrize("inside", ["nothing", "a callback", "a jitted table"])
@pytest.mark.first_case
def test_the_cache_keeps_no_model_and_no_data_alive(inside):
    def train():
        table, rows = jnp.ones(2**19), jobs.rows(16)
        look_up = (jax.jit if inside == "a jitted table" else lambda f: f)(lambda y: table[y])

        def loss_fn(model, batch):
            if inside == "a callback":
                jax.debug.callback(lambda _: rows, batch["y"])
            return jobs.classify(model, batch)[0] * look_up(batch["y"])

        trainer, data = jobs.net_trainer(loss_fn=loss_fn), nbtrain.Arrays(rows, 8)
        trainer.fit(data, epochs=1, eval_data=data, save_every=False)
        held = trainer, trainer.model, trainer.model.head.kernel[...], data, rows["x"], table
        return list(map(weakref.ref, (*held, loss_fn)))

    cache.clear()
    references = train()
    if inside != "nothing":
        jax.clear_caches()  # which hold these themselves
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert len(cache._alive) == (2 if inside == "nothing" else 0)


def test_the_cache_is_bounded_and_drops_the_least_recently_used(compilations, monkeypatch):
    def compiles(number):
        compilations.clear()
        jobs.counter_trainer().predict(jobs.numbered(1), lambda model, x: x * number)
        gc.collect()
        return chunk_programs(compilations)

    monkeypatch.setattr(cache, "KEPT_PROGRAMS", 2)
    assert list(map(compiles, (2, 3, 2, 4, 2, 3))) == [1, 1, 0, 1, 0, 1]
    assert len(cache._alive) == 2


@pytest.mark.slow
def test_a_new_process_finds_the_programs_in_jaxs_persistent_cache():
    code = f"""
        import json, sys, jax
        jax.config.update("jax_compilation_cache_dir", "jax-cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        from {__name__} import job

        seen = []
        jax.monitoring.register_event_listener(lambda name, **_: seen.append(name.split("/")[-1]))
        job(float(sys.argv[1]), int(sys.argv[2]), devices=1)
        print(json.dumps([seen.count("cache_hits"), seen.count("cache_misses")]))
    """
    first, second = (
        json.loads(output_of(script(code, *arguments)).splitlines()[-1])
        for arguments in [(0.01, 0), (0.003, 1)]
    )
    assert first[1] > 4
    assert second == [sum(first), 0]


SECOND_PROCESS = f"""
    import json, jax, numpy as np, warnings
    from nbtrain.engine import digests
    from {__name__} import jobs, nbtrain

    model, compiled = jobs.Net(), []
    jax.monitoring.register_event_listener(lambda name, **_: compiled.append(name.split("/")[-1]))
    warnings.simplefilter("error", UserWarning)
    trainer = nbtrain.Trainer(model, jobs.sgd(), jobs.classify, mesh=jobs.mesh(1))
    trainer.fit(nbtrain.Arrays(jobs.rows(32), 16, shuffle=True), epochs=2, save_every=False)
    counts = [compiled.count(name) for name in ("compile_requests_use_cache", "cache_hits")]
    jax.jit(lambda x: x * 7)(np.ones(3))
    mine = compiled.count("cache_misses") - (counts[0] - counts[1])
    print(json.dumps([*counts, mine, digests.of_arrays(jobs.arrays_of(model))]))
"""


def in_a_new_process(home, **env):
    """How many programs it needed and found, how many of the user's it kept, and its weights."""
    env = {"XDG_CACHE_HOME": str(home), "JAX_NUM_CPU_DEVICES": "1"} | env
    with pytest.MonkeyPatch.context() as patch:
        for name in "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS":
            patch.delenv(name, raising=False)
        (line,) = output_of(script(SECOND_PROCESS, env=env)).splitlines()
    return json.loads(line)


def test_a_second_process_compiles_nothing_and_has_the_same_bits(tmp_path):
    needed, _, users, weights = in_a_new_process(tmp_path)
    assert needed > 2 and users == 0
    assert in_a_new_process(tmp_path) == [needed, needed, 0, weights]
    assert (tmp_path / "nbtrain/programs").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_damage_or_no_home_only_costs_a_compilation_and_the_user_decides(tmp_path):
    needed, _, _, weights = in_a_new_process(tmp_path)
    for entry in (tmp_path / "nbtrain/programs").iterdir():
        flip_a_bit(entry)
    assert in_a_new_process(tmp_path) == [needed, 0, 0, weights]
    assert in_a_new_process(tmp_path)[1] == needed
    (tmp_path / "file").touch()
    assert in_a_new_process(tmp_path / "file")[1::2] == [0, weights]
    for env in {"NBTRAIN_CACHE": "0"}, {"JAX_COMPILATION_CACHE_DIR": "mine"}:
        in_a_new_process(tmp_path / "unused", **env)
    assert not (tmp_path / "unused").exists()


def test_the_disk_keeps_the_programs_that_were_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 350)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_TRIM", 0)
    store = disk_cache.Store(tmp_path, "one")
    for age, key in enumerate("abc"):
        store.put(key, key.encode() * 100)
        os.utime(tmp_path / f"{key}-one", (age, age))
    assert store.get("a") == b"a" * 100 and disk_cache.Store(tmp_path, "other").get("a") is None
    store.put("d", b"d" * 100)
    assert [key for key in "abcd" if store.get(key)] == ["a", "c", "d"]


def test_auto_learns_the_speed_of_each_program(monkeypatch):
    def lengths(data):
        trainer.fit(data, steps=len(data), callbacks=[log := jobs.Log()], save_every=False)
        return [chunk.num_steps for chunk in log.of("Chunk")]

    monkeypatch.setattr(schedule, "CHUNK_SECONDS", 1000)
    trainer = jobs.counter_trainer()
    short, long = jobs.numbered(40), [np.zeros((2, 50), np.float32)] * 40
    assert lengths(short) == [1, 39]
    assert lengths(short) == [40]
    assert lengths(long) == [1, 39]
    assert lengths(short[:10] + [np.zeros((2, 99), np.float32)] * 10) == [10, 1, 9]
    trainer.update(loss_fn=lambda model, batch: jobs.echo(model, jnp.sin(batch)))
    assert lengths(short) == [1, 39]


def test_explain_and_debug_compile_only_once(compilations):
    trainer, data = jobs.net_trainer(), nbtrain.Arrays(jobs.rows(24), 8)
    trainer.fit(data, steps=3)
    first = trainer.explain(3).examples, trainer.debug(data)[0]
    compilations.clear()
    assert trainer.explain(3).examples.equals(first[0])
    assert np.array_equal(trainer.debug(data)[0], first[1]) and not compilations
