"""A policy network on NumPy: from observations, step by step, to distributions over actions."""

from dataclasses import dataclass

import numpy as np

from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.policy import networks, recurrent
from paramserver.core.policy.distributions import HEADS, Distribution
from paramserver.core.policy.graph import Graph, Interpreter
from paramserver.core.policy.inputs import PartPreprocessor, Preprocessor
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import Space

# What an actor remembers between steps: stacked frames of (batch, frames, ...) under their columns'
# names, and a recurrent network's `carry`. Most actors have neither.
ActorState = Columns
MAX_FRAME_STACK = 64


@dataclass(frozen=True)
class PolicySpec:
    """Everything about a policy except its weights. `head` names its distribution.

    `mask_key` is the key under which a Dict observation holds the action mask, if it does, and
    `mask_space` is the mask's space there. Without that key, a policy that was trained with masks
    `needs_masks` from its caller. `spaces_from_logs` says that no env has told it its bounds.
    """

    observation_space: Space
    action_space: Space
    head: str
    activation: str
    frame_stack: int = 1
    mask_key: str | None = None
    encoder: Graph | None = None
    recurrent: str | None = None
    recurrent_size: int | None = None
    mask_space: Space | None = None
    needs_masks: bool = False
    spaces_from_logs: bool = False


class Actor:
    """`weights` is `{"network": parameters, "normalizer": {"mean", "scale"} or None}`."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec, self.head = spec, HEADS[spec.head]
        self.layout = ObservationLayout(spec.observation_space)
        self.actions = ActionLayout(spec.action_space)
        self.encoder = Interpreter(spec.encoder) if spec.encoder else None
        preprocessor = PartPreprocessor if spec.encoder else Preprocessor
        self.preprocess = preprocessor(self.layout, spec.observation_space)
        self._frames = list(self.layout.columns) if spec.frame_stack > 1 else []
        self.carry_width = 0
        if spec.recurrent and spec.recurrent_size:
            self.carry_width = recurrent.carry_width(
                spec.recurrent, spec.recurrent_size, self.actions.width
            )
            self._cell_width = self.carry_width - self.actions.width

    def initial_state(self, batch: int) -> ActorState:
        state = self.layout.empty(batch, self.spec.frame_stack) if self._frames else {}
        if self.carry_width:
            state["carry"] = np.zeros((batch, self.carry_width), np.float32)
        return state

    def step(
        self, weights: Params, state: ActorState, observation: Columns, is_first: Array
    ) -> tuple[Distribution, ActorState]:
        """Changes nothing in place. `is_first` marks the observations that begin an episode.

        The new state is complete once it has passed through `acted`.
        """
        stack = state = state and self.advance(state, observation, is_first)
        if not self._frames:
            stack = {name: observation[name][:, None] for name in self.layout.columns}
        policy, carry = self.forward(weights, stack, observation.get("mask"), state.get("carry"))
        return policy, state if carry is None else {**state, "carry": carry}

    def advance(self, state: ActorState, observation: Columns, is_first: Array) -> ActorState:
        """As `step`, for an action that is chosen without the network."""
        after = {}
        for name in self._frames:
            newest = observation[name][:, None, ..., : state[name].shape[-1]]
            after[name] = np.concatenate([state[name][:, 1:], newest], axis=1)
            after[name][is_first] = newest[is_first]
        return after | self.carry(state, is_first)

    def carry(self, state: ActorState, is_first: Array) -> Columns:
        """The carry with which the next step begins, if the actor has one."""
        return {"carry": np.where(is_first[:, None], 0, state["carry"])} if self.carry_width else {}

    def acted(self, state: ActorState, actions: Array) -> ActorState:
        """Adds the actions that were in fact taken, which the recurrent cell reads next."""
        if not self.carry_width:
            return state
        last = self.actions.encode(np, actions).astype(np.float32)
        carry = np.concatenate([state["carry"][:, : self._cell_width], last], axis=1)
        return {**state, "carry": carry}

    def forward(
        self, weights: Params, stack: Columns, mask: Array | None, carry: Array | None = None
    ) -> tuple[Distribution, Array | None]:
        """Each column of `stack` is (batch, frames, ...). Also returns the cell's new state."""
        if stack["vector"].shape[-1] > self.layout.width:  # The critic's inputs come after ours.
            stack = {**stack, "vector": stack["vector"][..., : self.layout.width]}
        network, inputs = weights["network"], self.preprocess(np, stack, weights["normalizer"])
        if self.encoder is None:
            pieces = networks.features(np, network, inputs)
        else:
            pieces = [self.encoder(network["encoder"], inputs.parts)]
        if (kind := self.spec.recurrent) is not None:
            carry = self.initial_state(len(pieces[0]))["carry"] if carry is None else carry
            output, carry = recurrent.advance(np, kind, network["memory"], pieces, carry)
            pieces.append(output)
        outputs = networks.outputs(np, network, pieces, self.spec.activation)
        return self.head(self.actions, outputs, network, mask), carry
