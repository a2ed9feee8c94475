"""What the loop asks of a sampler: it stores rows, and makes the batches of one compiled call."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from learner.replay import ring
from learner.replay.buffer import ReplayBuffer
from learner.replay.discount import discount, horizons, summed_steps
from learner.replay.goals import Goals
from learner.replay.reward_normalizer import RewardNormalizer
from learner.replay.transitions import Sample, recorded, transitions
from learner.server.update_ratio import UpdateRatio
from paramserver.core import seeds
from paramserver.core.arrays import Array, Columns
from paramserver.core.config.settings import Settings
from paramserver.core.errors import InputError
from paramserver.core.formats import from_dict
from paramserver.core.system import resources

# What rank 0 needs beside the rows.
_BASE_BYTES = 500 * 2**20
# For each row: the sum tree at its sparsest, and hindsight's indices with a small info.
_PRIORITY_BYTES, _HINDSIGHT_BYTES = 32, 100


@dataclass
class Sampler(ABC):
    """`updates_in` is the algorithm's method of that name. `goals` is there for hindsight.

    `rows_per_step` is how many transitions an env's step gives while all agents are present.
    """

    _settings: Settings
    _columns: ring.Schema
    _updates_in: Callable[[int], int]
    _goals: Goals | None = None
    _rows_per_step: float = 1
    # Whether every learner gets all rows of a call. They then share each minibatch.
    whole_batches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """A subclass goes on to make `buffer` and `update_ratio`."""
        self.buffer: ReplayBuffer
        self.update_ratio: UpdateRatio
        # Each env's steps in a round, or None if explorers collect while the learner updates.
        self.round_steps: int | None = None
        # The transitions that a round must have.
        self.round_rows = 0
        # The settings that it has worked out for itself.
        self.chosen: dict[str, Any] = {}
        self.rng = np.random.default_rng(seeds.derive(self._settings.seed, "replay"))
        self.rewards = RewardNormalizer()
        self._longest_episode = 0
        self._row_bytes = ring.row_bytes(self._columns)
        self._index_bytes = self._settings.prioritized * _PRIORITY_BYTES
        self._index_bytes += self._settings.her * _HINDSIGHT_BYTES

    @property
    def replay_size(self) -> int:
        return len(self.buffer)

    def gamma(self, progress: float) -> float:
        bounds = horizons(self.buffer.columns["action"].shape[1], self._settings.her)
        return discount(self._settings.gamma, bounds, progress, self._longest_episode)

    @abstractmethod
    def next(self, progress: float) -> tuple[Sample, Array]:
        """Batches of shape (updates, rows, ...), and the slots that they came from."""

    @abstractmethod
    def example(self) -> Sample:
        """Zeros in the form that `next` gives. It needs no rows."""

    def add(self, rows: Columns) -> None:
        count, most = len(rows["reward"]), self.buffer.capacity
        self._longest_episode = max(self._longest_episode, int(rows["step"].max(initial=0)) + 1)
        for first in range(0, count, most):
            part = rows if count <= most else {k: v[first : first + most] for k, v in rows.items()}
            self._added(part, *self.buffer.add(part))

    def add_masks(self, choices: list[int]) -> None:
        """For an env that gives its first mask after the start. `choices` are each policy's."""
        self.buffer.add_masks(max(choices))

    def _added(self, rows: Columns, slots: Array, ended: Array) -> None:  # noqa: B027
        """`ended` are the slots of rows that are now known to end their episode."""

    def set_priorities(self, slots: Array, errors: Array) -> None:  # noqa: B027
        """`errors` are the TD errors of the batches that came from `slots`."""

    def save(self) -> dict[str, Any]:
        """Everything but the rows, which a checkpoint copies from `buffer`."""
        memory: dict[str, Any] = {"rng": json.dumps(self.rng.bit_generator.state)}
        memory["rewards"] = asdict(self.rewards)
        memory["longest_episode"] = self._longest_episode
        return {"memory": memory, "first_row": self.buffer.start}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.buffer.start = self.buffer.end = saved.get("first_row", 0)
        for rows in itertools.chain(saved.get("rows", ()), saved.get("borrowed_rows", ())):
            self.add(ring.complete(rows, self.buffer.schema))
        self.remember(saved.get("memory", {}))

    def remember(self, memory: Mapping[str, Any]) -> None:
        """Restores what `save` put under `memory`, once the rows are back."""
        self.rewards = from_dict.build(RewardNormalizer, memory.get("rewards", {}))
        self._longest_episode = memory.get("longest_episode", self._longest_episode)
        if "rng" in memory:
            self.rng.bit_generator.state = json.loads(memory["rng"])

    def _normalise(self, sample: Sample, gamma: float, rescale: bool) -> None:
        """Puts the rewards in the learner's units, and says in each row what those are."""
        reward, left, scale = sample["reward"], sample["discount"], 1.0
        if self._settings.normalize_rewards:
            self.rewards.observe(reward, left, gamma)
            scale = self.rewards.scale(self._form(gamma)[1]) if rescale else 1.0
            reward = self.rewards.centre(reward, left) / scale
        # Until here both were float64, in which a large constant in the rewards cancels.
        sample["reward"], sample["discount"] = reward.astype(np.float32), left.astype(np.float32)
        sample["reward_scale"] = np.full(reward.shape, scale, np.float32)
        sample["value_shift"] = np.full(reward.shape, self.rewards.shift, np.float32)

    def _transitions(self, rows: ring.Ring, slots: Array, gamma: float) -> Sample:
        return transitions(rows, slots, recorded(rows), *self._form(gamma))

    def _form(self, gamma: float) -> tuple[float, int, int]:
        """A transition's discount, its steps and its frames."""
        return gamma, summed_steps(self._settings.n_step, gamma), self._settings.frame_stack

    def _zeros(self, shape: tuple[int, int], **more: type) -> Sample:
        empty = self._transitions(self.buffer, np.zeros(0, np.intp), 0)
        zeros = jax.tree.map(lambda x: np.zeros((*shape, *x.shape[1:]), x.dtype), empty)
        more |= dict.fromkeys(("reward", "discount", "reward_scale", "value_shift"), np.float32)
        return {**zeros, **{name: np.zeros(shape, dtype) for name, dtype in more.items()}}

    def _rows_that_fit(self) -> int:
        room = max(resources.memory() * 0.9 - _BASE_BYTES, resources.memory() * 0.1)
        return min(int(room // (self._row_bytes + self._index_bytes)), ring.MAX_CAPACITY)

    def _require_room(self, rows: int, name: str, rows_per_unit: int = 1) -> None:
        if rows > self._rows_that_fit():
            size = rows * (self._row_bytes + self._index_bytes)
            raise InputError(
                f"{rows:,} transitions need {size / 2**30:,.1f} GiB, and this "
                f"job may use {resources.memory() / 2**30:.1f} GiB. A {name} of "
                f"{rounded_down(self._rows_that_fit() // rows_per_unit)} fits."
            )


def shaped(flat: Sample, shape: tuple[int, ...]) -> Sample:
    return dict(jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), flat))


def rounded_down(number: int) -> int:
    """To two significant digits."""
    digits = str(max(number, 1))
    return int(digits[:2].ljust(len(digits), "0"))
