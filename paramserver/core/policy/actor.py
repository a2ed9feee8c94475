"""A policy network on NumPy: from stacked observations to actions in the learner's form."""

from dataclasses import dataclass

import numpy as np

from paramserver.core.formats.codec import Array
from paramserver.core.policy import networks
from paramserver.core.policy.networks import Inputs, Params
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import Columns, ObservationLayout
from paramserver.core.spaces.space import Space

# What a policy network's outputs mean.
HEADS = {
    "tanh": "an action before tanh",
    "squashed": "the mean and the spread of a Gaussian before tanh",
    "gaussian": "the mean of a Gaussian whose spread is the parameter log_std",
    "categorical": "logits",
    "greedy": "action values",
}
MAX_FRAME_STACK = 64


@dataclass(frozen=True)
class PolicySpec:
    """All that a policy is, but its weights."""

    observation_space: Space
    action_space: Space
    head: str
    activation: str
    frame_stack: int = 1


class Actor:
    """`weights` is `{"network": parameters, "normalizer": {"mean", "scale"} or None}`."""

    def __init__(self, spec: PolicySpec, layout: ObservationLayout | None = None) -> None:
        """`layout` is that of the observations, if they hold more than the policy reads."""
        self.spec = spec
        self.layout = ObservationLayout(spec.observation_space)
        self.actions = ActionLayout(spec.action_space)
        self._view = networks.Preprocessor(self.layout, spec.observation_space)
        self._wider = layout is not None and layout.width > self.layout.width

    def inputs(self, weights: Params, stack: Columns) -> Inputs:
        if self._wider:  # The policy's own leaves come first in any layout.
            stack = {**stack, "vector": stack["vector"][..., : self.layout.width]}
        return self._view(np, stack, weights["normalizer"])

    def outputs(self, weights: Params, stack: Columns) -> Array:
        inputs = self.inputs(weights, stack)
        outputs: Array = networks.forward(np, weights["network"], inputs, self.spec.activation)
        return outputs

    def best(self, outputs: Array, mask: Array | None) -> Array:
        if not self.actions.continuous:
            return self.actions.best(outputs, mask)
        mean = outputs[:, : self.actions.size]
        return mean if self.spec.head == "gaussian" else np.tanh(mean)

    def sample(
        self, weights: Params, outputs: Array, mask: Array | None, rng: np.random.Generator
    ) -> Array:
        """A draw from the policy's own distribution, or the best action if it has none."""
        head = self.spec.head
        if head == "categorical":
            return self.actions.best(outputs + rng.gumbel(size=outputs.shape), mask)
        if head in ("tanh", "greedy"):
            return self.best(outputs, mask)
        noise = rng.standard_normal((len(outputs), self.actions.size), np.float32)
        if head == "gaussian":
            return np.asarray(outputs + np.exp(weights["network"]["log_std"]) * noise)
        mean, log_std = networks.mean_and_log_std(np, outputs)
        return np.asarray(np.tanh(mean + np.exp(log_std) * noise))
