"""Adapts parameter-space noise (Plappert et al., 2018) to a set distance between actions."""

import numpy as np

from paramserver.core.policy import networks
from paramserver.core.policy.actor import Actor
from paramserver.core.policy.networks import Params
from paramserver.core.spaces.observations import Columns

FIRST_GAIN = 0.3
_STEP = 1.05


def adapt(
    gain: float,
    scale: float,
    actor: Actor,
    weights: Params,
    stack: Columns,
    rng: np.random.Generator,
) -> float:
    """An env's weights get noise of its own scale times the gain. Returns the next gain.

    The distance is the root mean square for a Box, and else the share of changed actions.
    """
    layers = weights["network"]["layers"]
    moved = [
        {name: value + gain * scale * noise[name] for name, value in layer.items()}
        for layer, noise in zip(layers, networks.direction(layers, rng), strict=True)
    ]
    noisy = {**weights, "network": {**weights["network"], "layers": moved}}
    a, b = (actor.best(actor.outputs(w, stack), None) for w in (weights, noisy))
    distance = np.sqrt(((a - b) ** 2).mean()) if actor.actions.continuous else (a != b).mean()
    return min(gain * _STEP, 100.0) if distance < scale else max(gain / _STEP, 1e-6)
