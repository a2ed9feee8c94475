"""The forward pass, written once over an array namespace: `numpy` or `jax.numpy`.

A network's parameters are `{"encoders": [[layer, ...], ...], "layers": [layer, ...]}`, with one
convolutional encoder for each image. A layer has `w` and `b`, and a `gain` if it is normalised.
"""

from typing import Any, NamedTuple

import numpy as np

from paramserver.core.arrays import Params
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import CATEGORICAL, Space

# NumPy takes constants of an array's own dtype sooner than Python's numbers.
_ZERO, _LOWEST, _HIGHEST = (np.array(x, np.float32) for x in (0, -10, 10))

ACTIVATIONS = {
    "relu": lambda xp, x: xp.maximum(x, _ZERO),
    "tanh": lambda xp, x: xp.tanh(x),
    "elu": lambda xp, x: xp.where(x > 0, x, xp.expm1(xp.minimum(x, 0))),
    "silu": lambda xp, x: x * (0.5 + 0.5 * xp.tanh(0.5 * x)),
}


class Inputs(NamedTuple):
    """What a network reads: features (batch, n), and images (batch, height, width, channels)."""

    features: Any
    images: tuple[Any, ...]


class Preprocessor:
    """Turns the part `space` of an observation into a network's inputs."""

    def __init__(self, layout: ObservationLayout, space: Space) -> None:
        paths = dict(space.leaves())
        # Each image's column, and the bounds that are scaled to 0 and 255.
        self._images: dict[str, tuple[float, float]] = {}
        dense: list[int] = []
        sources: list[int] = []
        values: list[int] = []
        for leaf in (leaf for leaf in layout.leaves if leaf.path in paths):
            if leaf.column != "vector":
                low, high = (float(bound.flat[0]) for bound in leaf.space.bounds)
                self._images[leaf.column] = (low, high) if leaf.space.image else (0, 255)
            elif leaf.space.kind in CATEGORICAL:
                lows = leaf.space.bounds[0].ravel().tolist()
                for i, (first, count) in enumerate(zip(lows, leaf.space.counts, strict=True)):
                    sources += [leaf.span.start + i] * count
                    values += range(first, first + count)
            else:
                dense += range(leaf.span.start, leaf.span.stop)
        self._dense = None if len(dense) == layout.width else np.array(dense, int)
        self._sources, self._values = np.array(sources, int), np.array(values, np.float32)

    def __call__(self, xp: Any, stack: dict[str, Any], normalizer: Params | None) -> Inputs:
        """Each column of `stack` is (batch, frames, ...). Discrete values become one-hot."""
        raw = features = stack["vector"]
        if normalizer is not None:
            scaled = (raw - normalizer["mean"]) * normalizer["scale"]
            features = xp.minimum(xp.maximum(scaled, _LOWEST), _HIGHEST)
        if self._dense is not None:
            one_hot = (raw[..., self._sources] == self._values).astype(xp.float32)
            features = xp.concatenate([features[..., self._dense], one_hot], axis=-1)
        batch, frames, width = features.shape
        if not self._images:
            return Inputs(features.reshape(batch, frames * width), ())
        images = (xp.moveaxis(_as_bytes(xp, stack[k], *v), 1, 3) for k, v in self._images.items())
        return Inputs(
            features.reshape(batch, frames * width),
            tuple(image.reshape(*image.shape[:3], -1) for image in images),
        )


def _as_bytes(xp: Any, image: Any, low: float, high: float) -> Any:
    if (low, high) == (0, 255):
        return image
    return (image.astype(xp.float32) - low) * (255 / (high - low))


def forward(xp: Any, params: Params, inputs: Inputs, activation: str, action: Any = None) -> Any:
    """A network's outputs. A critic of continuous actions is given the `action` too."""
    parts = [inputs.features]
    for layers, image in zip(params["encoders"], inputs.images, strict=True):
        x = image.astype(xp.float32) * (1 / 255)
        for layer in layers:
            x = xp.maximum(convolve(xp, x, layer["w"]) + layer["b"], 0)
        parts.append(x.reshape(len(x), -1))
    if action is not None:
        parts.append(action)
    x = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)
    if params["layers"][0]["w"].ndim == 3:  # Parameter noise gives each row layers of its own.
        return mlp(xp, params["layers"], x[:, None], activation)[:, 0]
    return mlp(xp, params["layers"], x, activation)


def mlp(xp: Any, layers: Params, x: Any, activation: str) -> Any:
    for layer in layers[:-1]:
        # The bias comes before the norm, which would otherwise hide the size of the input.
        x = xp.matmul(x, layer["w"]) + layer["b"]
        if "gain" in layer:
            x = x - x.mean(axis=-1, keepdims=True)
            x = x * ((x * x).mean(axis=-1, keepdims=True) + 1e-5) ** -0.5 * layer["gain"]
        x = ACTIVATIONS[activation](xp, x)
    return xp.matmul(x, layers[-1]["w"]) + layers[-1]["b"]


def convolve(xp: Any, x: Any, w: Any) -> Any:
    """An unpadded convolution as one matrix product.

    `w` is (taps, taps, stride, stride, channels, outputs): the image is cut into cells of
    stride x stride pixels, and the kernel covers taps x taps cells.
    """
    taps, _, stride, _, channels, outputs = w.shape
    batch, rows, columns = len(x), x.shape[1] // stride, x.shape[2] // stride
    cells = x[:, : rows * stride, : columns * stride]
    cells = cells.reshape(batch, rows, stride, columns, stride, channels)
    cells = cells.swapaxes(2, 3).reshape(batch, rows, columns, -1)
    rows, columns = rows - taps + 1, columns - taps + 1
    windows = [cells[:, i : i + rows, j : j + columns] for i in range(taps) for j in range(taps)]
    patches = xp.concatenate(windows, axis=-1).reshape(batch * rows * columns, -1)
    return xp.matmul(patches, w.reshape(-1, outputs)).reshape(batch, rows, columns, outputs)


def direction(layers: Params, rng: np.random.Generator) -> Params:
    """Standard normal noise in the shape of `layers`."""
    return [
        {name: rng.standard_normal(layer[name].shape, np.float32) for name in sorted(layer)}
        for layer in layers
    ]


def with_layers(weights: Params, layers: Params) -> Params:
    """An actor's `weights`, with other dense layers."""
    return {**weights, "network": {**weights["network"], "layers": layers}}
