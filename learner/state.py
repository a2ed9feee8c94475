"""Everything that a run has learnt and counted: built at its start, and saved in checkpoints."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from learner.evaluation.evaluator import Evaluator
from learner.replay import demos, ring
from learner.replay.buffer import ReplayBuffer
from learner.replay.goals import Goals
from learner.report.stats import RunStats
from learner.server import parameter_noise
from learner.server.credit import AsyncCredit, CreditRule, RoundCredit
from learner.server.open_episodes import MAX_REPLAYED, OpenEpisodes
from learner.server.parameter_server import ParameterServer
from learner.server.update_ratio import UpdateRatio
from learner.setup.run_spec import RunSpec
from learner.storage import checkpoints, restore
from learner.storage.checkpoints import Checkpoint, Manifest, Segment
from learner.updates.updater import Updater
from paramserver.core.comm import env_calls
from paramserver.core.comm.messages import Call, Chunk, LearnerBatch, Start
from paramserver.core.config import toml_file
from paramserver.core.config.settings import OF_THE_COMMAND
from paramserver.core.policy import policy
from paramserver.core.policy.networks import Params
from paramserver.core.spaces.observations import Columns


class GoalEnv(Protocol):
    compute_reward: Any
    compute_terminated: Any

    def call(self, call: Call) -> None: ...

    def close(self) -> None: ...


class RunState:
    """Building one reads files and writes none. `starts` needs nothing that `prepare` makes."""

    def __init__(self, plan: RunSpec, saved: Checkpoint | None, say: Callable[[str], None]) -> None:
        self.plan, self.settings, self.saved = plan, plan.settings, saved
        self._networks = saved or restore.other_run("init_from", plan, say)
        self._rows = saved or restore.other_run("replay_from", plan, say)
        self._old = old = saved and saved.manifest
        self._calls = env_calls.unpack_all(old.calls) if old else []
        self._began = time.monotonic() - (old.seconds if old else 0)
        self.noise_gain = old.noise_gain if old else parameter_noise.FIRST_GAIN
        self.goal_env: GoalEnv | None = None
        self.new_demos: Columns | None = None

        # A borrowed replay's episodes keep their numbers, and their seeds are not used again.
        episodes = self._rows.manifest.episodes if self._rows else []
        exact = self.settings.deterministic
        if not old:
            episodes = OpenEpisodes(0, plan.layout, False, episodes).save()
        self.episodes = OpenEpisodes(plan.envs, plan.layout, exact, episodes)
        if old and self.episodes.inexact:
            say(
                "the open episodes cannot be replayed: the number of envs has changed, the run was "
                f"not deterministic, or one is over {MAX_REPLAYED:,} steps long. They are closed "
                "as truncated, and the run goes on."
            )

    def starts(self) -> list[Start]:
        """One for each explorer. Env number n belongs to explorer n % explorers."""
        plan, settings = self.plan, self.settings
        episodes = self.episodes.save()[: plan.envs]
        made = env_calls.pack_all(self._calls)
        return [
            Start(
                policy_spec=plan.policy_spec,
                spaces=plan.spaces,
                episodes=episodes[explorer :: settings.explorers],
                calls=made,
                noise=settings.action_noise,
                noise_scale=settings.noise_scale,
                exact=settings.deterministic,
                evaluates=settings.eval_every != 0,
                keep_info=settings.her,
                log_info=settings.log_info,
            )
            for explorer in range(settings.explorers)
        ]

    def prepare_networks(self, device: Any) -> None:
        plan, settings, old = self.plan, self.settings, self._old
        self.updater = Updater(plan, device)
        if self._networks is not None:
            restore.load_networks(self.updater, self._networks, plan, borrowed=not old)
        self.server = ParameterServer(
            self._rule(),
            self._pace(),
            self._for_explorers(self.updater.first_weights()),
            budget=settings.steps,
            random_until=0 if settings.init_from else settings.learning_starts,
            steps=old.steps if old else 0,
            updates=old.updates if old else 0,
            calls=tuple(self._calls),
        )
        self.tally = RunStats(settings.explorers, old.tally if old else {})
        judged = dict(old.referee) if old else {}
        if old and restore.asks_for_more(old.settings, plan.values):
            judged["winner"] = None
        self.referee = Evaluator(settings, self.server.rule, judged)

    def prepare_memory(self, masked: bool) -> None:
        plan, settings, goals = self.plan, self.settings, None
        if (env := self.goal_env) is not None:
            for call in self._calls:
                env.call(call)
            goals = Goals(plan.layout, env.compute_reward, env.compute_terminated)
        columns = ring.schema(plan.layout, plan.actions, masked, settings.her)
        self.memory = ReplayBuffer(settings, columns, plan.capacity, goals)
        if (
            self.saved
            and settings.demos
            and self.saved.manifest.settings.get("demos") == settings.demos
        ):
            kept = checkpoints.read_rows(self.saved.folder / checkpoints.DEMOS)
            self.memory.keep_demos(demos.complete(kept, columns))
        elif settings.demos:
            demo_ring = self.memory.keep_demos(
                demos.read(settings.demos, plan.layout, plan.actions, columns)
            )
            self.new_demos = demo_ring.export(0, len(demo_ring))
        if self._rows is not None:
            restore.load_rows(self.memory, self._rows)
        if self.saved is not None:
            self.memory.restore(self.saved.manifest.memory, self.saved.complete)

    def compile_ahead(self) -> None:
        plan, settings = self.plan, self.settings
        shape = plan.pace.call, settings.batch_size
        if plan.on_policy:
            shape = 1, settings.rollout_steps * plan.envs
        if plan.pace.high:
            blank = self.memory.blank(shape, plan.on_policy)
            self.updater.compile_ahead(self.updater.placement.slices(blank)[0])

    def _rule(self) -> CreditRule:
        explorers, width = self.settings.explorers, self.settings.envs_per_explorer
        if self.plan.quota is not None:
            return RoundCredit(explorers, width, self.plan.quota)
        # Small grants keep the run close to each step at which something is due.
        marks = (self.settings.eval_every, self.settings.save_every, self.settings.steps)
        nearest = min((n for n in marks if isinstance(n, int) and n), default=math.inf)
        return AsyncCredit(explorers, width, nearest / explorers / 8)

    def _pace(self) -> UpdateRatio:
        """A resumed run whose band has changed owes nothing for the steps that lie behind it."""
        pace, old = self.plan.pace, self._old
        if not old or old.steps <= pace.steps_before:
            return dataclasses.replace(pace, updates_before=old.updates if old else 0)
        same = old.pace[:2] == _band(pace) and self.saved is not None and self.saved.complete
        if self.plan.on_policy:
            same = same and old.pace[4] == self.plan.capacity
        steps, updates = old.pace[2:4] if same else (old.steps, old.updates)
        return dataclasses.replace(pace, steps_before=steps, updates_before=updates)

    def _for_explorers(self, weights: Params) -> Params:
        return {**weights, "noise_gain": self.noise_gain}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def progress(self) -> float:
        """How far schedules have come: by steps or by time, whichever is further."""
        steps, seconds = self.settings.steps, self.settings.max_seconds
        by_time = self.seconds / seconds if seconds else 0
        return min(max(self.server.steps / steps if steps else 0, by_time), 1.0)

    def policy_file(self) -> bytes:
        weights = {name: self.server.weights[name] for name in ("network", "normalizer")}
        return policy.to_bytes(policy.Policy(self.plan.policy_spec, weights))

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        """Returns what entered the replay."""
        self.tally.arrived(chunk, self.server.updates)
        ready = self.server.accept(explorer, chunk)
        if ready is not None:
            self.memory.add(ready.rows)
            self.episodes.add(ready.rows)
            self.tally.stored(ready)
        return ready

    def start_update(self) -> list[LearnerBatch]:
        """Returns what each extra learner must be sent."""
        plan, progress = self.plan, self.progress
        if plan.on_policy:
            sample, slots = self.memory.rollout(self.settings.rollout_steps * plan.envs)
        else:
            sample, slots = self.memory.sample(plan.pace.call, progress)
        if self.settings.action_noise == "parameter":
            stack = {name: column[0] for name, column in sample["obs"].items()}
            scale, weights = sum(self.settings.noise_scale) / 2, self.server.weights
            self.noise_gain = parameter_noise.adapt(
                self.noise_gain, scale, plan.actor, weights, stack, self.memory.rng
            )
        (ours, *theirs), started = self.updater.placement.slices(sample), self.server.started
        self.updater.start(ours, slots, progress, started)
        self.server.start_update()
        return [LearnerBatch(part, progress, started) for part in theirs]

    def finish_updates(self) -> None:
        while (update := self.updater.finished()) is not None:
            self.server.finish_update(self._for_explorers(update.weights))
            self.memory.learn(update.slots, update.errors)
            self.tally.updated(update.metrics, update.seconds)

    def call_envs(self, method: str, arguments: bytes) -> None:
        call = Call(method, arguments, self.episodes.clock)
        self.server.calls.append(call)
        if self.goal_env is not None:
            self.goal_env.call(call)

    @property
    def described(self) -> dict[str, Any]:
        """The settings as `config.toml` holds them."""
        values = self.plan.values
        return toml_file.describe({k: v for k, v in values.items() if k not in OF_THE_COMMAND})

    def manifest(self, segments: list[Segment], log_sizes: dict[str, int]) -> Manifest:
        """Call it only while no update is running."""
        server, pace = self.server, self.server.pace
        return Manifest(
            settings=self.described,
            env=self.plan.env,
            spaces=self.plan.spaces,
            state=self.updater.save(),
            steps=server.steps,
            updates=server.updates,
            seconds=self.seconds,
            pace=[*_band(pace), pace.steps_before, pace.updates_before, self.plan.capacity],
            noise_gain=self.noise_gain,
            calls=env_calls.pack_all(server.calls),
            episodes=self.episodes.save(),
            memory=self.memory.save(),
            tally=self.tally.save(),
            referee=self.referee.save(),
            log=dict(log_sizes),
            first_row=self.memory.ring.start,
            segments=segments,
        )


def _band(pace: UpdateRatio) -> list[str]:
    return [str(pace.low), str(pace.high)]
