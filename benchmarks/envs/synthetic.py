"""Envs whose cost is known."""

import time

import gymnasium
import numpy as np


class Synthetic(gymnasium.Env):
    """HalfCheetah's shapes. A step costs only its sleep."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (17,))
    action_space = gymnasium.spaces.Box(-1, 1, (6,))

    def __init__(self, sleep=0.0):
        self.sleep = sleep

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.seen = 0, self.np_random.standard_normal((64, 17), np.float32)
        return self.seen[0], {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        self.t += 1
        seen = self.seen[self.t % 64]
        return seen, float(action[0] * seen[0]), False, self.t == 1000, {}


class Screen(Synthetic):
    """The same, seen as an image."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.images = self.np_random.integers(256, size=(64, 64, 64, 3), dtype=np.uint8)
        return self.images[0], {}

    def step(self, action):
        _, *rest = super().step(action)
        return self.images[self.t % 64], *rest
