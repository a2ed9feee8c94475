"""All that follows from a run's settings and its env's spaces."""

import itertools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from learner.algorithms.base import Shapes
from learner.networks.encoder import Encoder
from learner.replay import goals, ring
from learner.replay.sampler import Sampler
from learner.replay.separate import SeparateSamplers
from learner.replay.sequences import IN_SEQUENCES
from learner.setup.resolve_settings import Values, title
from learner.setup.user_code import UserCode
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.config import toml_file
from paramserver.core.config.settings import OF_THE_COMMAND, Settings
from paramserver.core.policy.actor import Actor, PolicySpec
from paramserver.core.policy.inputs import PartPreprocessor, Preprocessor
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space

_WORK_PER_PIXEL = 100
# A smaller update takes one core under about 2 ms, and the learners' exchanges take half of that.
_LEAST_SHARED_WORK = 8e6


class RunSpec:
    def __init__(
        self, values: Values, env: EnvDescription, code: UserCode, stated: Iterable[str] = ()
    ) -> None:
        """`values` are the resolved settings, without those that the run does not read.

        `stated` names those that the user chose. With a policy for each agent, the spaces and
        networks here are the first agent's, and `separate` has a spec for each.
        """
        self._values, self.code, self.stated = values, code, sorted(stated)
        self.settings = settings = Settings(**values)
        self.env = env = env.with_readings(settings.image_size)
        self.actions = ActionLayout(env.action_space)
        whole = env.observation_space
        seen = whole.only(settings.observation_keys)
        critic_keys = settings.critic_observation_keys
        critic_sees = seen if critic_keys is None else whole.only(critic_keys)
        self.spaces: tuple[Space, ...] = (seen, critic_sees)
        if settings.her:
            self.spaces += (env.observation_space.only(("achieved_goal", "desired_goal")),)
            goals.goal_leaves(ObservationLayout(*self.spaces))
        self._observed = self.spaces
        central = (env.central_space(),) if settings.central_critic else ()
        self._central, self.spaces = central, self.spaces + central
        self.layout = ObservationLayout(*self.spaces)
        self.algorithm = code.algorithm(settings.algo)
        self.algorithm_name = title(settings.algo, self.algorithm)

        network = code.network(str(settings.network)) if settings.network else None
        preprocessor = Preprocessor if network is None else PartPreprocessor
        self.preprocessors = [preprocessor(self.layout, space) for space in (seen, critic_sees)]
        if central:  # The user's encoder was not written for it.
            self.preprocessors[1] = Preprocessor(self.layout, critic_sees, *central)
        empty = self.layout.empty(1, settings.frame_stack)
        obs, critic_obs = (preprocess(np, empty, None) for preprocess in self.preprocessors)
        self.encoder = of_critic = None if network is None else Encoder(network, seen, obs.parts)
        if central:
            of_critic = None
        elif network is not None and critic_sees is not seen:
            of_critic = Encoder(network, critic_sees, critic_obs.parts)
        convolutions = tuple(preprocess.convolutions for preprocess in self.preprocessors)
        self.shapes = Shapes(obs, critic_obs, self.actions, (self.encoder, of_critic), convolutions)

    @cached_property
    def separate(self) -> dict[str, "RunSpec"]:
        if self.settings.policies != "separate":
            return {}
        values = {**self._values, "policies": None}
        views = zip(self.env.names, self.env.by_agent, strict=True)
        return {name: RunSpec(values, view, self.code) for name, view in views}

    @property
    def policies(self) -> list["RunSpec"]:
        return list(self.separate.values()) or [self]

    @property
    def env_setup(self) -> EnvSetup:
        settings = self.settings
        read = settings.deterministic, settings.log_info, settings.her, self._central
        return EnvSetup(self._observed, self.env.mask_key, *read)

    @cached_property
    def actor(self) -> Actor:
        """Tracing the user's encoder runs JAX, which must have been set up."""
        settings = self.settings
        spec = PolicySpec(
            observation_space=self.spaces[0],
            action_space=self.env.action_space,
            head=str(self.algorithm.head(self.actions)),
            activation=settings.activation_fn,
            frame_stack=settings.frame_stack,
            mask_key=self.env.mask_key,
            mask_space=self.env.mask_space,
            encoder=self.encoder.graph if self.encoder else None,
            recurrent=settings.recurrent,
            recurrent_size=settings.recurrent_size,
        )
        return Actor(spec)

    def describe(self, **chosen: Any) -> dict[str, Any]:
        """The settings as `config.toml` holds them."""
        values = self._values | chosen
        return toml_file.describe({k: v for k, v in values.items() if k not in OF_THE_COMMAND})

    def sampler(self, masked: bool, relabelling: goals.Goals | None) -> Sampler:
        rows, agents = self.env.transitions_per_step, self.separate
        if not agents:
            return self._sampler(masked, relabelling, rows)
        each: dict[str, Any] = {
            k: v._sampler(masked, None, rows / len(agents)) for k, v in agents.items()
        }
        return SeparateSamplers(each, self.settings.rollout_steps * self.settings.envs * rows)

    def _sampler(self, masked: bool, relabelling: goals.Goals | None, rows: float) -> Sampler:
        settings, sampler = self.settings, self.algorithm.sampler
        columns = ring.schema(
            self.layout, self.actions, masked, settings.her, self.actor.carry_width
        )
        sampler = IN_SEQUENCES[sampler] if settings.recurrent else sampler
        updates_in = self.algorithm(settings, self.shapes).updates_in
        return sampler(settings, columns, updates_in, relabelling, rows)

    @property
    def learners(self) -> int:
        """How many of the job's learners compute."""
        work = max(policy.work for policy in self.policies)
        return self.settings.learners if work >= _LEAST_SHARED_WORK else 1

    @property
    def work(self) -> float:
        """About how many multiplications a batch takes in the widest layer."""
        settings = self.settings
        widths = [self.layout.width * settings.frame_stack, *settings.net_arch]
        pixels = sum(
            math.prod(leaf.image_shape) for leaf in self.layout.leaves if leaf.space.is_image
        )
        widths += [0, *(settings.critic_net_arch or ())]
        widest = max(a * b for a, b in itertools.pairwise(widths))
        widest = max(widest, self.encoder.size if self.encoder else 0)
        return settings.batch_size * max(widest, pixels * settings.frame_stack * _WORK_PER_PIXEL)
