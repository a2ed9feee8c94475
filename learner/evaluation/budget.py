"""How many simulator steps evaluation may take, where the user has left that open."""

import math
from dataclasses import dataclass

# Of the steps of training.
SHARE = 0.25
# The closing score gets these whatever they cost.
FEWEST_CLOSING = 2
# Fewer episodes could not tell a better policy from a luckier one.
_FEWEST_SHARED = 4
_EVALUATIONS_WANTED = 8


@dataclass
class EpisodeLengths:
    """Of the episodes that have ended, in training or in evaluation. 0 before the first."""

    shortest: int = 0
    longest: int = 0

    def add(self, lengths: list[int]) -> None:
        if lengths:
            self.shortest = min(self.shortest or lengths[0], *lengths)
            self.longest = max(self.longest, *lengths)

    def bound(self, time_limit: int | None) -> float:
        """The most that the next episode is likely to take. A better policy may last far longer."""
        likely = self.longest + 3 * (self.longest - self.shortest)
        return min(likely or math.inf, time_limit or math.inf)


@dataclass(frozen=True)
class EvalBudget:
    """The closing score is served first, then the random baseline, and then all else.

    `planned` are the run's steps, or 0 if it has no such limit. `closing` and `random` are the
    episodes that those two want. The env plays `width` episodes at once, and pays for all of them.
    Methods take the `steps` of training so far, and those that evaluation has `spent`.
    """

    planned: int
    closing: int
    random: int
    lengths: EpisodeLengths
    time_limit: int | None = None
    width: int = 1

    def cost(self, episodes: int) -> float:
        return math.ceil(episodes / self.width) * self.width * self.lengths.bound(self.time_limit)

    def affordable(self, steps: int, spent: int) -> int:
        """How many episodes fit into what is left."""
        return max(int((SHARE * steps - spent) / self.cost(1)), 0) * self.width

    def allows(self, steps: int, spent: int, episodes: int) -> bool:
        """Whether an evaluation during training leaves enough for the end of the run.

        The last policy must then play its episodes too. The run may also be stopped at any time.
        """
        at_end = sum(map(self.cost, (episodes, self.closing, self.random)))
        still_to_come = SHARE * max(self.planned - steps, 0)
        kept = max(at_end - still_to_come, self.cost(FEWEST_CLOSING))
        return spent + self.cost(episodes) + kept <= SHARE * steps

    def allows_at_end(self, steps: int, spent: int, episodes: int) -> bool:
        costs = map(self.cost, (episodes, self.closing, self.random))
        return spent + sum(costs) <= SHARE * steps

    def shared_episodes(self) -> int:
        """For each evaluation during training: fewer, where that makes room for several."""
        if not self.planned:
            return self.closing
        length = self.time_limit or self.lengths.bound(None)
        spare = SHARE * self.planned / length - self.closing - self.random
        return min(max(int(spare / _EVALUATIONS_WANTED), _FEWEST_SHARED, self.width), self.closing)
