"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018).

Numbers are trained through the critic's gradient. Discrete choices have none, so several are drawn
for each state and compared with each other (Kool et al., 2019).
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from learner.algorithms.actor_critic import ActorCritic, few_steps_recipe
from learner.algorithms.base import CLONING, Batch, Loss, Metrics, State
from learner.algorithms.cloning import explores_narrowly
from learner.algorithms.common import (
    Optimizer,
    scheduled,
    squared_error,
    stochastic_head,
    td_target,
)
from learner.kernels.xla_forms import elementwise, normal
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import Settings, defaults_of
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

# Much higher, and entropy outweighs a reward of 1 that ends the episode.
_FIRST_TEMPERATURE = 0.1
_DRAWS = 4
# Of each number, at the most. More noise makes a controller's robot fall.
_ENTROPY_NEAR_SHOWN = -1.5
# The choices' target entropy at the start and the end of a run, as a share of the highest. A
# policy that starts from shown actions has the lower one throughout.
_CHOICE_ENTROPY = (0.5, 0.1)


class Draw(NamedTuple):
    """An action for each row, as the critics read it."""

    action: Array
    # (batch, kinds), for the numbers and for the choices, as far as the action has them.
    entropy: Array
    choice_log_prob: Any = None
    # The choices' probabilities, in the form of `action`.
    probs: Any = None


def leave_one_out(values: Array) -> Array:
    """By how much each of (draws, batch) beats the mean of the other draws."""
    return (values - values.mean(axis=0)) * len(values) / (len(values) - 1)


def squashed_sample(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """tanh(mean + std * noise), and its log density (the paper's appendix C)."""

    def each(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
        raw = mean + jnp.exp(log_std) * noise
        gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
        return jnp.tanh(raw), gaussian - log_slope

    action, log_density = elementwise(each, mean, log_std, noise)
    return action, log_density.sum(axis=-1)


def lower_of_two(values: Array) -> Array:
    """Of (critics, batch), the mean over all pairs (Chen et al., 2021).

    So further critics make a value less noisy, and no lower.
    """
    lower = [jnp.minimum(*pair) for pair in itertools.combinations(values, 2)]
    return jnp.stack(lower).mean(axis=0) if lower else values[0]


def temperature_loss(log_temperature: Array, excess_entropy: Array) -> tuple[Array, None]:
    return (log_temperature * excess_entropy).sum(), None


class SAC(ActorCritic):
    defaults = ActorCritic.defaults | CLONING | {"tau": 0.1}
    defaults |= defaults_of("ent_coef", "target_entropy", "entropy_annealing", "clipped_double_q")
    hindsight_defaults = ActorCritic.hindsight_defaults | {"tau": 0.05, "entropy_annealing": 0.0}

    @classmethod
    def action_defaults(cls, actions: ActionLayout) -> dict[str, Any]:
        # An actor with few actions finds few of a critic's errors, and one critic leaves time for
        # twice the updates.
        quicker = {"n_critics": 1, "updates_per_step": (0.25, 1)}
        return super().action_defaults(actions) | (quicker if actions.few else {})

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        bolder = {"clipped_double_q": "auto", "entropy_annealing": 1.5}
        bolder |= {"n_critics": 4} if effort == "high" else {}
        recipe = few_steps_recipe(effort, actions, plain) | {"n_critics": 2}
        return recipe | (bolder if plain else {})

    @classmethod
    def head(cls, actions: ActionLayout) -> str | None:
        return stochastic_head(actions, "squashed") if actions.bounded else None

    @classmethod
    def check(cls, settings: Settings, actions: ActionLayout) -> dict[str, str]:
        unread = {} if actions.numbers else {"entropy_annealing": "the actions are discrete"}
        if not isinstance(settings.target_entropy, str):
            unread["entropy_annealing"] = "target_entropy is fixed"
        if not isinstance(settings.ent_coef, str):
            unread = dict.fromkeys(("target_entropy", "entropy_annealing"), "ent_coef is fixed")
        return unread

    def init(self, key: Array) -> State:
        stated = str(self.settings.ent_coef).partition("auto_")[2]
        # The numbers and the choices of a mixed action each have their own.
        shape = (2,) if self.actions.numbers and self.actions.choices else ()
        first = jnp.full(shape, math.log(float(stated or _FIRST_TEMPERATURE)), jnp.float32)
        state = {**super().init(key), "temperature": Optimizer(self.settings).init(first)}
        if self.settings.clipped_double_q == "auto":
            state["has_terminated"] = jnp.array(False)
        return state

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        if (before := state.get("has_terminated")) is not None:
            state = {**state, "has_terminated": before | (batch.discount == 0).any()}
        return super().update(state, batch)

    def temperature(self, state: State, reward_scale: Any = 1.0, progress: Any = 0.0) -> Any:
        """In the learner's units. A fixed `ent_coef` is in the env's."""
        if isinstance(fixed := self.settings.ent_coef, str):
            return jnp.exp(state["temperature"].params)
        return scheduled(fixed, progress) / jnp.mean(reward_scale)

    def policy_at(self, params: Params, obs: Inputs, mask: Array | None) -> Any:
        return self.distribution(self.actor.apply(params, obs), params, mask)

    def draw(self, policy: Any, key: Array) -> Draw:
        actions = self.actions
        if actions.continuous:
            return self.draw_numbers(policy, key)
        key, choice_key = jax.random.split(key)
        logs = policy.log_probs()
        noisy, probs = logs + jax.random.gumbel(choice_key, logs.shape), jnp.exp(logs)
        indices = actions.per_entry(jnp, noisy, lambda x: x.argmax(axis=2), -jnp.inf)
        chosen = actions.one_hot(jnp, indices)
        entropy, log_prob = -(probs * logs).sum(1, keepdims=True), (chosen * logs).sum(1)
        if actions.discrete:
            return Draw(chosen, entropy, log_prob, probs)
        numbers = self.draw_numbers(policy.given(chosen), key)
        action, probs = (jnp.hstack([numbers.action, x]) for x in (chosen, probs))
        return Draw(action, jnp.hstack([numbers.entropy, entropy]), log_prob, probs)

    def draw_numbers(self, policy: Any, key: Array) -> Draw:
        mean, log_std = policy.mean_and_log_std()
        action, log_prob = squashed_sample(mean, log_std, normal(key, mean.shape))
        return Draw(action, -log_prob[:, None])

    def critic_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        drawn = self.draw(
            self.policy_at(state["actor"].params, batch.next_obs, batch.next_mask), key
        )
        next_values = self.next_values(state, batch, drawn.action)
        values = self.values(params, batch.critic_obs, batch.action)
        temperature = self.temperature(state, batch.reward_scale, batch.progress)
        bonus = (temperature * drawn.entropy).sum(axis=1)
        loss, error = self.regression(state, values, next_values, bonus, batch)
        metrics = {
            "value": values.mean(),
            "entropy": drawn.entropy.sum(1).mean(),
            "td_error": error,
        }
        return loss, {**metrics, "ent_coef": batch.env_difference(jnp.mean(temperature))}

    def regression(
        self, state: State, values: Array, next_values: Array, bonus: Array, batch: Batch
    ) -> Loss:
        """The critics' loss and each TD error. `bonus` is what the next action's entropy adds."""
        values = values[..., 0]
        target = td_target(batch.reward, batch.discount, self.combined(state, next_values) + bonus)
        return squared_error(values, target, batch.weight), values[0] - target

    def combined(self, state: State, values: Array) -> Array:
        """One value for each action, from the outputs of all critics.

        Where no mistake can end an episode, the lowest value keeps the actor from trying new ones.
        """
        values = values[..., 0]
        if "has_terminated" not in state:
            return values.min(axis=0)
        return jnp.where(state["has_terminated"], lower_of_two(values), values.mean(axis=0))

    def actor_loss(self, params: Params, state: State, batch: Batch, key: Array) -> Loss:
        """The loss, and the mean entropy of each kind."""
        critics = state["critic"].params
        temperature = self.temperature(state, batch.reward_scale, batch.progress)
        policy = self.policy_at(params, batch.obs, batch.mask)

        def soft_value(key: Array) -> tuple[Array, Draw]:
            drawn = self.draw(policy, key)
            value = self.combined(state, self.values(critics, batch.critic_obs, drawn.action))
            return value + (temperature * drawn.entropy).sum(axis=1), drawn

        if self.actions.continuous:
            value, drawn = soft_value(key)
            mode = jnp.tanh(policy.mean_and_log_std()[0])
            loss = self.cloning(critics, batch, drawn.action, mode) - value.mean()
            return loss, drawn.entropy.mean(0)
        values, drawn = jax.vmap(soft_value)(jax.random.split(key, _DRAWS))
        # This is 0, and has the gradient of the choices.
        fixed = jax.lax.stop_gradient
        score = fixed(leave_one_out(values)) * (
            drawn.choice_log_prob - fixed(drawn.choice_log_prob)
        )
        loss = self.cloning(critics, batch, drawn.probs[0]) - (values + score).mean()
        return loss, drawn.entropy.mean(axis=(0, 1))

    def target_entropy(self, batch: Batch) -> Array:
        """Of each kind. A number that the user gives is that of the first."""
        actions, given = self.actions, self.settings.target_entropy
        each = -0.5 - self.settings.entropy_annealing * batch.progress**2
        if batch.shown is not None and explores_narrowly(self.settings, actions):
            each = jnp.minimum(each, _ENTROPY_NEAR_SHOWN)
        targets: list[Any] = [each * actions.numbers] if actions.numbers else []
        if actions.choices:
            allowed = jnp.ones((1, actions.choices)) if batch.mask is None else batch.mask
            counts = actions.per_entry(jnp, allowed, lambda x: x.sum(axis=2), 0)
            highest = jnp.log(counts).sum(axis=1).mean()
            shares = _CHOICE_ENTROPY if batch.shown is None else min(_CHOICE_ENTROPY)
            targets.append(highest * scheduled(shares, batch.progress))
        return jnp.array(targets if isinstance(given, str) else [given, *targets[1:]])

    def update_actor(self, state: State, batch: Batch, key: Array) -> State:
        settings = self.settings
        step, progress = self.optimizer.step, batch.progress
        actor, loss, entropy = step(state["actor"], progress, self.actor_loss, state, batch, key)
        critic = state["critic"].follow(settings.tau)
        state = {**state, "actor": actor, "critic": critic, "actor_loss": loss}
        if isinstance(settings.ent_coef, str):
            learnt, excess = state["temperature"], entropy - self.target_entropy(batch)
            step = Optimizer(settings).step  # At the full learning rate.
            state["temperature"], _, _ = step(learnt, progress, temperature_loss, excess)
        return state
