"""A proportional controller for rod.c, which ignores the air."""


def rule(observation):
    return [40 + 3 * (60 - observation[0])]
