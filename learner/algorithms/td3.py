"""TD3 (Fujimoto et al., 2018): twin critics, a smoothed target action and a delayed actor."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from learner.algorithms.actor_critic import ActorCritic, few_steps_recipe
from learner.algorithms.base import CLONING, Batch, Loss, State
from learner.algorithms.common import squared_error, td_target
from learner.kernels.xla_forms import normal
from paramserver.core.arrays import Params
from paramserver.core.spaces.actions import ActionLayout

_TARGET_NOISE_CLIP = 0.5


def saturation_penalty(outputs: Array) -> Array:
    """0 until tanh is nearly flat. Past that the critic's gradient could never pull it back."""
    return (jnp.maximum(jnp.abs(outputs) - 2.5, 0) ** 2).mean()


class TD3(ActorCritic):
    defaults = ActorCritic.defaults | CLONING | {"action_l2": 0.0, "action_noise": "normal"}
    has_target_actor = True
    target_noise: ClassVar[float] = 0.2

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        return few_steps_recipe(effort, actions, plain)

    @classmethod
    def head(cls, actions: ActionLayout) -> str | None:
        return "tanh" if actions.continuous and actions.bounded else None

    def critic_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        action = jnp.tanh(self.actor.apply(state["actor"].target, batch.next_obs))
        if self.target_noise:
            noise = self.target_noise * normal(key, action.shape)
            action = (action + noise.clip(-_TARGET_NOISE_CLIP, _TARGET_NOISE_CLIP)).clip(-1, 1)
        next_values = self.next_values(state, batch, action)[..., 0]
        target = td_target(batch.reward, batch.discount, next_values.min(axis=0))
        values = self.values(params, batch.critic_obs, batch.action)[..., 0]
        metrics = {"value": values.mean(), "td_error": values[0] - target}
        return squared_error(values, target, batch.weight), metrics

    def actor_loss(self, params: Params, state: State, batch: Batch) -> tuple[Array, None]:
        critics = state["critic"].params
        outputs = self.actor.apply(params, batch.obs)
        action = jnp.tanh(outputs)
        value = self.values(critics[:1], batch.critic_obs, action).mean()
        penalty = saturation_penalty(outputs) + self.settings.action_l2 * (action**2).mean()
        return -value + penalty + self.cloning(critics, batch, action), None

    def update_actor(self, state: State, batch: Batch, key: Array) -> State:
        step = self.optimizer.step
        actor, loss, _ = step(state["actor"], batch.progress, self.actor_loss, state, batch)
        tau = self.settings.tau
        critic = state["critic"].follow(tau)
        return {**state, "actor": actor.follow(tau), "critic": critic, "actor_loss": loss}
