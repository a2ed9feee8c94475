"""How an image is brought to the size at which the built-in encoder reads it."""

import math
from dataclasses import dataclass

# The (taps, stride, channels) of each convolution; see `networks.features`.
Convolutions = tuple[tuple[int, ...], ...]

_ATARI_ENCODER = ((2, 4, 32), (2, 2, 64), (3, 1, 64))
_MEDIUM_ENCODER = ((2, 2, 16), (2, 2, 32))
_SMALL_ENCODER = ((2, 2, 16), (3, 1, 32))
_SMALL_BELOW, _MEDIUM_BELOW = 36, 80


@dataclass(frozen=True)
class ImageSpec:
    """Each square of `shrink` x `shrink` pixels is read as its mean, `height` x `width` in all.

    Squares past the image's edge repeat its last row or column. The mean of whole numbers is stored
    in steps of 1 / `levels`. If it `stretches`, the normaliser brings an image that uses little of
    its bounds to full contrast. Policies and checkpoints store these fields.
    """

    shrink: int
    height: int
    width: int
    levels: int
    convolutions: Convolutions
    stretches: bool = False


def choose(height: int, width: int, image_size: int) -> ImageSpec:
    """The shorter side is divided as far as it keeps `image_size` pixels. 0 keeps all."""
    shrink = max(min(height, width) // image_size, 1) if image_size else 1
    side = min(height, width) // shrink
    convolutions: Convolutions = _ATARI_ENCODER
    if side < _MEDIUM_BELOW:
        convolutions = _SMALL_ENCODER if side < _SMALL_BELOW else _MEDIUM_ENCODER
    height, width = (_padded(math.ceil(n / shrink), convolutions) for n in (height, width))
    return ImageSpec(shrink, height, width, shrink**2, convolutions, stretches=True)


def _padded(side: int, convolutions: Convolutions) -> int:
    """The least length, from `side` on, of which no convolution's stride leaves a pixel over."""
    for taps, stride, _ in convolutions:
        side = math.ceil(side / stride) - taps + 1
    for taps, stride, _ in reversed(convolutions):
        side = (side + taps - 1) * stride
    return side
