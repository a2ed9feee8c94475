"""Envs whose simulators compute elsewhere. Each takes its next step as soon as it is free."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from paramserver.core.arrays import Array, copy, take
from paramserver.core.comm.messages import Call, EnvSetup
from workers.envs.batch import Episode, StepResult
from workers.envs.batches import EnvList
from workers.envs.supervised import SupervisedEnv

# A step returns after this long with no transition, so that the explorer sees its messages.
_WAIT_SECONDS = 0.02


class _Done(NamedTuple):
    env: int
    call: str
    result: Any
    error: BaseException | None


class ConcurrentEnvs(EnvList):
    """Each env has a thread, which waits for its simulator. `acting` are those that start a step.

    A step returns the transitions that are ready, which may have begun in earlier ones.
    """

    is_concurrent = True

    def __init__(
        self, envs: list[SupervisedEnv], setups: list[EnvSetup], poll: Callable[[], None]
    ) -> None:
        """`poll` raises if the job has ended."""
        super().__init__(envs, setups)
        self._poll = poll
        self._own = [copy(take(self.seen, slice(i, i + 1))) for i in range(self.size)]
        self._done: SimpleQueue[_Done] = SimpleQueue()
        self._orders: list[SimpleQueue[Any]] = [SimpleQueue() for _ in envs]
        # For each env, how many calls it has yet to finish.
        self._open = [0] * self.size
        # Those that need an action, the one that has waited longest first.
        self._idle: list[int] = []
        self._may_wait = True
        self._stepping = 0
        for index, env in enumerate(envs):
            env.move_to_thread()
            threading.Thread(target=self._serve, args=(index,), daemon=True).start()

    def _serve(self, env: int) -> None:
        for call, function in iter(self._orders[env].get, None):
            try:
                self._done.put(_Done(env, call, function(), None))
            except BaseException as error:
                self._done.put(_Done(env, call, None, error))

    def _submit(self, env: int, call: str, function: Callable[..., Any], *arguments: Any) -> None:
        self._open[env] += 1
        self._orders[env].put((call, functools.partial(function, *arguments)))

    def start(self, seeds: list[int]) -> None:
        super().start(seeds)
        while any(self._open):
            self._poll()
            self._collect(_WAIT_SECONDS)
        self._idle = list(range(self.size))

    def reset(self, envs: list[int], seeds: list[int]) -> None:
        for index, seed in zip(envs, seeds, strict=True):
            self._submit(index, "reset", self._envs[index].reset, seed, self._own[index], 0)
            self._episodes[index] = Episode([0.0], [None])

    def call(self, call: Call) -> None:
        """An env that is in a step gets it afterwards."""
        for index, env in enumerate(self._envs):
            self._submit(index, "call", env.call, call)

    def allow(self, steps: float, may_wait: bool) -> None:
        free = [env for env in self._idle if not self._open[env]]
        starting = free[: int(min(len(free), max(steps - self._stepping, 0)))]
        self._idle = [env for env in self._idle if env not in starting]
        self.acting, self._may_wait = np.array(sorted(starting), int), may_wait

    def step(self, actions: Array) -> StepResult:
        starting = np.arange(self.size)[self.acting].tolist()
        for index, move in zip(starting, self._actions.each(actions[starting]), strict=True):
            self._submit(index, "step", self._envs[index].step, move, self._own[index], 0)
        self._stepping += len(starting)
        steps = self._collect(_WAIT_SECONDS if self._may_wait else 0)
        return self._transitions([done.env for done in steps], [done.result for done in steps])

    def _collect(self, seconds: float) -> list[_Done]:
        """Returns the steps that have finished. An error waits until those have been handed in."""
        found = []
        with suppress(Empty):
            found.append(self._done.get(timeout=seconds))
            while True:
                found.append(self._done.get_nowait())
        steps = [done for done in found if done.call == "step" and done.error is None]
        self.seen = copy(self.seen)
        for done in found:
            if done.error is not None and not steps:
                raise done.error
            if done.error is not None:
                self._done.put(done)
            else:
                self._finish(done)
        for env in self._envs:
            env.require_progress()
        return sorted(steps)

    def _finish(self, done: _Done) -> None:
        self._open[done.env] -= 1
        self._stepping -= done.call == "step"
        if done.call == "call":
            return
        for name, column in self._own[done.env].items():
            if name not in self.seen:  # The first mask.
                self.seen[name] = np.ones((self.size, *column.shape[1:]), column.dtype)
            self.seen[name][done.env] = column[0]
        if done.call == "reset" or (done.result and not any(done.result[1:3])):
            self._idle.append(done.env)

    def close(self) -> None:
        for orders in self._orders:
            orders.put(None)
