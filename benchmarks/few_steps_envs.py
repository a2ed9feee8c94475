"""The tasks of few_steps.py that have no Gymnasium id in the form in which they were published."""

import time

import gymnasium


class Repeated(gymnasium.Wrapper):
    """Each action is held for two frames."""

    def step(self, action):
        _, first, *_ = self.env.step(action)
        observation, second, *rest = self.env.step(action)
        return observation, first + second, *rest


def control(task):
    return gymnasium.wrappers.TimeLimit(
        Repeated(gymnasium.make(f"shimmy:dm_control/{task}-v0")), 500
    )


class Sleepy(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.1)
        return self.env.step(action)


def slow_walker():
    return Sleepy(gymnasium.make("Walker2d-v5"))
