"""What both bridges share: Gymnasium's side of a simulator that asks for its actions."""

from abc import abstractmethod
from typing import Any, NamedTuple

import gymnasium

from paramserver.core import env_slot
from paramserver.core.bridges import spaces
from paramserver.core.errors import SimulatorError


class Report(NamedTuple):
    """What a simulator says when it needs a decision, in the order of Gymnasium's `step`."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class Bridge(gymnasium.Env[Any, Any]):
    """Its simulator computes elsewhere, so one process can keep several at work."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.observation_space = spaces.parse("observation_space", observation_space)
        self.action_space = spaces.parse("action_space", action_space)
        self._timeout = env_slot.timeout()
        self._is_waiting = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        first = self._begin(int(self.np_random.integers(2**31)) if seed is None else seed)
        if first.terminated or first.truncated:
            raise SimulatorError(
                "the simulator ended its episode before the first action. Let it ask for one."
            )
        self._is_waiting = True
        return first.observation, first.info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self._is_waiting:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset first.")
        self._is_waiting = False
        report = self._answer(action)
        self._is_waiting = not (report.terminated or report.truncated)
        return report.observation, report.reward, report.terminated, report.truncated, report.info

    @abstractmethod
    def _begin(self, seed: int) -> Report:
        """Starts an episode. It first abandons one that is under way."""

    @abstractmethod
    def _answer(self, action: Any) -> Report: ...
