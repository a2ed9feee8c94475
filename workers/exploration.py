"""Chooses the actions of a batch of envs: the policy's own, with noise that differs by env."""

import math

import numpy as np

from paramserver.core.arrays import Array, Columns, Params, Rows, take
from paramserver.core.errors import Diverged
from paramserver.core.policy import networks
from paramserver.core.policy.actor import Actor, ActorState
from workers.held_actions import HeldActions

# Ornstein-Uhlenbeck noise forgets this share of itself at each step.
_OU_PULL = 0.15
# Epsilon falls from 1 to its final value over this share of the run.
_EPSILON_DECAY = 0.1


def spread(scale: tuple[float, ...], numbers: list[int], total: int) -> Array:
    """The noise scale of the envs `numbers`, among `total` that cover the range evenly."""
    low, high = scale
    places = np.array(numbers) / (total - 1) if total > 1 else np.full(len(numbers), 0.5)
    scales = low * (high / low) ** places if low > 0 else high * places
    return np.asarray(scales, np.float32)


class Exploration:
    """`scales` has an entry for each stream of the batch."""

    def __init__(
        self,
        actor: Actor,
        noise: str,
        scales: Array,
        rng: np.random.Generator,
        held: HeldActions,
        starts_at_random: bool = True,
    ) -> None:
        self._starts_at_random = starts_at_random and not actor.actions.continuous
        self._rng, self._held = rng, held
        self._actor, self._noise, self._scales = actor, noise, scales[:, None]
        self._actions = actor.actions
        self._weights: Params = None
        self._drift: Array = np.zeros((len(scales), actor.actions.size), np.float32)
        self._episode_seeds = [0] * len(scales)
        self._directions: list[Params] = [None] * len(scales)
        self._perturbed: Params = None
        self.set_progress(0.0)

    def set_progress(self, progress: float) -> None:
        early = max(1 - progress / _EPSILON_DECAY, 0) if self._starts_at_random else 0
        self._epsilon = self._scales + early * (1 - self._scales)
        self._held.set_progress(progress)

    def use(self, weights: Params) -> None:
        self._weights, self._perturbed = weights, None

    def begin_episode(self, row: int, seed: int) -> None:
        self._drift[row] = 0
        self._episode_seeds[row] = seed
        self._directions[row] = self._perturbed = None
        self._held.begin_episode(row, seed)

    def observe(self, streams: Rows, rewards: Array) -> None:
        self._held.observe(streams, rewards)

    def act(
        self, rows: Rows, state: ActorState, seen: Columns, is_first: Array
    ) -> tuple[Array, ActorState]:
        """The other arguments hold only these `rows`."""
        actions, state = self._noisy(rows, state, seen, is_first)
        self._held.apply(rows, actions, seen.get("mask"))
        return actions, state

    def _noisy(
        self, rows: Rows, state: ActorState, seen: Columns, is_first: Array
    ) -> tuple[Array, ActorState]:
        noise, mask, weights = self._additive_noise(rows), seen.get("mask"), self._weights
        if weights is None:
            actions = self._actions.uniform(self._rng, len(is_first), mask)
            return actions.astype(self._actions.dtype), self._actor.advance(state, seen, is_first)
        if self._noise == "parameter":
            self._perturbed = self._perturbed or self._perturb()
            weights = networks.with_layers(weights, [take(x, rows) for x in self._perturbed])
        policy, state = self._actor.step(weights, state, seen, is_first)
        if not math.isfinite(np.vdot(policy.outputs, policy.outputs)):  # Quicker than isfinite.
            raise Diverged(
                "training diverged: the policy's outputs are no longer finite. Lower "
                "learning_rate, or scale the rewards down."
            )
        actions = policy.sample(self._rng)
        if noise is not None:
            actions = np.minimum(np.maximum(actions + noise, -1), 1)
        elif self._noise == "epsilon":
            at_random = self._rng.random((len(actions), 1)) < self._epsilon[rows]
            uniform = self._actions.uniform(self._rng, len(actions), mask)
            actions = np.where(at_random, uniform, actions)
        return actions.astype(self._actions.dtype, copy=False), state

    def _additive_noise(self, rows: Rows) -> Array | None:
        """Drawn first at every step, so that replaying an episode restores the drift."""
        if self._noise not in ("normal", "ornstein-uhlenbeck"):
            return None
        drift = self._drift[rows]
        noise: Array = self._scales[rows] * self._rng.standard_normal(drift.shape, np.float32)
        if self._noise == "ornstein-uhlenbeck":
            noise = self._drift[rows] = (1 - _OU_PULL) * drift + noise
        return noise

    def _perturb(self) -> Params:
        """One set of layers for each env, moved in a direction that holds for its episode."""
        layers = self._weights["network"]["layers"]
        for row, seed in enumerate(self._episode_seeds):
            if self._directions[row] is None:
                self._directions[row] = networks.direction(layers, np.random.default_rng(seed))
        sizes = self._scales[:, :, None] * np.float32(self._weights["noise_gain"])

        def moved(i: int, name: str, value: Array) -> Array:
            noise = np.stack([np.atleast_2d(direction[i][name]) for direction in self._directions])
            return np.asarray(value + sizes * noise)

        return [{k: moved(i, k, v) for k, v in layer.items()} for i, layer in enumerate(layers)]
