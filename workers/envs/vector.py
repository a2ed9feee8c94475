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
from workers.envs import infos
from workers.envs.checked import CheckedEnv, finite_reward, from_reset, from_step, user_call
from workers.envs.describe import describe_vector
from workers.envs.factory import attribute, batch_config, holds_single_envs
from workers.envs.masks import Masks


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
        self._mode, self._size = _autoreset_mode(env), int(env.num_envs)
        self.description = describe_vector(env, time_limit, self._mode.name)
        self._actions, name = ActionLayout(self.description.action_space), self.description.name
        self._is_pool = hasattr(env, "all_env_ids") and env is self._core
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

    def configure(self, setups: list[EnvSetup]) -> None:
        super().configure(setups)
        setup = setups[0]
        self._layout = ObservationLayout(*setup.spaces)
        self._reads_info = setup.keep_info or bool(setup.log_info)
        method = None if self._actions.continuous else attribute(self._env, "action_masks")
        self._masks = Masks(self._actions, setup.mask_key, method)
        # After a reset within the step, the method speaks of the next episode.
        self._last_masks = Masks(self._actions, setup.mask_key)

    def _reset(self, seed: int, into: Columns, row: int) -> None:
        """Later episodes follow from this one seed."""
        if self._is_pool:
            self._env = self._core = user_call("reset", _seeded_pool, self._env, seed)
        result = user_call("reset", self._env.reset, **{} if self._is_pool else {"seed": seed})
        observation, info = from_reset(result)[0], _one_dict(result[1])
        self.mask_source = self._masks.source(info)
        self._last_masks.source(info)
        self._none = np.zeros(self._size, bool)
        self._resetting, self._began = self._none, np.zeros(self._size, np.int64)
        self._observe(observation, info, self._none, into)

    def _read(self, result: Any, into: Columns, row: int) -> VectorOutcome:
        observation, reward, terminated, truncated, info = from_step(result)
        info = _one_dict(info)
        stepped = ~self._resetting
        reward = np.where(stepped, self._each("reward", convert.numbers("reward", reward)), 0.0)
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
        elif "final_obs" in info and self._mode is AutoresetMode.NEXT_STEP:
            raise ValueError(
                'its info has final_obs, so metadata["autoreset_mode"] must be SAME_STEP'
            )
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
            infos.readable(infos.of_env(final if moved[i] else info, i), self._info_keys)
            for i in range(self._size if self._reads_info else 0)
        ]
        return success, each

    def _each(self, name: str, values: Array) -> Array:
        if values.size != self._size:
            raise ValueError(f"{name} has shape {values.shape}, but there are {self._size} envs")
        return values.reshape(self._size)

    def _observe(self, observation: Any, info: Any, last: Array, into: Columns) -> None:
        self._observation = observation
        for leaf in self._layout.leaves:
            leaf.write(observation, into, ALL, (self._size,))
        self._layout.check(into["vector"])
        if "mask" in into:
            into["mask"][:] = not self.mask_source or self._masks.many(observation, info, last)

    def _observe_last(self, info: dict[str, Any], ended: Array, into: Columns) -> None:
        """The true last observations, which the env has moved to its info."""
        if (final := info.get("final_obs")) is None:
            raise ValueError("an episode ended, but its last observation is not in final_obs")
        for index in np.flatnonzero(ended).tolist():
            observation = infos.entry(final, index)
            self._layout.write(observation, into, index)
            if "mask" in into and self.mask_source:
                last_info = infos.of_env(info.get("final_info", {}), index)
                into["mask"][index] = self._last_masks.one(observation, last_info, True)

    def _reset_some(self, chosen: Array, into: Columns) -> None:
        result = user_call("reset", self._env.reset, options={"reset_mask": chosen.copy()})
        fresh = copy(into)
        self._observe(*from_reset(result), ~chosen, fresh)
        for name, column in into.items():
            column[chosen] = fresh[name][chosen]

    @cached_property
    def _batch_space(self) -> Any:
        """EnvPool's own `observation_space` is that of one env."""
        return batch_space(self._env.single_observation_space, self._size)

    def _by_rules(self, action: Any) -> Any:
        space = self._env.single_action_space
        seen = list(iterate(self._batch_space, self._observation))
        each = [
            infos.entry(action, i) if resetting else self._ask_rule(i, seen[i])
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


def _autoreset_mode(env: Any) -> AutoresetMode:
    """Older releases share `metadata` among vector envs, so their own attribute comes first."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        raise InputError(
            f"the vector env's autoreset_mode is {mode!r}. Use a gymnasium.vector.AutoresetMode."
        ) from None


def _seeded_pool(pool: Any, seed: int) -> Any:
    """EnvPool takes a seed only as it is built, so this builds it anew."""
    spec = type(pool.spec)
    fresh = type(pool)(spec(spec.gen_config(**{**pool.config, "seed": seed, "env_seed": []})))
    vars(fresh).update({k: value for k, value in vars(pool).items() if k.startswith("_render")})
    pool.close()
    return fresh
