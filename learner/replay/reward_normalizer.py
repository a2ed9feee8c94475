"""Puts rewards in units in which learning does not depend on the env's own.

A value v in these units is worth `shift + scale * v` in the env's. A transition's reward r becomes
(r - (1 - discount) * shift) / scale, which leaves the best policy as it was for any shift, whether
or not episodes terminate.
"""

import math
from dataclasses import dataclass

import numpy as np

from paramserver.core.arrays import Array

# The statistics follow about this many compiled calls.
_MEMORY = 100
# However rare the largest reward is, it counts as at most this many units. It is never clipped.
_LARGEST = 100
# It is forgotten at this rate, in case the env changes.
_FADING = 1e-3
# Rewards that differ by less than this share of their size are one constant, to float64.
_RESOLUTION = 1e-13


@dataclass
class RewardNormalizer:
    """Its fields are stored in checkpoints."""

    calls: int = 0
    mean_reward: float = 0.0
    mean_square: float = 0.0
    largest: float = 0.0
    shift: float = 0.0
    centred: bool = False
    terminated: bool = False

    def observe(self, reward: Array, discount: Array, gamma: float) -> None:
        """`reward` may be a sum over several steps, after which `discount` is left."""
        self.calls += 1
        share = 1 / min(self.calls, _MEMORY)
        reward, loss = reward.astype(np.float64), 1 - discount.astype(np.float64)
        # Where episodes terminate, a constant is part of the task, so the shift stays as it is.
        self.terminated |= not discount.all()
        if not self.terminated and loss.any():
            # The mean is kept for one step, so that the shift follows a growing gamma at once.
            for_one_step = float(reward.sum() / loss.sum()) * (1 - gamma)
            self.mean_reward += share * (for_one_step - self.mean_reward)
            shift = self.mean_reward / (1 - gamma)
            varies = np.abs(reward - loss * shift).max() > _RESOLUTION * abs(self.mean_reward)
            if varies and not self.centred:  # The sizes so far were those of the constant.
                self.centred, self.calls, self.largest, share = True, 1, 0.0, 1.0
            self.shift = shift if self.centred else 0.0
        centred = reward - loss * self.shift
        self.mean_square += share * (float((centred**2).mean()) - self.mean_square)
        self.largest = max(self.largest * (1 - _FADING), float(np.abs(centred).max()))

    def scale(self, steps: int) -> float:
        """The size of one step's reward, where rewards are sums over `steps`."""
        return max(math.sqrt(self.mean_square), self.largest / _LARGEST) / steps or 1.0

    def centre(self, reward: Array, discount: Array) -> Array:
        return np.asarray(reward - (1 - discount.astype(np.float64)) * self.shift)
