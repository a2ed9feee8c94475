"""A slow simulator. The peers import it too, so it knows nothing of paramserver."""

import os
import random
import time

import gymnasium

MEAN_SECONDS = 0.01


class Slow(gymnasium.Wrapper):
    """Step times are log-normal: a tenth are under 1.7 ms, and a tenth over 22 ms."""

    def __init__(self, env):
        super().__init__(env)
        self.chance = random.Random(os.urandom(8))

    def step(self, action):
        time.sleep(MEAN_SECONDS * self.chance.lognormvariate(-0.5, 1))
        return self.env.step(action)


def pendulum():
    return Slow(gymnasium.make("Pendulum-v1"))
