"""A recurrent network's carry at each row of a batch, from the steps that led up to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paramserver.core.arrays import Params
from paramserver.core.policy import recurrent
from paramserver.core.policy.inputs import Inputs

CLOCK_SCALES = (10, 50, 250, 1250)


class Sequences(NamedTuple):
    """Sequences of steps. Each of them has an equal share of the batch's rows, in order."""

    # (sequences * steps, ...)
    inputs: Inputs
    # (sequences, steps, ...), with actions as networks read them.
    action: Array
    is_first: Array
    # (sequences, width): the carry with which each begins.
    carry: Array
    # (sequences, rows of each): how many of the steps come before the row, or -1 for a fresh carry.
    places: Array
    # The same shape: how many steps of its episode come before the row.
    elapsed: Array


def clock(history: Sequences) -> Array:
    """(rows, len(CLOCK_SCALES)): the age of each row's episode, from -1 towards 1.

    A critic's cell begins shortly before the row, so it cannot count the steps itself. Where
    episodes end after a fixed time, its values would then be far off.
    """
    return 1 - 2 * jnp.exp(-history.elapsed.reshape(-1, 1) / jnp.array(CLOCK_SCALES))


def init(key: Array, kind: str, inputs: int, size: int) -> Params:
    """Its units begin with memories of about 1 to 50 steps (Tallec and Ollivier, 2018)."""
    width = recurrent.CELLS[kind].gates * size
    noise = jax.random.uniform(key, (inputs + size, width), jnp.float32, -1, 1)
    return {
        "w": noise[:inputs] * (3 / inputs) ** 0.5,
        "u": noise[inputs:] * (3 / size) ** 0.5,
        "b": jnp.zeros(width).at[:size].set(jnp.linspace(-2, 4, size)),
    }


def carries(xp: Any, kind: str, params: Params, features: list[Array], history: Sequences) -> Array:
    """(rows, width). `features` are those of `history.inputs`."""
    sequences, steps = history.is_first.shape
    cell, goes_on = recurrent.CELLS[kind], ~history.is_first[..., None]
    state, last_action = jnp.split(history.carry, [cell.states * len(params["u"])], axis=1)
    earlier = jnp.concatenate([last_action[:, None], history.action[:, :-1]], axis=1) * goes_on
    projected = recurrent.project(xp, params, features, earlier.reshape(sequences * steps, -1))

    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = cell.step(jnp, params, inputs[0], state * inputs[1])
        return state, state

    by_time = projected.reshape(sequences, steps, -1).swapaxes(0, 1), goes_on.swapaxes(0, 1)
    states = jax.lax.scan(step, state, by_time)[1].swapaxes(0, 1)
    after = jnp.concatenate([states, history.action], axis=-1)
    every = jnp.concatenate([history.carry[:, None], after], axis=1)
    # A product, since the gradient of indexing is a slow scatter.
    picked = jnp.matmul(jax.nn.one_hot(history.places, steps + 1), every, precision="highest")
    return jax.lax.collapse(picked, 0, 2)
