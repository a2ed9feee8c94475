"""Chooses the actions of a batch of envs: the policy's own, with noise that differs by env."""

import math

import numpy as np

from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.errors import RunError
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
    def __init__(self, actor: Actor, noise: str, scales: Array, seed: int, held: float) -> None:
        self.rng, self._held = np.random.default_rng(seed), HeldActions(actor.actions, held)
        self._actor, self._noise, self._scales = actor, noise, scales[:, None]
        self._actions = actor.actions
        self._shape = (len(scales), actor.actions.size)
        self._weights: Params = None
        self._drift: Array = np.zeros(self._shape, np.float32)
        self._episode_seeds = [0] * len(scales)
        self._directions: list[Params] = [None] * len(scales)
        self._perturbed: Params = None
        self.set_progress(0.0)

    def set_progress(self, progress: float) -> None:
        early = 0 if self._actions.continuous else max(1 - progress / _EPSILON_DECAY, 0)
        self._epsilon = self._scales + early * (1 - self._scales)
        self._held.set_progress(progress)

    def use(self, weights: Params) -> None:
        self._weights, self._perturbed = weights, None

    def begin_episode(self, row: int, seed: int) -> None:
        self._drift[row] = 0
        self._episode_seeds[row] = seed
        self._directions[row] = self._perturbed = None
        self._held.begin_episode(row, seed)

    def act(self, state: ActorState, seen: Columns, is_first: Array) -> tuple[Array, ActorState]:
        actions, state = self._noisy(state, seen, is_first)
        self._held.apply(actions, seen.get("mask"))
        return actions, state

    def _noisy(self, state: ActorState, seen: Columns, is_first: Array) -> tuple[Array, ActorState]:
        noise, mask = self._additive_noise(), seen.get("mask")
        if self._weights is None:
            actions, state = self._uniform(mask), self._actor.advance(state, seen, is_first)
            return actions.astype(self._actions.dtype), state
        if self._noise == "parameter" and self._perturbed is None:
            self._perturbed = networks.with_layers(self._weights, self._perturb())
        policy, state = self._actor.step(self._perturbed or self._weights, state, seen, is_first)
        if not math.isfinite(np.vdot(policy.outputs, policy.outputs)):  # Quicker than isfinite.
            raise RunError(
                "training diverged: the policy's outputs are no longer finite. Lower "
                "learning_rate, or scale the rewards down."
            )
        actions = policy.sample(self.rng)
        if noise is not None:
            actions = np.minimum(np.maximum(actions + noise, -1), 1)
        elif self._noise == "epsilon":
            at_random = self.rng.random(self._epsilon.shape) < self._epsilon
            actions = np.where(at_random, self._uniform(mask), actions)
        return actions.astype(self._actions.dtype, copy=False), state

    def _additive_noise(self) -> Array | None:
        """Drawn first at every step, so that replaying an episode restores the drift."""
        if self._noise not in ("normal", "ornstein-uhlenbeck"):
            return None
        noise: Array = self._scales * self.rng.standard_normal(self._shape, np.float32)
        if self._noise == "normal":
            return noise
        self._drift = (1 - _OU_PULL) * self._drift + noise
        return self._drift

    def _uniform(self, mask: Array | None) -> Array:
        return self._actions.uniform(self.rng, self._shape[0], mask)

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
