"""One env behind strict checks: whatever it returns is either clean data or a `EnvFault`."""

import contextlib
import math
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core import env_slot, seeds
from paramserver.core.arrays import Columns
from paramserver.core.comm import env_calls
from paramserver.core.errors import InputError, user_traceback
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space
from workers.envs.describe import describe
from workers.envs.factory import Factory, attribute

# The reward, terminated, truncated and info.
Outcome = tuple[float, bool, bool, dict[str, Any]]
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_open: weakref.WeakSet["CheckedEnv"] = weakref.WeakSet()


class EnvFault(Exception):
    """The env raised or returned bad data. The text follows "env 3 (MyEnv-v0) "."""


def _user_call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and name == "its constructor":
            raise
        raise EnvFault(f"raised in {name}:\n{user_traceback(error)}") from None


def seed_globals(seed: int) -> None:
    """For envs that draw from `np.random` or `random` and not from their own generator."""
    np.random.seed(seed)
    random.seed(seed)


class CheckedEnv:
    def __init__(self, factory: Factory, place: env_slot.EnvSlot, seed: int) -> None:
        seed_globals(seed)
        with env_slot.building(place):
            self._env = _user_call("its constructor", factory)
        self._core = getattr(self._env, "unwrapped", self._env)
        if any(other._core is self._core for other in _open):
            raise InputError(
                "the env factory returned the same object twice. Build a new single env in each "
                "call, as in env=lambda: MyEnv(); envs_per_explorer says how many."
            )
        _open.add(self)
        self._time_limit = factory.time_limit or math.inf
        self.description = describe(self._env, factory.time_limit)
        self._actions = ActionLayout(self.description.action_space)
        self._masks = None if self._actions.continuous else attribute(self._env, "action_masks")
        self.masked = False
        self._seed = self._steps = 0

    def configure(self, spaces: tuple[Space, ...], exact: bool) -> None:
        """With `exact`, global generators are seeded at every step, so envs cannot share them."""
        self._layout, self._exact = ObservationLayout(*spaces), exact

    def reset(self, seed: int, into: Columns, row: int) -> None:
        """Writes the first observation to `row` of `into`, and any action mask to its `mask`."""
        self._seed, self._steps = seed, 0
        seed_globals(seed)
        result = _user_call("reset", self._env.reset, seed=seed)
        try:
            if not isinstance(result, tuple) or len(result) != 2:
                raise ValueError(f"it must return (observation, info), not {_brief(result)}")
            info = result[1] if isinstance(result[1], dict) else {}
            if not self._actions.continuous:
                self.masked = self._masks is not None or "action_mask" in info
            self._observe(result[0], info, False, into, row)
        except ValueError as error:
            raise EnvFault(f"returned bad data from reset: {error}.") from None

    def step(self, action: Any, into: Columns, row: int) -> Outcome:
        self._steps += 1
        if self._exact:
            seed_globals(seeds.derive(self._seed, "step", self._steps))
        result = _user_call("step", self._env.step, action)
        try:
            if not isinstance(result, tuple | list) or len(result) != 5:
                raise ValueError(
                    "it must return (observation, reward, terminated, truncated, info), "
                    f"not {_brief(result)}"
                )
            observation, reward, terminated, truncated, info = result
            reward = float(reward) if isinstance(reward, float) else _number("reward", reward)
            if not abs(reward) <= _FLOAT32_MAX:
                raise ValueError(f"reward is {reward}, and must be finite as a float32")
            if type(terminated) is not bool:
                terminated = bool(_number("terminated", terminated))
            if type(truncated) is not bool:
                truncated = bool(_number("truncated", truncated))
            truncated = truncated or self._steps >= self._time_limit
            info = info if isinstance(info, dict) else {}
            self._observe(observation, info, terminated or truncated, into, row)
        except ValueError as error:
            raise EnvFault(f"returned bad data from step: {error}.") from None
        return reward, terminated, truncated, info

    def _observe(self, observation: Any, info: Any, last: bool, into: Columns, row: int) -> None:
        self._layout.write(observation, into, row)
        vector = into["vector"][row]
        if not math.isfinite(vector.dot(vector)):  # Quicker than a look at each number.
            self._layout.check(vector)
        if "mask" in into:
            into["mask"][row] = self._mask(info, last) if self.masked else True

    def _mask(self, info: dict[str, Any], last: bool) -> Any:
        value = _user_call("action_masks", self._masks) if self._masks else info.get("action_mask")
        if value is not None and self._actions.playable(mask := self._actions.mask(value)):
            return mask
        if value is not None and not last:
            raise ValueError("the action mask allows no action, but the episode has not ended")
        return True

    def call(self, method: str, arguments: bytes) -> None:
        function = attribute(self._env, method)
        if not callable(function):
            raise EnvFault(f"has no method {method}. Check the name given to call_envs.")
        args, kwargs = env_calls.unpack(arguments)
        _user_call(method, function, *args, **kwargs)

    def render(self) -> tuple[Any, float | None]:
        """What the env draws, and its frames a second if it states them."""

        def draw() -> Any:
            with contextlib.suppress(NotImplementedError):
                return getattr(self._env, "render", lambda: None)()

        return _user_call("render", draw), getattr(self._env, "metadata", {}).get("render_fps")

    def close(self) -> None:
        _open.discard(self)
        _user_call("close", getattr(self._env, "close", lambda: None))


def _number(name: str, value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be one number, not {_brief(value)}")
    return float(array.item())


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value)[:80]
