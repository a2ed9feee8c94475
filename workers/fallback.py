"""After episodes that ended too early, the user's controller plays the start of the next ones.

A critic knows nothing of a failure that it has not seen, and a policy that has drifted into one
fails again at once. The learner would hear of that too late, so each explorer keeps watch itself.
"""

import itertools
from collections import deque
from collections.abc import Sequence

from paramserver.core.comm.messages import RECENT_EPISODES, ControllerLevel
from workers.envs.batch import Episode

# The recent shortfalls may add up to this, or to so many standard deviations of the controller's
# own lengths, if that is more.
_TOLERANCE, _DEVIATIONS = 0.5, 3


def shortfall(episode: Episode, level: ControllerLevel) -> float:
    """The share of the controller's length that an episode lacks. A longer one has a negative one.

    It is 0 unless the return agrees, since ending sooner may also be the aim.
    """
    lacking = 1 - episode.length / level.length
    return lacking if lacking * (level.total - episode.total) > 0 else 0.0


def led_steps(shortfalls: Sequence[float], level: ControllerLevel | None) -> float:
    """The largest sum of the latest few counts, so a good episode offsets only earlier ones."""
    if level is None:
        return 0
    debt = max(itertools.accumulate(reversed(shortfalls), initial=0.0))
    tolerance = max(_TOLERANCE, _DEVIATIONS * level.deviation / level.length)
    return level.length if debt > tolerance else 0


class Fallback:
    """`shortfalls` are those of each env's latest episodes, oldest first."""

    def __init__(self, shortfalls: list[list[float]]) -> None:
        self._shortfalls = [deque(own, RECENT_EPISODES) for own in shortfalls]
        self._level: ControllerLevel | None = None
        # For each env, how many steps of its episode the controller plays alone.
        self.led_steps = [0.0] * len(shortfalls)

    def set_level(self, level: ControllerLevel | None) -> None:
        if level != self._level:
            self._level = level
            self.led_steps = [led_steps(own, level) for own in self._shortfalls]

    def end_episode(self, env: int, episode: Episode) -> float:
        """Returns its shortfall. That of the controller's own steps is not the policy's fault."""
        found = 0.0 if self._level is None else shortfall(episode, self._level)
        if self.led_steps[env]:
            found = min(found, 0.0)
        self._shortfalls[env].append(found)
        self.led_steps[env] = led_steps(self._shortfalls[env], self._level)
        return found
