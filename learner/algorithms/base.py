"""What the loop asks of an algorithm: pure functions over one state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from learner.algorithms.common import Optimizer
from learner.kernels import xla_forms
from learner.networks.network import Network, Reader
from learner.replay.replay_sampler import ReplaySampler, demo_share
from learner.replay.sampler import Sampler
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import HELD_SHARE, Settings, defaults_of, having
from paramserver.core.config.traits import Trait
from paramserver.core.policy.distributions import HEADS
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

State = dict[str, Any]
Metrics = dict[str, Array]
# A loss, and whatever else its function wants to report.
Loss = tuple[Array, Any]

# The settings that every algorithm with a replay reads. None is worked out for each run.
OFF_POLICY = defaults_of(*having(Trait.REPLAY))
# Those of an algorithm that keeps its policy near `Batch.shown`.
CLONING = defaults_of("controller", "demo_updates")
# The same for every algorithm that learns from rollouts.
ON_POLICY = defaults_of(*having(Trait.ROLLOUTS)) | {
    "learning_rate": (1e-3, 1e-4),
    "net_arch": (64, 64),
    "activation_fn": "tanh",
    "layer_norm": False,
    "max_grad_norm": 0.5,
}


class Batch(NamedTuple):
    """Observations and rewards are normalised. `discount` is 0 at termination, else gamma**n."""

    obs: Inputs
    next_obs: Inputs
    critic_obs: Inputs
    next_critic_obs: Inputs
    action: Array
    reward: Array
    discount: Array
    # How far the run has come, from 0 to 1.
    progress: Array
    # For each row. A value v is worth value_shift + reward_scale * v in the env's units.
    reward_scale: Any = 1.0
    value_shift: Any = 0.0
    # From a replay: each transition's importance weight.
    weight: Any = None
    # In a rollout: whether the next row belongs to the same episode.
    continues: Any = None
    # In a rollout: what the row adds to the sum of the squares of all discounted returns.
    return_square: Any = None
    mask: Any = None
    next_mask: Any = None
    # In a rollout: `obs` as the policy that acted saw it, before the normaliser moved.
    acting_obs: Any = None
    # With `overlap_rounds`: that policy's network, which is one update behind.
    acting_policy: Params = None
    # With a controller or `demo_updates`: the action that was shown for each row, and how far the
    # policy may stray from it. `leeway` is infinite where none was shown, or it no longer counts.
    shown: Any = None
    leeway: Any = None

    def env_value(self, value: Array) -> Array:
        """In the env's units, as logs must be."""
        return jnp.mean(self.value_shift) + self.env_difference(value)

    def env_difference(self, difference: Array) -> Array:
        return jnp.mean(self.reward_scale) * difference


@dataclass(frozen=True)
class Shapes:
    """What an algorithm's networks read, and how they are built."""

    actions: ActionLayout
    actor: Reader
    critic: Reader


class Algorithm(ABC):
    # The learning settings that it reads, with their defaults. Any other is refused.
    defaults: ClassVar[dict[str, Any]] = OFF_POLICY
    # The defaults that differ where the observation has an image.
    image_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "learning_rate": 5e-4,
        "updates_per_step": (0.125, 0.5),
    }
    # The defaults that differ with hindsight goals.
    hindsight_defaults: ClassVar[dict[str, Any]] = {"n_step": 1, "gamma": 0.98, "tau": 0.05}
    # The defaults that differ for self-play in a turn-based game with discrete moves.
    turn_based_defaults: ClassVar[dict[str, Any]] = {}
    # The defaults that differ under limits, in a run that is plain.
    limit_defaults: ClassVar[dict[str, Any]] = {}
    # What makes the batches that `update` gets.
    sampler: ClassVar[type[Sampler]] = ReplaySampler

    @dataclass(frozen=True)
    class Options:
        """Hyperparameters that only this algorithm has. Users set them through `algo_kwargs`."""

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        self.settings, self._shapes, self.actions = settings, shapes, shapes.actions
        self.optimizer = Optimizer(settings, method=settings.optimizer)
        self.options: Any = self.Options(**settings.algo_kwargs or {})
        # How many rows at the end of each batch come from demonstrations.
        self.demo_rows = demo_share(settings)

    def policy_network(
        self, outputs: int | None = None, layer_norm: bool = False, last_gain: float = 0.1
    ) -> Network:
        """It reads `batch.obs`, and by default has the outputs that `head` needs."""
        outputs = outputs or HEADS[str(self.head(self.actions))].width(self.actions)
        actor = self._shapes.actor
        actor = actor._replace(spec=replace(actor.spec, layer_norm=layer_norm))
        return Network(actor, self.actions, outputs, self.settings.precision, last_gain=last_gain)

    def critic_network(self, outputs: int = 1, reads_action: bool = False) -> Network:
        """It reads `batch.critic_obs`."""
        critic, precision = self._shapes.critic, self.settings.precision
        return Network(
            critic, self.actions, outputs, precision, reads_action=reads_action, is_critic=True
        )

    def distribution(self, outputs: Array, params: Params, mask: Array | None) -> Any:
        """What `head` makes of the outputs of the policy network `params`."""
        head = HEADS[str(self.head(self.actions))]
        return head(self.actions, outputs, params, mask, xla_forms.Namespace())

    @classmethod
    def action_defaults(cls, actions: ActionLayout) -> dict[str, Any]:
        """The defaults that differ for these actions."""
        holds = "held_actions" in cls.defaults and actions.very_few
        return {"held_actions": HELD_SHARE} if holds else {}

    @classmethod
    def recurrent_defaults(cls, actions: ActionLayout) -> dict[str, Any]:
        """The defaults that differ for recurrent networks."""
        return defaults_of("sequence_length", "burn_in")

    @classmethod
    def effort_defaults(cls, effort: str, actions: ActionLayout, plain: bool) -> dict[str, Any]:
        """The defaults that differ at a medium or high effort. With none, it has only low.

        A run is `plain` without images, hindsight, a memory or an encoder of the user's.
        """
        return {}

    @classmethod
    def check(cls, settings: Settings, actions: ActionLayout) -> dict[str, str]:
        """Raises InputError for values that it cannot use.

        Returns the settings of `defaults` that it will not read in this run, each with the reason.
        """
        return {}

    @classmethod
    @abstractmethod
    def head(cls, actions: ActionLayout) -> str | None:
        """What its policy network outputs (a key of `HEADS`), or None if it cannot act here."""

    @abstractmethod
    def init(self, key: Array) -> State: ...

    @abstractmethod
    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Metrics are scalars, but for `td_error`, which sets each transition's priority."""

    @abstractmethod
    def policy(self, state: State) -> Params:
        """The network that explorers run."""

    def updates_in(self, rows: int) -> int:
        """How many gradient steps one call of `update` takes on this many rows."""
        return 1
