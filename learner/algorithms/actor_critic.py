"""The structure that DDPG, TD3, SAC and TQC share: critics at every update, the actor at some."""

from abc import abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from learner.algorithms.base import OFF_POLICY, Algorithm, Batch, Loss, Metrics, Shapes, State
from learner.algorithms.cloning import cloning_loss, pull, pull_loss
from learner.algorithms.common import Optimizer
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import Settings, defaults_of
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

# A new critic has hardly any slope, and the actor must follow the shown actions all the same.
_LEAST_SLOPE = 0.1


def highest_value(max_reward: Array, discount: Array) -> Array:
    """No state is worth more than the largest reward for ever (Andrychowicz et al., 2017)."""
    return jnp.where(max_reward > 0, max_reward / (1 - discount), 0)


def few_steps_recipe(effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
    """Critics that fit the replay closely, and an actor that follows them slowly.

    Wider critics overrate more of the actions that they have not seen, and score no better. A
    quicker actor chases the critics' errors. Without a cap, values can run to many times the truth
    while the replay is small.
    """
    is_high = effort == "high"
    recipe = {
        "optimizer": "soap",
        "policy_delay": 4,
        "actor_learning_share": 0.5,
        "updates_per_step": 4 if is_high else 2,
        "cap_values": True,
    }
    if not plain:
        return recipe
    return recipe | {
        "net_arch": (64, 64),
        "batch_size": 128,
        "updates_per_step": 6 if is_high else 3,
        "learning_rate": (4e-3, 2e-4),
        "actor_learning_share": 0.07 if actions.many else 0.25,
        "tau": 0.2,
        "recency": 1,
    }


class ActorCritic(Algorithm):
    defaults = OFF_POLICY | defaults_of("n_critics", "policy_delay", "actor_learning_share")
    defaults |= defaults_of("critic_net_arch", "critic_observation_keys", "cap_values")
    hindsight_defaults: ClassVar = {
        "n_step": 2,
        "net_arch": (128, 128, 128),
        "batch_size": 256,
        "learning_rate": (1e-3, 2e-4),
    }
    # The critics must follow a reward that changes with the multipliers.
    limit_defaults: ClassVar = {"optimizer": "soap", "recency": 1, "learning_rate": (4e-3, 1e-4)}
    critic_outputs: ClassVar[int] = 1
    has_target_actor: ClassVar[bool] = False

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.critic_optimizer = self.optimizer
        self.optimizer = Optimizer(settings, share=settings.actor_learning_share)
        self.actor = self.policy_network()
        self.critic = self.critic_network(self.critic_outputs, reads_action=True)

    @abstractmethod
    def critic_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        """The loss, and metrics that include `td_error`."""

    @abstractmethod
    def update_actor(self, state: State, batch: Batch, key: Array) -> State:
        """Also moves the target networks, and sets `state["actor_loss"]`."""

    def init(self, key: Array) -> State:
        key, actor_key, *critic_keys = jax.random.split(key, 2 + self.settings.n_critics)
        critics = list(map(self.critic.init, critic_keys))
        return {
            "actor": self.optimizer.init(self.actor.init(actor_key), self.has_target_actor),
            "critic": self.critic_optimizer.init(critics, target=True),
            "actor_loss": jnp.zeros(()),
            "key": key,
            "step": jnp.zeros((), jnp.int32),
        } | ({"max_reward": jnp.zeros(())} if self.settings.cap_values else {})

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Its subclasses get `batch.action` as the critics read it."""
        batch = batch._replace(action=self.actions.encode(jnp, batch.action))
        if self.settings.cap_values:
            earned = batch.reward * batch.reward_scale + (1 - batch.discount) * batch.value_shift
            state = {**state, "max_reward": jnp.maximum(state["max_reward"], earned.max())}
        key, critic_key, actor_key = jax.random.split(state["key"], 3)
        args = batch.progress, self.critic_loss, state, batch, critic_key
        critic, loss, metrics = self.critic_optimizer.step(state["critic"], *args)
        state = {**state, "critic": critic, "key": key, "step": state["step"] + 1}
        state = jax.lax.cond(
            state["step"] % self.settings.policy_delay == 0,
            lambda: self.update_actor(state, batch, actor_key),
            lambda: state,
        )
        # The actor's loss is minus a value, and the critics' about a squared difference of them.
        metrics["actor_loss"] = -batch.env_value(-state["actor_loss"])
        metrics["critic_loss"] = batch.env_difference(batch.env_difference(loss))
        return state, {**metrics, "value": batch.env_value(metrics["value"])}

    def policy(self, state: State) -> Params:
        return state["actor"].params

    def values(self, critics: Params, obs: Inputs, action: Array) -> Array:
        """(critics, batch, critic_outputs)"""
        return self.critic.apply_each(critics, obs, action)

    def next_values(self, state: State, batch: Batch, action: Array) -> Array:
        """As `values`, by the target critics. A cap keeps their errors from compounding."""
        values = self.values(state["critic"].target, batch.next_critic_obs, action)
        if not self.settings.cap_values:
            return values
        highest = highest_value(state["max_reward"], batch.discount.max()) - batch.value_shift
        return values.clip(max=jnp.reshape(highest / batch.reward_scale, (-1, 1)))

    def cloning(
        self, critics: Params, batch: Batch, action: Array, mode: Array | None = None
    ) -> Array | float:
        """The actor's loss for leaving what was shown. `mode` is `action` without its noise."""
        loss = self.filtered_cloning(critics, batch, action) if self.demo_rows else 0.0
        if batch.shown is None:
            return loss
        shown = self.actions.encode(jnp, batch.shown)
        fixed = jax.lax.stop_gradient(action if mode is None else mode)
        slopes = jax.grad(lambda a: self.values(critics[:1], batch.critic_obs, a).mean(2).sum())
        # A row with a steep slope would otherwise stray far beyond its leeway.
        own = jnp.abs(slopes(fixed)).mean(axis=1)
        slope = jnp.maximum(own, own.mean()) + _LEAST_SLOPE
        held = pull_loss(action, shown, pull(fixed, shown, batch.leeway), slope)
        return jnp.where(jnp.isfinite(batch.leeway).any(), held, loss)

    def filtered_cloning(self, critics: Params, batch: Batch, action: Array) -> Array:
        """The pull of those demonstrations that the critic prefers, on the values' scale."""
        obs, shown, action = jax.tree.map(
            lambda x: x[-len(x) * self.demo_rows // len(batch.reward) :],
            (batch.critic_obs, batch.action, action),
        )
        value, shown_value = (
            jax.lax.stop_gradient(self.values(critics[:1], obs, a).mean(axis=(0, 2)))
            for a in (action, shown)
        )
        return jnp.abs(value).mean() * cloning_loss(action, shown, value, shown_value)
