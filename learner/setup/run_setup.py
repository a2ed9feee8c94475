"""The code that carries out a plan: its algorithm, and each policy's encoders and actor."""

import itertools
from functools import cached_property

import numpy as np

from learner.algorithms.base import Shapes
from learner.networks.encoder import Encoder
from learner.networks.network import Reader
from learner.replay import capacity, goals
from learner.replay.multipliers import Multiplier
from learner.replay.sampler import Sampler
from learner.replay.sequences import IN_SEQUENCES
from learner.setup import cost
from learner.setup.user_code import UserCode, title
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.config.run_plan import PolicyPlan, RunPlan
from paramserver.core.policy.actor import Actor, PolicySpec
from paramserver.core.policy.inputs import PartPreprocessor, Preprocessor

# A smaller update takes one core under about 2 ms, and the learners' exchanges take half of that.
_LEAST_SHARED_WORK = 8e6


class RunSetup:
    def __init__(self, plan: RunPlan, code: UserCode) -> None:
        self.plan, self.code = plan, code
        self.settings, self.env = plan.settings, plan.env
        self.algorithm = code.algorithm(self.settings.algo)
        self.algorithm_name = title(self.settings.algo, self.algorithm)
        self.policies = [PolicySetup(self, policy) for policy in plan.policies]
        self.work = max(policy.work for policy in self.policies)
        # How many of the job's learners compute.
        self.learners = self.settings.learners if self.work >= _LEAST_SHARED_WORK else 1


class PolicySetup(PolicyPlan):
    def __init__(self, run: RunSetup, policy: PolicyPlan) -> None:
        super().__init__(run.settings, policy.env, policy.agent)
        self.run, self.settings = run, run.settings
        if self.settings.her:
            goals.goal_leaves(self.layout)
        name = self.settings.network
        network = run.code.network(str(name)) if name else None
        kind = Preprocessor if network is None else PartPreprocessor
        # Those of the actor and of the critic.
        self.preprocessors = [kind(self.layout, self.seen), kind(self.layout, self.critic_sees)]
        if self.central:  # The user's encoder was not written for it.
            self.preprocessors[1] = Preprocessor(self.layout, self.critic_sees, *self.central)
        empty = self.layout.empty(1, self.settings.frame_stack)
        obs, critic_obs = (preprocess(np, empty, None) for preprocess in self.preprocessors)
        self.encoder = None if network is None else Encoder(network, self.seen, obs.parts)
        of_critic = None if self.central else self.encoder
        if of_critic is not None and self.critic_sees is not self.seen:
            of_critic = Encoder(network, self.critic_sees, critic_obs.parts)
        self.shapes = Shapes(
            self.actions,
            actor=Reader(run.plan.actor, obs, self.encoder, self.preprocessors[0].convolutions),
            critic=Reader(
                run.plan.critic, critic_obs, of_critic, self.preprocessors[1].convolutions
            ),
        )

    @property
    def env_setup(self) -> EnvSetup:
        return EnvSetup(
            self.observed,
            self.env.mask_key,
            exact=self.settings.deterministic,
            log_info=self.settings.info_keys,
            costs=tuple(self.settings.limits or ()),
            keep_info=self.settings.her,
            central=self.central,
        )

    @cached_property
    def actor(self) -> Actor:
        """Tracing the user's encoder runs JAX, which must have been set up."""
        network = self.run.plan.actor
        spec = PolicySpec(
            observation_space=self.seen,
            action_space=self.env.action_space,
            head=str(self.run.algorithm.head(self.actions)),
            activation=network.activation,
            frame_stack=self.settings.frame_stack,
            mask_key=self.env.mask_key,
            mask_space=self.env.mask_space,
            encoder=self.encoder.graph if self.encoder else None,
            recurrent=network.recurrent,
            recurrent_size=network.recurrent_size,
            spaces_from_logs=self.settings.env is None,
        )
        return Actor(spec)

    def sampler(
        self,
        masked: bool,
        relabelling: goals.Goals | None,
        multipliers: dict[str, Multiplier] | None = None,
    ) -> Sampler:
        settings, algorithm = self.settings, self.run.algorithm
        kind = IN_SEQUENCES[algorithm.sampler] if settings.recurrent else algorithm.sampler
        return kind(
            settings,
            capacity.columns(settings, self, masked),
            algorithm(settings, self.shapes).updates_in,
            relabelling,
            self.env.transitions_per_step / len(self.run.policies),
            multipliers or {},
        )

    @property
    def work(self) -> float:
        """About how many multiplications a batch takes in the widest layer."""
        settings = self.settings
        widths = [self.layout.width * settings.frame_stack, *settings.net_arch]
        widths += [0, *(settings.critic_net_arch or ())]
        widest = max(a * b for a, b in itertools.pairwise(widths))
        widest = max(widest, self.encoder.size if self.encoder else 0)
        of_images = cost.pixels(self, settings.frame_stack) * cost.MULTIPLICATIONS_PER_PIXEL
        return settings.batch_size * max(widest, of_images)
