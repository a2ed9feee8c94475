"""A 40 MWh battery trades at hourly prices, for thousands of euros a step.

paramserver train --env battery:Battery
"""

import gymnasium
import numpy as np

CAPACITY, POWER, EFFICIENCY, HOURS = 40.0, 10.0, 0.9, 7 * 24


class Battery(gymnasium.Env):
    """It sees its charge in MWh, the price in euros a MWh, and the hour. It sells up to 10 MW."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-POWER, POWER, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.shock = 0, 0.0, 0.0
        return self.observe(), {}

    def observe(self):
        self.shock = 0.7 * self.shock + self.np_random.normal(0, 15)
        self.price = 200 - 120 * np.cos(2 * np.pi * (self.hour - 4) / 24) + self.shock
        return np.array([self.charge, self.price, self.hour % 24], np.float32)

    def step(self, action):
        sold = float(np.clip(action[0], self.charge - CAPACITY, self.charge))
        euros = self.price * sold * (EFFICIENCY if sold > 0 else 1)
        self.charge, self.hour = self.charge - sold, self.hour + 1
        return self.observe(), euros, False, self.hour == HOURS, {}


def rule(observation):
    """Buy when it is cheap, and sell when it is expensive."""
    price = observation[1]
    return np.array([-POWER if price < 120 else POWER if price > 280 else 0], np.float32)
