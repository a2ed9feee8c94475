"""An env around a simulator in Python that calls back when it needs a decision."""

import contextvars
import copy
import sys
import threading
import traceback
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from paramserver.core.bridges.bridge import Bridge, Report
from paramserver.core.errors import InputError, SimulatorError

Simulate = Callable[[Callable[..., Any], int], object]
# How long a simulator that is in the middle of a step gets to come back and be unwound.
_PATIENCE = 1.0


class EpisodeAbandoned(BaseException):
    """`decide` raises it to unwind a simulator. `except Exception` lets it pass."""


class _Episode:
    """One call of `simulate`, on a thread of its own."""

    def __init__(self, simulate: Simulate, seed: int, context: contextvars.Context) -> None:
        self.actions: SimpleQueue[Any] = SimpleQueue()
        # None follows once `simulate` has returned or raised.
        self.reports: SimpleQueue[Report | None] = SimpleQueue()
        self.error: BaseException | None = None
        self.is_over = self.is_computing = False
        arguments = self._run, simulate, seed
        self.thread = threading.Thread(target=context.run, args=arguments, daemon=True)
        self.thread.start()

    def _run(self, simulate: Simulate, seed: int) -> None:
        try:
            simulate(self.decide, seed)
        except BaseException as error:
            self.error = None if _is_unwinding(error) else error
        self.reports.put(None)

    def decide(
        self,
        observation: Any,
        reward: Any = 0.0,
        terminated: Any = False,
        truncated: Any = False,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """The action, or None at the end. `reward` is that of the previous action."""
        if self.is_over:
            raise EpisodeAbandoned
        report = Report(observation, reward, terminated, truncated, dict(info or {}))
        if terminated or truncated:
            self.is_over = True
            self.reports.put(copy.deepcopy(report))  # The simulator runs on, and may change it.
            return None
        self.reports.put(report)
        if (action := self.actions.get()) is EpisodeAbandoned:
            raise EpisodeAbandoned
        return action

    def place(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame)[-6:]).rstrip() if frame else ""


def _is_unwinding(error: BaseException | None) -> bool:
    """Some simulators raise an error of their own for that of their callback."""
    while error is not None and not isinstance(error, EpisodeAbandoned):
        error = error.__cause__ or error.__context__
    return error is not None


class CallbackEnv(Bridge):
    """`simulate(decide, seed)` plays one episode, and calls `decide` for each action."""

    def __init__(self, simulate: Simulate, observation_space: Any, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        if not callable(simulate):
            raise InputError(f"simulate is {simulate!r}. Give a function of decide and seed.")
        self.simulate, self._context = simulate, contextvars.copy_context()
        self._episode: _Episode | None = None

    def _begin(self, seed: int) -> Report:
        self.close()
        self._episode = _Episode(self.simulate, seed, self._context.copy())
        return self._report(self._episode)

    def _answer(self, action: Any) -> Report:
        episode = self._episode
        assert episode is not None
        episode.actions.put(action)
        return self._report(episode)

    def _report(self, episode: _Episode) -> Report:
        episode.is_computing = True
        try:
            report = episode.reports.get(timeout=self._timeout)
        except Empty:
            raise SimulatorError(
                f"the simulator did not call decide within env_timeout ({self._timeout:g} s). If "
                f"it needs longer, raise env_timeout. It is here:\n{episode.place()}"
            ) from None
        episode.is_computing = False
        if report is not None:
            return report
        self.close()
        raise SimulatorError(
            "the simulator returned in the middle of its episode. At its end, call "
            "decide(observation, reward, terminated=True), or with truncated=True."
        )

    def close(self) -> None:
        """It raises whatever the simulator raised, also after its episode had ended."""
        episode, self._episode, self._is_waiting = self._episode, None, False
        if episode is None:
            return
        episode.is_over = True
        episode.actions.put(EpisodeAbandoned)
        episode.thread.join(_PATIENCE if episode.is_computing else self._timeout)
        if episode.error is not None:
            raise episode.error
        if episode.thread.is_alive() and not episode.is_computing:
            raise SimulatorError(
                f"the simulator did not return within env_timeout ({self._timeout:g} s) of its "
                f"episode's end. It is here:\n{episode.place()}"
            )
