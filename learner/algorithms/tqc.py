"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics learn distributions."""

import jax.numpy as jnp
import optax
from jax import Array

from learner.algorithms import parts
from learner.algorithms.base import Batch
from learner.algorithms.sac import SAC

_DROPPED_PER_CRITIC = 2


def truncated(quantiles: Array, dropped: int) -> Array:
    """Pools (critics, batch, quantiles) into (batch, atoms), without the highest `dropped`."""
    pooled = jnp.concatenate(list(quantiles), axis=-1)
    # Counting the higher atoms is several times quicker than XLA's sort on a CPU.
    places = jnp.arange(pooled.shape[-1])
    a, b = pooled[:, :, None], pooled[:, None, :]
    rank = ((b < a) | ((b == a) & (places < places[:, None]))).sum(axis=-1)
    wanted = places[: len(places) - dropped]
    return jnp.where(rank[:, None, :] == wanted[:, None], pooled[:, None, :], 0).sum(axis=-1)


def quantile_huber_loss(quantiles: Array, atoms: Array, weight: Array) -> Array:
    """`quantiles` is (critics, batch, count), at the midpoints of `count` equal shares."""
    count = quantiles.shape[-1]
    levels = (jnp.arange(count) + 0.5) / count
    errors = atoms[:, :, None] - quantiles[:, :, None, :]
    losses: Array = jnp.abs(levels - (errors < 0)) * optax.huber_loss(errors)
    return (weight * losses.mean(axis=(0, 2, 3))).mean()


class TQC(SAC):
    critic_outputs = 25

    def regression(
        self, values: Array, next_values: Array, bonus: Array, batch: Batch
    ) -> tuple[Array, Array]:
        atoms = truncated(next_values, _DROPPED_PER_CRITIC * self.critics) + bonus[:, None]
        target = parts.td_target(batch.reward[:, None], batch.discount[:, None], atoms)
        error = self.worth(values) - target.mean(axis=-1)
        return quantile_huber_loss(values, target, batch.weight), error

    def worth(self, values: Array) -> Array:
        return values.mean(axis=(0, 2))
