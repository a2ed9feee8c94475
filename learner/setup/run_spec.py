"""All that follows from a run's settings and its env's spaces."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from learner.algorithms import ALGORITHMS
from learner.algorithms.base import Shapes
from learner.replay import goals, ring
from learner.replay.sampler import Sampler
from learner.setup.resolve_settings import Values
from paramserver.core.comm.messages import EnvDescription
from paramserver.core.config import toml_file
from paramserver.core.config.settings import OF_THE_COMMAND, Settings
from paramserver.core.policy.actor import Actor, PolicySpec
from paramserver.core.policy.networks import Preprocessor
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space

_WORK_PER_PIXEL = 100


class RunSpec:
    def __init__(self, values: Values, env: EnvDescription, stated: Iterable[str] = ()) -> None:
        """`values` are the resolved settings, without those that the run does not read.

        `stated` names those that the user chose.
        """
        self._values, self.env, self.stated = values, env, sorted(stated)
        self.settings = settings = Settings(**values)
        self.actions = ActionLayout(env.action_space)
        seen = env.observation_space.only(settings.observation_keys)
        critic_keys = settings.critic_observation_keys
        critic_sees = seen if critic_keys is None else env.observation_space.only(critic_keys)
        self.spaces: tuple[Space, ...] = (seen, critic_sees)
        if settings.her:
            self.spaces += (env.observation_space.only(("achieved_goal", "desired_goal")),)
            goals.goal_leaves(ObservationLayout(*self.spaces))
        self.layout = ObservationLayout(*self.spaces)
        self.preprocessors = [Preprocessor(self.layout, space) for space in (seen, critic_sees)]

        self.algorithm = ALGORITHMS[settings.algo]
        head, frames = str(self.algorithm.head(self.actions)), settings.frame_stack
        self.actor = Actor(
            PolicySpec(seen, env.action_space, head, settings.activation_fn, frames, env.mask_key)
        )
        obs, critic_obs = (p(np, self.layout.empty(1, frames), None) for p in self.preprocessors)
        self.shapes = Shapes(obs, critic_obs, self.actions)

    def describe(self, **chosen: Any) -> dict[str, Any]:
        """The settings as `config.toml` holds them."""
        values = self._values | chosen
        return toml_file.describe({k: v for k, v in values.items() if k not in OF_THE_COMMAND})

    def sampler(self, masked: bool, relabelling: goals.Goals | None) -> Sampler:
        columns = ring.schema(self.layout, self.actions, masked, self.settings.her)
        updates_in = self.algorithm(self.settings, self.shapes).updates_in
        return self.algorithm.sampler(self.settings, columns, updates_in, relabelling)

    @property
    def work(self) -> float:
        """About how many multiplications a batch takes in the widest layer."""
        settings = self.settings
        widths = [self.layout.width * settings.frame_stack, *settings.net_arch]
        pixels = sum(leaf.space.size for leaf in self.layout.leaves if leaf.space.is_image)
        widest = max(a * b for a, b in itertools.pairwise(widths))
        return settings.batch_size * max(widest, pixels * settings.frame_stack * _WORK_PER_PIXEL)
