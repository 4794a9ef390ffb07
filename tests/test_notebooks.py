import json
import shutil
import sys

import pytest

from tests.browser import write_notebook
from tests.support import ROOT, need_module, need_python, output_of, process

HEAVY = (
    "fine-tune",
    "fashion-mnist",
    "linen",
    "why",
    "sweep",
    "resume",
    "bad-shard",
    "steering",
    "day-after",
    "bad-labels",
    "without-data",
    "selftest",
)
NOTEBOOKS = ROOT / "notebooks"
FIT = """
    from tests import jobs
    run = jobs.counter_trainer(2, name="job").fit(jobs.numbered(3), epochs=2)
    run
"""


def run(*words, code=0, python=sys.executable):
    env = {"NBTRAIN_DISPLAY": "", "JAX_NUM_CPU_DEVICES": "2" * ("job.ipynb" in words) or "1"}
    return output_of(process([python, "-m", *words], env=env), code, timeout=1200)


def nbval(name, code=0):
    need_module("nbval")
    python = need_python(".venv-tunix") if name == "fine-tune.ipynb" else sys.executable
    options = "--nbval", "--nbval-current-env", "-p", "no:cacheprovider"
    return run("pytest", *options, name, code=code, python=python)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.name, marks=[pytest.mark.heavy] * (path.stem in HEAVY))
        for path in sorted(NOTEBOOKS.glob("*.ipynb"))
    ],
)
@pytest.mark.first_case
def test_a_notebook_gives_its_stored_outputs(name, request):
    if name in ("fashion-mnist.ipynb", "bad-labels.ipynb"):
        request.getfixturevalue("fashion_mnist")
    notebook = json.loads((NOTEBOOKS / name).read_text())
    assert "widgets" not in notebook["metadata"]
    assert all(cell.get("execution_count", 1) for cell in notebook["cells"])
    shutil.copy(NOTEBOOKS / name, name)
    assert " passed" in nbval(name)


@pytest.mark.slow
def test_a_changed_result_fails(tmp_path):
    text = (NOTEBOOKS / "track.ipynb").read_text()
    (tmp_path / "track.ipynb").write_text(text.replace("distances.min(1)", "distances.max(1)"))
    assert "1 failed" in nbval("track.ipynb", code=1)


@pytest.mark.slow
def test_nbconvert_gives_the_final_dashboard(page, tmp_path):
    write_notebook(tmp_path / "job.ipynb", [FIT])
    run("nbconvert", "--execute", "--to", "html", "job.ipynb")
    page.route("http*://**", lambda route: route.abort())  # nbconvert's template asks for MathJax
    page.goto((tmp_path / "job.html").as_uri())
    assert page.locator(".percent").inner_text() == "100%"
    assert page.locator(".replicas tbody tr").count() == 2


@pytest.mark.heavy
def test_papermill_gets_one_stable_summary(tmp_path):
    need_module("papermill")
    write_notebook(tmp_path / "job.ipynb", [FIT])
    for _ in range(2):
        run("papermill", "job.ipynb", "out.ipynb", "--language", "python")
        (output,) = json.loads((tmp_path / "out.ipynb").read_text())["cells"][0]["outputs"]
        assert output["text"] == [
            "job: finished at step 6, epoch 2\n",
            "metric  last step\n",
            "loss            2\n",
        ]


def test_nbvals_markers_stand_alone_on_their_lines():
    """With anything after it, nbval does not see a marker."""
    cells = [c for p in NOTEBOOKS.glob("*.ipynb") for c in json.loads(p.read_text())["cells"]]
    marked = {line.strip() for cell in cells for line in cell["source"] if "NBVAL" in line}
    assert marked == {"# NBVAL_IGNORE_OUTPUT"}
