"""Adapts parameter-space noise (Plappert et al., 2018) to a set distance between actions."""

import numpy as np

from paramserver.core.arrays import Columns, Params
from paramserver.core.policy import networks
from paramserver.core.policy.actor import Actor

FIRST_GAIN = 0.3
_STEP = 1.05


class ParameterNoise:
    """An env's weights get noise of its own `noise_scale` times `gain`."""

    def __init__(self, actor: Actor, scale: float, gain: float) -> None:
        self._actor, self._scale, self.gain = actor, scale, gain

    def adapt(self, weights: Params, stack: Columns, rng: np.random.Generator) -> None:
        """The distance is the share of changed choices, or with numbers the root mean square."""
        actor, gain, layers = self._actor, self.gain, weights["network"]["layers"]
        moved = [
            {name: value + gain * self._scale * noise[name] for name, value in layer.items()}
            for layer, noise in zip(layers, networks.direction(layers, rng), strict=True)
        ]
        noisy = networks.with_layers(weights, moved)
        a, b = (actor.forward(w, stack, None)[0].mode() for w in (weights, noisy))
        gaps = np.where(np.arange(a.shape[1]) < actor.actions.numbers, a - b, a != b)
        distance = gaps.mean() if actor.actions.discrete else np.sqrt((gaps**2).mean())
        self.gain = min(gain * _STEP, 100.0) if distance < self._scale else max(gain / _STEP, 1e-6)
