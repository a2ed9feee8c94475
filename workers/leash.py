"""Keeps an explorer's actions near those of the user's controller, while the policy is poor."""

import math

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.comm.messages import Guidance
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.batch import EnvBatch
from workers.fallback import Fallback


def held_near(
    actions: ActionLayout, drawn: Array, shown: Array, length: Array, rng: np.random.Generator
) -> Array:
    """Numbers stay within `length` of `shown`. That is also the chance that choices are kept.

    `length` is a column, with a value for each row. A row of `shown` that is NaN holds nothing.
    """
    numbers = np.clip(drawn, shown - length, shown + length)
    choices = np.where(rng.random((len(drawn), 1)) < length, drawn, shown)
    held = np.where(np.arange(actions.size) < actions.numbers, numbers, choices)
    return np.where(np.isnan(shown), drawn, held).astype(actions.dtype)


class Leash:
    """Once it is infinitely long, the controller is asked only where `fallback` lets it lead."""

    def __init__(
        self,
        envs: EnvBatch,
        actions: ActionLayout,
        rng: np.random.Generator,
        fallback: Fallback,
        guidance: Guidance,
    ) -> None:
        self._envs, self._actions, self._rng, self.fallback = envs, actions, rng, fallback
        self.follow(guidance)

    def follow(self, guidance: Guidance) -> None:
        self._length = guidance.leash
        self.fallback.set_level(guidance.level)

    def apply(self, drawn: Array, is_replayed: bool) -> Columns:
        """The action for the env, the policy's own as `drawn`, and the controller's as `shown`."""
        shown, action = np.full(drawn.shape, np.nan, np.float32), drawn
        envs, led_steps = self._envs, self.fallback.led_steps
        is_led = [envs.episode(env).length < steps for env, steps in enumerate(led_steps)]
        if self._length < math.inf or any(is_led):
            shown[:] = envs.ask_controller()
            if not is_replayed:
                lengths = np.where(is_led, 0, self._length)[envs.acting, None]
                action = held_near(self._actions, drawn, shown, lengths, self._rng)
        return {"action": action, "drawn": drawn, "shown": shown}
