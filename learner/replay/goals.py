"""A goal env's reward and termination, for goals that it was never given."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.comm.messages import Call
from paramserver.core.errors import InputError, RunError, user_traceback
from paramserver.core.formats import codec
from paramserver.core.spaces.observations import Leaf, ObservationLayout

Function = Callable[[Any, Any, Any], Any]
_LARGE_INFO_BYTES = 256


class GoalEnv(Protocol):
    compute_reward: Any
    compute_terminated: Any

    def call(self, call: Call) -> None: ...

    def close(self) -> None: ...


class _InfoWanted(BaseException):
    """Not an `Exception`, so that a user's `except` does not hide it."""


class _NoInfo:
    """Stands in for `info` until a function turns out to read it."""

    def _wanted(self, *_: object) -> Any:
        raise _InfoWanted

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __bool__ = _wanted
    __class__ = property(_wanted)


class Batched:
    """Applies `function(achieved, desired, info)` to many rows, in one call if that is right."""

    def __init__(self, function: Function, name: str) -> None:
        self._function, self._name = function, name
        self.reads_info = False
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Array, desired: Array, infos: Array) -> Array:
        try:
            return self._apply(achieved, desired, infos)
        except _InfoWanted:
            self.reads_info, self._takes_batches = True, None
            return self._apply(achieved, desired, infos)

    def _apply(self, achieved: Array, desired: Array, infos: Array) -> Array:
        if self._takes_batches is None:
            # Goals both reached and missed, in a number that no goal's own shape can mimic.
            count = max(37, *(size + 1 for size in achieved.shape[1:] or (0,)))
            rows = np.arange(count) * 7919 % len(achieved)
            goals = desired[rows]
            goals[::3] = achieved[rows][::3]
            trial = achieved[rows], goals, infos[rows]
            together = self._together(*trial)
            self._takes_batches = together is not None
            with contextlib.suppress(Exception):  # It may be written for batches alone.
                self._takes_batches = together is not None and np.allclose(
                    together, self._singly(*trial)
                )
        values = self._together(achieved, desired, infos) if self._takes_batches else None
        return self._singly(achieved, desired, infos) if values is None else values

    def _together(self, achieved: Array, desired: Array, infos: Array) -> Array | None:
        info = np.fromiter(map(codec.decode, infos), object) if self.reads_info else _NoInfo()
        try:
            values = np.asarray(self._function(achieved, desired, info), np.float32)
        except Exception:  # It was written for one pair of goals.
            return None
        return values.ravel() if values.size == len(achieved) else None

    def _singly(self, achieved: Array, desired: Array, infos: Array) -> Array:
        given = map(codec.decode, infos) if self.reads_info else [_NoInfo()] * len(infos)
        try:
            values = list(map(self._function, achieved, desired, given))
        except Exception as error:
            raise RunError(f"the env raised in {self._name}:\n{user_traceback(error)}") from None
        if np.size(values) != len(achieved):
            raise RunError(f"{self._name} must return one number for one pair of goals.")
        return np.asarray(values, np.float32).ravel()


def goal_leaves(layout: ObservationLayout) -> tuple[Leaf, Leaf]:
    leaves = layout.under(["achieved_goal"]) + layout.under(["desired_goal"])
    plain = [leaf for leaf in leaves if len(leaf.path) == 1 and leaf.column == "vector"]
    if len(plain) != 2 or plain[0].shape != plain[1].shape:
        raise InputError(
            "hindsight needs achieved_goal and desired_goal to be arrays of one shape, and not "
            "images. Flatten them, or add --no-her."
        )
    return plain[0], plain[1]


class Goals:
    """Where an env has no `compute_terminated`, its own episodes show how near a goal ends them."""

    def __init__(
        self,
        layout: ObservationLayout,
        reward: Function,
        terminated: Function | None,
        add_origin: Callable[[Array, int], Array] = lambda stored, first: stored,
    ) -> None:
        """`add_origin` is `Origin.add`."""
        self._add_origin = add_origin
        self.achieved, self.desired = goal_leaves(layout)
        self._reward = Batched(reward, "compute_reward")
        self._terminated = None if terminated is None else Batched(terminated, "compute_terminated")
        # The highest `nearness` of any real step that terminated, and of any that did not.
        self.closest = {"ended": -math.inf, "went_on": -math.inf}

    def reward(self, achieved: Array, desired: Array, infos: Array) -> Array:
        """The goals are (rows, width), as in the replay."""
        rewards = self._reward(*self._shaped(achieved, desired), infos)
        if not np.isfinite(rewards).all():
            raise RunError("compute_reward returned a number that is not finite.")
        return rewards

    def ends(self, achieved: Array, desired: Array, infos: Array) -> Array:
        """Whether these goals, on their own account, terminate the episode."""
        if self._terminated is not None:
            return np.asarray(self._terminated(*self._shaped(achieved, desired), infos) != 0)
        if self.closest["ended"] > self.closest["went_on"]:
            return self.nearness(achieved, desired, infos) > self.closest["went_on"]
        return np.zeros(len(achieved), bool)

    def trimmed(self, rows: Columns) -> Columns:
        """Without the large infos, unless the env's functions read them."""
        infos, functions = rows["info"], [self._reward, *filter(None, [self._terminated])]
        large = np.fromiter(map(len, infos), int) > _LARGE_INFO_BYTES
        if large.any() and not any(function.reads_info for function in functions):
            goals = self._shaped(*self._real_goals(rows))
            for function in functions:
                function(*goals, infos)
            if not any(function.reads_info for function in functions):
                empty = codec.blobs([codec.encode({})])
                return {**rows, "info": np.where(large, empty, infos)}
        return rows

    def _real_goals(self, rows: Columns) -> tuple[Array, Array]:
        return rows["next_vector"][:, self.achieved.span], rows["vector"][:, self.desired.span]

    def observe(self, rows: Columns) -> None:
        if self._terminated is None and self.closest["went_on"] < 0:
            nearness = self.nearness(*self._real_goals(rows), rows["info"])
            for name, chosen in (("ended", rows["terminated"]), ("went_on", ~rows["terminated"])):
                self.closest[name] = float(nearness[chosen].max(initial=self.closest[name]))

    def nearness(self, achieved: Array, desired: Array, infos: Array) -> Array:
        """The reward, less that of being right at the goal."""
        return self.reward(achieved, desired, infos) - self.reward(achieved, achieved, infos)

    def reached(self, achieved: Array, desired: Array, infos: Array) -> Array:
        return self.nearness(achieved, desired, infos) >= 0

    def _shaped(self, *goals: Array) -> tuple[Array, Array]:
        leaf = self.achieved
        own = (self._add_origin(goal, leaf.span.start) for goal in goals)
        achieved, desired = (g.reshape(-1, *leaf.shape).astype(leaf.space.dtype) for g in own)
        return achieved, desired
