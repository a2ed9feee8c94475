"""Everything that a run has learnt and counted, as parts that save and restore themselves."""

from collections.abc import Mapping
from typing import Any

from learner.evaluation.evaluator import Evaluator
from learner.evaluation.task import EvalSetup
from learner.replay.sampler import Sampler
from learner.report.stats import RunStats
from learner.server import credit
from learner.server.open_episodes import OpenEpisodes
from learner.server.opponent_pool import OpponentPool
from learner.server.parameter_noise import ParameterNoise
from learner.server.parameter_server import ParameterServer
from learner.setup.run_spec import RunSpec
from learner.updates.updater import Updater
from paramserver.core.comm.messages import Chunk
from paramserver.core.policy import policy


class RunState:
    def __init__(
        self,
        spec: RunSpec,
        episodes: OpenEpisodes,
        updater: Updater,
        sampler: Sampler,
        saved: Mapping[str, Any],
        eval_setup: EvalSetup,
    ) -> None:
        """`saved` comes from `storage/restore.py`. The parts given are restored already."""
        self.spec, self.episodes, self.updater, self.sampler = spec, episodes, updater, sampler
        self.settings = settings = spec.settings
        self.noise = ParameterNoise(spec.actor, sum(settings.noise_scale) / 2, saved)
        self.server = ParameterServer(
            credit.rule_for(settings, sampler.round_steps, sampler.round_rows),
            sampler.update_ratio,
            self.noise.attach(updater.first_weights()),
            budget=settings.steps,
            random_until=0 if settings.init_from else settings.learning_starts,
            saved=saved,
        )
        self.stats = RunStats(spec, saved)
        self.evaluator = Evaluator(settings, self.server.rule, eval_setup, saved)
        self.opponents = OpponentPool(settings.self_play, saved)

    @property
    def progress(self) -> float:
        """How far schedules have come: by steps or by time, whichever is further."""
        steps, seconds = self.settings.steps, self.settings.max_seconds
        by_time = self.stats.seconds / seconds if seconds else 0
        return min(max(self.server.steps / steps if steps else 0, by_time), 1.0)

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        self.stats.arrived(explorer, chunk, self.server.updates)
        if (ready := self.server.accept(explorer, chunk)) is not None:
            self.sampler.add(ready.rows)
            self.episodes.add(ready.rows)
            self.stats.stored(ready)
        return ready

    def policy_file(self) -> bytes:
        every = self.server.weights.get("policies", [self.server.weights])
        each = [
            policy.Policy(spec.actor.spec, {k: weights[k] for k in ("network", "normalizer")})
            for spec, weights in zip(self.spec.policies, every, strict=True)
        ]
        by_agent = dict(zip(self.spec.separate, each, strict=False))
        return policy.to_bytes(policy.SeparatePolicies(by_agent) if by_agent else each[0])

    def last_policy_file(self) -> bytes:
        """If an evaluation reached the target, its policy counts, though training went on."""
        at_target = self.evaluator.at_target
        return at_target["policy"] if at_target else self.policy_file()

    def save(self) -> dict[str, Any]:
        """Fields of a checkpoint's `Manifest`. Call it only while no update is running."""
        settings = self.spec.describe(**self.sampler.chosen)
        saved: dict[str, Any] = {"settings": settings, "stated": self.spec.stated}
        saved |= {"env": self.spec.env, "spaces": self.spec.spaces}
        learning = self.updater, self.sampler, self.noise, self.server, self.opponents
        for part in (*learning, self.episodes, self.stats, self.evaluator):
            saved |= part.save()
        return saved
