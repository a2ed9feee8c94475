"""Checks the actions of a user's rule against the action space."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from paramserver.core.errors import InputError
from paramserver.core.spaces import convert
from paramserver.core.spaces.space import Space, label, pick

# A rule that works in float64 may pass a float32 bound by this share of it.
_ROUNDING = 1e-6


@dataclass
class ActionCheck:
    """Tells how a rule's actions differ from those that a policy could take.

    An env may well take them, so none is refused.
    """

    # What was wrong with an action of the latest step.
    misfit: str | None = None
    _has_warned: bool = False

    def note(self, action: Any, space: Space) -> None:
        for path, leaf in space.leaves():
            name = label("the rule's action", path)
            try:
                values = convert.numbers(name, pick("the rule's action", action, path))
            except InputError as error:
                self.misfit = f"{error}. Let it fit {space}."
                return
            if values.shape != leaf.shape:
                self.misfit = f"{name} has shape {values.shape}. Let it fit {leaf}."
            if values.size == leaf.size and not self._has_warned:
                self._note_bounds(name, values.reshape(leaf.shape), leaf)

    def _note_bounds(self, name: str, values: Any, leaf: Space) -> None:
        low, high = (bound.astype(float) for bound in leaf.bounds)
        inside = (values >= low - _ROUNDING * abs(low)) & (values <= high + _ROUNDING * abs(high))
        if not np.all(inside):
            self._has_warned = True
            print(
                f"notice: {name} holds {values[~inside][0]:g}, which is outside {leaf}. The env "
                "gets it as it is, while a policy stays inside. Clip it for a fair comparison.",
                file=sys.stderr,
                flush=True,
            )
