"""SOAP (Vyas et al., 2024): Adam, for each matrix in the eigenbases of its gradients' covariances.

A layer's inputs are strongly correlated, so Adam's steps mostly go back and forth along a few
directions. In these bases they are not, and a critic fits its targets in far fewer updates.
This file keeps the bases. `kernels/optimizer.py` takes the step in them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from learner.kernels.optimizer import rotate
from learner.networks import sharing

# The updates between two gradients that enter the covariances, and between two new bases.
_OBSERVE_EVERY, _REFRESH_EVERY = 4, 128
_COVARIANCE_DECAY = 0.95
# The cost of a basis grows with the cube of its size. Longer sides of a matrix are not rotated.
_LONGEST_SIDE = 256


class Sides(NamedTuple):
    """A square matrix for a matrix's inputs, and one for its outputs. None leaves a side alone."""

    inputs: Array | None
    outputs: Array | None


class SoapState(NamedTuple):
    """Adam's moments are in the rotated bases. The lists have an entry for each parameter array."""

    adam: Any
    covariances: list[Sides]
    # An eigenvector in each column.
    bases: list[Sides]


def init(adam: Any) -> SoapState:
    """`adam` is Adam's first state for the list of the parameters' arrays."""
    bases = list(map(_identities, adam.mu))
    return SoapState(adam, jax.tree.map(jnp.zeros_like, bases), bases)


def follow(state: SoapState, grads: list[Array]) -> SoapState:
    """The state in which to take the next step."""
    is_due = state.adam.count % _OBSERVE_EVERY == 0
    followed: SoapState = jax.lax.cond(is_due, _observed, lambda state, _: state, state, grads)
    return followed


def _identities(x: Array) -> Sides:
    if x.ndim != 2 or x.dtype != jnp.float32:
        return Sides(None, None)
    return Sides(*(jnp.eye(size) if 1 < size <= _LONGEST_SIDE else None for size in x.shape))


def _observed(state: SoapState, grads: list[Array]) -> SoapState:
    covariances = []
    for (inputs, outputs), grad in zip(state.covariances, grads, strict=True):
        if inputs is not None:
            inputs = _COVARIANCE_DECAY * inputs + grad @ grad.T
        if outputs is not None:
            outputs = _COVARIANCE_DECAY * outputs + grad.T @ grad
        covariances.append(Sides(inputs, outputs))
    state, count = state._replace(covariances=covariances), state.adam.count
    is_due = count % _REFRESH_EVERY == _REFRESH_EVERY // 4
    refreshed: SoapState = jax.lax.cond(is_due, _refreshed, lambda state: state, state)
    return refreshed


def _refreshed(state: SoapState) -> SoapState:
    """With new bases, into which Adam's moments are carried over."""
    # Where eigenvalues are close, another processor would find quite different vectors.
    bases = sharing.as_on_first(jax.tree.map(_eigenvectors, state.covariances))
    changes = jax.tree.map(lambda old, new: old.T @ new, state.bases, bases)
    means = list(map(rotate, state.adam.mu, changes))
    squares = list(map(rotate, state.adam.nu, jax.tree.map(jnp.square, changes)))
    return state._replace(adam=state.adam._replace(mu=means, nu=squares), bases=bases)


def _eigenvectors(covariance: Array) -> Array:
    size = jnp.trace(covariance)
    scaled = covariance / jnp.where(size > 0, size, 1) + 1e-8 * jnp.eye(len(covariance))
    vectors: Array = jnp.linalg.eigh(scaled)[1]
    return vectors
