"""These fail when a private name of JAX's moves, or no longer does what nbtrain relies on."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import config, dtypes

from nbtrain.engine import jax_internals
from nbtrain.engine.jax_internals import inner_jaxprs


def equations(function):
    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in inner_jaxprs(eqn):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(1.0)))


def test_a_rule_is_read_and_a_hidden_derivative_is_told():
    def call_of(function):
        return next(x for x in equations(function) if x.primitive.name != "jit")

    floor = jax.custom_jvp(jnp.floor)
    floor.defjvps(lambda tangent, answer, x: 3 * tangent)
    (rule,) = jax_internals.rules_of(call_of(floor))
    assert jax.core.eval_jaxpr(rule.jaxpr, rule.consts, 1.5, 2.0) == [1, 6]
    assert all(map(jax_internals.shows_its_derivative, equations(jax.checkpoint(floor))))
    backward, own = jax.custom_vjp(jnp.floor), jax.extend.core.Primitive("own")
    backward.defvjp(lambda x: (x, None), lambda _, g: (g,))
    own.def_abstract_eval(lambda x: x)
    sparing = jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)
    assert not any(map(jax_internals.shows_its_derivative, map(call_of, [backward, own.bind])))
    assert not jax_internals.shows_its_derivative(call_of(sparing))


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


def test_an_equation_has_the_stack_that_made_it():
    places = []

    def function(x):
        return (places.append(sys._getframe().f_lasti), jax.lax.sin(x))[1]

    codes, instructions = jax_internals.stack(*equations(function))
    own = codes.index(function.__code__)
    assert places[0] < instructions[own] < len(function.__code__.co_code)
    assert not any(map(jax_internals.begins_kept_trace, codes[:own]))
    outer = codes[own + 1 :]  # a newer JAX ends the stack where the trace began
    assert not outer or any(map(jax_internals.begins_kept_trace, outer))


def test_a_jitted_function_tells_its_file():
    def files(function):
        inner = (one for eqn in equations(function) for one in inner_jaxprs(eqn))
        return [jax_internals.jitted_file(getattr(one, "jaxpr", one)) for one in inner]

    [file] = files(lambda x: jax.jit(lambda y: jax.lax.sin(y))(x))
    assert file.startswith(__file__)
    assert files(jax.checkpoint(lambda x: jax.lax.sin(x))) == [None]


def test_what_remat_computes_again_is_marked():
    function = jax.value_and_grad(jax.checkpoint(lambda x: jax.lax.exp(x)))
    exps = [eqn for eqn in equations(function) if eqn.primitive.name == "exp"]
    assert list(map(jax_internals.is_recomputed, exps)) == [False, True]


def test_a_primitive_that_is_bound_to_a_function_is_known():
    assert jax_internals.is_bound_to_a_function(equations(jax.nn.relu)[0].primitive)
    assert not jax_internals.is_bound_to_a_function(jax.lax.add_p)


def with_custom_vjp(x):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return function(x)


@pytest.mark.parametrize("function", [jax.nn.relu, with_custom_vjp, jax.checkpoint(jnp.sin)])
def test_the_rules_of_derivatives_have_their_names(function):
    eqn = equations(function)[0]
    assert set(jax_internals.DERIVATIVE_RULES[eqn.primitive.name]) <= eqn.params.keys()


def test_a_rule_of_the_users_is_told_from_one_of_jax():
    found = [equations(one) for one in (with_custom_vjp, jax.nn.relu)]
    assert [any(map(jax_internals.has_own_rule, one)) for one in found] == [True, False]


def test_a_jaxpr_can_be_cut_down_to_some_outputs():
    closed = jax.make_jaxpr(lambda x, y: (jnp.sin(x), jnp.cos(y)))(1.0, 2.0)
    needed, _, used = jax_internals.pruned(closed, [False, True])
    assert ([eqn.primitive.name for eqn in needed.eqns], used) == (["cos"], [False, True])
    alone = jax_internals.only(closed, 0)
    assert jax.core.eval_jaxpr(alone.jaxpr, alone.consts, 0.0, 2.0) == [0]


def test_the_unexported_classes_have_their_names():
    found = equations(lambda x: jax.device_put(jax.jit(jnp.sin)(x)))
    values = jax.tree.leaves([list(eqn.params.values()) for eqn in found])
    assert set(jax_internals.PLAIN_CLASSES) <= {type(value).__name__ for value in values}


def test_the_settings_are_listed_and_belong_to_a_thread():
    settings, elsewhere = jax_internals.settings(), []
    x64 = config.enable_x64
    assert {id(jax.debug_nans), id(x64)} <= set(map(id, settings))
    with x64(True):
        thread = threading.Thread(target=lambda: elsewhere.append(x64.value))
        thread.start()
        thread.join()
        assert x64.value and jnp.result_type(float) == np.float64 and elsewhere == [False]


def test_the_context_mesh_is_read_and_left_as_it_was():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    with jax.set_mesh(mesh):
        assert jax_internals.context_mesh() == mesh == jax_internals.context_mesh()
    assert not jax_internals.context_mesh().axis_names


def test_a_real_device_is_not_compile_only():
    assert jax_internals.is_compile_only(jax.devices()[0]) is False


def test_the_quick_flatten_is_the_public_one():
    tree = {"b": [1, None], "a": (2,)}
    assert jax_internals.flatten(tree) == jax.tree.flatten(tree)
