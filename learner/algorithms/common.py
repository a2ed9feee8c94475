"""Pieces that several algorithms share: new networks, the optimiser and common losses."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from learner.algorithms import kernels
from paramserver.core.config.settings import Pair, Settings
from paramserver.core.policy import networks
from paramserver.core.policy.networks import Inputs, Params

# (taps, stride, channels) of each convolution; see `networks.convolve`.
_ATARI_ENCODER = ((2, 4, 32), (2, 2, 64), (3, 1, 64))
_SMALL_ENCODER = ((2, 2, 16), (3, 1, 32))
_ATARI_FROM = 36


def new_network(
    key: Array,
    inputs: Inputs,
    hidden: tuple[int, ...],
    outputs: int,
    *,
    action_size: int = 0,
    layer_norm: bool = False,
    gain: float = 1.0,
    last_gain: float = 0.1,
) -> Params:
    """Weights are uniform with a variance of gain**2 / fan-in, as are biases before a norm."""
    encoders = [_encoder_shapes(*image.shape[1:]) for image in inputs.images]
    width = inputs.features.shape[-1] + action_size + sum(size for _, size in encoders)
    sizes = [width, *hidden, outputs]
    dense = list(itertools.pairwise(sizes))
    # One draw for the whole network compiles far sooner than one for each layer.
    shapes = [shape for layers, _ in encoders for shape in layers] + dense
    count = sum(math.prod(shape) + shape[-1] for shape in shapes)
    noise = jax.random.uniform(key, (count,), jnp.float32, -1, 1)
    used = 0

    def draw(shape: tuple[int, ...]) -> Array:
        nonlocal used
        return noise[used : (used := used + math.prod(shape))].reshape(shape)

    def layer(shape: tuple[int, ...], gain: float, normalised: bool = False) -> dict[str, Array]:
        size = gain * math.sqrt(3 / math.prod(shape[:-1]))
        if not normalised:
            return {"w": draw(shape) * size, "b": jnp.zeros(shape[-1])}
        return {"w": draw(shape) * size, "b": draw(shape[-1:]) * size, "gain": jnp.ones(shape[-1])}

    return {
        "encoders": [[layer(shape, 2**0.5) for shape in layers] for layers, _ in encoders],
        "layers": [layer(s, gain, layer_norm) for s in dense[:-1]] + [layer(dense[-1], last_gain)],
    }


def _encoder_shapes(height: int, width: int, channels: int) -> tuple[list[tuple[int, ...]], int]:
    shapes: list[tuple[int, ...]] = []
    for taps, stride, out in (
        _ATARI_ENCODER if min(height, width) >= _ATARI_FROM else _SMALL_ENCODER
    ):
        shapes.append((taps, taps, stride, stride, channels, out))
        height, width, channels = height // stride - taps + 1, width // stride - taps + 1, out
    return shapes, height * width * channels


def forward(settings: Settings, params: Params, inputs: Inputs, action: Any = None) -> Array:
    xp = kernels.namespace(settings.precision)
    outputs: Array = networks.forward(xp, params, inputs, settings.activation_fn, action)
    return outputs


def scheduled(ends: Pair, progress: Array) -> Array:
    return ends[0] + (ends[1] - ends[0]) * progress


class TrainState(NamedTuple):
    """Parameters, their optimiser's state, and their slow copy if they have one."""

    params: Params
    optimizer: Any
    target: Params = None

    def follow(self, tau: float) -> "TrainState":
        return self._replace(target=optax.incremental_update(self.params, self.target, tau))


class Optimizer:
    """Adam with the run's clipping and schedule. Every gradient passes through here."""

    def __init__(self, settings: Settings, eps: float = 1e-8) -> None:
        self._settings, self._adam = settings, optax.scale_by_adam(eps=eps)

    def init(self, params: Params, target: bool = False) -> TrainState:
        return TrainState(params, self._adam.init(params), params if target else None)

    def step(
        self, model: TrainState, loss: Callable[[Params], tuple[Array, Any]], progress: Array
    ) -> tuple[TrainState, Array, Any]:
        """One step down `loss`. Returns the new model and both results of `loss`."""
        (value, extra), grads = jax.value_and_grad(loss, has_aux=True)(model.params)
        if limit := self._settings.max_grad_norm:
            grads, _ = optax.clip_by_global_norm(limit).update(grads, optax.EmptyState())
        moves, optimizer = self._adam.update(grads, model.optimizer)
        rate = scheduled(self._settings.learning_rate, progress)
        params = jax.tree.map(lambda param, move: param - rate * move, model.params, moves)
        return model._replace(params=params, optimizer=optimizer), value, extra


def td_target(reward: Array, discount: Array, next_value: Array) -> Array:
    """One backup. `discount` is 0 at termination and gamma**n otherwise."""
    return reward + discount * jax.lax.stop_gradient(next_value)


def squared_error(values: Array, target: Array, weight: Array) -> Array:
    """`values` is (critics, batch). The critics' losses add up."""
    return (weight * (values - target) ** 2).mean(axis=-1).sum()


def cloning_loss(action: Array, shown: Array, value: Array, shown_value: Array) -> Array:
    """Behaviour cloning with a Q filter (Nair et al., 2018): copy only what the critic prefers."""
    return ((shown_value > value) * ((action - shown) ** 2).sum(axis=-1)).mean()
