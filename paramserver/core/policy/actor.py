"""A policy network on NumPy: from observations, step by step, to distributions over actions."""

from dataclasses import dataclass

import numpy as np

from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.policy import networks
from paramserver.core.policy.distributions import HEADS, Distribution
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space

# What an actor remembers between steps: its stacked frames, (batch, frames, ...), if it has any.
ActorState = Columns
MAX_FRAME_STACK = 64


@dataclass(frozen=True)
class PolicySpec:
    """Everything about a policy except its weights. `head` names its distribution.

    `mask_key` is the key under which a Dict observation holds the action mask, if it does.
    """

    observation_space: Space
    action_space: Space
    head: str
    activation: str
    frame_stack: int = 1
    mask_key: str | None = None


class Actor:
    """`weights` is `{"network": parameters, "normalizer": {"mean", "scale"} or None}`."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec, self.head = spec, HEADS[spec.head]
        self.layout = ObservationLayout(spec.observation_space)
        self.actions = ActionLayout(spec.action_space)
        self._preprocess = networks.Preprocessor(self.layout, spec.observation_space)

    def initial_state(self, batch: int) -> ActorState:
        return self.layout.empty(batch, self.spec.frame_stack) if self.spec.frame_stack > 1 else {}

    def step(
        self, weights: Params, state: ActorState, observation: Columns, is_first: Array
    ) -> tuple[Distribution, ActorState]:
        """Changes nothing in place. `is_first` marks the observations that begin an episode."""
        state = state and self.advance(state, observation, is_first)
        stack = state or {name: observation[name][:, None] for name in self.layout.columns}
        return self.distribution(weights, stack, observation.get("mask")), state

    def advance(self, state: ActorState, observation: Columns, is_first: Array) -> ActorState:
        """The next state alone, for a step whose action is chosen without the network."""
        after = {}
        for name, older in state.items():
            newest = observation[name][:, None, ..., : older.shape[-1]]
            after[name] = np.concatenate([older[:, 1:], newest], axis=1)
            after[name][is_first] = newest[is_first]
        return after

    def distribution(self, weights: Params, stack: Columns, mask: Array | None) -> Distribution:
        """Each column of `stack` is (batch, frames, ...)."""
        if stack["vector"].shape[-1] > self.layout.width:  # The critic's inputs come after ours.
            stack = {**stack, "vector": stack["vector"][..., : self.layout.width]}
        network, inputs = weights["network"], self._preprocess(np, stack, weights["normalizer"])
        outputs = networks.forward(np, network, inputs, self.spec.activation)
        return self.head(self.actions, outputs, network, mask)
