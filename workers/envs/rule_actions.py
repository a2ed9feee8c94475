"""Holds the actions of a user's rule to the action space, as a policy's are."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paramserver.core.errors import InputError
from paramserver.core.spaces import convert
from paramserver.core.spaces.space import Space, label, pick


@dataclass
class ActionCheck:
    """An env may well take an action of another shape or type, so that is only noted."""

    # What was wrong with an action of the latest step.
    misfit: str | None = None

    def inside(self, action: Any, space: Space) -> Any:
        """The action, clipped to its Boxes. A choice that the space lacks is refused."""
        leaves, is_clipped = {}, False
        for path, leaf in space.leaves():
            name = label("the rule's action", path)
            try:
                given = leaves[path] = pick("the rule's action", action, path)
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
