"""An env behind strict checks: whatever it returns is either clean data or an `EnvFault`."""

import contextlib
import math
import random
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from paramserver.core import seeds
from paramserver.core.arrays import Array, Columns
from paramserver.core.comm import env_calls
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError, SimulatorError, is_disk_error, user_traceback
from paramserver.core.spaces import convert
from paramserver.core.spaces.env_description import EnvDescription
from workers.envs import infos
from workers.envs.controller import Controller
from workers.envs.layers import attribute, wrappers
from workers.envs.rules import Rule
from workers.envs.signatures import unknown_arguments, wrong_reset

_open: weakref.WeakSet["CheckedEnv"] = weakref.WeakSet()


class EnvFault(Exception):
    """The env raised or returned bad data. The text follows "env 3 (MyEnv-v0) "."""


class CallFault(EnvFault):
    """The env raised a TypeError, as it does for an argument that it lacks."""


class DiskFault(EnvFault):
    """The env could not write, since the disk is full or read-only."""


def user_call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and name == "its constructor":
            raise
        raise raised(name, error) from None


def raised(name: str, error: BaseException) -> EnvFault:
    if isinstance(error, SimulatorError):
        return EnvFault(f"failed in {name}: {error}")
    kind = CallFault if isinstance(error, TypeError) else EnvFault
    kind = DiskFault if is_disk_error(error) else kind
    return kind(f"raised in {name}:\n{user_traceback(error)}")


def seed_globals(seed: int) -> None:
    """For envs that draw from `np.random` or `random` and not from their own generator."""
    np.random.seed(seed)
    random.seed(seed)


class CheckedEnv(ABC):
    """A subclass for each kind of env reads what it returns, and raises ValueError if that is bad.

    Observations and masks go to the columns `into`, in one row for each stream from `row` on.
    """

    description: EnvDescription

    def __init__(self, env: Any, slot: EnvSlot, time_limit: int | None) -> None:
        self._env, self._core = env, getattr(env, "unwrapped", env)
        if any(other._core is self._core for other in _open):
            raise InputError(
                "the env factory returned the same object twice. Build a new env in each call, as "
                "in env=lambda: MyEnv(); envs_per_explorer says how many."
            )
        _open.add(self)
        self._time_limit = time_limit or math.inf
        # Of each stream: the latest observation as the env gave it, and its mask. Rules get them.
        self._shown: dict[int, tuple[Any, Array | None]] = {}
        self._seed = self._steps = 0

    @property
    @abstractmethod
    def mask_source(self) -> str | None:
        """In words, where the env has given action masks, if it has."""

    def configure(self, setups: list[EnvSetup]) -> None:
        """There is one for all agents, or one for each."""
        self._exact, self._info_keys = setups[0].exact, (*infos.SUCCESS_KEYS, *setups[0].log_info)
        self._cost_keys = setups[0].costs
        streams = (self.description.vector_size or 1) * self.description.streams_per_env
        views, self._rules = self.description.by_agent, dict[int, Rule]()
        for stream in range(streams):
            # Each stream has a copy of its own, so a rule may remember its episode.
            if pickled := setups[stream % len(setups)].rule:
                function = user_call("the rule", cloudpickle.loads, pickled)
                self._rules[stream] = Rule(function, views[stream % len(views)].action_space)
        who = setups[0].controller
        self._controller = Controller(who, self.description.action_space) if who else None
        self._keeps_shown = bool(self._rules or self._controller)

    def reset(self, seed: int, into: Columns, row: int) -> Any:
        self._seed, self._steps = seed, 0
        seed_globals(seed)
        try:
            return self._reset(seed, into, row)
        except ValueError as error:
            raise EnvFault(f"returned bad data from reset: {error}.") from None
        except CallFault:
            # We pass the seed alone, and a wrapper passes options too.
            for depth, layer in enumerate(wrappers(self._env)):
                if wrong := unknown_arguments(layer.reset, ["seed", "options"][: depth + 1]):
                    raise wrong_reset(type(layer).__name__, wrong[0]) from None
            raise

    def step(self, action: Any, into: Columns, row: int) -> Any:
        self._steps += 1
        if self._exact:
            seed_globals(seeds.derive(self._seed, "step", self._steps))
        if self._rules:
            action = self._by_rules(action)
        try:  # As `user_call`, which costs as much as a quick env's checks.
            result = self._env.step(action)
        except (Exception, SystemExit) as error:
            fault = raised("step", error)
            if misfit := next((rule.misfit for rule in self._rules.values() if rule.misfit), None):
                fault = EnvFault(f"{fault}\nThe likely cause: {misfit}")
            raise fault from None
        try:
            return self._read(result, into, row)
        except ValueError as error:
            raise EnvFault(f"returned bad data from step: {error}.") from None

    def _readable(self, info: dict[str, Any]) -> dict[str, Any]:
        """A step's info. A cost that is no number must not pass for 0."""
        info = infos.readable(info, self._info_keys)
        for key in self._cost_keys:
            cost = 0 if info.get(key) is None else infos.number(info[key])
            if cost is None or abs(cost) > convert.FLOAT32_MAX:
                given = convert.brief(info[key])
                raise ValueError(f"info[{key!r}] is {given}, and a cost must be a finite number")
        return info

    def _ask_rule(self, stream: int) -> Any:
        rule = self._rules[stream]
        return rule.inside(user_call("the rule", rule.ask, *self._shown[stream]))

    def ask_controller(self, streams: list[int], is_first: list[bool]) -> Array:
        assert self._controller is not None
        each = zip(streams, is_first, strict=True)
        return np.array([self._controller.action(i, first, *self._shown[i]) for i, first in each])

    @abstractmethod
    def _by_rules(self, action: Any) -> Any:
        """With the rules' actions in place of those of their streams."""

    @abstractmethod
    def _reset(self, seed: int, into: Columns, row: int) -> Any: ...

    @abstractmethod
    def _read(self, result: Any, into: Columns, row: int) -> Any:
        """`result` is what the env's `step` returned."""

    def call(self, method: str, arguments: bytes) -> None:
        function = attribute(self._env, method)
        if not callable(function):
            raise EnvFault(f"has no method {method}. Check the name given to call_envs.")
        args, kwargs = env_calls.unpack(arguments)
        user_call(method, function, *args, **kwargs)

    def render(self) -> tuple[Any, float | None]:
        """What the env draws, and its frames a second if it states them."""

        def draw() -> Any:
            with contextlib.suppress(NotImplementedError):
                return getattr(self._env, "render", lambda: None)()

        return user_call("render", draw), getattr(self._env, "metadata", {}).get("render_fps")

    def close(self) -> None:
        _open.discard(self)
        user_call("close", getattr(self._env, "close", lambda: None))


def from_reset(result: Any) -> tuple[Any, dict[Any, Any]]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(f"it must return (observation, info), not {convert.brief(result)}")
    return result[0], result[1] if isinstance(result[1], dict) else {}


def from_step(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise ValueError(
            "it must return (observation, reward, terminated, truncated, info), "
            f"not {convert.brief(result)}"
        )
    return result


def finite_reward(value: Any) -> float:
    reward = float(value if isinstance(value, float) else convert.scalar("reward", value))
    if not abs(reward) <= convert.FLOAT32_MAX:
        raise ValueError(f"reward is {reward}, and must be finite as a float32")
    return reward


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool and type(value) is not np.bool_:
        value = convert.flags(name, convert.scalar(name, value))
    return bool(value)
