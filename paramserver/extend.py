"""What your own algorithm is written with. The built-in ones use nothing else.

Importing it loads JAX. The manual's page "Your own networks and algorithms" explains each name.
"""

# ruff: noqa: E402
from paramserver.launch import packages

packages.load("learner")

from learner.algorithms.actor_critic import ActorCritic
from learner.algorithms.base import (
    CLONING,
    OFF_POLICY,
    ON_POLICY,
    Algorithm,
    Batch,
    Loss,
    Metrics,
    Shapes,
    State,
)
from learner.algorithms.cloning import cloning_loss, explores_narrowly, pull, pull_loss
from learner.algorithms.common import (
    Optimizer,
    TrainState,
    scheduled,
    squared_error,
    stochastic_head,
    take,
    td_target,
    without_last_output,
)
from learner.kernels.xla_forms import discounted_sums, elementwise, normal, permutations, short_scan
from learner.networks.network import Network
from learner.replay.replay_sampler import ReplaySampler
from learner.replay.rollout_sampler import RolloutSampler
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import Settings, defaults_of
from paramserver.core.errors import InputError
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout

__all__ = [
    "CLONING",
    "OFF_POLICY",
    "ON_POLICY",
    "ActionLayout",
    "ActorCritic",
    "Algorithm",
    "Batch",
    "InputError",
    "Inputs",
    "Loss",
    "Metrics",
    "Network",
    "Optimizer",
    "Params",
    "ReplaySampler",
    "RolloutSampler",
    "Settings",
    "Shapes",
    "State",
    "TrainState",
    "cloning_loss",
    "defaults_of",
    "discounted_sums",
    "elementwise",
    "explores_narrowly",
    "normal",
    "permutations",
    "pull",
    "pull_loss",
    "scheduled",
    "short_scan",
    "squared_error",
    "stochastic_head",
    "take",
    "td_target",
    "without_last_output",
]
