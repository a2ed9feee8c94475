"""Atari games with the usual preprocessing."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

_FIRE = 1
# Sticky actions can swallow one press.
_PRESSES = 2


def make(spec: Any, kwargs: dict[str, Any]) -> Any:
    """No-op starts, 4 frames to a step, and 84 x 84 grey pixels, unless RAM is asked for."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env: Any
    if kwargs.get("obs_type") == "ram":
        env = gymnasium.make(spec, disable_env_checker=True, **kwargs)
    else:
        kwargs = {"obs_type": "grayscale", **kwargs}
        skip = kwargs.pop("frameskip", 4)
        env = gymnasium.make(spec, disable_env_checker=True, frameskip=1, **kwargs)
        env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=skip)
    has_fire = env.unwrapped.get_action_meanings()[_FIRE] == "FIRE"
    return PressFire(env) if has_fire and env.action_space.shape == () else env


def is_vector(env: Any) -> bool:
    kind = getattr(sys.modules.get("ale_py"), "AtariVectorEnv", ())
    return isinstance(getattr(env, "unwrapped", env), kind)


@contextlib.contextmanager
def unclipped_vectors() -> Iterator[None]:
    """Inside, ALE's vector env gives the game's own rewards unless it is asked to clip them.

    It clips them by default, and keeps no record of its arguments.
    """
    defaults = sys.modules["ale_py"].AtariVectorEnv.__init__.__kwdefaults__
    before, defaults["reward_clipping"] = defaults["reward_clipping"], False
    try:
        yield
    finally:
        defaults["reward_clipping"] = before


class PressFire(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Some games wait for FIRE at each new life, so a policy that never fires would never end.

    The first actions of each life are replaced by it.
    """

    _lives = _presses = 0

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self._lives, self._presses = info["lives"], _PRESSES
        return observation, info

    def step(self, action: Any) -> Any:
        result = self.env.step(_FIRE if self._presses > 0 else action)
        lives = result[-1]["lives"]
        self._presses = _PRESSES if lives < self._lives else self._presses - 1
        self._lives = lives
        return result
