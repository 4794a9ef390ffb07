import numpy as np
import pytest

from tests.heavy.language_model import run_cells
from tests.support import need_module

pytestmark = pytest.mark.heavy


def test_the_pretrained_logits_match_transformers():
    """That tuning lowers the perplexity is an output of the notebook, which nbval checks."""
    torch, transformers = need_module("torch"), need_module("transformers")
    model = run_cells("class Gpt2", "def convert")["model"]
    tokens = np.random.default_rng(0).integers(0, 50257, (2, 24))
    theirs = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens)).logits.numpy()
    difference = np.abs(np.asarray(model(tokens)) - expected).max()
    print("largest difference", difference)
    assert difference < 1e-3
