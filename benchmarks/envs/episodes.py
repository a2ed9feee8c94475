"""Plays and records episodes. The peers import it too, so it knows nothing of paramserver."""

import collections
import statistics

import numpy as np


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
