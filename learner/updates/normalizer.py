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
# Sparse inputs are damped once there are more than the first of these, and fully from the second.
_FEW_SPARSE, _MANY_SPARSE = 4, 16


def init(width: int, shuffled: bool = False) -> Statistics:
    """Where rows come `shuffled`, `repeats` is the chance that two of them have the same value."""
    statistics = {"count": jnp.zeros(()), "mean": jnp.zeros(width), "spread": jnp.ones(width)}
    return statistics | ({"repeats": jnp.zeros(width)} if shuffled else {})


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
    new = {"count": count, "mean": old["mean"] + share * shift, "spread": unit * variance**0.5}
    if "repeats" in old:
        # Neighbours may be steps of one sequence, so each row meets a distant one.
        repeats = (vectors == jnp.roll(vectors, len(vectors) // 2, axis=0)).mean(axis=0)
        new["repeats"] = old["repeats"] + share * (repeats - old["repeats"])
    return new


def scaling(statistics: Statistics) -> Statistics:
    """What `networks.Preprocessor` needs. An entry that has kept one value is read as 0."""
    mean, spread = statistics["mean"], statistics["spread"]
    scale = 1 / jnp.hypot(spread, _ROUNDING * mean)
    if "repeats" in statistics:
        scale *= _damping(statistics["repeats"], spread > 0)
    return {"mean": mean, "scale": jnp.where(spread > 0, scale, 0)}


def _damping(repeats: Array, varies: Array) -> Array:
    """A factor for each input, which is lower the more often it rests at one value.

    At unit variance, dozens of contact sensors would drown the other inputs, and let a critic
    learn its rows by heart. A sparse input's other values still lie about 0.5 from its usual one.
    """
    active = jnp.maximum(1 - jnp.sqrt(repeats), 1e-4)
    sparse = (varies * jnp.clip(2 - 4 * active, 0, 1)).sum()
    strength = jnp.clip((sparse - _FEW_SPARSE) / (_MANY_SPARSE - _FEW_SPARSE), 0, 1)
    return jnp.maximum(active, 0.5 * jnp.sqrt(active)) ** strength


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
