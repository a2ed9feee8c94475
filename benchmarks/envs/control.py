"""dm_control's tasks, in the form in which the published runs had them."""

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
