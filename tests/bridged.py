"""The model of walk_program.py behind each bridge, and as a plain env."""

import functools
import random
import sys

import gymnasium
import numpy as np

import paramserver

import walk_program

SPACES = gymnasium.spaces.Box(-9, 9, (2,), np.float64), gymnasium.spaces.Box(-1, 1, (1,))


class Plain(gymnasium.Env):
    observation_space, action_space = SPACES

    def reset(self, *, seed=None, options=None):
        self.x, self.t = random.Random(seed).uniform(-1, 1), 0
        return np.array([self.x, 0]), {}

    def step(self, action):
        self.x, self.t = self.x + 0.2 * float(action[0]), self.t + 1
        ends = self.t == walk_program.LENGTH
        flags = ends and self.x > 0, ends and self.x <= 0
        return np.array([self.x, self.t]), -abs(self.x), *flags, {"far": abs(self.x)}


def callback(sleeps=(0,)):
    """Each copy sleeps for its own time in a step."""
    sleep = sleeps[paramserver.env_slot().number % len(sleeps)]
    return paramserver.CallbackEnv(functools.partial(walk_program.simulate, sleep=sleep), *SPACES)


def program(quirk="", mark=""):
    command = [sys.executable, "-IS", walk_program.__file__, quirk, mark]
    return paramserver.ProgramEnv(command, *SPACES, info=["far"], persistent=quirk == "persistent")


def persistent():
    return program("persistent")


def rule(observation):
    return [-observation[0]]
