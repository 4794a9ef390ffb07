"""Installs outside the checkout, with no Node to be found."""

import json
import os
import re
import shutil
import sys
import zipfile

import pytest

from tests.support import ROOT, need, need_module, output_of, process

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(source, tmp_path, monkeypatch):
    def run(*words):
        path = f"{tmp_path}/venv/bin{os.pathsep}{tmp_path}/tools"
        return output_of(process(words, env={"PATH": path, "PYTHONPATH": ""}), timeout=900)

    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/git").symlink_to(shutil.which("git"))
    requirements = [f"git+file://{ROOT}", "jupyterlab"]  # an old pip takes no extra with this URL
    if source == "wheel":
        need_module("build")
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # the wheel, from the sdist
        (wheel,) = tmp_path.glob("dist/*.whl")
        names = {name.rpartition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
        assert {"py.typed", "digits.csv.gz", "dashboard.js", "LICENSE", "NOTICE"} <= names
        requirements = [f"{wheel}[lab]"]
    run(sys.executable, "-m", "venv", "venv")
    run("pip", "install", "--quiet", "--no-compile", *requirements)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    assert "Test accuracy" in run("nbtrain", "demo")
    assert [one["status"] for one in json.loads(run("nbtrain", "ls", "--json"))] == ["finished"]
    assert re.search(r"nbtrain v\S+ \S*enabled\S* \S*OK", run("jupyter", "labextension", "list"))
    assert re.search(r"nbtrain \S*enabled", run("jupyter", "server", "extension", "list"))


def test_under_colabs_pins_an_install_changes_nothing_else():
    pip = ROOT / ".venv-colab/bin/pip"
    need(pip.exists(), "make .venv-colab/.ready")
    installed = output_of(process([pip, "freeze"])).lower().split()
    assert {"jax==0.7.2", "flax==0.11.2", "ipywidgets==7.7.1"} <= set(installed)
    plan = output_of(process([pip, "install", "--dry-run", ROOT]))  # without the constraints
    assert re.findall(r"Would install (.*)", plan) == ["nbtrain-0.1.0"]
