"""What a policy network's outputs mean: a distribution over actions in the learner's form.

`mode` and `sample` run in NumPy. `log_prob` and `entropy` take an array namespace `xp`, so that
the learner can differentiate them.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from paramserver.core.arrays import Array, Params
from paramserver.core.spaces.actions import ActionLayout

LOG_STD_RANGE = (-5.0, 2.0)
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_FORBIDDEN_LOGIT = -1e9


@dataclass
class Distribution:
    """`outputs` is (batch, n), from the network `params`. `mask` marks the allowed choices."""

    actions: ActionLayout
    outputs: Any
    params: Params = None
    mask: Any = None
    outputs_per_action: ClassVar[int] = 1

    def mode(self) -> Array:
        raise NotImplementedError

    def sample(self, rng: np.random.Generator) -> Array:
        return self.mode()

    def log_prob_and_entropy(self, xp: Any, action: Any) -> tuple[Any, Any]:
        """The log probability of each of the batch's actions, and the mean entropy."""
        raise NotImplementedError


class Tanh(Distribution):
    """The outputs are one action, before tanh."""

    def mode(self) -> Array:
        return np.tanh(self.outputs[:, : self.actions.size])  # type: ignore[no-any-return]


class SquashedGaussian(Tanh):
    """The outputs are the mean and the spread of a Gaussian, before tanh."""

    outputs_per_action = 2

    def mean_and_log_std(self, xp: Any) -> tuple[Any, Any]:
        mean, spread = self.outputs[:, : self.actions.size], self.outputs[:, self.actions.size :]
        low, high = LOG_STD_RANGE
        return mean, low + (high - low) / 2 * (xp.tanh(spread) + 1)

    def sample(self, rng: np.random.Generator) -> Array:
        mean, log_std = self.mean_and_log_std(np)
        noise = rng.standard_normal(mean.shape, np.float32)
        return np.asarray(np.tanh(mean + np.exp(log_std) * noise))


class Gaussian(Distribution):
    """The outputs are the mean. The spread is the network's parameter `log_std`."""

    def mode(self) -> Array:
        return self.outputs  # type: ignore[no-any-return]

    def sample(self, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal(self.outputs.shape, np.float32)
        return np.asarray(self.outputs + np.exp(self.params["log_std"]) * noise)

    def log_prob_and_entropy(self, xp: Any, action: Any) -> tuple[Any, Any]:
        log_std = self.params["log_std"]
        each = -0.5 * ((action - self.outputs) * xp.exp(-log_std)) ** 2 - log_std - _HALF_LOG_2PI
        return each.sum(axis=-1), (log_std + 0.5 + _HALF_LOG_2PI).sum()


class Greedy(Distribution):
    """The outputs are the value of each choice."""

    def mode(self) -> Array:
        return self.actions.best(self.outputs, self.mask)


class Categorical(Greedy):
    """The outputs are logits, with one span for each entry of the action."""

    def sample(self, rng: np.random.Generator) -> Array:
        return self.actions.best(self.outputs + rng.gumbel(size=self.outputs.shape), self.mask)

    def log_prob_and_entropy(self, xp: Any, action: Any) -> tuple[Any, Any]:
        logits, spans = self.outputs, self.actions.spans
        if self.mask is not None:
            logits = xp.where(self.mask, logits, _FORBIDDEN_LOGIT)
        logs = xp.concatenate([_log_softmax(xp, logits[:, span]) for span in spans], axis=-1)
        taken = [action[:, i, None] == xp.arange(n) for i, n in enumerate(self.actions.counts)]
        log_prob = (logs * xp.concatenate(taken, axis=-1).astype(xp.float32)).sum(axis=-1)
        return log_prob, -(xp.exp(logs) * logs).sum(axis=-1).mean()


def _log_softmax(xp: Any, logits: Any) -> Any:
    highest = logits.max(axis=-1, keepdims=True)
    shifted = logits - (highest if xp is np else xp.stop_gradient(highest))
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


# Policy files store these names.
HEADS: dict[str, type[Distribution]] = {
    "tanh": Tanh,
    "squashed": SquashedGaussian,
    "gaussian": Gaussian,
    "greedy": Greedy,
    "categorical": Categorical,
}
