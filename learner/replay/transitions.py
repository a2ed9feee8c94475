"""Forms what algorithms learn from out of one-step rows: n-step returns and frame stacks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from learner.replay.multipliers import Multiplier
from learner.replay.ring import NONE, Ring, observation_names
from paramserver.core.arrays import Array, Columns

# Gives the reward and the termination of each of the rows in these slots.
Outcome = Callable[[Array], tuple[Array, Array]]
Sample = dict[str, Any]


def recorded(ring: Ring) -> Outcome:
    return lambda slots: (ring.take("reward", slots), ring.take("terminated", slots))


def penalised(ring: Ring, outcome: Outcome, multipliers: Mapping[str, Multiplier]) -> Outcome:
    def less_costs(slots: Array) -> tuple[Array, Array]:
        reward, terminated = outcome(slots)
        for key, multiplier in multipliers.items():
            reward = reward - multiplier.value * ring.take(f"cost/{key}", slots).astype(np.float64)
        return reward, terminated

    return less_costs


def transitions(
    ring: Ring, slots: Array, outcome: Outcome, gamma: float, n_step: int, frames: int
) -> Sample:
    """One transition from each slot. Observations are (len(slots), frames, ...).

    A return ends early where its episode ends, or where the next row has not come yet.
    """
    last = slots
    reward, terminated = outcome(slots)
    discount = np.full(len(slots), gamma, np.float64)
    for _ in range(n_step - 1):
        following = ring.next[last]
        goes_on = (following != NONE) & ~terminated
        last = np.where(goes_on, following, last)
        further, terminated = outcome(last)
        reward = reward + goes_on * discount * further
        discount = np.where(goes_on, discount * gamma, discount)

    sample = {
        "obs": stacked(ring, slots, frames),
        "next_obs": _stack(ring, earlier(ring, last, frames - 1), last),
        "action": ring.take("drawn" if "drawn" in ring.columns else "action", slots),
        "reward": reward,
        "discount": discount * ~terminated,
    }
    if "mask" in ring.columns:
        sample |= {"mask": ring.take("mask", slots), "next_mask": ring.take("next_mask", last)}
    return sample


def stacked(ring: Ring, slots: Array, frames: int) -> Columns:
    return _stack(ring, earlier(ring, slots, frames))


def earlier(ring: Ring, slots: Array, length: int) -> Array:
    """The `length` rows up to each slot, oldest first. An episode's first row repeats."""
    history = np.empty((len(slots), length), np.intp)
    for i in reversed(range(length)):
        history[:, i] = slots
        if i:
            before = ring.previous[slots]
            slots = np.where(before == NONE, slots, before)
    return history


def _stack(ring: Ring, history: Array, then: Array | None = None) -> Columns:
    stack = {name: ring.take(name, history) for name in observation_names(ring.columns)}
    if then is not None:
        for name, older in stack.items():
            newest = ring.take(f"next_{name}", then)[:, None]
            stack[name] = np.concatenate([older, newest], axis=1) if older.shape[1] else newest
    return stack
