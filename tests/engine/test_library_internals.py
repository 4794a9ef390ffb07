"""These fail when a private name of Flax's, Optax's or Keras's moves."""

import flax
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

from nbtrain.engine import jax_internals
from nbtrain.engine.models import library_internals


def test_a_chain_gives_its_parts_and_their_names():
    parts = library_internals.chain_parts(optax.chain(optax.scale(2.0), optax.scale_by_adam()))
    assert list(map(library_internals.name_of_part, parts)) == ["scale", "scale_by_adam"]
    assert parts[0].update(1.0, parts[0].init(0.0))[0] == 2.0
    assert library_internals.chain_parts(optax.scale(2.0)) == []


def test_the_scales_of_fp8_layers_are_in_their_collection():
    layer = linen.Dense(2, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 2)))
    assert library_internals.OVERWRITTEN in variables


def test_a_frozen_dict_keeps_its_hash():
    frozen = flax.core.FrozenDict(a=1)
    assert hash(frozen) == getattr(frozen, library_internals.CACHED_HASH)


def test_linen_traces_its_shape_check_in_that_file():
    layer, files = linen.Dense(2, use_bias=False), []
    with jax_internals.watching_traces(files.append):
        layer.apply({"params": {"kernel": jnp.ones((2, 2))}}, jnp.ones((1, 2)))
    assert any(library_internals.LINEN_SHAPE_CHECK in file for file in files)


def test_keras_has_its_values_its_layers_its_flag_and_its_numbers_there():
    keras = pytest.importorskip("keras")
    given = library_internals.keras_names_given("dense")
    model = keras.Sequential([keras.Input((2,)), dense := keras.layers.Dense(1)])
    library_internals.set_keras_value(dense.bias, ones := jnp.ones(1))
    assert dense.bias.value is ones is library_internals.keras_value(dense.bias)
    assert dense in library_internals.keras_sublayers(model)
    assert library_internals.keras_names_given("dense") == given + 1
    vars(dense)[library_internals.KERAS_TRAINABLE] = False
    assert not dense.trainable
