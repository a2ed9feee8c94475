"""The content of `metrics.jsonl` and `summary.json`."""

import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from learner.evaluation.evaluator import Evaluator
from learner.evaluation.ranking import EvalResult
from learner.replay.penalties import Penalties
from learner.replay.replay import Replay
from learner.report import diagnosis
from learner.report.stats import RunStats
from learner.server.parameter_server import ParameterServer
from learner.setup.run_setup import RunSetup
from paramserver.core.formats.migrations import VERSIONS
from paramserver.core.score import Score, digest, interval


class Ending(NamedTuple):
    status: str
    stop_reason: str | None
    error: str | None = None


@dataclass(frozen=True)
class Records:
    setup: RunSetup
    server: ParameterServer
    replay: Replay
    stats: RunStats
    evaluator: Evaluator
    penalties: Penalties

    def _stamp(self, kind: str) -> dict[str, Any]:
        counts = {"env_steps": self.server.steps, "updates": self.server.updates}
        return {"kind": kind, **counts, "seconds": round(self.stats.seconds, 3)}

    @property
    def _replay_size(self) -> int:
        return 0 if self.setup.plan.on_policy else len(self.replay.buffer)

    def train(self) -> dict[str, Any]:
        record = {**self._stamp("train"), "replay_size": self._replay_size}
        return record | self.stats.take() | self.penalties.record()

    def evaluation(self, result: EvalResult) -> dict[str, Any]:
        """Its steps and updates are those of the policy that was frozen for it."""
        frozen = {**result.digest, "updates": result.updates, "closing": result.closing}
        if result.closing and self.evaluator.better_than_last(self.server.steps):
            # The log stays in order, though this policy is an earlier one.
            frozen |= {"policy_steps": frozen.pop("env_steps"), "updates": self.server.updates}
        for field, prefix in (("agent_returns", "mean_return"), ("info", "info")):
            frozen |= {f"{prefix}/{name}": value for name, value in frozen.pop(field, {}).items()}
        for key, found in frozen.pop("limits", {}).items():
            frozen |= {f"cost/{key}": found["mean"], f"limit/{key}": found["limit"]}
        return {**self._stamp("eval"), **frozen, "returns": result.score.returns}

    def summary(self, ending: Ending, closing: EvalResult | None, seconds: float) -> dict[str, Any]:
        """`seconds` is how long this job, which may have resumed the run, has been training."""
        server, settings, stats = self.server, self.setup.settings, self.stats
        learnt_from = server.steps - settings.learning_starts
        learning, returns = None, closing.score.returns if closing else None
        if server.updates and server.steps:
            random = self.evaluator.state.random_returns
            learning = diagnosis.judge(self.setup, stats.history, random, returns, stats.by_agent)
        of_steps = max(server.updates - (settings.demo_updates or 0), 0)
        shares = zip(stats.hosts, stats.steps.tolist(), strict=True)
        return {
            "format_version": VERSIONS["summary"],
            **ending._asdict(),
            "env": self.setup.env.name,
            "algo": self.setup.algorithm_name,
            "effort": settings.effort,
            "envs": settings.envs,
            "longest_episode": self.evaluator.state.lengths.longest or self.setup.env.time_limit,
            "env_steps": server.steps,
            "eval_steps": stats.other_steps,
            "updates": server.updates,
            "updates_per_step": of_steps / learnt_from if learnt_from > 0 else None,
            "episodes": stats.episodes,
            "env_restarts": stats.restarts,
            "relaunches": stats.relaunches,
            "seconds": round(stats.seconds, 3),
            "replay_size": self._replay_size,
            "busy": {
                "learner": round(stats.learner_seconds / seconds, 3),
                "explorers": round(stats.explorer_seconds / settings.explorers / seconds, 3),
            },
            "explorers": [
                {"rank": rank, "host": host, "env_steps": steps}
                for rank, (host, steps) in enumerate(shares, settings.learners)
            ],
            "policy": "best" if self.evaluator.better_than_last(server.steps) else "last",
            "eval": closing and closing.digest,
            "controller": _versus(closing, self.evaluator.controller_score),
            "best_eval": self.evaluator.state.best,
            "multipliers": {key: one.integral for key, one in self.penalties.multipliers.items()},
            "left_out": self.evaluator.left_out(closing) if closing else [],
            "learning": learning,
        }


def _versus(closing: EvalResult | None, controller: Score | None) -> dict[str, Any] | None:
    """The controller's score on the closing episodes, and by how much the policy leads there."""
    if closing is None or controller is None:
        return None
    pairs = zip(closing.score.returns, controller.returns, strict=True)
    leads = [ours - theirs for ours, theirs in pairs]
    return digest(controller) | {"lead": statistics.fmean(leads), "lead_interval": interval(leads)}
