"""What a policy network's outputs mean: a distribution over actions in the learner's form.

`mode` and `sample` run in NumPy. The other methods also run in JAX, so that the learner can
differentiate them.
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
    """`outputs` is (batch, width), from the network `params`. `mask` marks the allowed choices."""

    actions: ActionLayout
    outputs: Any
    params: Params = None
    mask: Any = None
    xp: Any = np

    @classmethod
    def width(cls, actions: ActionLayout) -> int:
        return actions.numbers

    @classmethod
    def fits(cls, actions: ActionLayout) -> bool:
        return actions.continuous

    def mode(self) -> Array:
        raise NotImplementedError

    def sample(self, rng: np.random.Generator) -> Array:
        return self.mode()

    def log_prob_and_entropy(self, action: Any) -> tuple[Any, Any]:
        """The log probability of each of the batch's actions, and the mean entropy."""
        raise NotImplementedError

    def given(self, chosen: Any) -> Any:
        """The distribution of the action's numbers, after the one-hot choices `chosen`."""
        return self


class Tanh(Distribution):
    """The outputs are one action, before tanh."""

    def mode(self) -> Array:
        return np.tanh(self.outputs[:, : self.actions.numbers])  # type: ignore[no-any-return]


class SquashedGaussian(Tanh):
    """The outputs are the mean and the spread of a Gaussian, before tanh."""

    @classmethod
    def width(cls, actions: ActionLayout) -> int:
        return 2 * actions.numbers

    def mean_and_log_std(self) -> tuple[Any, Any]:
        (low, high), size = LOG_STD_RANGE, self.actions.numbers
        mean, spread = self.outputs[:, :size], self.outputs[:, size:]
        return mean, low + (high - low) / 2 * (self.xp.tanh(spread) + 1)

    def sample(self, rng: np.random.Generator) -> Array:
        mean, log_std = self.mean_and_log_std()
        noise = rng.standard_normal(mean.shape, np.float32)
        return np.asarray(np.tanh(mean + np.exp(log_std) * noise))


class Gaussian(Distribution):
    """The outputs are the mean. The spread is the network's parameter `log_std`."""

    def mode(self) -> Array:
        return self.outputs  # type: ignore[no-any-return]

    def sample(self, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal(self.outputs.shape, np.float32)
        return np.asarray(self.outputs + np.exp(self.params["log_std"]) * noise)

    def log_prob_and_entropy(self, action: Any) -> tuple[Any, Any]:
        log_std = self.params["log_std"]
        scaled = (action - self.outputs) * self.xp.exp(-log_std)
        each = -0.5 * scaled**2 - log_std - _HALF_LOG_2PI
        return each.sum(axis=-1), (log_std + 0.5 + _HALF_LOG_2PI).sum()


class Greedy(Distribution):
    """The outputs are the value of each choice."""

    @classmethod
    def width(cls, actions: ActionLayout) -> int:
        return actions.choices

    @classmethod
    def fits(cls, actions: ActionLayout) -> bool:
        return actions.discrete

    def mode(self) -> Array:
        return self.actions.best(self.outputs, self.mask)


class Categorical(Greedy):
    """The outputs are logits, with one span for each discrete entry of the action."""

    def sample(self, rng: np.random.Generator) -> Array:
        return self.actions.best(self.outputs + rng.gumbel(size=self.outputs.shape), self.mask)

    def log_probs(self) -> Any:
        """Of every choice."""
        xp, logits = self.xp, self.outputs
        if self.mask is not None:
            logits = xp.where(self.mask, logits, _FORBIDDEN_LOGIT)
        actions = self.actions
        highest = actions.per_entry(xp, logits, lambda x: x.max(axis=2), -np.inf)
        shifted = logits - actions.per_choice(highest if xp is np else xp.stop_gradient(highest))
        totals = actions.per_entry(xp, xp.exp(shifted), lambda x: x.sum(axis=2), 0)
        return shifted - actions.per_choice(xp.log(totals))

    def log_prob_and_entropy(self, action: Any) -> tuple[Any, Any]:
        logs = self.log_probs()
        log_prob = (logs * self.actions.one_hot(self.xp, action)).sum(axis=-1)
        return log_prob, -(self.xp.exp(logs) * logs).sum(axis=-1).mean()


class Mixed(Distribution):
    """The choices are made first, and the numbers depend on them.

    The outputs are the logits, then those of the numbers' distribution, and then for each choice
    what it adds to these.
    """

    of_numbers: ClassVar[type[Distribution]]

    @classmethod
    def width(cls, actions: ActionLayout) -> int:
        return actions.choices + (1 + actions.choices) * cls.of_numbers.width(actions)

    @classmethod
    def fits(cls, actions: ActionLayout) -> bool:
        return not (actions.continuous or actions.discrete)

    @property
    def _of_choices(self) -> Categorical:
        logits = self.outputs[:, : self.actions.choices]
        return Categorical(self.actions, logits, None, self.mask, self.xp)

    def log_probs(self) -> Any:
        return self._of_choices.log_probs()

    def given(self, chosen: Any) -> Any:
        batch, choices, width = (
            len(chosen),
            self.actions.choices,
            self.of_numbers.width(self.actions),
        )
        offsets = self.outputs[:, choices + width :].reshape(batch, choices, width)
        added = self.xp.matmul(chosen.reshape(batch, 1, choices), offsets).reshape(batch, width)
        outputs = self.outputs[:, choices : choices + width] + added
        return self.of_numbers(self.actions, outputs, self.params, None, self.xp)

    def mode(self) -> Array:
        chosen = self._of_choices.mode()
        numbers = self.given(self.actions.one_hot(np, chosen)).mode()
        return np.concatenate([numbers, chosen.astype(np.float32)], axis=1)

    def sample(self, rng: np.random.Generator) -> Array:
        chosen = self._of_choices.sample(rng)
        numbers = self.given(self.actions.one_hot(np, chosen)).sample(rng)
        return np.concatenate([numbers, chosen.astype(np.float32)], axis=1)

    def log_prob_and_entropy(self, action: Any) -> tuple[Any, Any]:
        numbers, chosen = action[:, : self.actions.numbers], action[:, self.actions.numbers :]
        first = self._of_choices.log_prob_and_entropy(chosen)
        then = self.given(self.actions.one_hot(self.xp, chosen)).log_prob_and_entropy(numbers)
        return first[0] + then[0], first[1] + then[1]


class MixedGaussian(Mixed):
    of_numbers = Gaussian


class MixedSquashed(Mixed):
    of_numbers = SquashedGaussian


# Policy files store these names.
HEADS: dict[str, type[Distribution]] = {
    "tanh": Tanh,
    "squashed": SquashedGaussian,
    "gaussian": Gaussian,
    "greedy": Greedy,
    "categorical": Categorical,
    "categorical+gaussian": MixedGaussian,
    "categorical+squashed": MixedSquashed,
}
