"""A house is heated through a winter week, in kelvins and watts, for cents a step.

paramserver train --env heating:House
"""

import gymnasium
import numpy as np

COMFORT, MOST_WATTS, HALF_HOURS = 294.0, 9000.0, 7 * 48
# In watts a kelvin, joules a kelvin, and euros a kWh.
LOSS, HEAT_CAPACITY, PRICE = 200.0, 8e6, 0.1


class House(gymnasium.Env):
    """It sees the temperatures inside and outside, and pays for energy and for discomfort."""

    observation_space = gymnasium.spaces.Box(200, 400, (2,))
    action_space = gymnasium.spaces.Box(0, MOST_WATTS, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.weather = 0, self.np_random.uniform(268, 283)
        self.inside = self.np_random.uniform(290, 297)
        return self.observe(), {}

    def observe(self):
        daily = -4 * np.cos(2 * np.pi * self.time / 48)
        self.outside = self.weather + daily + self.np_random.normal(0, 0.5)
        return np.array([self.inside, self.outside], np.float32)

    def step(self, action):
        watts = float(action[0])
        self.inside += (watts - LOSS * (self.inside - self.outside)) * 1800 / HEAT_CAPACITY
        euros = PRICE * watts / 2000 + 0.05 * abs(self.inside - COMFORT)
        self.time += 1
        return self.observe(), -euros, False, self.time == HALF_HOURS, {}


def rule(observation):
    """Make up for the loss, and correct what is left."""
    inside, outside = observation
    watts = LOSS * (COMFORT - outside) + 3000 * (COMFORT - inside)
    return np.array([np.clip(watts, 0, MOST_WATTS)], np.float32)
