"""The fine-tuning notebook: SmolLM2-135M in Tunix, with Transformers as the independent answer."""

from pathlib import Path

import numpy as np
import pytest

import nbtrain
from tests.heavy.fine_tune_job import LATE_FROM, cells
from tests.support import eventually, need_module, need_python, output_of, process

MODEL = "HuggingFaceTB/SmolLM2-135M"
PATIENCE = 1200  # seconds for each process


def job(mode, folder="."):
    command = [need_python(".venv-tunix"), "-m", "tests.heavy.fine_tune_job"]
    Path(folder).mkdir(exist_ok=True)
    shards = Path("shards").absolute()
    return process([*command, shards, mode], env={"JAX_NUM_CPU_DEVICES": "1"}, cwd=folder)


def kill_when(condition):
    with job("all") as child:
        eventually(lambda: child.poll() is not None or condition(), PATIENCE)
        assert child.poll() is None, child.stdout.read()


def losses(run):
    return nbtrain.Run(run).history()["loss"].dropna()


def test_the_users_part_is_under_40_lines():
    lines = [line.strip() for cell in cells() for line in cell.splitlines()]
    assert len([line for line in lines if line and not line.startswith("#")]) < 40


@pytest.mark.heavy
def test_a_pretrained_model_is_tuned_through_kills_and_goes_back_to_transformers():
    torch, transformers = need_module("torch"), need_module("transformers")
    pretrained = transformers.AutoModelForCausalLM.from_pretrained
    pretrained(MODEL, dtype="bfloat16").save_pretrained("shards", max_shard_size="100MB")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained("shards")
    assert len(list(Path("shards").glob("*.safetensors"))) == 3

    output_of(job("unbroken", "unbroken"), timeout=PATIENCE)
    kill_when(lambda: any(Path("runs/lora/state").glob(".*.new")))  # within the first save
    output_of(job("late"), timeout=PATIENCE)
    stopped = nbtrain.Run("runs/lora")
    assert stopped.status == "stopped" and LATE_FROM <= stopped.step < 14
    assert Path(f"runs/lora/state/{stopped.step}/nbtrain.json").exists()
    kill_when(lambda: nbtrain.Run("runs/lora").step >= 14)
    kill_when(lambda: nbtrain.Run("runs/lora").step >= 19)
    output_of(job("all"), timeout=PATIENCE)

    found, run, loss = np.load("found.npz"), nbtrain.Run("runs/lora"), losses("runs/lora")
    assert (run.status, run.step) == ("finished", 24)
    assert list(found["digests"]) == list(np.load("unbroken/found.npz")["digests"])
    assert loss.equals(losses("unbroken/runs/lora"))

    # The rows' losses come from another program, which rounds bfloat16 in other places.
    assert found["exact"] and found["row_losses"].mean() == pytest.approx(loss[3], rel=0.005)
    forked = losses("runs/lora-fork")
    assert nbtrain.Run("runs/lora-fork").parent == ("lora", 2)
    assert forked[3] == loss[3] and forked[4] != loss[4]  # the lower rate shows a step later

    rows = torch.tensor(found["held_out"])
    tuned, loading = pretrained("tuned", dtype="float32", output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        before = pretrained(MODEL, dtype="float32")(rows, labels=rows).loss.item()
        after = tuned(rows, labels=rows)
    difference = np.abs(after.logits[:2, :-1].numpy() - found["logits"]).max()
    print(f"logits differ by {difference:.1e}, loss {before:.3f} to {after.loss:.3f}", run.summary)
    assert difference < 1e-3
    assert run.summary["eval/loss"] == pytest.approx(after.loss.item(), rel=0.01)  # in bfloat16
    assert after.loss < 0.95 * before
