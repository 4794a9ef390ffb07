"""The language model lives in its notebook, and the tests take it from there."""

import json
from pathlib import Path

NOTEBOOK = Path(__file__).parents[2] / "notebooks/fine-tune.ipynb"


def run_cells(*markers):
    """The names that the code cells with these texts define."""
    scope = {"__name__": "notebook"}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and any(marker in source for marker in markers):
            exec(source, scope)
    return scope
