"""Asks the user's controller what it would do, without letting it act."""

from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.errors import InputError, user_traceback
from paramserver.core.policy import policy
from paramserver.core.policy.matchup import Contestant
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import Space, pick
from workers.envs.rules import Rule


class _PolicyRule:
    """A trained policy as a rule for one episode."""

    def __init__(self, trained: policy.Policy) -> None:
        self._policy, self._state = trained, None
        self._has_choices = not policy.of_agent(trained, None)[0].actions.continuous

    def __call__(self, observation: Any, action_masks: Any) -> Any:
        masks = action_masks if self._has_choices else None
        action, self._state = self._policy.predict(observation, self._state, action_masks=masks)
        return action


class Controller:
    """As in an evaluation, each episode gets a new copy of the rule, which may have a state."""

    def __init__(self, who: Contestant, space: Space) -> None:
        self._actions, self._pickled = ActionLayout(space), who.rule or b""
        self._policy = None if who.policy is None else policy.from_bytes(who.policy)
        self._rules: dict[int, Rule] = {}

    def action(self, stream: int, is_first: bool, observation: Any, mask: Array | None) -> Array:
        """In the learner's form. It is NaN where the mask forbids it."""
        try:
            if is_first or stream not in self._rules:
                self._rules[stream] = Rule(self._new_copy(), self._actions.space, "the controller")
            given = self._rules[stream].ask(observation, mask)
        except (Exception, SystemExit) as error:
            trace = user_traceback(error)
            raise InputError(f"the controller raised:\n{trace}\nMend it, and --resume.") from None
        action = self._as_row(self._rules[stream].inside(given))
        if mask is not None and not self._actions.allows(mask[None], action).all():
            return np.full(self._actions.size, np.nan)
        return np.asarray(action[0])

    def _new_copy(self) -> Callable[..., Any]:
        return _PolicyRule(self._policy) if self._policy else cloudpickle.loads(self._pickled)

    def _as_row(self, action: Any) -> Array:
        space = self._actions.space
        try:
            leaves = {path: [pick("its action", action, path)] for path, _ in space.leaves()}
            return self._actions.from_env(space.assemble(leaves))
        except ValueError as error:
            raise InputError(
                f"the controller returned {repr(action)[:200]}, and {error}. Let it fit {space}."
            ) from None
