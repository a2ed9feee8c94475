"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from learner.algorithms import common, kernels
from learner.algorithms.actor_critic import ActorCritic
from learner.algorithms.base import Batch, Loss, State
from paramserver.core.arrays import Params
from paramserver.core.config.settings import Settings
from paramserver.core.policy.distributions import SquashedGaussian
from paramserver.core.policy.networks import Inputs
from paramserver.core.spaces.actions import FEW_ENTRIES, ActionLayout

# Much higher, and entropy outweighs a reward of 1 that ends the episode.
_FIRST_TEMPERATURE = 0.1


def squashed_sample(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """tanh(mean + std * noise), and its log density (the paper's appendix C)."""

    def each(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
        raw = mean + jnp.exp(log_std) * noise
        gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
        return jnp.tanh(raw), gaussian - log_slope

    action, log_density = kernels.elementwise(each, mean, log_std, noise)
    return action, log_density.sum(axis=-1)


def temperature_loss(log_temperature: Array, excess_entropy: Array) -> tuple[Array, None]:
    return log_temperature * excess_entropy, None


class SAC(ActorCritic):
    defaults = ActorCritic.defaults | {"ent_coef": "auto", "target_entropy": "auto"}

    @classmethod
    def action_defaults(cls, actions: ActionLayout) -> dict[str, Any]:
        # An actor with few actions finds few of a critic's errors, and the lower of two values
        # would keep it from a rare reward. One critic leaves time for twice the updates.
        single = cls.critic_outputs == 1 and actions.size <= FEW_ENTRIES
        quicker = (
            {"n_critics": 1, "layer_norm_depth": None, "updates_per_step": (0.25, 1)}
            if single
            else {}
        )
        return super().action_defaults(actions) | quicker

    @classmethod
    def head(cls, actions: ActionLayout) -> str | None:
        return "squashed" if actions.bounded else None

    @classmethod
    def check(cls, settings: Settings, actions: ActionLayout) -> dict[str, str]:
        return {} if isinstance(settings.ent_coef, str) else {"target_entropy": "ent_coef is fixed"}

    def init(self, key: Array) -> State:
        stated = str(self.settings.ent_coef).partition("auto_")[2]
        first = jnp.full((), math.log(float(stated or _FIRST_TEMPERATURE)), jnp.float32)
        return {**super().init(key), "temperature": self.optimizer.init(first)}

    def temperature(self, state: State, reward_scale: Array | float = 1.0) -> Array:
        """In the learner's units. A fixed `ent_coef` is in the env's."""
        if isinstance(fixed := self.settings.ent_coef, str):
            return jnp.exp(state["temperature"].params)
        return fixed / jnp.mean(reward_scale)

    def sample(self, params: Params, obs: Inputs, key: Array) -> tuple[Array, Array]:
        policy = SquashedGaussian(self.actions, self.actor.apply(params, obs))
        mean, log_std = policy.mean_and_log_std(jnp)
        return squashed_sample(mean, log_std, kernels.normal(key, mean.shape))

    def critic_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        action, log_prob = self.sample(state["actor"].params, batch.next_obs, key)
        next_values = self.next_values(state, batch, action)
        values = self.values(params, batch.critic_obs, batch.action)
        temperature = self.temperature(state, batch.reward_scale)
        loss, error = self.regression(values, next_values, -temperature * log_prob, batch)
        metrics = {"value": values.mean(), "entropy": -log_prob.mean(), "td_error": error}
        return loss, {**metrics, "ent_coef": batch.env_difference(temperature)}

    def regression(self, values: Array, next_values: Array, bonus: Array, batch: Batch) -> Loss:
        """The critics' loss and each TD error. `bonus` is what the next action's entropy adds."""
        values = values[..., 0]
        target = common.td_target(batch.reward, batch.discount, self.combined(next_values) + bonus)
        return common.squared_error(values, target, batch.weight), values[0] - target

    def combined(self, values: Array) -> Array:
        """One value for each action, from the outputs of all critics."""
        return values[..., 0].min(axis=0)

    def actor_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        critics = state["critic"].params
        action, log_prob = self.sample(params, batch.obs, key)
        value = self.combined(self.values(critics, batch.critic_obs, action))
        loss = (self.temperature(state, batch.reward_scale) * log_prob - value).mean()
        return loss + self.cloning(critics, batch, action), -log_prob.mean()

    def update_actor(self, state: State, batch: Batch, key: Array) -> State:
        settings = self.settings
        step, progress = self.optimizer.step, batch.progress
        actor, loss, entropy = step(state["actor"], progress, self.actor_loss, state, batch, key)
        critic = state["critic"].follow(settings.tau)
        state = {**state, "actor": actor, "critic": critic, "actor_loss": loss}
        if isinstance(settings.ent_coef, str):
            given = settings.target_entropy
            target = -0.5 * self.actions.size if isinstance(given, str) else given
            learnt, excess = state["temperature"], entropy - target
            state["temperature"], _, _ = step(learnt, progress, temperature_loss, excess)
        return state
