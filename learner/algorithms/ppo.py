"""PPO with the clipped objective (Schulman et al., 2017) and GAE (Schulman et al., 2016)."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from learner.algorithms.base import ON_POLICY, Algorithm, Batch, Metrics, Shapes, State
from learner.algorithms.cloning import pull, pull_loss
from learner.algorithms.common import (
    Optimizer,
    scheduled,
    stochastic_head,
    take,
    td_target,
    without_last_output,
)
from learner.kernels.xla_forms import discounted_sums, permutations
from learner.replay.rollout_sampler import RolloutSampler
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import Settings, defaults_of
from paramserver.core.errors import InputError
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

_HIGHEST_WEIGHT = 2.0
# About the slope of the clipped objective in an action, since advantages have the size 1.
_SLOPE = 0.5
# The policy learns to make another choice than the controller's this often, so that it explores.
_OTHER_CHOICES = 0.1

Rows = dict[str, Any]


def gae(
    reward: Array, discount: Array, continues: Array, value: Array, next_value: Array, lam: float
) -> Array:
    errors = td_target(reward, discount, next_value) - value
    return discounted_sums(errors, lam * discount * continues)


def clipped_objective(log_ratio: Array, advantage: Array, clip: Array) -> Array:
    ratio = jnp.exp(log_ratio)
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage).mean()


class PPO(Algorithm):
    sampler = RolloutSampler
    image_defaults: ClassVar = {
        "share_network": True,
        "net_arch": (256,),
        "activation_fn": "relu",
        "n_epochs": 4,
        "ent_coef": 0.01,
    }
    # With little entropy, both sides settle on a few openings and learn nothing of the others.
    turn_based_defaults: ClassVar = {
        "ent_coef": 0.2,
        "learning_rate": (3e-3, 3e-4),
        "net_arch": (128, 128),
        "activation_fn": "relu",
        "n_epochs": 4,
    }
    defaults = ON_POLICY | {"ent_coef": 0.0}
    defaults |= defaults_of("n_epochs", "gae_lambda", "clip_range", "vf_coef", "target_kl")
    defaults |= defaults_of("overlap_rounds", "log_std_init", "share_network", "central_critic")
    defaults |= defaults_of("critic_net_arch", "critic_observation_keys", "controller")

    @classmethod
    def head(cls, actions: ActionLayout) -> str | None:
        return stochastic_head(actions, "gaussian")

    @classmethod
    def recurrent_defaults(cls, actions: ActionLayout) -> dict[str, Any]:
        defaults = {"sequence_length": 16, "burn_in": 8, "gae_lambda": 0.9, "activation_fn": "relu"}
        # Choices would otherwise be settled before the memory holds what they need.
        of_choices = {"ent_coef": 0.01, "n_epochs": 4, "learning_rate": (2e-3, 2e-4)}
        return defaults | (of_choices if actions.discrete else {})

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        """It gains from the shorter rounds that every effort brings, and loses by SOAP."""
        return {"optimizer": "adam"}

    @classmethod
    def check(cls, settings: Settings, actions: ActionLayout) -> dict[str, str]:
        if isinstance(settings.ent_coef, str):
            raise InputError("ppo cannot learn ent_coef. Give a number, such as 0.01.")
        if settings.batch_size < 2:
            raise InputError("batch_size must be at least 2 for ppo. Raise it.")
        return {} if actions.numbers else {"log_std_init": "the actions are discrete"}

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.optimizer = Optimizer(settings, eps=1e-5, method=settings.optimizer)
        self.actor, self.critic = self.policy_network(last_gain=0.01), self.critic_network()
        if settings.share_network:
            self.actor = dataclasses.replace(self.actor, outputs=self.actor.outputs + 1)

    def init(self, key: Array) -> State:
        key, actor_key, critic_key = jax.random.split(key, 3)
        actor = self.actor.init(actor_key)
        critic = None if self.settings.share_network else self.critic.init(critic_key)
        if numbers := self.actions.numbers:
            actor["log_std"] = jnp.full(numbers, self.settings.log_std_init, jnp.float32)
        return {
            "networks": self.optimizer.init({"actor": actor, "critic": critic}),
            "returns": {"rounds": jnp.zeros(()), "square": jnp.zeros(())},
            "key": key,
        }

    def policy(self, state: State) -> Params:
        actor = state["networks"].params["actor"]
        return without_last_output(actor) if self.settings.share_network else actor

    def updates_in(self, rows: int) -> int:
        return self.settings.n_epochs * math.ceil(rows / self.settings.batch_size)

    def outputs(self, params: Params, obs: Inputs, critic_obs: Inputs) -> tuple[Array, Array]:
        """The policy's outputs, and the values."""
        outputs = self.actor.apply(params["actor"], obs)
        if self.settings.share_network:
            return outputs[:, :-1], outputs[:, -1]
        return outputs, self.critic.apply(params["critic"], critic_obs)[:, 0]

    def likelihood(self, outputs: Array, actor: Params, rows: Rows) -> tuple[Array, Array]:
        policy = self.distribution(outputs, actor, rows["mask"])
        log_prob, entropy = policy.log_prob_and_entropy(rows["action"])
        return log_prob, entropy

    def loss(self, params: Params, rows: Rows, progress: Array) -> tuple[Array, Metrics]:
        settings = self.settings
        clip, ent_coef = (scheduled(x, progress) for x in (settings.clip_range, settings.ent_coef))
        outputs, value = self.outputs(params, rows["obs"], rows["critic_obs"])
        log_prob, entropy = self.likelihood(outputs, params["actor"], rows)
        log_ratio = log_prob - rows["log_prob"]
        advantage = rows["advantage"] - rows["advantage"].mean()
        advantage *= rows.get("weight", 1.0) / (rows["spread"] + 1e-8)
        actor_loss = -clipped_objective(log_ratio, advantage, clip)
        critic_loss = ((value - rows["target"]) ** 2).mean()
        loss = actor_loss + settings.vf_coef * critic_loss - ent_coef * entropy
        if rows.get("shown") is not None:
            loss += self.cloning(outputs, params["actor"], rows)
        kl = (jnp.expm1(log_ratio) - log_ratio).mean()
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
        return loss, {**metrics, "kl": kl}

    def cloning(self, outputs: Array, actor: Params, rows: Rows) -> Array:
        """The loss for leaving the controller's actions."""
        actions, policy = self.actions, self.distribution(outputs, actor, rows["mask"])
        mean, shown = outputs, actions.encode(jnp, rows["shown"])
        if actions.choices:
            numbers, chosen = shown[:, : actions.numbers], shown[:, actions.numbers :]
            even = 1 / np.repeat(actions.counts, actions.counts)
            shown = jnp.hstack([numbers, chosen + _OTHER_CHOICES * (even - chosen)])
            of_numbers = policy.given(chosen).outputs[:, : actions.numbers]
            mean = jnp.hstack([of_numbers, jnp.exp(policy.log_probs())])
        return pull_loss(mean, shown, pull(mean, shown, rows["leeway"]), _SLOPE)

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        settings, count, progress = self.settings, len(batch.reward), batch.progress
        sequences = count // settings.sequence_length
        # The critic's unit is the root mean square of the returns, and 1 until that is measured.
        returns = state["returns"]
        if settings.normalize_rewards:
            returns = _with_round(returns, batch)
        scale = jnp.where(returns["square"] > 0, jnp.sqrt(returns["square"]), 1)
        rows = self.prepare(state["networks"].params, batch, scale)
        if settings.normalize_rewards:
            # Before the first reward, advantages are the critic's noise, which would end exploring.
            rows["spread"] = jnp.where(returns["square"] > 0, rows["spread"], jnp.inf)

        def step(carry: tuple[Any, Array], picked: Array) -> tuple[tuple[Any, Array], Metrics]:
            before, going = carry
            some = take(rows, picked, sequences)
            after, _, metrics = self.optimizer.step(before, progress, self.loss, some, progress)
            if settings.target_kl is not None:
                going &= metrics["kl"] <= 1.5 * settings.target_kl
                after = jax.tree.map(lambda a, b: jnp.where(going, a, b), after, before)
            return (after, going), metrics

        key, shuffle_key = jax.random.split(state["key"])
        order = permutations(shuffle_key, settings.n_epochs, sequences)
        minibatches = order[:, self.groups(sequences)].reshape(self.updates_in(count), -1)
        (model, _), metrics = jax.lax.scan(step, (state["networks"], jnp.array(True)), minibatches)
        means = {name: values.mean() for name, values in metrics.items()}
        means["value"] = batch.env_value((rows["target"] - rows["advantage"]).mean() * scale)
        return {"networks": model, "returns": returns, "key": key}, means

    def groups(self, count: int) -> Array:
        """`count` sequences in full minibatches. The last one is filled up from the start."""
        size = min(self.settings.batch_size // self.settings.sequence_length, count)
        return (jnp.arange(math.ceil(count / size) * size) % count).reshape(-1, size)

    def prepare(self, params: Params, batch: Batch, scale: Array) -> Rows:
        """The rollout, with each step's log probability, advantage and value target."""
        count = len(batch.reward)
        sequences = count // self.settings.sequence_length
        rows: Rows = {"obs": batch.obs, "critic_obs": batch.critic_obs}
        rows |= {"action": batch.action, "mask": batch.mask}
        rows |= {"shown": batch.shown, "leeway": batch.leeway}
        seen = batch.acting_obs, batch.next_obs, batch.next_critic_obs

        def estimate(picked: Array) -> list[Array]:
            some, (acting_obs, *after) = take((rows, seen), picked, sequences)
            outputs, value = self.outputs(params, acting_obs, some["critic_obs"])
            if batch.acting_obs is not batch.obs:  # Both values need the same normaliser.
                _, value = self.outputs(params, some["obs"], some["critic_obs"])
            log_probs = [self.likelihood(outputs, params["actor"], some)[0]]
            if (earlier := batch.acting_policy) is not None:
                log_probs += [
                    self.likelihood(self.actor.apply(earlier, acting_obs), earlier, some)[0]
                ]
            return [value, self.outputs(params, *after)[1], *log_probs]

        # A minibatch at a time, since a whole rollout of images would not fit in memory.
        estimates = jax.lax.map(estimate, self.groups(sequences))
        value, next_value, log_prob, *earlier = (column.ravel()[:count] for column in estimates)
        if earlier:
            rows["weight"] = jnp.exp(log_prob - earlier[0]).clip(max=_HIGHEST_WEIGHT)
        reward, lam = batch.reward / scale, self.settings.gae_lambda
        advantage = gae(reward, batch.discount, batch.continues, value, next_value, lam)
        # A minibatch's own spread would shrink a rare reward, and blow up all else.
        rows["spread"] = jnp.full(count, advantage.std())
        return {**rows, "log_prob": log_prob, "advantage": advantage, "target": advantage + value}


def _with_round(returns: dict[str, Array], batch: Batch) -> dict[str, Array]:
    """The mean square of the discounted returns, over all rounds up to this one."""
    rounds = returns["rounds"] + 1
    square = returns["square"] + (batch.return_square.mean() - returns["square"]) / rounds
    return {"rounds": rounds, "square": square}
