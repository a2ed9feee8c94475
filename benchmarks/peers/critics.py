"""Critics for SBX with layer norm in their first layers only. Its own have it in all or none."""

import jax.numpy as jnp
from flax import linen
from sbx.common.policies import ContinuousCritic, VectorCritic


def normalised_to(depth):
    class Critic(ContinuousCritic):
        @linen.compact
        def __call__(self, observation, action):
            x = jnp.concatenate([observation, action], -1)
            for index, units in enumerate(self.net_arch):
                x = linen.Dense(units)(x)
                x = self.activation_fn(linen.LayerNorm()(x) if index < depth else x)
            return linen.Dense(1)(x)

    class Critics(VectorCritic):
        @linen.compact
        def __call__(self, observation, action):
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            critics = linen.vmap(Critic, in_axes=None, axis_size=self.n_critics, **axes)
            return critics(self.net_arch, activation_fn=self.activation_fn)(observation, action)

    return Critics
