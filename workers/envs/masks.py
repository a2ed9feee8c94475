"""Finds where an env gives its action masks, and reads them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.checked import user_call
from workers.envs.describe import MASK_KEYS

_NO_ACTION = "the action mask allows no action, but the episode has not ended"


class Masks:
    """They come from the env's `method`, else from its info, else from its observation's `key`."""

    def __init__(
        self, actions: ActionLayout, key: str | None, method: Callable[[], Any] | None = None
    ) -> None:
        self._actions, self._key, self._method = actions, key, method
        self._info_key = MASK_KEYS[0]

    def source(self, info: dict[str, Any]) -> str | None:
        """In words. `info` is that of a reset."""
        if self._actions.continuous:
            return None
        if self._method is not None:
            return "action_masks()"
        for key in MASK_KEYS:
            if key in info:
                self._info_key = key
                return f"info[{key!r}]"
        return self._key and f"observation[{self._key!r}]"

    def one(self, observation: Any, info: dict[str, Any], last: bool) -> Any:
        """True allows everything. That of an episode's `last` observation may allow nothing."""
        value = self._given(observation, info)
        if value is not None and self._actions.playable(mask := self._actions.mask(value)):
            return mask
        if value is not None and not last:
            raise ValueError(_NO_ACTION)
        return True

    def many(self, observation: Any, info: dict[str, Any], last: Array) -> Any:
        """As `one`, for a vector env. Gymnasium marks, under `_key`, the envs that gave a key."""
        actions, value = self._actions, self._given(observation, info)
        if value is None:
            return True
        absent = ~np.asarray(info.get(f"_{self._info_key}", True)) & (self._method is None)
        if self._method is not None or getattr(value, "dtype", None) == np.dtype(object):
            everything = np.ones(actions.choices, bool)
            masks = np.array([everything if one is None else actions.mask(one) for one in value])
        else:
            masks = actions.mask(value, last.shape)
        stuck = ~np.all([masks[:, span].any(axis=1) for span in actions.spans], axis=0)
        if (stuck & ~last & ~absent).any():
            raise ValueError(_NO_ACTION)
        return masks | stuck[:, None]

    def _given(self, observation: Any, info: dict[str, Any]) -> Any:
        value = info.get(self._info_key)
        value = user_call("action_masks", self._method) if self._method else value
        if value is None and self._key is not None:
            if self._key not in observation:
                raise ValueError(f"observation[{self._key!r}] is missing")
            value = observation[self._key]
        return value
