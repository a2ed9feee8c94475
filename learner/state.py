"""Everything that a run has learnt and counted, as parts that save and restore themselves."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from learner.evaluation.evaluator import Evaluator
from learner.evaluation.task import EvalSetup
from learner.replay.late_masks import LateMasks
from learner.replay.origin import Origin
from learner.replay.sampler import Sampler
from learner.report.stats import RunStats
from learner.server import credit
from learner.server.open_episodes import OpenEpisodes
from learner.server.opponent_pool import OpponentPool
from learner.server.parameter_noise import ParameterNoise
from learner.server.parameter_server import ParameterServer
from learner.setup.run_spec import RunSpec
from learner.updates.updater import Updater
from paramserver.core.arrays import Params
from paramserver.core.comm.messages import Chunk
from paramserver.core.formats.files import LAST, POLICY
from paramserver.core.policy import policy


class RunState:
    def __init__(
        self,
        spec: RunSpec,
        episodes: OpenEpisodes,
        updater: Updater,
        sampler: Sampler,
        origin: Origin,
        saved: Mapping[str, Any],
        eval_setup: EvalSetup,
    ) -> None:
        """`saved` comes from `storage/restore.py`. The parts given are restored already."""
        self.spec, self.episodes, self.updater, self.sampler = spec, episodes, updater, sampler
        self.settings = settings = spec.settings
        self.origin = origin
        self.masks = LateMasks(sampler, [one.actions.choices for one in spec.policies], saved)
        self.noise = ParameterNoise(spec.actor, sum(settings.noise_scale) / 2, saved)
        # New networks are the same whether or not the origin is settled yet, as in a resumed run.
        weights, has_learnt = updater.first_weights(), saved.get("updates") or settings.init_from
        self.server = ParameterServer(
            credit.rule_for(settings, sampler.round_steps, sampler.round_rows),
            sampler.update_ratio,
            self.for_explorers(weights) if has_learnt else self.noise.attach(weights),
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
            self.sampler.add(self.origin.subtract(self.masks.complete(ready.rows)))
            self.episodes.add(ready.rows)
            self.stats.stored(ready)
        return ready

    def for_explorers(self, weights: Params) -> Params:
        return self.noise.attach(self.origin.for_explorers(weights))

    def policy_file(self) -> bytes:
        every = self.server.weights.get("policies", [self.server.weights])
        each = []
        for one, weights, masked in zip(self.spec.policies, every, self.masks.given, strict=True):
            spec = replace(one.actor.spec, needs_masks=masked and one.env.mask_key is None)
            each.append(policy.Policy(spec, {k: weights[k] for k in ("network", "normalizer")}))
        by_agent = dict(zip(self.spec.separate, each, strict=False))
        return policy.to_bytes(policy.SeparatePolicies(by_agent) if by_agent else each[0])

    def last_policy(self) -> dict[str, Any]:
        """The `policy` file, with its `env_steps` and `updates`.

        If an evaluation reached the target, its policy counts, though training went on.
        """
        counts = {"env_steps": self.server.steps, "updates": self.server.updates}
        return self.evaluator.at_target or {"policy": self.policy_file(), **counts}

    def chosen_policy(self) -> dict[str, Any]:
        """As `last_policy`, for the one that the user gets."""
        return self.evaluator.better_than_last(self.server.steps) or self.last_policy()

    def policy_files(self) -> dict[str, bytes | None]:
        """The content of each, or None for one that the run's folder must not have."""
        last = self.last_policy()["policy"]
        if (best := self.evaluator.better_than_last(self.server.steps)) is None:
            return {POLICY: last, LAST: None}
        return {LAST: last, POLICY: best["policy"]}

    def save(self) -> dict[str, Any]:
        """Fields of a checkpoint's `Manifest`. Call it only while no update is running."""
        settings = self.spec.describe(**self.sampler.chosen)
        saved: dict[str, Any] = {"settings": settings, "stated": self.spec.stated}
        saved |= {"env": self.spec.env, "spaces": self.spec.spaces}
        saved |= {"origin": self.origin.values.copy(), "masked": list(self.masks.given)}
        learning = self.updater, self.sampler, self.noise, self.server, self.opponents
        for part in (*learning, self.episodes, self.stats, self.evaluator):
            saved |= part.save()
        return saved
