"""A shop orders crates that take two days to come, for hundreds of euros a step.

paramserver train --env stock:Shop
"""

import gymnasium
import numpy as np

CRATE, SHELF, DAYS = 10, 300, 90
# In euros an item: the price, the cost, and a night on the shelf.
PRICE, COST, HOLDING = 12.0, 7.0, 0.4
# The mean demand on each day of the week.
DEMAND = (20, 20, 25, 25, 40, 60, 20)


class Shop(gymnasium.Env):
    """It sees its stock, the items on their way and the weekday. It orders 0 to 8 crates."""

    observation_space = gymnasium.spaces.Dict(
        items=gymnasium.spaces.Box(0, SHELF, (2,)), weekday=gymnasium.spaces.Discrete(7)
    )
    action_space = gymnasium.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.coming = 0, 40, 20
        return self.observe(), {}

    def observe(self):
        return {"items": np.array([self.stock, self.coming], np.float32), "weekday": self.day % 7}

    def step(self, action):
        sold = min(self.stock, int(self.np_random.poisson(DEMAND[self.day % 7])))
        euros = PRICE * sold - COST * CRATE * action - HOLDING * (self.stock - sold)
        self.stock, self.coming = min(self.stock - sold + self.coming, SHELF), CRATE * action
        self.day += 1
        return self.observe(), euros, False, self.day == DAYS, {}


def rule(observation):
    """Order up to three days' demand, and a crate to spare."""
    wanted = sum(DEMAND[(observation["weekday"] + day) % 7] for day in range(3)) + CRATE
    return int(np.clip(round((wanted - observation["items"].sum()) / CRATE), 0, 8))
