"""Writes 100 scripted demonstrations of FetchPickAndPlace-v4: `python fetch_demos.py FILE.npz`."""

import sys
from collections import defaultdict

import gymnasium
import numpy as np

ABOVE = np.array([0, 0, 0.04])


class Controller:
    """Go above the block, down to it, close the fingers, and carry it to the goal."""

    def __init__(self):
        self.over, self.gripping = False, 0

    def __call__(self, seen):
        to_block = seen["achieved_goal"] - seen["observation"][:3]
        self.over |= np.linalg.norm(to_block + ABOVE) < 0.01
        self.gripping += bool(self.gripping or (self.over and np.linalg.norm(to_block) < 0.01))
        if self.gripping > 3:
            move = seen["desired_goal"] - seen["achieved_goal"]
        else:
            move = to_block if self.over else to_block + ABOVE
        return np.append(np.clip(10 * move, -1, 1), -1 if self.gripping else 1).astype(np.float32)


def record(path, episodes=100):
    env, table = gymnasium.make("gymnasium_robotics:FetchPickAndPlace-v4"), defaultdict(list)
    successes = 0
    for seed in range(episodes):
        (seen, _), controller, truncated = env.reset(seed=seed), Controller(), False
        while not truncated:
            action = controller(seen)
            after, reward, terminated, truncated, info = env.step(action)
            row = {"actions": action, "rewards": reward}
            row |= {"terminations": terminated, "truncations": truncated}
            row |= {f"observations/{key}": value for key, value in seen.items()}
            row |= {f"next_observations/{key}": value for key, value in after.items()}
            for name, value in row.items():
                table[name].append(value)
            seen = after
        successes += int(info["is_success"])
    np.savez(path, **table)
    print(f"{successes} of {episodes} demonstrations succeed.")


if __name__ == "__main__":
    record(sys.argv[1])
