"""Writing and reading, beside tensorboardX, TensorBoard's EventAccumulator and Trackio."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import nbtrain
from benchmarks.timing import figure, in_process, interleave, ratios, seconds, table

KEYS = ("loss", "accuracy", "lr", "norm", "speed")


def write_nbtrain(folder: str, steps: int) -> None:
    with nbtrain.track(dir=folder, display="none") as run:
        for step in range(steps):
            run.log(dict.fromkeys(KEYS, step * 0.5))


def write_tensorboardx(folder: str, steps: int) -> None:
    from tensorboardX import SummaryWriter

    with SummaryWriter(folder) as writer:
        for step in range(steps):
            for key in KEYS:
                writer.add_scalar(key, step * 0.5, step)


def write_trackio(folder: str, steps: int) -> None:
    import trackio

    with contextlib.redirect_stdout(io.StringIO()):
        trackio.init(project=Path(folder).name, embed=False, auto_log_gpu=False)
        for step in range(steps):
            trackio.log(dict.fromkeys(KEYS, step * 0.5))
        trackio.finish()


def read_nbtrain(folder: str) -> int:
    return int(nbtrain.runs(folder)[0].history().count().sum())


def read_accumulator(folder: str) -> int:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(folder, size_guidance={"scalars": 0})
    reader.Reload()
    return sum(len(reader.Scalars(key)) for key in KEYS)


def read_trackio(folder: str) -> int:
    from trackio.sqlite_storage import SQLiteStorage

    project = Path(folder).name
    (run,) = SQLiteStorage.get_runs(project)
    return sum(key in row for row in SQLiteStorage.get_logs(project, run) for key in KEYS)


TOOLS = {
    "nbtrain": (write_nbtrain, read_nbtrain, 50_000),
    "tensorboardX": (write_tensorboardx, read_accumulator, 1_000),
    "Trackio": (write_trackio, read_trackio, 10_000),
}


def throughput(rounds: int) -> dict[str, dict[str, list[float]]]:
    """Points written per second, and seconds to load 100,000."""
    os.environ |= {"TRACKIO_DIR": os.path.abspath("trackio"), "HF_HUB_OFFLINE": "1"}

    def write(tool: str, steps: int = 0) -> float:
        writer, reader, usual = TOOLS[tool]
        folder, steps = tempfile.mkdtemp(dir="."), steps or usual
        spent = seconds(writer, folder, steps)
        assert reader(folder) == 5 * steps, tool
        return 5 * steps / spent

    for tool in TOOLS:
        write(tool, 10)
    written = interleave({tool: functools.partial(write, tool) for tool in TOOLS}, rounds)
    write_nbtrain("nbtrain", 20_000)
    write_trackio("Trackio", 20_000)
    _plain_event_file("tensorboardX", 20_000)
    loads = {
        tool: functools.partial(seconds, reader, tool) for tool, (_, reader, _) in TOOLS.items()
    }
    return {"write": written, "load": interleave(loads, 3)}


def _plain_event_file(folder: str, steps: int) -> None:
    """What `add_scalar` writes, one event per point, in a fraction of the time."""
    from nbtrain.tracking.format import protos, tfrecord

    os.mkdir(folder)
    with open(f"{folder}/events.out.tfevents.0", "wb") as file:
        for step in range(steps):
            for key in KEYS:
                event = protos.Event(wall_time=time.time(), step=step)
                event.summary.value.add(tag=key, simple_value=step * 0.5)
                file.write(tfrecord.frame(event.SerializeToString()))


def scaling(rounds: int) -> dict[str, list[float]]:
    def peak(folder: str) -> float:
        tracemalloc.start()
        read_nbtrain(folder)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size / 2**20

    written = [seconds(write_nbtrain, name, n) for name, n in (("1M", 200_000), ("10M", 2_000_000))]
    write_nbtrain("many", 10)
    for number in range(999):
        shutil.copytree("many/run", f"many/run-{number}")

    def command(*words: str) -> None:
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)

    timed = {
        "1M": lambda: read_nbtrain("1M"),
        "10M": lambda: read_nbtrain("10M"),
        "list": lambda: nbtrain.runs("many").table(),
        "ls": lambda: command("-m", "nbtrain", "ls", "--dir", "many"),
        "import": lambda: command("-c", "import nbtrain"),
        "python": lambda: command("-c", ""),
    }
    found = interleave({k: functools.partial(seconds, v) for k, v in timed.items()}, rounds)
    return found | {"peak": [peak("1M"), peak("10M")], "written": written}


def lost_to_a_kill() -> float:
    """Seconds between the last value that survives and a `kill -9`."""
    code = (
        "import time, nbtrain; run = nbtrain.track(display='none'); print(flush=True)\n"
        "while True: run.log({'time': time.time()}); time.sleep(0.001)"
    )
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen([sys.executable, "-c", code], cwd=folder, stdout=-1) as child:
            assert child.stdout is not None and child.stdout.readline()
            time.sleep(1 + random.random())
            child.kill()
            killed = time.time()
        return killed - float(nbtrain.runs(f"{folder}/runs")[0].history()["time"].max())


def run(rounds: int) -> str:
    found, scale = (in_process("tracking", name, rounds) for name in ("throughput", "scaling"))
    write, load = found["write"], found["load"]
    peers = [
        [
            "nbtrain",
            figure(write["nbtrain"]),
            "–",
            f"{figure([1000 * s for s in load['nbtrain']])} ms",
            "–",
        ],
        *(
            [
                title,
                figure(write[tool]),
                figure(ratios(write["nbtrain"], write[tool]), floors[0]),
                f"{figure(load[tool])} s",
                figure(ratios(load[tool], load["nbtrain"]), floors[1]),
            ]
            for tool, title, floors in (
                ("tensorboardX", "`add_scalar`; EventAccumulator", (10, 100)),
                ("Trackio", "Trackio", (None, None)),
            )
        ),
    ]
    (small, large), (quick, slow) = scale["peak"], scale["written"]
    lost = [lost_to_a_kill() for _ in range(rounds)]
    others = [
        ["Load 10 million points, s", figure(scale["10M"], ceiling=1)],
        ["The same, × the time for 1 million", figure(ratios(scale["10M"], scale["1M"]))],
        ["The same, peak memory", f"{large:.0f} MiB, {large / small:.1f} × that for 1 million"],
        ["Write 10 million points, × the time for 1 million", f"{slow / quick:.1f}"],
        ["`runs().table()` of 1,000 runs, s", figure(scale["list"], ceiling=1)],
        ["`nbtrain ls` of 1,000 runs, s", figure(scale["ls"], ceiling=1)],
        [
            '`python -c "import nbtrain"`, s',
            f"{figure(scale['import'], ceiling=0.1)}; Python alone: {figure(scale['python'])}",
        ],
        ["Lost to `kill -9`, s", f"{figure(lost, ceiling=1)}; the worst: {max(lost):.2f}"],
    ]
    head = ["Tool", "Points written/s", "nbtrain ×", "Load 100,000 points", "nbtrain ×"]
    return f"{table(head, peers)}\n\n{table(['What', 'Figure'], others)}"
