"""Runs notebooks, and stores the stable outputs that nbval compares: `make notebooks`."""

import os
import sys
import tempfile

import nbclient
import nbformat

from tests.support import ROOT

if __name__ == "__main__":
    os.environ |= {"NBTRAIN_DISPLAY": "summary", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for path in sys.argv[1:] or sorted(ROOT.glob("notebooks/*.ipynb")):
        notebook = nbformat.read(path, 4)
        metadata = dict(notebook.metadata)
        with tempfile.TemporaryDirectory() as folder:
            nbclient.execute(notebook, cwd=folder, record_timing=False, coalesce_streams=True)
        notebook.metadata = metadata
        for cell in notebook.cells:
            if "outputs" in cell:
                cell.outputs = [one for one in cell.outputs if one.get("name") != "stderr"]
        nbformat.write(notebook, path)
