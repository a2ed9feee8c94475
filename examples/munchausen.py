"""An algorithm of your own: Munchausen DQN (Vieillard, Pietquin and Geist, 2020).

It adds the log probability of the action taken to the reward, which widens the gap between the
best action's value and the others.

paramserver train --env CartPole-v1 --algo munchausen:MunchausenDQN --algo-kwargs alpha=0.8
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import paramserver
from paramserver.extend import OFF_POLICY, Algorithm, td_target


def log_policy(values, temperature, mask):
    """Of the softmax over the allowed actions."""
    logits = values / temperature
    return jax.nn.log_softmax(logits if mask is None else jnp.where(mask, logits, -1e9))


def of_action(values, action):
    return jnp.take_along_axis(values, action, axis=1)[:, 0]


class MunchausenDQN(Algorithm):
    defaults = OFF_POLICY | {"action_noise": "epsilon", "learning_rate": (1e-3, 1e-4), "n_step": 3}

    @dataclass(frozen=True)
    class Options:
        alpha: float = 0.9
        temperature: float = 0.03
        lowest_bonus: float = -1.0

    @classmethod
    def head(cls, actions):
        return "greedy" if actions.discrete and actions.size == 1 else None

    def __init__(self, settings, shapes):
        super().__init__(settings, shapes)
        self.network = self.policy_network(layer_norm=settings.layer_norm)

    def init(self, key):
        return {"q": self.optimizer.init(self.network.init(key), target=True)}

    def target(self, params, batch):
        """The paper's equation 2."""
        alpha, temperature = self.options.alpha, self.options.temperature
        now = log_policy(self.network.apply(params, batch.obs), temperature, batch.mask)
        bonus = jnp.clip(temperature * of_action(now, batch.action), self.options.lowest_bonus, 0)
        values = self.network.apply(params, batch.next_obs)
        logs = log_policy(values, temperature, batch.next_mask)
        soft_value = (jnp.exp(logs) * (values - temperature * logs)).sum(axis=1)
        return td_target(batch.reward + alpha * bonus, batch.discount, soft_value), bonus

    def loss(self, params, target, batch):
        value = of_action(self.network.apply(params, batch.obs), batch.action)
        return (batch.weight * (value - target) ** 2).mean(), value

    def update(self, state, batch):
        target, bonus = self.target(state["q"].target, batch)
        q, _, value = self.optimizer.step(state["q"], batch.progress, self.loss, target, batch)
        metrics = {"value": batch.env_value(value.mean()), "bonus": bonus.mean()}
        return {"q": q.follow(self.settings.tau)}, {**metrics, "td_error": value - target}

    def policy(self, state):
        return state["q"].params


if __name__ == "__main__":
    # On few episodes, a mediocre policy can reach the target by luck.
    until = {"stop_at_return": 475, "eval_episodes": 30}
    result = paramserver.train("CartPole-v1", algo=MunchausenDQN, **until)
    print(f"The return is {result.summary['eval']['mean_return']:.0f}.")
