"""The structure that DDPG, TD3, SAC and TQC share: critics at every update, the actor at some."""

from abc import abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from learner.algorithms import common
from learner.algorithms.base import OFF_POLICY, Algorithm, Batch, Loss, Metrics, Shapes, State
from learner.algorithms.network import Network
from learner.replay.replay_sampler import demo_share
from paramserver.core.arrays import Params
from paramserver.core.config.settings import Settings
from paramserver.core.policy.distributions import HEADS
from paramserver.core.policy.networks import Inputs


class ActorCritic(Algorithm):
    defaults = OFF_POLICY | {"policy_delay": 2, "critic_observation_keys": None}
    critics: ClassVar[int] = 2
    critic_outputs: ClassVar[int] = 1
    has_target_actor: ClassVar[bool] = False

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        size, layer_norm = self.actions.size, settings.layer_norm
        outputs = size * HEADS[str(self.head(self.actions))].outputs_per_action
        self.actor = Network(settings, shapes.obs, outputs)
        self.critic = Network(settings, shapes.critic_obs, self.critic_outputs, size, layer_norm)

    @abstractmethod
    def critic_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        """The loss, and metrics that include `td_error`."""

    @abstractmethod
    def update_actor(self, state: State, batch: Batch, key: Array) -> State:
        """Also moves the target networks, and sets `state["actor_loss"]`."""

    def init(self, key: Array) -> State:
        key, actor_key, *critic_keys = jax.random.split(key, 2 + self.critics)
        return {
            "actor": self.optimizer.init(self.actor.init(actor_key), self.has_target_actor),
            "critic": self.optimizer.init(list(map(self.critic.init, critic_keys)), target=True),
            "actor_loss": jnp.zeros(()),
            "key": key,
            "step": jnp.zeros((), jnp.int32),
        }

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        key, critic_key, actor_key = jax.random.split(state["key"], 3)
        args = batch.progress, self.critic_loss, state, batch, critic_key
        critic, loss, metrics = self.optimizer.step(state["critic"], *args)
        state = {**state, "critic": critic, "key": key, "step": state["step"] + 1}
        state = jax.lax.cond(
            state["step"] % self.settings.policy_delay == 0,
            lambda: self.update_actor(state, batch, actor_key),
            lambda: state,
        )
        return state, {**metrics, "critic_loss": loss, "actor_loss": state["actor_loss"]}

    def policy(self, state: State) -> Params:
        return state["actor"].params

    def values(self, critics: Params, obs: Inputs, action: Array) -> Array:
        """(critics, batch, critic_outputs)"""
        return jnp.stack([self.critic.apply(one, obs, action) for one in critics])

    def cloning(self, critics: Params, batch: Batch, action: Array) -> Array | float:
        """The pull towards the demonstrations at the end of the batch, on the values' scale."""
        count = demo_share(self.settings)
        if not count:
            return 0.0
        obs, shown, action = jax.tree.map(
            lambda x: x[-count:], (batch.critic_obs, batch.action, action)
        )
        value, shown_value = (
            jax.lax.stop_gradient(self.values(critics[:1], obs, a).mean(axis=(0, 2)))
            for a in (action, shown)
        )
        return jnp.abs(value).mean() * common.cloning_loss(action, shown, value, shown_value)
