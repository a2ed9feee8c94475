"""Reads a Gymnasium env."""

import math
from typing import Any

import numpy as np

from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.env_slot import EnvSlot
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.convert import FLOAT32_MAX
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs import masks
from workers.envs.checked import CheckedEnv, finite_reward, flag, from_reset, from_step, user_call
from workers.envs.describe import MASK_KEYS, describe

# The reward, terminated, truncated and info.
Outcome = tuple[float, bool, bool, dict[str, Any]]
# NumPy checks a longer vector sooner than Python does.
_LONGEST_PLAIN = 64


class SingleEnv(CheckedEnv):
    def __init__(self, env: Any, slot: EnvSlot, time_limit: int | None) -> None:
        super().__init__(env, slot, time_limit)
        self.description = describe(env, time_limit)
        self._actions = ActionLayout(self.description.action_space)
        self._masks = masks.MaskReader(self.description, env)
        # Seeding an Atari game reloads its ROM, which takes as long as a thousand frames.
        self._seeds_once = hasattr(self._core, "ale") and not slot.evaluation
        self._seeded = False

    @property
    def mask_source(self) -> str | None:
        return self._masks.source

    def configure(self, setups: list[EnvSetup]) -> None:
        super().configure(setups)
        self._layout = ObservationLayout(*setups[0].spaces)
        self._masks.key = setups[0].mask_key
        is_short = self._layout.plain_shape is not None and self._layout.width <= _LONGEST_PLAIN
        self._may_be_plain = is_short and not setups[0].keep_info and not self._keeps_shown
        # That of the env's vectors, once a step has shown that `_read` can take them.
        self._plain_dtype: Any = None
        self._read_keys = frozenset((*self._info_keys, *MASK_KEYS))

    def _reset(self, seed: int, into: Columns, row: int) -> None:
        unseeded = self._seeds_once and self._seeded and not self._exact
        result = user_call("reset", self._env.reset, seed=None if unseeded else seed)
        self._seeded = True
        observation, info = from_reset(result)
        self._masks.seek_attributes()
        self._observe(observation, info, False, into, row)

    def _read(self, result: Any, into: Columns, row: int) -> Outcome:
        """Most envs return one vector and plain numbers, which take half the time to read."""
        if self._plain_dtype is not None and type(result) is tuple and len(result) == 5:
            observation, reward, terminated, truncated, info = result
            if (
                type(observation) is np.ndarray
                and observation.dtype is self._plain_dtype
                and observation.shape == self._layout.plain_shape
                and type(terminated) is type(truncated) is bool
                and type(info) is dict
                and self._read_keys.isdisjoint(info)
                and isinstance(reward, float)
                and math.hypot(reward, *observation.tolist()) <= FLOAT32_MAX
            ):
                into["vector"][row] = observation
                return float(reward), terminated, truncated or self._steps >= self._time_limit, {}
        return self._read_any(result, into, row)

    def _read_any(self, result: Any, into: Columns, row: int) -> Outcome:
        observation, reward, terminated, truncated, info = from_step(result)
        reward = finite_reward(reward)
        if type(terminated) is not bool:
            terminated = flag("terminated", terminated)
        if type(truncated) is not bool:
            truncated = flag("truncated", truncated)
        truncated = truncated or self._steps >= self._time_limit
        info = info if isinstance(info, dict) else {}
        info = info and self._readable(info)
        self._observe(observation, info, terminated or truncated, into, row)
        if self._may_be_plain and self._masks.is_idle and type(observation) is np.ndarray:
            self._plain_dtype = observation.dtype if observation.dtype.kind == "f" else None
        return reward, terminated, truncated, info

    def _observe(self, observation: Any, info: Any, last: bool, into: Columns, row: int) -> None:
        self._layout.write(observation, into, row)
        mask = self._masks.one(observation, info, last)
        masks.write(mask, into, row, self._actions.choices)
        self._shown[0] = observation, mask
        if not self._masks.is_idle:
            self._plain_dtype = None

    def _by_rules(self, action: Any) -> Any:
        return self._ask_rule(0)
