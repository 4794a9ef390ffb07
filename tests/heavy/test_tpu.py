"""The real TPU compiler, in an environment of its own and without a network."""

import json
import shutil
import subprocess

import pytest

from tests.support import need_python, output_of, process

pytestmark = pytest.mark.heavy

ISOLATED = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}


@pytest.mark.parametrize(
    ("topology", "chips"), [("v5e:1x1", 1), ("v5e:2x4", 8), ("v5e:16x16", 256)]
)
def test_the_tpu_compiler_accepts_the_chunk_programs(topology, chips):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs `unshare -n`")
    python = need_python(".venv-tpu")
    bounds = "[1, 1, 1]" if chips == 1 else "[2, 2, 1]"
    command = ["unshare", "-n", python, "-m", "tests.heavy.tpu_job", topology, bounds]
    output = output_of(process(command, env=ISOLATED), timeout=1800)
    print(line := next(line for line in output.splitlines() if line.startswith("RESULT")))
    found = json.loads(line.partition(" ")[2].rpartition(" ")[0])
    for job in found.values():
        assert (job["devices"], job["host transfers"]) == (chips, [])
        assert job["loops"] >= 1
    for name in ("mlp", "cnn", "mlp without metrics"):
        assert found[name]["collectives"] == ({"all-reduce": 1} if chips > 1 else {})
    if chips == 1:  # the data is counted with its padding, and the program makes no copy of it
        assert found["cifar"]["MiB"] == pytest.approx(found["cifar"]["data MiB"], rel=0.05)
    assert set(found["language model"]["collectives"]) <= {"all-reduce"}
