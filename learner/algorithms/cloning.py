"""Losses that keep a policy near the actions that a controller or logs have shown.

Actions are (batch, width), as `ActionLayout.encode` gives them.
"""

import jax
import jax.numpy as jnp
from jax import Array

from paramserver.core.config.declarations import Settings
from paramserver.core.spaces.actions import ActionLayout

# Logs show what other actions do only as far as their own actions vary. This share of the policy's
# distance from them is added to its leeway. So it ends up about one standard deviation of their
# noise from their mean, and on logs without noise it only copies.
_OF_DISTANCE = 0.7


def explores_narrowly(settings: Settings, actions: ActionLayout) -> bool:
    """For a policy that starts from shown actions.

    With very few actions, a controller's leash is care enough, and more would starve the critic of
    variety. Demos alone have no leash.
    """
    return settings.controller is None or not actions.very_few


def pull(action: Array, shown: Array, leeway: Array) -> Array:
    """For each row, the inverse of how far its action may stray. It is 0 where none is shown."""
    is_shown = jnp.isfinite(leeway)
    distances = is_shown * jnp.abs(action - shown).mean(axis=1)
    distance = distances.sum() / jnp.maximum(is_shown.sum(), 1)
    return jax.lax.stop_gradient(1 / (leeway + _OF_DISTANCE * distance))


def pull_loss(action: Array, shown: Array, pulls: Array, slope: Array | float) -> Array:
    """Behaviour cloning beside another loss, whose gradient for an action has the size `slope`.

    `slope` may have a value for each row. The two balance at a distance of 1 / `pulls`, whatever
    the units of the reward.
    """
    return (slope * pulls * ((action - shown) ** 2).sum(axis=1) / 2).mean()


def cloning_loss(action: Array, shown: Array, value: Array, shown_value: Array) -> Array:
    """Behaviour cloning with a Q filter (Nair et al., 2018): copy only what the critic prefers."""
    return ((shown_value > value) * ((action - shown) ** 2).sum(axis=-1)).mean()
