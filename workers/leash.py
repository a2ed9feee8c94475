"""Keeps an explorer's actions near those of the user's controller, while the policy is poor."""

import math

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.batch import EnvBatch


def held_near(
    actions: ActionLayout, drawn: Array, shown: Array, length: float, rng: np.random.Generator
) -> Array:
    """Numbers stay within `length` of `shown`. That is also the chance that choices are kept.

    A row of `shown` that is NaN holds nothing.
    """
    numbers = np.clip(drawn, shown - length, shown + length)
    choices = np.where(rng.random((len(drawn), 1)) < length, drawn, shown)
    held = np.where(np.arange(actions.size) < actions.numbers, numbers, choices)
    return np.where(np.isnan(shown), drawn, held).astype(actions.dtype)


class Leash:
    """The learner sets `length`. Once that is infinite, the controller is no longer asked."""

    def __init__(
        self, envs: EnvBatch, actions: ActionLayout, rng: np.random.Generator, length: float
    ) -> None:
        self._envs, self._actions, self._rng, self.length = envs, actions, rng, length

    def apply(self, drawn: Array, is_replayed: bool) -> Columns:
        """The action for the env, the policy's own as `drawn`, and the controller's as `shown`."""
        shown, action = np.full(drawn.shape, np.nan, np.float32), drawn
        if self.length < math.inf:
            shown[:] = self._envs.ask_controller()
            if not is_replayed:
                action = held_near(self._actions, drawn, shown, self.length, self._rng)
        return {"action": action, "drawn": drawn, "shown": shown}
