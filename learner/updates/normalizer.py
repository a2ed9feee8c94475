"""The running mean and spread of the observations that updates have seen."""

import jax.numpy as jnp
from jax import Array

Statistics = dict[str, Array]


def init(width: int) -> Statistics:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(width), "variance": jnp.ones(width)}


def update(old: Statistics, vectors: Array) -> Statistics:
    """Merges (rows, width) in, by the parallel form of Welford's method."""
    count = old["count"] + len(vectors)
    share = len(vectors) / count
    # Differences from one row keep their precision, however large the values are.
    offsets = vectors - vectors[0]
    shift = vectors[0] - old["mean"] + offsets.mean(axis=0)
    variance = (1 - share) * (old["variance"] + share * shift**2) + share * offsets.var(axis=0)
    return {"count": count, "mean": old["mean"] + share * shift, "variance": variance}


def scaling(statistics: Statistics) -> Statistics:
    """What `networks.Preprocessor` needs. A constant's rounding noise is not blown up."""
    mean = statistics["mean"]
    floor = 1e-8 + (1e-6 * mean) ** 2
    return {"mean": mean, "scale": (statistics["variance"] + floor) ** -0.5}
