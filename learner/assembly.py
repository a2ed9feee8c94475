"""Builds the parts of a run from its plan and its sources, and starts its ranks."""

import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from learner import extra_learners
from learner.demos.reader import Demos
from learner.evaluation.task import EvalSetup
from learner.ranks import RemoteRanks
from learner.replay.goals import GoalEnv, Goals
from learner.replay.handover import Handover
from learner.replay.origin import Origin
from learner.replay.penalties import Penalties
from learner.replay.replay import Replay
from learner.replay.replay_sampler import ReplaySampler
from learner.server.open_episodes import MAX_REPLAYED, OpenEpisodes
from learner.setup.run_setup import RunSetup
from learner.setup.user_code import is_users
from learner.state import RunState
from learner.storage import demo_copy, restore, stored_rows
from learner.storage.checkpoints import Say
from learner.storage.sources import Sources
from learner.updates import cards, devices, jax_setup
from learner.updates.updater import Updater
from paramserver.core.comm import env_calls
from paramserver.core.comm import messages as m
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.policy import matchup, policy

# Builds the env of a recipe and a slot number, for hindsight.
BuildEnv = Callable[[bytes, int], GoalEnv]
# How long a job that ends well, and any other, waits for the compiler.
_PATIENT, _HURRIED = 600.0, 10.0


@dataclass
class Assembly:
    """`build` also sets the last three fields."""

    setup: RunSetup
    sources: Sources
    start: restore.Beginning
    request: TrainRequest
    ranks: RemoteRanks
    cleanup: ExitStack
    say: Say
    goal_env: GoalEnv | None = None
    # Where the envs give their masks.
    mask_source: str | None = None
    demos: Demos | None = None

    def build(self, build_goal_env: BuildEnv) -> RunState:
        setup, settings, ranks = self.setup, self.setup.settings, self.ranks
        ranks.enlist(settings.explorers)
        # The learners of the host's earlier trainings have taken the cards before ours.
        card = cards.choose(settings.device, self.request.job.place_on_host * settings.learners, 0)
        jax_setup.configure(setup, card)
        self.cleanup.enter_context(extra_learners.connected(ranks, setup, card, self.say))
        # The explorers build their envs while the networks compile.
        episodes = self._start_explorers()
        updater = self._start_updater(card)
        layouts = [one.layout for one in setup.policies]
        origin = Origin(layouts, settings, self.start.parts.replay.origin)
        goals = self._goals(build_goal_env, origin) if settings.her else None
        readies = []
        if settings.env is not None:
            readies = ranks.gather(m.Ready, range(ranks.size))
            ranks.env()  # Spare ranks have only now shown theirs.
        self.mask_source = next(filter(None, (ready.mask_source for ready in readies)), None)
        penalties = Penalties(settings, self.start.parts.multipliers)
        replay = self._replay(origin, goals, penalties)

        eval_envs = [ready.eval_env for ready in readies if ready.eval_env]
        eval_setup = EvalSetup()
        if eval_envs:
            opponent = self.request.opponent
            eval_setup = EvalSetup.of(
                eval_envs[0], opponent, settings.self_play, settings.info_keys
            )
            eval_setup = replace(eval_setup, controller=self.request.controller)
        run = RunState(setup, episodes, updater, replay, penalties, eval_setup, self.start.parts)
        first_policy = _loaded(run)
        for env in eval_envs:
            if problem := matchup.misfit(first_policy, env) or env.unlike(eval_envs[0]):
                raise InputError(
                    f"the evaluation env ({env.name}) differs from the first env: {problem}. "
                    "Make them alike."
                )
        if replay.update_ratio.high or settings.demo_updates:
            examples = updater.placement.slices([one.example() for one in replay.samplers])[0]
            extra_learners.require_sendable(ranks, "a batch of one update", examples)
            updater.compile_ahead(examples)
            if settings.learning_starts >= (settings.steps or math.inf):
                self.say(
                    "learning_starts is not below steps, so nothing will be learnt from them. "
                    "Lower learning_starts, or raise steps."
                )
        return run

    def _start_explorers(self) -> OpenEpisodes:
        setup, settings, saved = self.setup, self.setup.settings, self.start.parts
        layout, agents = setup.policies[0].layout, len(setup.env.agents)
        episodes = OpenEpisodes(
            settings.envs, layout, settings.deterministic, saved.episodes, agents
        )
        if self.sources.last and episodes.inexact:
            self.say(
                "the episodes that were under way cannot go on exactly where they stopped: the "
                "number of envs has changed, the run was not deterministic, or an episode has "
                f"several agents or over {MAX_REPLAYED:,} steps. They are closed as truncated, and "
                "the run goes on."
            )
        current = episodes.current()[: settings.envs]
        policy_specs = [one.actor.spec for one in setup.policies]
        controller = self.request.controller
        env_setups = [replace(one.env_setup, controller=controller) for one in setup.policies]
        handover = saved.replay.samplers[0].handover if saved.replay.samplers else Handover()
        record = saved.controller
        for explorer in range(settings.explorers if settings.env else 0):
            start = m.Start(
                explorers=settings.explorers,
                policy_specs=policy_specs,
                setups=env_setups,
                episodes=current[explorer :: settings.explorers],
                calls=saved.server.calls,
                noise=settings.action_noise,
                noise_scale=settings.noise_scale,
                held_actions=settings.held_actions,
                evaluates=settings.eval_every != 0,
                self_play=settings.self_play,
                starts_at_random=not (settings.has_handover or settings.init_from),
                guidance=m.Guidance(handover.leash, record.level) if controller else None,
                shortfalls=[record.shortfalls.get(str(env), []) for env in range(settings.envs)],
            )
            self.ranks.send(explorer, start)
        return episodes

    def _start_updater(self, card: int) -> Updater:
        updater = Updater(self.setup, devices.local(self.setup.settings.device, card))

        def close(failure: type[BaseException] | None, *_: object) -> None:
            self.ranks.learner_is_stuck = not updater.close(_HURRIED if failure else _PATIENT)

        self.cleanup.push(close)
        restore.load_networks(updater, self.setup.plan, self.sources)
        if self.ranks.extra_learners:
            states = updater.save()
            extra_learners.require_sendable(self.ranks, "the networks' state", states)
            for learner in self.ranks.extra_learners:
                self.ranks.send(learner, m.LearnerState(states))
        updater.replicate()
        return updater

    def _goals(self, build: BuildEnv, origin: Origin) -> Goals:
        assert self.request.job.recipe is not None
        env = build(self.request.job.recipe, self.setup.settings.envs + self.ranks.size)
        self.goal_env = env
        self.cleanup.callback(env.close)
        for call in env_calls.unpack_all(self.start.parts.server.calls):
            env.call(call)
        layout = self.setup.policies[0].layout
        return Goals(layout, env.compute_reward, env.compute_terminated, origin.add)

    def _replay(self, origin: Origin, goals: Goals | None, penalties: Penalties) -> Replay:
        plan, policies, saved = self.setup.plan, self.setup.policies, self.start.parts.replay
        last, source = self.sources.last, self.sources.replay_from
        known = [True] if self.mask_source and len(policies) == 1 else saved.masked
        masked = bool(self.mask_source) or any(known)
        if source is not None:
            if masked and source is not last:
                stored_rows.require_masks(source, plan)
            masked |= any(source.manifest.parts.replay.masked)
        self.demos = demos = demo_copy.find(plan, self.sources, origin, masked, self.say)
        masked |= bool(demos and demos.masked)
        samplers = [one.sampler(masked, goals, penalties.multipliers) for one in policies]
        if demos and isinstance(samplers[0], ReplaySampler):
            samplers[0].add_demos(demos.pieces, demos.most)
        replay = Replay(samplers, [one.actions.choices for one in policies], origin, known)
        with files.reading(
            source.folder.parent if source else self.request.given.get("out"), "checkpoint"
        ):
            borrowed = map(origin.subtract, self.start.borrowed)
            replay.restore(saved, itertools.chain(self.start.rows, borrowed))
        return replay


def _loaded(run: RunState) -> policy.Policy:
    try:
        return policy.from_bytes(run.policy_file())
    except files.DamagedFileError:
        if is_users(run.settings.algo):
            raise InputError(
                f"what {run.setup.algorithm_name}.policy returns does not fit its head. Return the "
                "parameters of a policy_network() with the default outputs, and for a gaussian "
                "head add log_std to them."
            ) from None
        raise InputError(
            "this policy could not be loaded again: its images have over 1,024 channels, or its "
            "first outputs are not finite. Use a smaller frame_stack, or fewer channels."
        ) from None
