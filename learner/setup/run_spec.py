"""All that follows from a run's settings and its env's spaces."""

import itertools
import math
from fractions import Fraction

import numpy as np

from learner.algorithms import ALGORITHMS
from learner.algorithms.base import Shapes
from learner.replay import goals, ring
from learner.server.update_ratio import UpdateRatio
from learner.setup.resolve_settings import Values
from paramserver.core.comm.messages import EnvDescription
from paramserver.core.config.settings import Settings
from paramserver.core.errors import InputError
from paramserver.core.policy.actor import Actor, PolicySpec
from paramserver.core.policy.networks import Preprocessor
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space
from paramserver.core.system import resources

_BUFFER_SIZE = 1_000_000
# What rank 0 needs beside the replay.
_BASE_BYTES = 500 * 2**20
_MOST_UPDATES_PER_CALL = 32
_WORK_PER_PIXEL = 100
_BYTES_PER_CALL = 8 * 2**20


class RunSpec:
    def __init__(self, values: Values, env: EnvDescription) -> None:
        self.env = env
        self.actions = ActionLayout(env.action_space)
        seen = env.observation_space.only(values["observation_keys"])
        critic_keys = values.get("critic_observation_keys")
        critic_sees = seen if critic_keys is None else env.observation_space.only(critic_keys)
        self.spaces: tuple[Space, ...] = (seen, critic_sees)
        if values.get("her"):
            self.spaces += (env.observation_space.only(("achieved_goal", "desired_goal")),)
            goals.goal_leaves(ObservationLayout(*self.spaces))
        self.layout = ObservationLayout(*self.spaces)
        self.views = Preprocessor(self.layout, seen), Preprocessor(self.layout, critic_sees)

        cls = ALGORITHMS[values["algo"]]
        self.on_policy = cls.on_policy
        self.envs = values["explorers"] * values["envs_per_explorer"]
        self._row_bytes = ring.row_bytes(ring.schema(self.layout, self.actions, False, False))
        if not cls.on_policy:
            values = {**values, "buffer_size": self._buffer_size(values["buffer_size"])}
        self.values = values
        self.settings = settings = Settings(**values)

        head = cls.head(self.actions)
        assert head is not None
        self.policy_spec = PolicySpec(
            seen, env.action_space, head, settings.activation_fn, settings.frame_stack
        )
        self.actor = Actor(self.policy_spec, self.layout)
        example = self.layout.empty(1, settings.frame_stack)
        inputs = (view(np, example, None) for view in self.views)
        self.algorithm, self.shapes = cls, Shapes(next(inputs), next(inputs), self.actions)

        # `quota` is each env's steps in a round, or None where credit flows freely.
        self.quota: int | None = None
        if cls.on_policy:
            self.quota = settings.rollout_steps
            rows = self.quota * self.envs
            # Frame stacks reach back into the rounds before.
            self.capacity = rows * (1 + math.ceil((settings.frame_stack - 1) / self.quota))
            self._require_room(self.capacity, "rollout_steps", self.capacity // self.quota)
            call = cls(settings, self.shapes).updates_in(rows)
            self.pace = UpdateRatio(Fraction(call, rows), Fraction(call, rows), call)
        else:
            self.capacity = settings.buffer_size
            self.pace = self._replay_pace()
            if settings.deterministic:
                steps = self.pace.call / self.pace.low if self.pace.low else 1000
                self.quota = math.ceil(min(steps, 1000) / self.envs)

    @property
    def work(self) -> float:
        """About how many multiplications a batch takes in the widest layer."""
        settings = self.settings
        widths = [self.layout.width * settings.frame_stack, *settings.net_arch]
        pixels = sum(
            math.prod(shape) for shape, kind in self.layout.columns.values() if kind is np.uint8
        )
        widest = max(a * b for a, b in itertools.pairwise(widths))
        return settings.batch_size * max(widest, pixels * settings.frame_stack * _WORK_PER_PIXEL)

    def _replay_pace(self) -> UpdateRatio:
        settings = self.settings
        low, high = (Fraction(str(ratio)) for ratio in settings.updates_per_step)
        batch_bytes = 2 * self._row_bytes * settings.frame_stack * settings.batch_size
        call = min(_MOST_UPDATES_PER_CALL, _BYTES_PER_CALL / batch_bytes)
        if settings.deterministic:
            high = low
        elif settings.steps is not None:
            # Updates come in whole calls, so a short run takes short ones.
            call = min(call, float(low or high) * (settings.steps - settings.learning_starts) / 50)
        return UpdateRatio(low, high, 2 ** int(math.log2(max(call, 1))), settings.learning_starts)

    def _rows_that_fit(self) -> int:
        room = max(resources.memory() * 0.9 - _BASE_BYTES, resources.memory() * 0.1)
        return min(int(room // self._row_bytes), ring.MAX_CAPACITY)

    def _buffer_size(self, wanted: int | None) -> int:
        if wanted is None:
            return min(_BUFFER_SIZE, _rounded_down(self._rows_that_fit() // 2))
        self._require_room(wanted, "buffer_size", 1)
        return wanted

    def _require_room(self, rows: int, name: str, rows_per_unit: int) -> None:
        if rows > self._rows_that_fit():
            raise InputError(
                f"{rows:,} transitions need {rows * self._row_bytes / 2**30:,.1f} GiB, and this "
                f"job may use {resources.memory() / 2**30:.1f} GiB. A {name} of "
                f"{_rounded_down(self._rows_that_fit() // rows_per_unit)} fits."
            )


def _rounded_down(number: int) -> int:
    digits = str(max(number, 1))
    return int(digits[:2].ljust(len(digits), "0"))
