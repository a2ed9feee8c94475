"""DQN (Mnih et al., 2015), double (van Hasselt et al., 2016) and dueling (Wang et al., 2016)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from learner.algorithms.base import CLONING, OFF_POLICY, Algorithm, Batch, Metrics, State
from learner.algorithms.common import td_target, without_last_output
from learner.networks.network import Network
from paramserver.core.arrays import Params
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

# A demonstrated action must lead by this share of the values' size.
_MARGIN = 0.1
# A shown action must lead by this much, in the learner's units, while its leeway is below this.
_SHOWN_MARGIN, _NARROW_LEEWAY = 0.5, 0.05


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


def margin_loss(values: Array, shown: Array, margin: Array | float, weight: Any = 1.0) -> Array:
    """Cloning for values (Hester et al., 2018): 0 once the shown action leads by `margin`."""
    rivals = values + margin * (1 - jax.nn.one_hot(shown, values.shape[-1]))
    return jnp.mean(weight * (rivals.max(axis=-1) - pick(values, shown)))


class DQN(Algorithm):
    defaults: ClassVar[dict[str, Any]] = {
        **OFF_POLICY,
        **CLONING,
        "learning_rate": (1e-3, 1e-4),
        "tau": 0.01,
        "n_step": 3,
        "action_noise": "epsilon",
    }

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        """The same for both efforts: with more updates or wider layers, it learnt no sooner."""
        recipe = {"optimizer": "soap", "updates_per_step": 1}
        if not plain:
            return recipe
        return recipe | {
            "net_arch": (64, 64),
            "batch_size": 256,
            "learning_rate": (2e-3, 1e-4),
            "tau": 0.05,
            "recency": 1,
        }

    @classmethod
    def head(cls, actions: ActionLayout) -> str | None:
        return "greedy" if actions.discrete and actions.size == 1 else None

    @property
    def network(self) -> Network:
        return self.policy_network(self.actions.choices + 1, self.settings.layer_norm)

    def init(self, key: Array) -> State:
        return {"q": self.optimizer.init(self.network.init(key), target=True)}

    def values(self, params: Params, obs: Inputs) -> Array:
        return dueling(self.network.apply(params, obs))

    def loss(self, params: Params, state: State, batch: Batch) -> tuple[Array, Metrics]:
        q, action = state["q"], batch.action[:, 0]
        online, slow = (self.values(p, batch.next_obs) for p in (q.params, q.target))
        next_value = double_q(online, slow, batch.next_mask)
        values = self.values(params, batch.obs)
        value = pick(values, action)
        error = value - td_target(batch.reward, batch.discount, next_value)
        loss = (batch.weight * optax.squared_error(error)).mean()
        if count := self.demo_rows:
            margin = _MARGIN * jax.lax.stop_gradient(jnp.abs(value).mean())
            loss += margin * margin_loss(values[-count:], action[-count:], margin)
        if batch.shown is not None:
            weight = jnp.minimum(_NARROW_LEEWAY / batch.leeway, 1)
            loss += margin_loss(values, batch.shown[:, 0], _SHOWN_MARGIN, weight)
        return loss, {"value": value.mean(), "td_error": error}

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        q, loss, metrics = self.optimizer.step(state["q"], batch.progress, self.loss, state, batch)
        metrics["critic_loss"] = batch.env_difference(batch.env_difference(loss))
        metrics["value"] = batch.env_value(metrics["value"])
        return {"q": q.follow(self.settings.tau)}, metrics

    def policy(self, state: State) -> Params:
        """The advantages alone decide the action."""
        return without_last_output(state["q"].params)
