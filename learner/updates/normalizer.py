"""The running mean and standard deviation of what updates have seen, and the contrast of images.

No number here has a unit of its own, so observations may be of any size that float32 can hold.
"""

import jax.numpy as jnp
from jax import Array

Statistics = dict[str, Array]

# A smaller spread, as a share of the mean, is a constant's rounding noise in float32.
_ROUNDING = 1e-6
# Where no pixel changes by this share of its bounds, the changes are stretched to fill them.
_FAINT = 0.25


def init(width: int) -> Statistics:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(width), "spread": jnp.ones(width)}


def update(old: Statistics, vectors: Array) -> Statistics:
    """Merges (rows, width) in, by the parallel form of Welford's method."""
    count = old["count"] + len(vectors)
    share = len(vectors) / count
    # Differences from one row keep their precision, however large the values are.
    offsets = vectors - vectors[0]
    shift = vectors[0] - old["mean"] + offsets.mean(axis=0)
    # The squares are taken in a unit of about their own size, so that none overflows or vanishes.
    spread, moved = (jnp.where(old["count"] > 0, x, 0) for x in (old["spread"], shift))
    unit = jnp.maximum(jnp.maximum(spread, abs(moved)), abs(offsets).max(axis=0))
    unit = jnp.where(unit > 0, unit, 1)
    before = (spread / unit) ** 2 + share * (moved / unit) ** 2
    variance = (1 - share) * before + share * (offsets / unit).var(axis=0)
    return {"count": count, "mean": old["mean"] + share * shift, "spread": unit * variance**0.5}


def scaling(statistics: Statistics) -> Statistics:
    """What `networks.Preprocessor` needs. An entry that has kept one value is read as 0."""
    mean, spread = statistics["mean"], statistics["spread"]
    scale = 1 / jnp.hypot(spread, _ROUNDING * mean)
    return {"mean": mean, "scale": jnp.where(spread > 0, scale, 0)}


def init_extremes(shape: tuple[int, ...]) -> Array:
    """The darkest and the brightest value that each pixel has shown, of which there is none yet."""
    return jnp.stack([jnp.ones(shape), jnp.zeros(shape)])


def update_extremes(old: Array, images: Array) -> Array:
    new = jnp.stack([images.min(axis=0), images.max(axis=0)]).astype(jnp.float32)
    both = jnp.stack([jnp.minimum(old[0], new[0]), jnp.maximum(old[1], new[1])])
    return jnp.where(old[0] > old[1], new, both)


def contrast(extremes: Array, bounds: tuple[float, float]) -> Statistics:
    """The value of each pixel that is read as 0, and the gain that takes the others up to 255."""
    used, whole = (extremes[1] - extremes[0]).max(), bounds[1] - bounds[0]
    is_faint = (used > 0) & (used < _FAINT * whole)
    black = jnp.where(is_faint, extremes[0], bounds[0])
    return {"black": black, "gain": 255 / jnp.where(is_faint, used, whole)}
