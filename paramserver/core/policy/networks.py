"""The forward pass, written once over an array namespace: `numpy` or `jax.numpy`.

A network's parameters are `{"encoders": [[layer, ...], ...], "layers": [layer, ...]}`, with one
convolutional encoder for each image. A layer has `w` and `b`, and a `gain` if it is normalised.
The user's own encoder adds the key `encoder`, and a recurrent cell the key `memory`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.arrays import Params
from paramserver.core.policy.inputs import Inputs

# NumPy takes constants of an array's own dtype sooner than Python's numbers.
_ZERO = np.array(0, np.float32)

ACTIVATIONS = {
    "relu": lambda xp, x: xp.maximum(x, _ZERO),
    "tanh": lambda xp, x: xp.tanh(x),
    "elu": lambda xp, x: xp.where(x > 0, x, xp.expm1(xp.where(x > 0, _ZERO, x))),
    "silu": lambda xp, x: x * (0.5 + 0.5 * xp.tanh(0.5 * x)),
}


def windows(xp: Any, cells: Any, taps: int) -> Any:
    """A row for each square of `taps` x `taps` in (batch, rows, columns, n)."""
    rows, columns = cells.shape[1] - taps + 1, cells.shape[2] - taps + 1
    parts = [cells[:, i : i + rows, j : j + columns] for i in range(taps) for j in range(taps)]
    return xp.concatenate(parts, axis=-1).reshape(len(cells) * rows * columns, -1)


def correlate(xp: Any, cells: Any, w: Any) -> Any:
    """An unpadded convolution by (taps, taps, n, outputs), as one matrix product."""
    (batch, rows, columns, _), taps = cells.shape, len(w)
    product = xp.matmul(windows(xp, cells, taps), w.reshape(-1, w.shape[-1]))
    return product.reshape(batch, rows - taps + 1, columns - taps + 1, -1)


def features(
    xp: Any, params: Params, inputs: Inputs, correlate: Callable[..., Any] = correlate
) -> list[Any]:
    """What the built-in encoder makes of an observation, as pieces of shape (batch, n).

    A layer's `w` is (taps, taps, stride, stride, channels, outputs): the image is cut into cells
    of stride x stride pixels, and the kernel covers taps x taps cells.
    """
    pieces = [inputs.features]
    for layers, image in zip(params["encoders"], inputs.parts, strict=True):
        x = image.astype(xp.float32) * (1 / 255)
        for layer in layers:
            taps, _, stride, _, _, count = layer["w"].shape
            x = correlate(xp, _cells(x, stride), layer["w"].reshape(taps, taps, -1, count))
            x = xp.maximum(x + layer["b"], 0)
        pieces.append(x.reshape(len(x), -1))
    return pieces


def outputs(xp: Any, params: Params, pieces: list[Any], activation: str) -> Any:
    """The dense layers, on `pieces` side by side."""
    x = pieces[0] if len(pieces) == 1 else xp.concatenate(pieces, axis=-1)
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


def _cells(x: Any, stride: int) -> Any:
    batch, rows, columns = len(x), x.shape[1] // stride, x.shape[2] // stride
    cells = x[:, : rows * stride, : columns * stride].reshape(batch, rows, stride, columns, -1)
    return cells.swapaxes(2, 3).reshape(batch, rows, columns, -1)


def direction(layers: Params, rng: np.random.Generator) -> Params:
    """Standard normal noise in the shape of `layers`."""
    return [
        {name: rng.standard_normal(layer[name].shape, np.float32) for name in sorted(layer)}
        for layer in layers
    ]


def with_layers(weights: Params, layers: Params) -> Params:
    """An actor's `weights`, with other dense layers."""
    return {**weights, "network": {**weights["network"], "layers": layers}}
