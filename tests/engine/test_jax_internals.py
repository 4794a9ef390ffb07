"""These fail when a private name of JAX's moves, or no longer does what nbtrain relies on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dtypes

from nbtrain.engine import jax_internals


def test_traces_are_watched_and_jax_is_left_as_it_was():
    files, before = [], dtypes.canonicalize_value
    with jax_internals.watching_traces(files.append):
        jax.grad(lambda x: x)(1.0)
        assert not any(__file__ in file for file in files)
        jax.eval_shape(lambda x: x, 1.0)
    assert any(__file__ in file for file in files) and dtypes.canonicalize_value is before


def test_an_array_is_read_anew_and_stays_one_constant():
    array = np.ones(3)
    held = jax.make_jaxpr(lambda x: x * array)(1.0)
    array[:] = 2
    with jax_internals.watching_traces(lambda file: None):
        consts = jax.make_jaxpr(lambda x: x * array + array)(1.0).consts
    assert [np.asarray(x).tolist() for x in (*held.consts, *consts)] == [[1] * 3, [2] * 3]


def test_an_array_can_be_made_weak():
    weak = jax_internals.retyped(jnp.ones(2), np.float32, True)
    assert (weak * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
