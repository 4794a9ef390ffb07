"""Two jobs that draw their own examples, and the plain `scan` that each must equal."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import nbtrain
from tests.support import need_module


def keys(steps, seed=0):
    """The `key` of each training step, as the reference gives it."""
    base = jax.random.fold_in(jax.random.key(seed), 1)
    return jax.vmap(lambda k: jax.random.fold_in(jax.random.fold_in(base, k), 0))(jnp.arange(steps))


def layers(sizes, seed=0):
    own = jax.random.split(jax.random.key(seed), len(sizes))
    shapes = zip(own, sizes, sizes[1:], strict=False)
    return [{"w": jax.random.normal(k, (m, n)) / m**0.5, "b": jnp.zeros(n)} for k, m, n in shapes]


def mlp(params, x):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def u(params, x):
    return mlp(params, x[None])[0]


def poisson(params, key, points=64):
    """u'' = -sin(x) on [0, pi], with u = 0 at both ends."""
    x = jax.random.uniform(key, (points,), maxval=jnp.pi)
    residual = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(params, x) + jnp.sin(x)
    ends = u(params, jnp.zeros(())) ** 2 + u(params, jnp.array(jnp.pi)) ** 2
    return residual**2 + ends, {"x": x, "ends": ends}


def error(params):
    x = jnp.linspace(0, jnp.pi, 101)
    return {"error": jnp.abs(jax.vmap(u, (None, 0))(params, x) - jnp.sin(x)).max()}


def pinn_scan(steps, tx):
    def step(carry, key):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: poisson(p, key)[0].mean())(params)
        updates, state = tx.update(grads, state)
        return (optax.apply_updates(params, updates), state), loss

    params = layers((1, 16, 1))
    (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), keys(steps))
    return params, losses


class Runner(NamedTuple):
    params: Any
    opt_state: Any
    env_state: Any
    obs: Any
    returns: Any


@functools.cache
def cart_pole():
    return need_module("gymnax").make("CartPole-v1")


def ppo(lr=3e-3, envs=4, length=16):
    """The first state, and one update: a rollout, and two epochs of the clipped objective."""
    (env, settings), tx = cart_pole(), optax.adam(lr)

    def act(params, carry, key):
        env_state, obs, returns = carry
        out, (pick, move) = mlp(params, obs), jax.random.split(key)
        action = jax.random.categorical(pick, out[:, :2])
        new, env_state, reward, *ended, _ = jax.vmap(env.step, (0, 0, 0, None))(
            jax.random.split(move, envs), env_state, action, settings
        )
        done, returns = functools.reduce(jnp.logical_or, ended), returns + reward
        seen = obs, action, log_prob(out, action), out[:, 2], reward, done, returns
        return (env_state, new, returns * ~done), seen

    def log_prob(out, action):
        return -optax.softmax_cross_entropy_with_integer_labels(out[..., :2], action)

    def update(runner, key):
        params, opt_state, *carry = runner
        carry, (obs, action, old, value, reward, done, returns) = jax.lax.scan(
            functools.partial(act, params), tuple(carry), jax.random.split(key, length)
        )

        def back(later, now):
            target = now[0] + 0.99 * later * ~now[1]
            return target, target

        target = jax.lax.scan(back, mlp(params, carry[1])[:, 2], (reward, done), reverse=True)[1]

        def loss_fn(params):
            out, advantage = mlp(params, obs), target - value
            ratio = jnp.exp(log_prob(out, action) - old)
            gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
            return (0.5 * (out[..., 2] - target) ** 2 - gain).mean()

        def epoch(state, _):
            loss, grads = jax.value_and_grad(loss_fn)(state[0])
            updates, opt_state = tx.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), opt_state), loss

        state, losses = jax.lax.scan(epoch, (params, opt_state), length=2)
        metrics = {"loss": losses.mean(), "return": nbtrain.Weighted(returns, done)}
        return Runner(*state, *carry), metrics

    params, first = layers((4, 16, 3)), jax.random.split(jax.random.key(1), envs)
    obs, env_state = jax.vmap(env.reset, (0, None))(first, settings)
    return Runner(params, tx.init(params), env_state, obs, jnp.zeros(envs)), update
