"""What the loop asks of a sampler: it stores rows, and makes the batches of one compiled call."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import jax
import numpy as np

from learner.replay import ring
from learner.replay.buffer import ReplayBuffer
from learner.replay.discount import discount, horizons, summed_steps
from learner.replay.goals import Goals
from learner.replay.handover import OWN_LEEWAYS, Handover
from learner.replay.multipliers import Multiplier
from learner.replay.reward_normalizer import RewardNormalizer
from learner.replay.transitions import Sample, penalised, recorded, transitions
from learner.server.update_ratio import UpdateRatio
from paramserver.core import seeds
from paramserver.core.arrays import Array, Columns
from paramserver.core.config.declarations import FEW_STEPS, Settings


@dataclass(frozen=True)
class SavedSampler:
    rng: str | None = None
    rewards: RewardNormalizer = field(default_factory=RewardNormalizer)
    longest_episode: int | None = None
    handover: Handover = field(default_factory=Handover)
    # Of a replay. The priorities are those of its newest rows.
    goals: dict[str, float] = field(default_factory=dict)
    priorities: Array | None = None
    highest: float = 1.0
    # Of rollouts.
    traces: Array | None = None
    fresh: int | None = None


@dataclass
class Sampler(ABC):
    """`updates_in` is the algorithm's method of that name. `goals` is there for hindsight.

    `rows_per_step` is how many transitions an env's step gives while all agents are present.
    """

    settings: Settings
    _columns: ring.Schema
    _updates_in: Callable[[int], int]
    _goals: Goals | None = None
    rows_per_step: float = 1
    # For each limited cost, what a unit of it takes off the reward. `Penalties` moves them.
    _multipliers: Mapping[str, Multiplier] = field(default_factory=dict)
    # Whether each round's rows are learnt from once. Every learner then gets all of them.
    on_policy: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """A subclass goes on to make `buffer` and `update_ratio`."""
        self.buffer: ReplayBuffer
        self.update_ratio: UpdateRatio
        self.demos: ring.Ring | None = None
        # Each env's steps in a round, or None if explorers collect while the learner updates.
        self.round_steps: int | None = None
        # The transitions that a round must have.
        self.round_rows = 0
        self.rng = np.random.default_rng(seeds.derive(self.settings.seed, "replay"))
        self.rewards = RewardNormalizer()
        self._longest_episode = 0
        self._handover = Handover()

    @property
    def is_ready(self) -> bool:
        """Whether it has enough rows for `next`."""
        return True

    def gamma(self, progress: float) -> float:
        settings, entries = self.settings, self.buffer.columns["action"].shape[1]
        may_fall = settings.has_handover and not settings.is_offline and self.rewards.terminated
        bounds = horizons(entries, settings.her, may_fall)
        if self.settings.effort != "low":  # It learns its first skills as soon in a longer run.
            progress *= max((self.settings.steps or 0) / FEW_STEPS, 1)
        return discount(self.settings.gamma, bounds, progress, self._longest_episode)

    def handover(self, progress: float) -> Handover:
        if not self.settings.is_offline:
            self._handover.follow(progress, bool(self.settings.held_actions))
        return self._handover

    def _shown(self, actions: Array | None, taken: Array, leeway: float) -> Sample:
        """The fields of that name. `actions` are None or NaN where nothing was shown."""
        if not self.settings.has_handover:
            return {}
        actions = np.full(taken.shape, np.nan) if actions is None else actions
        leeways = np.where(np.isnan(actions[..., 0]), np.inf, leeway).astype(np.float32)
        return {"shown": np.nan_to_num(actions).astype(taken.dtype), "leeway": leeways}

    def _of_controller(self, slots: Array, taken: Array, progress: float) -> Sample:
        if self.settings.controller is None:
            return self._shown(None, taken, 0)
        leeway = self.handover(progress).leeway
        if leeway > OWN_LEEWAYS[0] and self.rewards.terminated and not self.on_policy:
            return self._shown(taken, taken, min(leeway, OWN_LEEWAYS[1]))
        return self._shown(self.buffer.take("shown", slots), taken, leeway)

    @abstractmethod
    def next(self, progress: float) -> tuple[Sample, Array]:
        """Batches of shape (updates, rows, ...), and the slots that they came from."""

    @abstractmethod
    def example(self) -> Sample:
        """Zeros in the form that `next` gives. It needs no rows."""

    def add(self, rows: Columns) -> None:
        self._note_lengths(rows)
        for part in self.buffer.pieces(rows):
            self._added(part, *self.buffer.add(part))

    def _note_lengths(self, rows: Columns) -> None:
        self._longest_episode = max(self._longest_episode, int(rows["step"].max(initial=0)) + 1)

    def add_masks(self, choices: int) -> None:
        """For an env that gives its first mask after the start."""
        self.buffer.add_masks(choices)

    @abstractmethod
    def _added(self, rows: Columns, slots: Array, ended: Array) -> None:
        """`ended` are the slots of rows that are now known to end their episode."""

    def set_priorities(self, slots: Array, errors: Array) -> None:  # noqa: B027
        """`errors` are the TD errors of the batches that came from `slots`."""

    def save(self) -> SavedSampler:
        rng = json.dumps(self.rng.bit_generator.state)
        return SavedSampler(
            rng, replace(self.rewards), self._longest_episode, replace(self._handover)
        )

    def restore(self, saved: SavedSampler) -> None:
        """Call it once the rows are back."""
        self.rewards, self._handover = replace(saved.rewards), replace(saved.handover)
        self._longest_episode = saved.longest_episode or self._longest_episode
        if saved.rng is not None:
            self.rng.bit_generator.state = json.loads(saved.rng)

    def _normalise(self, sample: Sample, gamma: float, rescale: bool) -> None:
        """Puts the rewards in the learner's units, and says in each row what those are."""
        reward, left, scale = sample["reward"], sample["discount"], 1.0
        if self.settings.normalize_rewards:
            self.rewards.observe(reward, left, gamma)
            scale = self.rewards.scale(self._form(gamma)[1]) if rescale else 1.0
            reward = self.rewards.centre(reward, left) / scale
        # Until here both were float64, in which a large constant in the rewards cancels.
        sample["reward"], sample["discount"] = reward.astype(np.float32), left.astype(np.float32)
        sample["reward_scale"] = np.full(reward.shape, scale, np.float32)
        sample["value_shift"] = np.full(reward.shape, self.rewards.shift, np.float32)

    def _transitions(self, rows: ring.Ring, slots: Array, gamma: float) -> Sample:
        outcome = penalised(rows, recorded(rows), self._multipliers)
        return transitions(rows, slots, outcome, *self._form(gamma))

    def _form(self, gamma: float) -> tuple[float, int, int]:
        """A transition's discount, its steps and its frames."""
        return gamma, summed_steps(self.settings.n_step, gamma), self.settings.frame_stack

    def _zeros(self, shape: tuple[int, int], **more: type) -> Sample:
        empty = self._transitions(self.buffer, np.zeros(0, np.intp), 0)
        zeros = jax.tree.map(lambda x: np.zeros((*shape, *x.shape[1:]), x.dtype), empty)
        more |= dict.fromkeys(("reward", "discount", "reward_scale", "value_shift"), np.float32)
        zeros |= self._shown(None, zeros["action"], 0)
        return {**zeros, **{name: np.zeros(shape, dtype) for name, dtype in more.items()}}


def shaped(flat: Sample, shape: tuple[int, ...]) -> Sample:
    return dict(jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), flat))
