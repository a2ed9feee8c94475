"""From an observation's columns to what a network reads, in `numpy` or `jax.numpy`."""

from typing import Any, NamedTuple

import numpy as np

from paramserver.core.arrays import Params
from paramserver.core.spaces.images import Convolutions
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import CATEGORICAL, Space

# NumPy takes constants of an array's own dtype sooner than Python's numbers.
_LOWEST, _HIGHEST, _DARKEST, _BRIGHTEST = (np.array(x, np.float32) for x in (-10, 10, -255, 510))


class Inputs(NamedTuple):
    """`features` is (batch, n), and `parts` are images of (batch, height, width, channels).

    The user's encoder reads `parts` alone, which are then all leaves of the observation.
    """

    features: Any
    parts: tuple[Any, ...]
    # On the learner, for a recurrent network: the steps that led up to each row.
    history: Any = None


class Preprocessor:
    """Turns the parts `spaces` of an observation into the built-in encoder's inputs."""

    def __init__(self, layout: ObservationLayout, *spaces: Space) -> None:
        paths = {path for space in spaces for path, _ in space.leaves()}
        # Each image's column, and the bounds that are scaled to 0 and 255.
        self._images: dict[str, tuple[float, float]] = {}
        self.convolutions: list[Convolutions] = []
        dense: list[int] = []
        sources: list[int] = []
        values: list[int] = []
        for leaf in (leaf for leaf in layout.leaves if leaf.path in paths):
            if leaf.column != "vector":
                self._images[leaf.column] = leaf.pixel_bounds
                self.convolutions.append(leaf.reading.convolutions)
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
        raw = stack["vector"]
        features = _normalised(xp, raw, normalizer)
        if self._dense is not None:
            one_hot = (raw[..., self._sources] == self._values).astype(xp.float32)
            features = xp.concatenate([features[..., self._dense], one_hot], axis=-1)
        batch, frames, width = features.shape
        if not self._images:
            return Inputs(features.reshape(batch, frames * width), ())
        contrasts, images = (normalizer or {}).get("contrasts", {}), []
        for name, bounds in self._images.items():
            if name in contrasts:
                image = _stretched(xp, stack[name], **contrasts[name])
            else:
                image = _as_bytes(xp, stack[name], *bounds)
            images.append(xp.moveaxis(image, 1, 3))
        return Inputs(
            features.reshape(batch, frames * width),
            tuple(image.reshape(*image.shape[:3], -1) for image in images),
        )


class PartPreprocessor:
    """As `Preprocessor`, for the user's encoder: each leaf stays apart, in its space's shape.

    A Box is normalised, and an image lies between 0 and 1. Discrete values count from 0. All are
    float32, and a stack of frames has its own axis after the batch.
    """

    def __init__(self, layout: ObservationLayout, space: Space) -> None:
        leaves = {leaf.path: leaf for leaf in layout.leaves}
        self._leaves = [leaves[path] for path, _ in space.leaves()]
        self.convolutions: list[Convolutions] = []

    def __call__(self, xp: Any, stack: dict[str, Any], normalizer: Params | None) -> Inputs:
        raw, parts = stack["vector"], []
        scaled = _normalised(xp, raw, normalizer)
        batch, frames, _ = raw.shape
        frame_axis = (frames,) if frames > 1 else ()
        for leaf in self._leaves:
            if leaf.column != "vector":
                image = _as_bytes(xp, stack[leaf.column], *leaf.pixel_bounds)
                part = leaf.as_in_space(xp, image).astype(xp.float32) * (1 / 255)
            elif leaf.space.kind == "Box":
                part = scaled[..., leaf.span]
            else:
                lowest = leaf.space.bounds[0].ravel().astype(np.float32)
                part = _as(raw[..., leaf.span], np.float32) - lowest
            parts.append(part.reshape(batch, *frame_axis, *leaf.shape))
        return Inputs(None, tuple(parts))


def _normalised(xp: Any, raw: Any, normalizer: Params | None) -> Any:
    """As float32. The mean is subtracted in its own precision, which on an explorer is float64."""
    if normalizer is None:
        return _as(raw, np.float32)
    centred = _as(_as(raw, normalizer["mean"].dtype) - normalizer["mean"], np.float32)
    return xp.minimum(xp.maximum(centred * normalizer["scale"], _LOWEST), _HIGHEST)


def _as(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _stretched(xp: Any, image: Any, black: Any, gain: Any) -> Any:
    """From 0 to 255. Pixels beyond all that training has seen are held near that."""
    return xp.minimum(xp.maximum((image.astype(xp.float32) - black) * gain, _DARKEST), _BRIGHTEST)


def _as_bytes(xp: Any, image: Any, low: float, high: float) -> Any:
    if (low, high) == (0, 255):
        return image
    return (image.astype(xp.float32) - low) * (255 / (high - low))
