"""Reads a Gymnasium vector env, in any of its autoreset modes. EnvPool's and ALE's are such."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from paramserver.core.arrays import ALL, Array, Columns, copy
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError
from paramserver.core.spaces import convert
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import MAX_ENVS
from paramserver.core.spaces.observations import ObservationLayout
from workers.envs import env_pool, infos, masks
from workers.envs.checked import CheckedEnv, finite_reward, from_reset, from_step, user_call
from workers.envs.describe import describe_vector
from workers.envs.layers import batch_config, holds_single_envs

# Where vector envs that reset within the step put an episode's last observation. The first is
# Gymnasium's own.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_SAME_STEP = 'so metadata["autoreset_mode"] must be SAME_STEP'


class VectorOutcome(NamedTuple):
    """An entry for each env. `stepped` is false where the step was only a reset, and
    `resetting` is true where the next will be.

    `first` is what all envs show now, if that is not their last observation.
    `success` is -1 where an env does not say, and `info` is empty if nothing reads it.
    """

    stepped: Array
    resetting: Array
    reward: Array
    terminated: Array
    truncated: Array
    success: Array
    info: list[dict[str, Any]]
    first: Columns


class VectorEnv(CheckedEnv):
    def __init__(self, env: Any, slot: EnvSlot, time_limit: int | None) -> None:
        super().__init__(env, slot, time_limit)
        declared = _autoreset_mode(env)
        self._mode, self._mode_is_guessed = declared or AutoresetMode.NEXT_STEP, declared is None
        self._size = int(env.num_envs)
        self.description = describe_vector(env, time_limit, self._mode.name)
        self._actions, name = ActionLayout(self.description.action_space), self.description.name
        self._masks = masks.MaskReader(self.description, env)
        # After a reset within the step, the env's attributes speak of the next episode.
        self._last_masks = masks.MaskReader(self.description)
        config = batch_config(env)
        if not 1 <= self._size <= MAX_ENVS:
            raise InputError(f"{name} holds {self._size:,} envs. Use 1 to {MAX_ENVS:,}.")
        if hasattr(self._core, "recv") and config.get("batch_size") not in (None, 0, self._size):
            raise InputError(f"{name} steps only some of its envs at a time. Omit its batch_size.")
        resets_singly = holds_single_envs(env) and env is self._core
        if time_limit and not resets_singly and self._mode is not AutoresetMode.DISABLED:
            raise InputError(
                f"max_episode_steps needs to reset one env alone, which {name} may not allow. "
                "Leave it out, and give the vector env its time limit as you build it."
            )

    @property
    def mask_source(self) -> str | None:
        return self._masks.source

    def configure(self, setups: list[EnvSetup]) -> None:
        super().configure(setups)
        setup = setups[0]
        self._layout = ObservationLayout(*setup.spaces)
        self._reads_info = setup.keep_info or bool(setup.log_info)
        self._masks.key = self._last_masks.key = setup.mask_key

    def _reset(self, seed: int, into: Columns, row: int) -> None:
        """Later episodes follow from this one seed."""
        if (seeded := user_call("reset", env_pool.seeded, self._env, seed)) is not None:
            self._env, self._core = seeded, seeded.unwrapped
        result = user_call("reset", self._env.reset, **{"seed": seed} if seeded is None else {})
        observation, info = from_reset(result)[0], _one_dict(result[1])
        self._masks.seek_attributes()
        self._none = np.zeros(self._size, bool)
        self._resetting, self._began = self._none, np.zeros(self._size, np.int64)
        self._observe(observation, info, self._none, into)

    def _read(self, result: Any, into: Columns, row: int) -> VectorOutcome:
        observation, reward, terminated, truncated, info = from_step(result)
        info = _one_dict(info)
        stepped = ~self._resetting
        reward = self._each("reward", convert.numbers("reward", reward))
        if self._mode_is_guessed and np.count_nonzero(reward[self._resetting]):
            raise ValueError(
                "it declares no autoreset mode, and paid a reward in the step after an episode's "
                'end. Set metadata["autoreset_mode"]: SAME_STEP if it resets within the step, with '
                'the last observation in info["final_obs"], and otherwise NEXT_STEP'
            )
        reward = np.where(stepped, reward, 0.0)
        finite_reward(reward[np.abs(reward).argmax()])
        terminated = self._each("terminated", convert.flags("terminated", terminated)) & stepped
        truncated = self._each("truncated", convert.flags("truncated", truncated)) & stepped
        ended = terminated | truncated
        # These have ended, or must end, and the env will not reset them by itself.
        ours = ended if self._mode is AutoresetMode.DISABLED else self._none
        if self._time_limit < np.inf:
            self._began[~stepped] = self._steps
            cut = (self._steps - self._began >= self._time_limit) & ~ended
            truncated, ours = truncated | cut, ours | cut
            self._began[ended | cut] = self._steps

        same_step = self._mode is AutoresetMode.SAME_STEP and bool(ended.any())
        self._observe(observation, info, terminated | truncated, into)
        first = copy(into) if same_step or np.count_nonzero(ours) else {}
        if same_step:
            self._observe_last(info, ended, into)
        elif self._mode is AutoresetMode.NEXT_STEP and (key := _final_key(info)):
            raise ValueError(f"its info has {key}, {_SAME_STEP}")
        if np.count_nonzero(ours):
            self._reset_some(ours, first)
        self._resetting = ended if self._mode is AutoresetMode.NEXT_STEP else self._none
        success, each = self._read_info(info, ended if same_step else self._none)
        flags = terminated, truncated
        return VectorOutcome(stepped, self._resetting, reward, *flags, success, each, first)

    def _read_info(self, info: dict[str, Any], moved: Array) -> tuple[Array, list[dict[str, Any]]]:
        """The infos of the envs `moved` are under final_info."""
        final = info.get("final_info", {})
        success = infos.successes(info, self._size)
        if np.count_nonzero(moved):
            success = np.where(moved, infos.successes(final, self._size), success)
        each = [
            self._readable(infos.of_env(final if moved[i] else info, i))
            for i in range(self._size if self._reads_info else 0)
        ]
        return success, each

    def _each(self, name: str, values: Array) -> Array:
        if values.size != self._size:
            raise ValueError(f"{name} has shape {values.shape}, but there are {self._size} envs")
        return values.reshape(self._size)

    def _observe(self, observation: Any, info: Any, last: Array, into: Columns) -> None:
        for leaf in self._layout.leaves:
            leaf.write(observation, into, ALL, (self._size,))
        self._layout.check(into["vector"])
        allowed = self._masks.many(observation, info, last)
        masks.write(allowed, into, ALL, self._actions.choices)
        if self._keeps_shown:
            for index, own in enumerate(iterate(self._batch_space, observation)):
                self._shown[index] = own, None if allowed is None else allowed[index]

    def _observe_last(self, info: dict[str, Any], ended: Array, into: Columns) -> None:
        """The true last observations, which the env has moved to its info."""
        if (final := info.get(_final_key(info) or "")) is None:
            raise ValueError("an episode ended, but its last observation is not in final_obs")
        for index in np.flatnonzero(ended).tolist():
            observation = infos.entry(final, index)
            self._layout.write(observation, into, index)
            if "mask" in into:
                last_info = infos.of_env(info.get("final_info", {}), index)
                mask = self._last_masks.one(observation, last_info, True)
                masks.write(mask, into, index, self._actions.choices)

    def _reset_some(self, chosen: Array, into: Columns) -> None:
        result = user_call("reset", self._env.reset, options={"reset_mask": chosen.copy()})
        fresh, shown = copy(into), dict(self._shown)
        self._observe(from_reset(result)[0], _one_dict(result[1]), ~chosen, fresh)
        # The info of this reset has no masks for the other envs.
        self._shown |= {index: own for index, own in shown.items() if not chosen[index]}
        allowed = fresh.pop("mask", None)
        masks.write(
            None if allowed is None else allowed[chosen], into, chosen, self._actions.choices
        )
        for name, column in fresh.items():
            into[name][chosen] = column[chosen]

    @cached_property
    def _batch_space(self) -> Any:
        """EnvPool's own `observation_space` is that of one env."""
        return batch_space(self._env.single_observation_space, self._size)

    def _by_rules(self, action: Any) -> Any:
        space = self._env.single_action_space
        each = [
            infos.entry(action, i) if resetting else self._ask_rule(i)
            for i, resetting in enumerate(self._resetting)
        ]
        return user_call(
            "the rule", concatenate, space, each, create_empty_array(space, self._size)
        )

    def render(self) -> tuple[Any, float | None]:
        frames, fps = super().render()
        return (
            frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames
        ), fps


def _one_dict(info: Any) -> dict[str, Any]:
    if isinstance(info, list) and any(info):
        raise ValueError(
            "its info is a list, and must be one dict of arrays. Remove DictInfoToList"
        )
    return info if isinstance(info, dict) else {}


def _final_key(info: dict[str, Any]) -> str | None:
    return next((key for key in _FINAL_KEYS if key in info), None)


def _autoreset_mode(env: Any) -> AutoresetMode | None:
    """Older releases share `metadata` among vector envs, so their own attribute comes first."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode) if mode else None
    except ValueError:
        raise InputError(
            f"the vector env's autoreset_mode is {mode!r}. Use a gymnasium.vector.AutoresetMode."
        ) from None
