"""Evaluation during training: what is played, when, and on how many episodes."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace

from learner.evaluation.budget import FEWEST_CLOSING, EvalBudget
from learner.evaluation.ranking import EvalResult, SavedEvaluator, Snapshot
from learner.evaluation.schedule import EvalSchedule
from learner.evaluation.task import EvalSetup, EvalTask
from learner.server.credit import CreditRule
from paramserver.core import seeds
from paramserver.core.comm.messages import LONG_CAP, SHORT_CAP
from paramserver.core.config.declarations import Settings
from paramserver.core.policy.matchup import RANDOM, Contestant
from paramserver.core.score import Score

# An explorer this much slower than the fastest would only hold an evaluation up.
_TOO_SLOW = 5
# Games against an opponent are won or lost by chance, so those get as many as any evaluation.
_RANDOM_EPISODES = 5
# An episode may take as many steps as the whole run, and at least this many.
_LEAST_CAP = 100_000


class Evaluator:
    def __init__(
        self,
        settings: Settings,
        rule: CreditRule,
        setup: EvalSetup,
        saved: SavedEvaluator,
        estimate_costs: Callable[[Score], dict[str, float]] = lambda score: {},
    ) -> None:
        """`estimate_costs` gets each new policy's score on the shared episodes."""
        self._estimate_costs = estimate_costs
        self._settings, self._rule, self.setup = settings, rule, setup
        opponent = setup.opponent and setup.opponent.policy
        self.state = replace(saved, opponent=zlib.crc32(opponent) if opponent else None)
        self._episodes = settings.most_eval_episodes
        self._random_episodes = self._episodes
        if setup.controller is not None or settings.is_offline:
            self._random_episodes = 0
        elif setup.opponent is None:
            self._random_episodes = min(self._episodes, _RANDOM_EPISODES)
        # The controller's score on the closing episodes.
        self.controller_score: Score | None = None
        self._budget = None
        if settings.has_eval_budget:
            wanted = self._episodes, self._episodes if setup.controller else self._random_episodes
            self._budget = EvalBudget(
                settings.steps or 0, *wanted, self.state.lengths, setup.time_limit, setup.width
            )
        had_fewer = saved.best is not None and len(saved.best_returns) != self._shared_episodes
        if had_fewer or saved.opponent not in (None, self.state.opponent):
            self.state.forget_scores()
        # Costs in steps and in seconds do not add up.
        self._unit = "steps" if settings.deterministic else "seconds"
        # Another number of explorers has had another total.
        self._clock = f"{self._unit} of {1 if settings.deterministic else settings.explorers}"
        has_target = (settings.stop_at_return, settings.stop_at_success) != (None, None)
        self._schedule = replace(
            EvalSchedule.of(settings.eval_every, settings.steps, has_target),
            last=saved.last,
            spent=saved.spent.get(self._unit, 0.0),
            began=saved.began.get(self._clock, 0.0),
        )
        self._step_cost: float | None = 1.0 if settings.deterministic else None
        # An evaluated policy's episodes can be much longer than those of training.
        self._last_seconds = 0.0
        # A round needs every explorer, so all wait for the one that plays longest.
        self._all_wait = rule.in_rounds and not settings.deterministic
        self._closing, self._closing_episodes = False, 0
        # The steps of training when the task began.
        self._trained = 0
        self.task: EvalTask | None = None
        self._tasks = 0
        self._frozen = (0, 0)

    @property
    def gate(self) -> float:
        if self.task is not None and self._settings.deterministic:
            return 0
        return self._schedule.gate(None if self.task is None else self._frozen[0])

    @property
    def _shared_episodes(self) -> int:
        """Those of each evaluation that is ranked."""
        if self._budget is None:
            return self._episodes
        best = self.state.best
        return len(self.state.best_returns) if best else self._budget.shared_episodes()

    def _may_rank(self, steps: int) -> bool:
        budget = self._budget
        return budget is None or budget.allows(steps, self.state.steps, self._shared_episodes)

    def is_due(self, steps: int, seconds: float, episode_length: float) -> bool:
        if self.task is not None or steps < self._schedule.due:
            return False
        rates = [account.rate for account in self._rule.accounts]
        step_cost = self._step_cost or 1 / max(*rates, 1e-9)
        total = steps if self._settings.deterministic else seconds * len(rates)
        episodes = self._shared_episodes
        if self._all_wait:
            episodes = math.ceil(episodes / len(rates)) * len(rates)
        cost = max(episodes * episode_length * step_cost, self._last_seconds)
        return self._schedule.is_due(steps, cost if self._may_rank(steps) else math.inf, total)

    def ranks_last(self, steps: int) -> bool:
        """Whether the last policy has still to play the shared episodes, and may."""
        state, budget = self.state, self._budget
        if state.at_target is not None or state.ranked == steps or state.unscored is not None:
            return False
        return budget is None or budget.allows_at_end(steps, state.steps, self._shared_episodes)

    def left_out(self, closing: EvalResult) -> list[str]:
        """What the budget had no room for."""
        missing = []
        if unplayed := self._episodes - len(closing.score.returns):
            missing.append(f"{unplayed} of the {self._episodes} closing episodes")
        if self.state.random_returns is None and self._random_episodes:
            missing.append("the score of random actions")
        if self.state.best is None and not self._settings.is_offline:
            missing.append("all evaluations during training")
        return missing if self._budget else []

    def better_than_last(self, steps: int) -> Snapshot | None:
        return self.state.better_than_last(steps)

    def begin(self, snapshot: Snapshot, steps: int, closing: bool = False) -> None:
        """All but the closing evaluation share their seeds, so only their scores are ranked.

        `steps` are those of training so far.
        """
        ours, self._trained = Contestant(snapshot.policy), steps
        if closing:
            at_first = max(self._affordable(self._episodes), FEWEST_CLOSING)
            self._hand_out(ours, "closing", self._episodes, at_first)
        else:
            self._hand_out(ours, seeds.SHARED, self._shared_episodes)
        self._frozen, self._closing = (snapshot.env_steps, snapshot.updates), closing

    def begin_owed(self, steps: int) -> None:
        """Begins what must come before any other evaluation: random actions, then the old best.

        Under a budget, random actions get what the closing evaluation has left.
        """
        if self.task is not None or self._settings.eval_every == 0:
            return
        state, self._trained = self.state, steps
        wants_random = state.random_returns is None and self._random_episodes
        if self.setup.controller and self._closing_episodes and self.controller_score is None:
            self._hand_out(self.setup.controller, "closing", self._closing_episodes)
        elif wants_random and (self._budget is None or self._closing_episodes):
            if at_first := self._affordable(self._random_episodes):
                self._hand_out(RANDOM, "closing", self._random_episodes, at_first)
                self._frozen = self._schedule.last, 0
        elif state.unscored is not None and state.best_policy and self._may_rank(steps):
            self.begin(Snapshot(state.best_policy, state.unscored, 0), steps)

    def _affordable(self, episodes: int, spending: int = 0) -> int:
        if self._budget is None:
            return episodes
        players = 2 if self.setup.controller else 1
        spent = self.state.steps + players * spending
        return self._budget.affordable(self._trained, spent) // players

    def _hand_out(
        self, ours: Contestant, purpose: str, count: int, at_first: int | None = None
    ) -> None:
        rates = [account.rate for account in self._rule.accounts]
        players = [e for e, rate in enumerate(rates) if rate * _TOO_SLOW >= max(rates)]
        self._tasks += 1
        starts = seeds.episodes(self._settings.seed, purpose, count)
        self.task = EvalTask(self._tasks, ours, starts, players, self.setup, self._cap, at_first)

    @property
    def _cap(self) -> int:
        """Expensive steps are not spent on an episode that shows no sign of ending."""
        settings = self._settings
        if self._budget and settings.effort != "low" and not self.state.lengths.longest:
            return SHORT_CAP if settings.is_offline else min(max(self._trained, 1), SHORT_CAP)
        if self.state.is_endless:
            return SHORT_CAP
        return min(max(settings.steps or 0, _LEAST_CAP), LONG_CAP)

    def result(self) -> EvalResult | None:
        """The score of a policy that has just played its last episode. Baselines give None."""
        task = self.task
        if task is None or not task.done:
            return None
        score = task.score()
        if not score.capped:
            self.state.lengths.add(score.lengths)
            task.release(self._affordable(self._episodes, task.steps))
        if not task.done:
            return None
        self.task = None
        self.state.steps += task.steps
        self.state.is_endless |= score.capped > 0
        if task.matchup.ours is self.setup.controller:
            self.controller_score = score
            return None
        if (policy := task.matchup.ours.policy) is None:
            self.state.random_returns = score.returns
            return None
        return self._policy_result(task, Snapshot(policy, *self._frozen), score)

    def _policy_result(self, task: EvalTask, played: Snapshot, score: Score) -> EvalResult:
        state, settings, closing = self.state, self._settings, self._closing
        result = EvalResult(score, *self._frozen, closing=closing, limits=settings.limits)
        if closing:
            self._closing_episodes = len(score.returns)
        elif state.unscored is not None:
            state.set_best(played, result)
            return replace(result, best=True, rescored=True)
        self._schedule.finish(played.env_steps, self._note_cost(task, sum(score.lengths)))
        if not closing:
            result = replace(result, cautious_costs=self._estimate_costs(score))
            result = replace(result, best=state.rank(played, result))
        on_target = _reaches(score.mean_return, settings.stop_at_return)
        on_target |= _reaches(score.success_rate, settings.stop_at_success)
        if on_target and not result.excess and state.at_target is None:
            state.at_target = played
        return result

    def _note_cost(self, task: EvalTask, steps: int) -> float:
        """Returns what it cost, in the schedule's unit."""
        if self._settings.deterministic:
            return steps
        played = task.seconds.values()
        self._step_cost = sum(played) / max(steps, 1)
        explorers = len(self._rule.accounts)
        self._last_seconds = max(played) * explorers if self._all_wait else sum(played)
        return self._last_seconds

    def save(self) -> SavedEvaluator:
        return replace(
            self.state,
            lengths=replace(self.state.lengths),
            last=self._schedule.last,
            spent={self._unit: self._schedule.spent},
            began={self._clock: self._schedule.began},
        )


def _reaches(value: float | None, target: float | None) -> bool:
    return value is not None and target is not None and value >= target
