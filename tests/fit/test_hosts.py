"""Two processes of four devices, joined on loopback."""

import contextlib
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nbtrain
from nbtrain.cli import main
from tests import bucket, jobs
from tests.support import eventually, free_port, read_until, script

JOB = """
    import inspect, sys
    import jax
    rank, port, task = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    timeouts = "heartbeat_timeout_seconds", "shutdown_timeout_seconds"
    known = inspect.signature(jax.distributed.initialize).parameters
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate",
        **{name: 20 for name in timeouts if name in known},
    )
    import numpy as np, nbtrain
    from tests import jobs

    data = nbtrain.Arrays(jobs.rows(147), 64, shuffle=True)

    def make(name, **options):
        return jobs.net_trainer(8, noisy=True, name=name, resume=True, **options)

    def own_rows():
        for batch in data:
            half = (len(batch["y"]) + 1) // 2
            yield {key: x[half:] if rank else x[:half] for key, x in batch.items()}
        if rank == 0:
            yield from [batch, jobs.rows(8), jobs.rows(8)]  # past the other's end: for evaluation

    if task == "match":
        make("arrays").fit(data, epochs=2, eval_data=data)
        trainer = make("iterable", fsdp=True)
        trainer.fit(own_rows, epochs=1, eval_data=own_rows)
        trainer.export("hosts.safetensors")
        assert (trainer.predict(data, lambda model, batch: batch["y"]) == jobs.rows(147)["y"]).all()
    elif task == "feeds":
        import itertools, json
        from nbtrain.engine import hosts
        from nbtrain.engine.data import staging

        def spy(owner, name, letter):
            real = getattr(owner, name)
            setattr(owner, name, lambda *x, **y: (calls.append(letter), real(*x, **y))[1])

        def numbers(count, sizes=(8,), fails=False):
            for i, size in zip(range(count), itertools.cycle(sizes)):
                calls.append("r")
                yield np.full(size, i, np.float32)
            if fails:
                raise KeyError("torn")

        def trained(data, **options):
            trainer = jobs.counter_trainer(8)
            calls.clear()
            try:
                trainer.fit(data, save_every=False, **options)
            except (KeyError, RuntimeError) as error:
                calls.append(type(error).__name__)
            return "".join(calls), jobs.losses(trainer)

        calls, found = [], {}
        spy(hosts.multihost_utils, "process_allgather", "X")
        spy(jax.stages.Compiled, "__call__", "D")
        found["chunks"] = trained(numbers(500), steps=100, steps_per_chunk=10)
        found["auto"] = trained(lambda: numbers(700), epochs=2)
        found["shapes"] = trained(numbers(500, (8, 8, 16)), steps=60, steps_per_chunk=6)
        found["uneven"] = trained(numbers(14, (8, 4 + 4 * rank, 8, 8)), epochs=1, steps_per_chunk=3)
        found["torn"] = trained(numbers(7 + 9 * rank, fails=True), epochs=1, steps_per_chunk=3)
        for longer in 0, 1:
            own = list(numbers(5 + (rank == longer)))
            for budget in {"max_steps": 2}, {"epochs": 2}:
                trainer = jobs.counter_trainer(8, name=f"unequal{longer}", resume=True)
                trainer.fit(own, **budget)
            found[f"resumed{longer}"] = "", jobs.losses(trainer)
        staging._SMALL_BYTES = 0
        found["bulky"] = trained(stream := numbers(500), steps=300, steps_per_chunk=100)
        assert next(stream)[0] == 300
        with open(f"{rank}.json", "w") as file:
            json.dump(found, file)
    elif task == "order":
        import json
        from nbtrain.engine import hosts

        def gather(*arguments, real=hosts.gather):
            gathered.append(arguments[0].dtype == np.float32)
            return real(*arguments)

        hosts.gather, devices, found = gather, np.array(jax.devices()), {}
        own = [np.arange(8, dtype=np.float32) + 8 * rank + 16 * step for step in range(6)]
        for name, order, names in (
            ("mixed", [6, 0, 1, 7, 4, 3, 2, 5], ["data"]),
            ("columns", [[4, 0, 2, 6], [5, 1, 3, 7]], ["model", "data"]),
            ("across", [[0, 4], [1, 5], [2, 6], [3, 7]], ["data", "model"]),
        ):
            gathered, mesh = [], jax.sharding.Mesh(devices[np.array(order)], names)
            trainer = nbtrain.Trainer(jobs.Counter(), jobs.sgd(), jobs.echo, mesh=mesh, name=name)
            trainer.fit(own, epochs=1, steps_per_chunk=3, save_every=False)
            rows = trainer.predict(own, lambda model, batch: batch)
            found[name] = any(gathered), rows.tolist()
        print("found", json.dumps(found))
    elif task == "bucket":
        from flax import nnx
        from tests import bucket

        class Loader:
            def __iter__(self):
                return Seeking()

        class Seeking:  # its rows depend on the process
            def __init__(self):
                self.seed = 1000 * rank

            def __iter__(self):
                return self

            def __next__(self):
                self.seed += 1
                read.append(self.seed % 1000)
                return jobs.rows(8, self.seed)

            def get_state(self):
                return {"seed": self.seed}

            def set_state(self, state):
                self.seed = state["seed"]

        def job(name, **options):
            return make(name, trainable=nnx.PathContains("head"), fsdp=True, **options)

        bucket.mount()
        read, url, options = [], "bucket://pod/runs", {"save_every": 4, "steps_per_chunk": 4}
        job("whole").fit(Loader(), max_steps=20, **options)
        job("job", dir=url).fit(Loader(), max_steps=12, **options)
        read.clear()
        trainer = job("job", dir=url)
        trainer.fit(Loader(), max_steps=16, **options)
        assert 8 < read[0] <= 13, read
        trainer.restore(12)
        bucket.Bucket.refuses = staticmethod(lambda key: rank == 1 and "/.16.new/" in key)
        trainer.fit(Loader(), max_steps=20, profile=(17, 18), **options)
        (fork := trainer.fork(14, data=Loader())).fit(Loader(), save_every=False)
        fork.export("fork.safetensors")
    elif task == "trouble":
        import resource, signal, warnings
        from flax import nnx

        def callback(trainer):
            room = 200 if rank == int(sys.argv[4]) and trainer.step == 4 else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            return {"count": trainer.optimizer.step[...], "kernel": trainer.model.head.kernel[...]}

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        jax.set_mesh(jax.make_mesh((8,), ("data",)))
        trainer = make("trouble", trainable=nnx.PathContains("head"), fsdp=True)
        callbacks = [nbtrain.Every(2, callback), lambda trainer, event: None]
        trainer.fit(data, max_steps=8, save_every=2, keep=None, callbacks=callbacks)
        trainer.export("hosts.safetensors")
        trainer.restore(6)
        trainer.restore(8)
        trainer.save()
    elif task == "fork":
        for name, source, saving in ("arrays", data, None), ("iterable", own_rows, False):
            trainer = make(name, fsdp=True)
            trainer.fit(source, max_steps=7, skip=[2, 6, "non-finite"], save_every=saving)
            trainer.export(f"{name}.safetensors")
            (fork := trainer.fork(4, data=source)).fit()
            fork.export(f"{name}-fork.safetensors")
        steered = make("steered")
        steered.fit(data, steps=10**6, steps_per_chunk=2)
        print("steered at", steered.step, steered.lr_scale)
        try:
            trainer.explain(3)
        except RuntimeError as error:
            print(error)
    elif task == "finish":
        make("hit").fit(data, max_steps=60)
        make("whole").fit(data, max_steps=60)
    else:
        def pause(trainer):
            if trainer.step == 20:
                print("at 20")
                sys.stdin.readline()

        make("hit").fit(data, max_steps=60, save_every=15, callbacks=[nbtrain.Every(10, pause)])
"""


@contextlib.contextmanager
def pair(*task):
    jobs.mesh(8)
    options, port = {"env": {"JAX_NUM_CPU_DEVICES": "4"}, "stdin": -1}, free_port()
    with script(JOB, 0, port, *task, **options) as a, script(JOB, 1, port, *task, **options) as b:
        yield a, b


def complete(*task):
    with pair(*task) as children:
        outputs = [child.communicate(timeout=240)[0] for child in children]
        assert [child.returncode for child in children] == [0, 0], "\n".join(outputs)
    return outputs


def weights(source):
    model = jobs.Net(noisy=True)
    nbtrain.load(model, source)
    return model


def test_two_processes_match_one():
    complete("match")
    runs, data = nbtrain.runs(), nbtrain.Arrays(jobs.rows(147), 64, shuffle=True)
    assert [run.name for run in runs] == ["arrays", "iterable"]
    longer = [*data, list(data)[-1], jobs.rows(8), jobs.rows(8)]
    for run, epochs, held_out in zip(runs, (2, 1), (data, longer), strict=True):
        one = jobs.net_trainer(8, noisy=True).fit(data, epochs=epochs, eval_data=held_out)
        np.testing.assert_allclose(run.history(), one.history(), rtol=1e-4)
        np.testing.assert_allclose(run.replicas("loss"), one.replicas("loss"), rtol=1e-3)
        jobs.assert_close(weights(run), weights(one))
    jobs.assert_same_bits(weights("hosts.safetensors"), weights(runs["iterable"]))


@pytest.mark.slow
def test_a_chunk_takes_one_exchange_and_the_next_is_read_meanwhile():
    assert "Warning" not in "".join(complete("feeds"))
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))

    def between_dispatches(name):
        """X is an exchange between the processes, and r the reading of a batch."""
        return first[name][0].split("D")[1:-1]

    # The first chunk is in two parts, since its first batch was read to check the job.
    assert between_dispatches("chunks")[2:] == ["r" * 10 + "X"] * 7 + ["r" * 9 + "X"]
    assert "".join(between_dispatches("shapes")[-33:]).count("X") == 8  # 4 dispatches a chunk
    assert max(calls.count("X") for calls in between_dispatches("auto")[1:]) == 1
    assert first["bulky"][0].count("D") <= 8
    assert first["torn"][0].endswith("KeyError") and second["torn"][0].endswith("RuntimeError")
    assert {name: losses for name, (_, losses) in first.items()} == {
        "chunks": [*range(100)],
        "auto": [*range(700)] * 2,
        "shapes": [*range(60)],
        "uneven": [*range(14)],
        "torn": [*range(7)],
        "resumed0": [*range(5)] * 2,
        "resumed1": [*range(5)] * 2,
        "bulky": [*range(300)],
    }


@pytest.mark.slow
def test_a_batch_is_in_the_order_of_the_processes_and_fast_in_any_order_of_the_replicas():
    outputs, rows = complete("order"), [*range(96)]
    assert [output.count("travel one at a time") for output in outputs] == [1, 0]
    assert "on the mesh {'data': 4, 'model': 2}" in outputs[0]
    for output in outputs:
        found = json.loads(re.search("found (.*)", output)[1])
        assert found == {"mixed": [False, rows], "columns": [False, rows], "across": [True, rows]}
    for name, replicas in ("mixed", 8), ("columns", 4), ("across", 4):
        means = np.reshape(rows, (6, replicas, -1)).mean(-1)
        np.testing.assert_array_equal(nbtrain.Run(f"runs/{name}").replicas("loss"), means)


@pytest.mark.slow
def test_two_processes_keep_a_run_in_a_bucket_and_each_loader_seeks():
    outputs, store = complete("bucket"), bucket.mount()
    assert [output.count("could not be saved") for output in outputs] == [1, 1], outputs
    run, whole = nbtrain.Run("bucket://pod/runs/job"), nbtrain.Run("runs/whole")
    assert run.history().equals(whole.history()) and run.step == 20
    jobs.assert_same_bits(weights(run), weights(whole))
    jobs.assert_same_bits(weights("fork.safetensors"), weights(whole))
    folders = {tuple(key.split("/")[3:5]) for key in store.keys() if "/job/" in key}  # noqa: SIM118
    assert {name for top, *rest in folders if top == "state" for name in rest} == {
        *("8", "12", "20"),
        *(name for top, *rest in folders for name in rest if name.startswith("frozen")),
    }
    assert "parts" not in dict.fromkeys(top for top, *_ in folders)
    assert ("plugins", "profile") in folders


@pytest.mark.heavy
def test_two_processes_fork_skip_and_obey_orders_and_are_told_how_to_explain():
    def steer():
        eventually(lambda: "steered" in nbtrain.runs() and nbtrain.runs()["steered"].step, 240)
        for words in "pause", "lr-scale 0.5", "save", "unpause", "stop":
            assert main(["control", "steered", *words.split()]) == 0

    with ThreadPoolExecutor(1) as pool:
        steering, outputs = pool.submit(steer), complete("fork")
        steering.result()
    assert len({re.search(r"steered at \d+ 0.5", output)[0] for output in outputs}) == 1
    assert all('with resume="' in x and "Warning" not in x for x in outputs), outputs
    for name in "arrays", "iterable":
        jobs.assert_same_bits(weights(f"{name}.safetensors"), weights(f"{name}-fork.safetensors"))
        assert nbtrain.runs()[f"{name}-fork"].changes().step.tolist() == [2, 4, 6]


@pytest.mark.heavy
@pytest.mark.parametrize("rank", [1, 0])
def test_a_save_that_fails_on_one_host_and_a_log_of_global_arrays_hang_none(rank):
    outputs = complete("trouble", rank)
    assert [output.count("could not be saved") for output in outputs] == [1, 1]
    assert "Traceback" not in "".join(outputs)
    assert "Skipped 'kernel': other processes hold" in outputs[0]
    run = nbtrain.Run("runs/trouble")
    assert sorted(path.name for path in run.path.glob("state/[0-9]*")) == ["2", "6", "8"]
    assert run.history("count")["count"].tolist() == [2, 4, 6, 8]
    jobs.assert_same_bits(weights(run), weights("hosts.safetensors"))


@pytest.mark.heavy
@pytest.mark.parametrize("rank", [1, 0])
@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_one_ends_both_and_they_resume(blow, rank):
    with pair("hit") as children:
        for child in children:
            read_until(child, "at 20")
        eventually(lambda: (nbtrain.Run("runs/hit").path / "state/15").exists())
        children[rank].send_signal(blow)
        for child in children:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write("\n")
                child.stdin.close()
        codes = [child.wait(120) for child in children]
    run = nbtrain.Run("runs/hit")
    if blow == signal.SIGTERM:
        assert (codes, run.status, run.step) == ([-blow] * 2, "stopped", 20)
    else:
        assert all(codes) and run.status in ("failed", "crashed")
    complete("finish")
    assert run.history().equals(nbtrain.Run("runs/whole").history())
    jobs.assert_same_bits(weights(run), weights("runs/whole"))
