"""The networks that algorithms train: an encoder, maybe a recurrent cell, then dense layers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from learner.kernels import dense, xla_forms
from learner.networks import memory, sharing
from learner.networks.encoder import Encoder
from paramserver.core.arrays import Params
from paramserver.core.config.run_plan import NetworkSpec
from paramserver.core.policy import networks, recurrent
from paramserver.core.policy.inputs import Inputs
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.images import Convolutions


class Reader(NamedTuple):
    """A network up to its outputs. `example` is what it reads, for a batch of one."""

    spec: NetworkSpec
    example: Inputs
    # The user's own, in place of the built-in one.
    encoder: Encoder | None = None
    # The built-in one's, for each image.
    convolutions: Sequence[Convolutions] = ()

    @property
    def has_weights(self) -> bool:
        """Whether anything is learnt before the dense layers."""
        return bool(self.encoder or self.convolutions or self.spec.recurrent)


@dataclass(frozen=True)
class Network:
    """An architecture. Its parameters live in the algorithm's state."""

    reader: Reader
    actions: ActionLayout
    outputs: int
    precision: str
    reads_action: bool = False
    last_gain: float = 0.1
    # With a memory, a critic also reads the age of the episode.
    is_critic: bool = False

    def init(self, key: Array) -> Params:
        """Weights are uniform with a variance of gain**2 / fan-in, as are biases before a norm."""
        spec, example, encoder, convolutions = self.reader
        params, encoders = {}, []
        if encoder is None:
            images = zip(convolutions, example.parts, strict=True)
            encoders = [_encoder_shapes(layers, *image.shape[1:]) for layers, image in images]
            width = example.features.shape[-1] + sum(n for _, n in encoders)
        else:
            key, encoder_key = jax.random.split(key)
            params["encoder"], width = encoder.init(encoder_key), encoder.width
        if spec.recurrent and (size := spec.recurrent_size):
            key, cell_key = jax.random.split(key)
            params["memory"] = memory.init(
                cell_key, spec.recurrent, width + self.actions.width, size
            )
            width += size + self.is_critic * len(memory.CLOCK_SCALES)
        sizes = [width + self.reads_action * self.actions.width, *spec.hidden, self.outputs]
        matrices = list(itertools.pairwise(sizes))
        # One draw for the whole network compiles far sooner than one for each layer.
        shapes = [shape for layers, _ in encoders for shape in layers] + matrices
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

        normalised = spec.norm_depth if spec.layer_norm else 0
        return params | {
            "encoders": [[layer(shape, 2**0.5) for shape in layers] for layers, _ in encoders],
            "layers": [layer(s, 1.0, i < normalised) for i, s in enumerate(matrices[:-1])]
            + [layer(matrices[-1], self.last_gain)],
        }

    def apply(self, params: Params, inputs: Inputs, action: Array | None = None) -> Array:
        """(batch, outputs). `action` is as `ActionLayout.encode` gives it."""
        return self.apply_each([params], inputs, action)[0]

    def apply_each(
        self, members: Sequence[Params], inputs: Inputs, action: Array | None = None
    ) -> Array:
        """(members, batch, outputs), for several sets of parameters. Threads may share them."""
        return sharing.by_rows(self._apply_each, list(members), inputs, action)

    def _apply_each(self, members: list[Params], inputs: Inputs, action: Array | None) -> Array:
        readers = members if self.reader.has_weights else members[:1]
        x = jnp.stack([self._dense_inputs(params, inputs, action) for params in readers])
        layers = [params["layers"] for params in members]
        return dense.outputs(layers, x, self.reader.spec.activation, self.precision)

    def _dense_inputs(self, params: Params, inputs: Inputs, action: Array | None) -> Array:
        xp = xla_forms.Namespace(self.precision)
        pieces = self._features(xp, params, inputs)
        if (kind := self.reader.spec.recurrent) is not None:
            before = self._features(xp, params, inputs.history.inputs)
            carry = memory.carries(xp, kind, params["memory"], before, inputs.history)
            pieces.append(recurrent.advance(xp, kind, params["memory"], pieces, carry)[0])
            pieces += [memory.clock(inputs.history)] if self.is_critic else []
        pieces += [] if action is None else [action]
        return jnp.concatenate(pieces, axis=-1)

    def _features(self, xp: Any, params: Params, inputs: Inputs) -> list[Array]:
        if (encoder := self.reader.encoder) is None:
            return networks.features(xp, params, inputs, xla_forms.correlate)
        return [encoder.apply(params["encoder"], inputs.parts)]


def _encoder_shapes(
    convolutions: Convolutions, height: int, width: int, channels: int
) -> tuple[list[tuple[int, ...]], int]:
    """The shape of each layer's weights, and how many features the last layer gives."""
    shapes: list[tuple[int, ...]] = []
    for taps, stride, out in convolutions:
        shapes.append((taps, taps, stride, stride, channels, out))
        height, width, channels = height // stride - taps + 1, width // stride - taps + 1, out
    return shapes, height * width * channels
