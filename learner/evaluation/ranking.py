"""What evaluations have found, and which policy is the best."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from learner.evaluation.budget import EpisodeLengths
from paramserver.core.limits import Limits
from paramserver.core.limits import digest as of_limits
from paramserver.core.score import Score, digest

# The best policy replaces the last where it leads by more than this many standard errors.
_ERRORS = 2


@dataclass(frozen=True)
class Snapshot:
    """A policy's file, as it was after these steps and updates."""

    policy: bytes
    env_steps: int
    updates: int


@dataclass(frozen=True)
class EvalResult:
    """The score of the policy that was frozen at `env_steps` and `updates`."""

    score: Score
    env_steps: int
    updates: int
    best: bool = False
    rescored: bool = False
    closing: bool = False
    limits: Limits | None = None
    cautious_costs: dict[str, float] | None = None

    @property
    def digest(self) -> dict[str, Any]:
        costs = of_limits(self.score, self.limits, self.cautious_costs)
        return digest(self.score) | costs | {"env_steps": self.env_steps}

    @property
    def excess(self) -> float:
        return float(self.digest.get("excess", 0))


@dataclass
class SavedEvaluator:
    """What the evaluations so far have shown and cost. Its fields are stored in checkpoints."""

    # The schedule's. Costs are kept under the name of their unit.
    last: int = 0
    spent: dict[str, float] = field(default_factory=dict)
    began: dict[str, float] = field(default_factory=dict)
    # The policy that reached the target.
    at_target: Snapshot | None = None
    # The best policy, the digest of its score, and its returns.
    best_policy: bytes | None = None
    best: dict[str, Any] | None = None
    best_returns: list[float] = field(default_factory=list)
    # The steps of a best policy whose score came from another env.
    unscored: int | None = None
    random_returns: list[float] | None = None
    # The steps of the latest policy that has played the shared episodes, and whether it did clearly
    # worse than the best.
    ranked: int | None = None
    fell_back: bool = False
    is_endless: bool = False
    # The checksum of the opponent's policy.
    opponent: int | None = None
    # The simulator's steps in all evaluations that were played to their end.
    steps: int = 0
    lengths: EpisodeLengths = field(default_factory=EpisodeLengths)

    def forget_scores(self) -> None:
        self.random_returns = self.ranked = None
        if self.best is not None:
            self.unscored, self.best = self.best["env_steps"], None

    def rank(self, played: Snapshot, result: EvalResult) -> bool:
        """Takes a policy's result on the shared episodes. Returns whether it is the new best."""
        self.ranked = played.env_steps
        if _rank_key(result.digest) >= _rank_key(self.best):
            self.set_best(played, result)
            return True
        self.fell_back = result.excess > 0 or self._is_clearly_below_best(result.score)
        return False

    def set_best(self, played: Snapshot, result: EvalResult) -> None:
        self.best = result.digest | {"updates": played.updates}
        self.best_policy, self.best_returns = played.policy, result.score.returns
        self.unscored, self.fell_back = None, False

    def better_than_last(self, steps: int) -> Snapshot | None:
        """The best policy, if it has proved better.

        `steps` are the last policy's. If that was not evaluated, the latest evaluation speaks for
        it, but for no longer than the fall had lasted by then.
        """
        best, ranked, policy = self.best, self.ranked, self.best_policy
        if self.at_target is not None or not (best and ranked and policy):
            return None
        # Unlike the best, a last policy that was not evaluated is not known to keep the limits.
        is_safer = best.get("excess") == 0 and ranked != steps
        has_fallen = self.fell_back and steps - ranked <= ranked - best["env_steps"]
        if not (is_safer or has_fallen):
            return None
        return Snapshot(policy, best["env_steps"], best.get("updates", 0))

    def _is_clearly_below_best(self, score: Score) -> bool:
        """The best of many scores is partly luck, and the last policy has learnt the longest."""
        count = len(score.returns)
        assert self.best is not None
        rates = self.best["success_rate"] or 0, score.success_rate or 0
        if rates[0] - rates[1] > _ERRORS * math.sqrt(sum(p * (1 - p) for p in rates) / count):
            return True
        gaps = [best - own for best, own in zip(self.best_returns, score.returns, strict=True)]
        error = statistics.stdev(gaps) / math.sqrt(count) if count > 1 else 0
        return statistics.fmean(gaps) > _ERRORS * error


def _rank_key(result: dict[str, Any] | None) -> tuple[float, ...]:
    if result is None:
        return (-math.inf,)
    return -result.get("excess", 0), result["success_rate"] or 0, result["mean_return"]
