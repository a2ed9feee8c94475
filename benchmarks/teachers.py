"""Half-trained SAC policies that stand in for a user's controller, and the logs of their play.

Both take minutes to make, so they are kept in `runs/teachers`.
"""

import collections
import os
import statistics
from pathlib import Path

import gymnasium
import numpy as np
from common import HERE

import paramserver

FOLDER = Path(os.environ.get("TEACHERS", HERE.parent / "runs" / "teachers"))
_STEPS, _EVERY, _EPISODES = 250_000, 2_500, 10


def episode_return(env, act, seed):
    """`act` is None for random actions."""
    (seen, _), total, over = env.reset(seed=seed), 0.0, False
    env.action_space.seed(seed)
    while not over:
        action = env.action_space.sample() if act is None else act(seen)
        seen, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return float(total)


def mean_return(env, act, episodes=30):
    return statistics.fmean(episode_return(env, act, 1000 + i) for i in range(episodes))


def teacher(name, wanted, steady=False):
    """The path of the policy of one training whose mean return is nearest to `wanted`.

    For a `steady` one, each episode's distance counts. Some policies either run or fall at once.
    """

    def distance(policy):
        act = paramserver.load(policy).act
        errors = np.array([episode_return(env, act, 1000 + i) - wanted for i in range(_EPISODES)])
        return abs(errors).mean() if steady else abs(errors.mean())

    path, run = FOLDER / f"{name}-{wanted}.msgpack", FOLDER / name
    env = gymnasium.make(name)
    if not run.exists():
        options = {"steps": _STEPS, "save_every": _EVERY, "eval_every": 0, "explorers": 1}
        paramserver.train(name, seed=1, presets=False, effort="low", out=run, quiet=True, **options)
    if not path.exists():
        path.write_bytes(min((run / "policies").iterdir(), key=distance).read_bytes())
    return path


def record(env, act, steps, path):
    """Writes whole episodes, of at least so many steps in all."""
    table = collections.defaultdict(list)
    while len(table["rewards"]) < steps:
        (seen, _), over = env.reset(seed=len(table["rewards"])), False
        while not over:
            action = act(seen)
            after, reward, terminated, truncated, _ = env.step(action)
            row = {"actions": action, "rewards": reward}
            row |= {"terminations": terminated, "truncations": truncated}
            for name, value in {"observations": seen, "next_observations": after}.items():
                is_dict = isinstance(value, dict)
                row |= {f"{name}/{k}": x for k, x in value.items()} if is_dict else {name: value}
            for column, value in row.items():
                table[column].append(np.array(value))
            seen, over = after, terminated or truncated
    np.savez(path, **table)


def logs(name, wanted, steps=200_000):
    """The path of logs of `teacher`, with its sampling noise, and their episodes' mean return."""
    path = FOLDER / f"{name}-{wanted}.npz"
    if not path.exists():
        predict = paramserver.load(teacher(name, wanted)).predict
        record(gymnasium.make(name), lambda x: predict(x, deterministic=False)[0], steps, path)
    table = np.load(path)
    episodes = (table["terminations"] | table["truncations"]).sum()
    return path, float(table["rewards"].sum() / episodes)
