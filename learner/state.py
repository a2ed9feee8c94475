"""Everything that a run has learnt and counted, as parts that save and restore themselves."""

import copy
from collections.abc import Iterable
from dataclasses import replace

from learner.evaluation.evaluator import Evaluator
from learner.evaluation.ranking import EvalResult, Snapshot
from learner.evaluation.task import EvalSetup
from learner.replay.penalties import Penalties
from learner.replay.replay import Replay
from learner.report.stats import RunStats
from learner.server import credit
from learner.server.open_episodes import OpenEpisodes
from learner.server.opponent_pool import OpponentPool
from learner.server.parameter_noise import ParameterNoise
from learner.server.parameter_server import ParameterServer
from learner.setup.run_setup import RunSetup
from learner.storage.manifest import SavedParts
from learner.updates.updater import Updater
from paramserver.core.arrays import Params
from paramserver.core.comm.messages import Chunk, Guidance
from paramserver.core.formats.files import LAST, POLICY
from paramserver.core.policy import policy
from paramserver.core.policy.actor import Actor


class RunState:
    def __init__(
        self,
        setup: RunSetup,
        episodes: OpenEpisodes,
        updater: Updater,
        replay: Replay,
        penalties: Penalties,
        eval_setup: EvalSetup,
        saved: SavedParts,
    ) -> None:
        """The parts given are restored already."""
        self.setup, self.episodes, self.updater, self.replay = setup, episodes, updater, replay
        self.penalties = penalties
        self.settings = settings = setup.settings
        scale = sum(settings.noise_scale) / 2
        self.noise = ParameterNoise(setup.policies[0].actor, scale, saved.noise_gain)
        # New networks are the same whether or not the origin is settled yet, as in a resumed run.
        has_learnt = bool(saved.server.updates or settings.init_from)
        self.server = ParameterServer(
            credit.rule_for(settings, replay.samplers[0].round_steps, replay.round_rows),
            replay.update_ratio,
            self.for_explorers(updater.first_weights(), has_learnt),
            budget=settings.steps,
            random_until=0
            if settings.init_from or settings.demo_updates
            else settings.learning_starts,
            saved=saved.server,
            has_rows=bool(saved.server.steps and len(replay.buffer)),
            demo_updates=settings.demo_updates or 0,
        )
        self.stats = RunStats(setup, saved.stats)
        self.evaluator = Evaluator(
            settings, self.server.rule, eval_setup, saved.evaluator, penalties.evaluated
        )
        self.opponents = OpponentPool(settings.self_play, saved.opponents)
        self._controller = copy.deepcopy(saved.controller)

    @property
    def progress(self) -> float:
        """How far schedules have come: by `work` or by time, whichever is further."""
        (done, total), seconds = self.work, self.settings.max_seconds
        by_time = self.stats.seconds / seconds if seconds else 0
        return min(max(done / total if total else 0, by_time), 1.0)

    @property
    def work(self) -> tuple[int, int | None]:
        """The steps so far and in all, or the updates of a run that takes no steps."""
        if self.settings.is_offline:
            return self.server.started, self.settings.demo_updates
        return self.server.steps, self.settings.steps

    @property
    def guidance(self) -> Guidance | None:
        """Reading it moves the handover on, also while no batch is drawn."""
        leash = self.replay.samplers[0].handover(self.progress).leash
        if self.settings.controller is None:
            return None
        return Guidance(leash, self._controller.level)

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        self.stats.arrived(explorer, chunk, self.server.updates)
        if (ready := self.server.accept(explorer, chunk)) is not None:
            self._store(ready)
        return ready

    def accept_last(self, chunks: Iterable[tuple[int, Chunk]]) -> None:
        """The steps of a run that was stopped. Its next job completes a round that is open.

        Where a round must be collected whole, that job takes its steps again.
        """
        if self.settings.deterministic or self.server.rule.overlaps:
            self.stats.drop_open_round(sum(chunk.steps for _, chunk in chunks))
            return
        for explorer, chunk in chunks:
            self.accept(explorer, chunk)
        if (part := self.server.accept_open_round()) is not None:
            self._store(part)

    def _store(self, ready: Chunk) -> None:
        self.replay.add(ready.rows)
        self.episodes.add(ready.rows)
        self.stats.stored(ready)
        self.penalties.stored(ready, self.server.steps, self.progress)
        if ready.episodes:
            self.evaluator.state.lengths.add(ready.episodes["length"].tolist())
        if ready.episodes and self.settings.controller is not None:
            self._controller.add(ready.episodes, self.replay.samplers[0].handover(self.progress))

    def evaluated(self, result: EvalResult) -> None:
        """Only a new policy's score on the shared episodes says how training goes."""
        if not (result.closing or result.rescored):
            self.stats.evaluated(result)

    def for_explorers(self, weights: list[Params], has_learnt: bool = True) -> list[Params]:
        if has_learnt:
            weights = [self.replay.origin.for_explorers(own, i) for i, own in enumerate(weights)]
        return [own | {"noise_gain": self.noise.gain} for own in weights]

    def policy_file(self) -> bytes:
        each = {}
        policies = self.setup.policies, self.server.weights, self.replay.masked
        for one, weights, masked in zip(*policies, strict=True):
            spec = replace(one.actor.spec, needs_masks=masked and one.env.mask_key is None)
            each[one.agent] = Actor(spec), {k: weights[k] for k in ("network", "normalizer")}
        return policy.to_bytes(policy.Policy(each, policy.Provenance(self.server.steps)))

    def snapshot(self) -> Snapshot:
        return Snapshot(self.policy_file(), self.server.steps, self.server.updates)

    def last_policy(self) -> Snapshot:
        """If an evaluation reached the target, its policy counts, though training went on."""
        return self.evaluator.state.at_target or self.snapshot()

    def chosen_policy(self) -> Snapshot:
        """The one that the user gets."""
        return self.evaluator.better_than_last(self.server.steps) or self.last_policy()

    def policy_files(self) -> dict[str, bytes | None]:
        """The content of each, or None for one that the run's folder must not have."""
        last = self.last_policy().policy
        if (best := self.evaluator.better_than_last(self.server.steps)) is None:
            return {POLICY: last, LAST: None}
        return {LAST: last, POLICY: best.policy}

    def save(self) -> SavedParts:
        return SavedParts(
            server=self.server.save(),
            replay=self.replay.save(),
            stats=self.stats.save(),
            evaluator=self.evaluator.save(),
            episodes=self.episodes.current(),
            opponents=self.opponents.save(),
            noise_gain=self.noise.gain,
            multipliers=self.penalties.save(),
            controller=copy.deepcopy(self._controller),
        )
