"""The networks that algorithms train: an encoder for each image, then the layers of `net_arch`."""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from learner.algorithms import kernels
from paramserver.core.arrays import Params
from paramserver.core.config.settings import Settings
from paramserver.core.policy import networks
from paramserver.core.policy.networks import Inputs

# (taps, stride, channels) of each convolution; see `networks.convolve`.
_ATARI_ENCODER = ((2, 4, 32), (2, 2, 64), (3, 1, 64))
_SMALL_ENCODER = ((2, 2, 16), (3, 1, 32))
_ATARI_FROM = 36


@dataclass(frozen=True)
class Network:
    """An architecture for inputs like `example`. Its parameters live in the algorithm's state."""

    settings: Settings
    example: Inputs
    outputs: int
    # A critic of continuous actions reads the action too.
    action_size: int = 0
    layer_norm: bool = False
    last_gain: float = 0.1

    def init(self, key: Array) -> Params:
        """Weights are uniform with a variance of gain**2 / fan-in, as are biases before a norm."""
        encoders = [_encoder_shapes(*image.shape[1:]) for image in self.example.images]
        width = self.example.features.shape[-1] + self.action_size + sum(n for _, n in encoders)
        sizes = [width, *self.settings.net_arch, self.outputs]
        dense = list(itertools.pairwise(sizes))
        # One draw for the whole network compiles far sooner than one for each layer.
        shapes = [shape for layers, _ in encoders for shape in layers] + dense
        count = sum(math.prod(shape) + shape[-1] for shape in shapes)
        noise = jax.random.uniform(key, (count,), jnp.float32, -1, 1)
        used = 0

        def draw(shape: tuple[int, ...]) -> Array:
            nonlocal used
            return noise[used : (used := used + math.prod(shape))].reshape(shape)

        def layer(shape: tuple[int, ...], gain: float, normalised: bool = False) -> Params:
            size = gain * math.sqrt(3 / math.prod(shape[:-1]))
            w, outputs = draw(shape) * size, shape[-1]
            if normalised:
                return {"w": w, "b": draw((outputs,)) * size, "gain": jnp.ones(outputs)}
            return {"w": w, "b": jnp.zeros(outputs)}

        normalised = self.layer_norm * (self.settings.layer_norm_depth or len(dense))
        return {
            "encoders": [[layer(shape, 2**0.5) for shape in layers] for layers, _ in encoders],
            "layers": [layer(s, 1.0, i < normalised) for i, s in enumerate(dense[:-1])]
            + [layer(dense[-1], self.last_gain)],
        }

    def apply(self, params: Params, inputs: Inputs, action: Array | None = None) -> Array:
        xp = kernels.Namespace(self.settings.precision)
        outputs: Array = networks.forward(xp, params, inputs, self.settings.activation_fn, action)
        return outputs


def _encoder_shapes(height: int, width: int, channels: int) -> tuple[list[tuple[int, ...]], int]:
    shapes: list[tuple[int, ...]] = []
    encoder = _ATARI_ENCODER if min(height, width) >= _ATARI_FROM else _SMALL_ENCODER
    for taps, stride, out in encoder:
        shapes.append((taps, taps, stride, stride, channels, out))
        height, width, channels = height // stride - taps + 1, width // stride - taps + 1, out
    return shapes, height * width * channels
