"""DQN (Mnih et al., 2015), double (van Hasselt et al., 2016) and dueling (Wang et al., 2016).

With several critics, the first one acts, and all learn from the lowest of their values.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from learner.algorithms.base import OFF_POLICY, Algorithm, Batch, Metrics, State
from learner.algorithms.common import td_target, without_last_output
from learner.networks.network import Network
from paramserver.core.arrays import Params
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

# A demonstrated action must lead by this share of the values' size.
_MARGIN = 0.1


def dueling(outputs: Array) -> Array:
    """Action values, out of one advantage for each action and then the state's value."""
    advantages, value = outputs[..., :-1], outputs[..., -1:]
    return value + advantages - advantages.mean(axis=-1, keepdims=True)


def allowed(values: Array, mask: Array | None) -> Array:
    return values if mask is None else jnp.where(mask, values, -jnp.inf)


def pick(values: Array, action: Array) -> Array:
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(axis=-1)


def double_q(online: Array, target: Array, mask: Array | None) -> Array:
    """The target network's value of the online network's choice."""
    return pick(target, allowed(online, mask).argmax(axis=-1))


def margin_loss(values: Array, shown: Array, margin: Array) -> Array:
    """Cloning for values (Hester et al., 2018): 0 once the shown action leads by `margin`."""
    rivals = values + margin * (1 - jax.nn.one_hot(shown, values.shape[-1]))
    return (rivals.max(axis=-1) - pick(values, shown)).mean()


class DQN(Algorithm):
    defaults: ClassVar[dict[str, Any]] = {
        **OFF_POLICY,
        "learning_rate": (1e-3, 1e-4),
        "tau": 0.01,
        "n_step": 3,
        "action_noise": "epsilon",
        "n_critics": 1,
    }

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        """More updates of one critic only make it surer of its errors. More critics doubt them."""
        is_high = effort == "high"
        recipe = {"optimizer": "soap", "updates_per_step": 1, "n_critics": 2 if is_high else 1}
        if not plain:
            return recipe
        return recipe | {
            "n_critics": 5 if is_high else 3,
            "net_arch": (64, 64),
            "batch_size": 256,
            "learning_rate": (2e-3, 1e-4),
            "tau": 0.2,
            "recency": 1,
        }

    @classmethod
    def head(cls, actions: ActionLayout) -> str | None:
        return "greedy" if actions.discrete and actions.size == 1 else None

    @property
    def network(self) -> Network:
        return self.policy_network(self.actions.choices + 1, self.settings.layer_norm)

    def init(self, key: Array) -> State:
        keys = [key, *(jax.random.fold_in(key, n) for n in range(1, self.settings.n_critics))]
        q, *others = (self.optimizer.init(self.network.init(k), target=True) for k in keys)
        return {"q": q, "others": others}

    def values(self, params: Params, obs: Inputs) -> Array:
        return dueling(self.network.apply(params, obs))

    def target(self, state: State, batch: Batch) -> Array:
        online = self.values(state["q"].params, batch.next_obs)
        slow = (self.values(q.target, batch.next_obs) for q in (state["q"], *state["others"]))
        next_values = jnp.stack([double_q(online, values, batch.next_mask) for values in slow])
        return td_target(batch.reward, batch.discount, next_values.min(axis=0))

    def loss(self, params: Params, target: Array, batch: Batch) -> tuple[Array, Metrics]:
        values, action = self.values(params, batch.obs), batch.action[:, 0]
        value = pick(values, action)
        error = value - target
        loss = (batch.weight * optax.squared_error(error)).mean()
        if count := self.demo_rows:
            margin = _MARGIN * jax.lax.stop_gradient(jnp.abs(value).mean())
            loss += margin * margin_loss(values[-count:], action[-count:], margin)
        return loss, {"value": value.mean(), "td_error": error}

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        args = batch.progress, self.loss, self.target(state, batch), batch
        q, loss, metrics = self.optimizer.step(state["q"], *args)
        others = [self.optimizer.step(other, *args)[0] for other in state["others"]]
        metrics["critic_loss"] = batch.env_difference(batch.env_difference(loss))
        metrics["value"] = batch.env_value(metrics["value"])
        tau = self.settings.tau
        return {"q": q.follow(tau), "others": [other.follow(tau) for other in others]}, metrics

    def policy(self, state: State) -> Params:
        """The advantages alone decide the action."""
        return without_last_output(state["q"].params)
