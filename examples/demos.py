"""Writes demonstrations with a scripted controller, and trains from them."""

from collections import defaultdict

import gymnasium
import numpy as np

import paramserver

ENV = "MountainCarContinuous-v0"


def controller(observation):
    """Push the way the car is already going."""
    return np.array([1.0 if observation[1] >= 0 else -1.0], np.float32)


def record(path, episodes):
    env, table = gymnasium.make(ENV), defaultdict(list)
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action = controller(observation)
            table["observations"].append(observation)
            table["actions"].append(action)
            observation, reward, terminated, truncated, _ = env.step(action)
            table["next_observations"].append(observation)
            table["rewards"].append(reward)
            table["terminations"].append(terminated)
            table["truncations"].append(truncated)
    # A Dict observation takes one array for each key: "observations/KEY".
    np.savez(path, **table)


if paramserver.is_main():
    record("demos.npz", episodes=20)
# Held random actions would find the hilltop too. Without them, only the demonstrations show it.
result = paramserver.train(
    ENV, algo="td3", demos="demos.npz", held_actions=0, net_arch=[64, 64], steps=10_000
)
print(f"Return after 10,000 steps: {result.summary['eval']['mean_return']:.1f}")
