"""RLtools' SAC on Pendulum, in the peers' own venv. Its default networks are 2 x 64."""

import time

import gymnasium
import numpy as np
import rltools

from benchmarks.envs.episodes import mean_return

_BATCH, _EPISODES = 128, 10


def pendulum():
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)


def trainer(seed):
    """The first call compiles it, for about a minute, and later ones reuse that."""
    sizes = {"ACTOR_BATCH_SIZE": _BATCH, "CRITIC_BATCH_SIZE": _BATCH, "STEP_LIMIT": 100_000}
    return rltools.SAC(pendulum, enable_evaluation=False, **sizes).State(seed)


def rate(seconds):
    state, steps = trainer(0), 0
    for _ in range(2 * _BATCH):
        state.step()
    began = time.monotonic()
    while (passed := time.monotonic() - began) < seconds:
        state.step()
        steps += 1
    return steps / passed


def score(state):
    return mean_return(pendulum(), lambda x: np.asarray(state.action(x), np.float32), _EPISODES)


def race(seed, target, limit, launched, **_):
    """As the other peers' race, with the same rule for when to evaluate."""
    state, curve, due = trainer(seed), [], 0.0
    while not state.step() and (began := time.time()) < launched + limit:
        if began >= due:
            value, now = score(state), time.time()
            curve.append([round(now - launched, 2), value])
            due = began + (2 * (now - began) * (now - launched)) ** 0.5
            if value >= target:
                break
    return curve
