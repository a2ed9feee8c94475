"""Calls a user's rule, and holds its actions to the action space, as a policy's are."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.errors import InputError
from paramserver.core.spaces import convert
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import Space, label, pick


class Rule:
    def __init__(self, function: Callable[..., Any], space: Space, name: str = "the rule") -> None:
        self._function, self._space, self._name = function, space, name
        self._choices = ActionLayout(space).choices if _takes_masks(function) else None
        # What was wrong with its latest action. An env may well take another shape or type.
        self.misfit: str | None = None

    def ask(self, observation: Any, mask: Array | None) -> Any:
        """It gets the observation as the env gave it, and `action_masks` if it takes them."""
        if self._choices is None:
            return self._function(observation)
        mask = np.ones(self._choices, bool) if mask is None else mask.copy()
        return self._function(observation, action_masks=mask)

    def inside(self, action: Any) -> Any:
        """The action, clipped to its Boxes. A choice that the space lacks is refused."""
        if action is None:
            raise InputError(f"{self._name} returned None. Let it return an action for the env.")
        space, whole = self._space, f"{self._name}'s action"
        leaves, is_clipped, self.misfit = {}, False, None
        for path, leaf in space.leaves():
            name = label(whole, path)
            try:
                given = leaves[path] = pick(whole, action, path)
                values = convert.numbers(name, given)
            except InputError as error:
                self.misfit = f"{error}. Let it fit {space}."
                return action
            if values.shape != leaf.shape:
                self.misfit = f"{name} has shape {values.shape}. Let it fit {leaf}."
            if values.size != leaf.size:
                continue
            low, high = (bound.reshape(values.shape) for bound in leaf.bounds)
            if (outside := values[~((values >= low) & (values <= high))]).size:
                if leaf.kind != "Box" or np.isnan(outside).any():
                    raise InputError(f"{name} holds {outside[0]:g}. Let it lie inside {leaf}.")
                leaves[path], is_clipped = values.clip(low, high), True
        return space.assemble(leaves) if is_clipped else action


def _takes_masks(function: Callable[..., Any]) -> bool:
    try:
        return "action_masks" in inspect.signature(function).parameters
    except ValueError:  # Some compiled functions have no signature.
        return False
