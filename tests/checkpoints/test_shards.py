"""Weights as their publishers cut them up and name them."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import nbtrain
from tests import jobs

MODEL = {"a": jnp.zeros(2), "b": jnp.zeros(3)}
INDEX = Path("hub/model.safetensors.index.json")
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


@pytest.fixture(autouse=True)
def _published(_own_folder):
    INDEX.parent.mkdir()
    INDEX.write_text(json.dumps({"metadata": {"total_size": 20}, "weight_map": SHARDS}))
    for number, (name, file) in enumerate(SHARDS.items(), 1):
        array = np.full(MODEL[name].shape, number, np.float32)
        safetensors.numpy.save_file({name: array}, INDEX.with_name(file))


def loaded(source):
    return {name: x.tolist() for name, x in nbtrain.load(MODEL, source).items()}


def test_a_folder_its_index_or_its_shards_alone():
    expected = {"a": [1, 1], "b": [2, 2, 2]}
    safetensors.numpy.save_file({"c": np.ones(1)}, stray := INDEX.with_name("adapter.safetensors"))
    assert loaded("hub") == loaded(INDEX) == expected
    INDEX.write_bytes(b"\xef\xbb\xbf" + INDEX.read_bytes().replace(b", ", b",\r\n"))
    assert loaded("hub") == expected
    INDEX.unlink()
    with pytest.raises(ValueError, match="several models"):
        loaded("hub")
    stray.unlink()
    assert jobs.line_trainer(model=MODEL, warm_start="hub").model["b"].tolist() == expected["b"]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ({"weight_map": SHARDS | {"b": "../b.safetensors"}}, "is no index"),
        ({"weight_map": SHARDS | {"b": SHARDS["a"]}}, "lists b, which its shard lacks"),
        ({"weight_map": SHARDS | {"b": "gone.safetensors"}}, "gone.safetensors is missing"),
        ([], "is no index"),
        (None, "holds 1 of 2 shards"),
    ],
)
def test_what_is_incomplete_is_named(index, words):
    INDEX.write_text(json.dumps(index))
    if index is None:
        INDEX.unlink(), INDEX.with_name(SHARDS["b"]).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        loaded("hub")


def test_a_later_export_beside_the_shards_is_not_passed_over():
    INDEX.with_name(f"._{INDEX.name}").write_bytes(b"\0\5\26\7")
    assert loaded("hub")["a"] == [1, 1]
    jobs.line_trainer(model=MODEL).export("hub/model.safetensors")
    with pytest.raises(ValueError, match="several models"):
        loaded("hub")


@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (lambda weights: {}, "must return a dict"),
        (dict.fromkeys, "returned None for a"),
        ({"a": "b"}, "must be a function"),
        (lambda weights: {"a": weights["a"].__iadd__(np.inf)}, "made a not finite"),
    ],
)
def test_what_convert_has_spoilt_is_not_exported(convert, words):
    with pytest.raises((TypeError, FloatingPointError), match=words):
        jobs.line_trainer(model=MODEL).export("out.safetensors", convert=convert)
    assert not Path("out.safetensors").exists() and not MODEL["a"].any()


def test_export_converts():
    trainer = jobs.line_trainer(model={"base": jnp.ones((2, 3)), "lora": jnp.full((2, 3), 2.0)})
    path = trainer.export("m.safetensors", convert=lambda x: {"their.w": (x["base"] + x["lora"]).T})
    assert safetensors.numpy.load_file(path)["their.w"].tolist() == [[3, 3]] * 3
    with pytest.raises(TypeError, match="convert must return a dict"):
        trainer.export("n.safetensors", convert=list)
    assert not Path("n.safetensors").exists()
