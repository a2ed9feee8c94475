"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics learn distributions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from learner.algorithms.actor_critic import few_steps_recipe
from learner.algorithms.base import Batch, Loss, State
from learner.algorithms.common import td_target
from learner.algorithms.sac import SAC
from learner.kernels.xla_forms import short_scan
from paramserver.core.spaces.actions import ActionLayout

_DROPPED_PER_CRITIC = 2


def truncated(quantiles: Array, dropped: int) -> Array:
    """Pools (critics, batch, quantiles) into (batch, atoms), without the highest `dropped`.

    Each atom passes the highest so far, and the lowest of them is kept. Sorting is 4 times slower.
    """

    def sift(highest: list[Array], atom: Array) -> tuple[list[Array], Array]:
        held = []
        for other in highest:
            held.append(jnp.maximum(atom, other))
            atom = jnp.minimum(atom, other)
        return held, atom

    pooled = jnp.concatenate(list(quantiles), axis=-1).T
    return short_scan(sift, list(pooled[:dropped]), pooled[dropped:])[1].T


def quantile_huber_loss(quantiles: Array, atoms: Array, weight: Array) -> Array:
    """`quantiles` is (critics, batch, count), at the midpoints of `count` equal shares.

    The loss and its slope are summed atom by atom. Differentiating the table of all pairs
    instead takes as long as the rest of the update.
    """
    count = quantiles.shape[-1]
    levels = ((jnp.arange(count) + 0.5) / count)[:, None]
    quantiles = quantiles.swapaxes(1, 2)
    fixed = jax.lax.stop_gradient(quantiles)

    def add(sums: tuple[Array, Array], atom: Array) -> tuple[tuple[Array, Array], None]:
        error = atom - fixed
        clipped = error.clip(-1, 1)
        pull = jnp.where(error < 0, 1 - levels, levels) * clipped
        return (sums[0] + pull * (error - clipped / 2), sums[1] - pull), None

    (loss, slope), _ = short_scan(add, (jnp.zeros_like(fixed),) * 2, atoms.T)
    return (weight * (loss + slope * (quantiles - fixed))).mean() / atoms.shape[-1]


class TQC(SAC):
    defaults = SAC.defaults | {"tau": 0.05, "entropy_annealing": 0.0}
    del defaults["clipped_double_q"]
    # With SAC's, it more often stalls on its first skill.
    limit_defaults: ClassVar = {}
    critic_outputs = 25

    @classmethod
    def action_defaults(cls, actions: ActionLayout) -> dict[str, Any]:
        """The defaults of any actor-critic. Unlike SAC, it keeps two critics for few actions."""
        return super(SAC, cls).action_defaults(actions)

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        return few_steps_recipe(effort, actions, plain)

    def regression(
        self, state: State, values: Array, next_values: Array, bonus: Array, batch: Batch
    ) -> Loss:
        atoms = truncated(next_values, _DROPPED_PER_CRITIC * len(values)) + bonus[:, None]
        target = td_target(batch.reward[:, None], batch.discount[:, None], atoms)
        error = self.combined(state, values) - target.mean(axis=-1)
        return quantile_huber_loss(values, target, batch.weight), error

    def combined(self, state: State, values: Array) -> Array:
        return values.mean(axis=(0, 2))
