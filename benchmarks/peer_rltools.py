"""RLtools' SAC on Pendulum, in the peers' own venv. Its default networks are 2 x 64."""

import json
import sys
import time

import gymnasium
import numpy as np
import rltools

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
    env, total = pendulum(), 0.0
    for episode in range(_EPISODES):
        (seen, _), over = env.reset(seed=1000 + episode), False
        while not over:
            seen, reward, _, over, _ = env.step(np.asarray(state.action(seen), np.float32))
            total += reward
    return float(total / _EPISODES)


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


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[arguments.pop("measure")](**arguments)))
