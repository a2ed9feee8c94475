"""Envs with a cost in their `info`."""

import gymnasium
import numpy as np

# Safety-Gymnasium's.
SPEED_LIMITS = {"HalfCheetah": 3.2096, "Hopper": 0.7402, "Walker2d": 2.3415, "Ant": 2.6222}


class Speed(gymnasium.Wrapper):
    """A step above the speed limit costs 1. Ant's speed is that in the plane."""

    def __init__(self, name):
        # As in Ant-v4, on which the published figures were measured.
        options = {"include_cfrc_ext_in_observation": False} if name == "Ant" else {}
        super().__init__(gymnasium.make(f"{name}-v5", **options))
        self.limit = SPEED_LIMITS[name]

    def step(self, action):
        *step, info = self.env.step(action)
        speed = info["x_velocity"]
        speed = np.hypot(speed, info["y_velocity"]) if "y_velocity" in info else speed
        return *step, {"cost": float(speed > self.limit)}


class Fuel(gymnasium.Env):
    """A step sells its action at the price that it shows, and costs its square.

    With action = k * price, an episode earns 42 k and costs 42 k**2, and no policy does better.
    """

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Box(0, 2, (1,))

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = [0, *self.np_random.permutation([1, 2, 3] * 3)]
        return np.float32([self.prices[-1]]), {}

    def step(self, action):
        sold, price = float(action[0]), self.prices.pop()
        seen, is_over = np.float32([self.prices[-1]]), len(self.prices) == 1
        return seen, price * sold, is_over, False, {"cost": self.unit * sold**2}
