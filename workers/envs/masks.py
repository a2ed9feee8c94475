"""The one reader of action masks, for single envs, vector envs and each of several agents."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import label
from workers.envs.checked import user_call
from workers.envs.describe import MASK_KEYS, NO_MASK, unobeyed
from workers.envs.layers import all_layers, attribute, has_attribute

_NO_ACTION = "the action mask allows no action, but the episode has not ended"
# An env may make its attribute at any step. Looking for one is slow, so after this many reads that
# is done only at each reset.
_EARLY_READS = 256


class MaskReader:
    """At each step it takes the first mask that it finds in these places.

    They are the env's `action_masks`, the info, the observation's `key`, and the env's
    `action_mask`. That comes last, since some envs have a helper of that name beside their info.
    """

    def __init__(
        self,
        description: EnvDescription,
        env: Any = None,
        own_part: Callable[[Any], Any] | None = None,
    ) -> None:
        """`own_part` gets an attribute of the env, and returns this reader's mask in it."""
        self._actions, self.key = ActionLayout(description.action_space), description.mask_key
        self._env, self._own_part, self._is_off = env, own_part, description.ignores_masks
        self._attributes: list[str] = []
        self._early_reads = 0 if env is None else _EARLY_READS
        self._hidden = None if env is None else _hidden_mask(description, env)
        # In words, where the latest mask was found.
        self.source: str | None = None

    @property
    def is_idle(self) -> bool:
        """Whether only a new key in the info could bring a mask."""
        return self.source is None and not self._attributes and not self._early_reads

    def seek_attributes(self, *others: "MaskReader") -> None:
        """Call it after each reset. The `others` read the same env, and share what it finds."""
        found = [name for name in MASK_KEYS if has_attribute(self._env, name)]
        for reader in (self, *others):
            reader._attributes = found

    def one(self, observation: Any, info: Mapping[str, Any], last: bool) -> Array | None:
        """None allows everything. The mask of an episode's `last` observation may allow nothing."""
        if (value := self._given(observation, info)) is None:
            return None
        with self._explained():
            mask = self._actions.mask(value)
        if self._actions.playable(mask):
            return mask
        if not last:
            raise ValueError(_NO_ACTION)
        return np.ones_like(mask)

    def many(self, observation: Any, info: Mapping[str, Any], last: Array) -> Array | None:
        """As `one`, for a vector env. Gymnasium marks, under `_key`, the envs that gave a key."""
        actions = self._actions
        if (value := self._given(observation, info)) is None:
            return None
        from_attribute = str(self.source).startswith("env")
        is_listed = from_attribute and isinstance(value, tuple | list) and len(value) == len(last)
        with self._explained():
            if is_listed or getattr(value, "dtype", None) == np.dtype(object):
                if all(one is None for one in value):
                    return None
                everything = np.ones(actions.choices, bool)
                masks = np.array([everything if x is None else actions.mask(x) for x in value])
            else:
                masks = actions.mask(value, last.shape)
        for key in MASK_KEYS:
            if self.source == f"info[{key!r}]" and f"_{key}" in info:
                masks = masks | ~np.asarray(info[f"_{key}"], bool)[:, None]
        stuck = ~actions.playable(masks)
        if (stuck & ~last).any():
            raise ValueError(_NO_ACTION)
        return np.asarray(masks | stuck[:, None])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{error}. It is {self.source}. {NO_MASK}") from None

    def _given(self, observation: Any, info: Mapping[str, Any]) -> Any:
        if self._early_reads:
            self._early_reads -= 1
            self.seek_attributes()
        has_none = not self._attributes and self.key is None and info.keys().isdisjoint(MASK_KEYS)
        if self._is_off or (has_none and self._hidden is None):
            return None
        for source, value in self._candidates(observation, info):
            if value is None:
                continue
            if self._actions.continuous:
                raise ValueError(unobeyed(source, self._actions))
            self.source = source
            return value
        if self._hidden and self.source is None and not self._attributes:
            raise ValueError(
                f"{self._hidden}, so it cannot be obeyed. Put it at the top of the observation, or "
                f"in the info. {NO_MASK}"
            )
        return None

    def _candidates(self, observation: Any, info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        yield self._of_attribute("action_masks")
        for key in MASK_KEYS:
            yield f"info[{key!r}]", info.get(key)
        if self.key is not None:
            if self.key not in observation:
                raise ValueError(f"observation[{self.key!r}] is missing")
            yield f"observation[{self.key!r}]", observation[self.key]
        yield self._of_attribute("action_mask")

    def _of_attribute(self, name: str) -> tuple[str, Any]:
        if name not in self._attributes:
            return name, None
        value = user_call(name, attribute, self._env, name)
        source = f"env.{name}{'()' if callable(value) else ''}"
        if self._own_part is not None:
            return source, user_call(name, self._own_part, value)
        return source, user_call(name, value) if callable(value) else value


def _hidden_mask(description: EnvDescription, env: Any) -> str | None:
    """In words, a mask that lies deep in the observation, or that a wrapper has taken out of it."""
    if description.mask_key is not None:
        return None
    for path, _ in description.observation_space.leaves():
        if any(key in MASK_KEYS for key in path):
            return f"it has a mask in {label('observation', path)}"
    for layer in all_layers(env):
        space = getattr(layer, "observation_space", None)
        if isinstance(space, Mapping) and not set(MASK_KEYS).isdisjoint(space):
            return f"the observation of {type(layer).__name__} has a mask, but a wrapper hides it"
    return None


def write(masks: Array | None, into: Columns, rows: Any, width: int) -> None:
    """`into` gets its column `mask`, of this width, only once an env has given a mask."""
    if masks is not None:
        if "mask" not in into:
            into["mask"] = np.ones((len(into["vector"]), width), bool)
        into["mask"][rows, : masks.shape[-1]] = masks
    elif "mask" in into:
        into["mask"][rows] = True
