"""SOAP (Vyas et al., 2024): Adam, for each matrix in the eigenbases of its gradients' covariances.

A layer's inputs are strongly correlated, so Adam's steps mostly go back and forth along a few
directions. In these bases they are not, and a critic fits its targets in far fewer updates.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from learner.networks import sharing
from paramserver.core.arrays import Params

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


def rotate(x: Array, bases: Sides) -> Array:
    """From the matrix's own axes into `bases`."""
    x = x if bases.inputs is None else bases.inputs.T @ x
    return x if bases.outputs is None else x @ bases.outputs


def transposed(bases: Sides) -> Sides:
    """The rotation back."""
    return Sides(*(None if basis is None else basis.T for basis in bases))


def scale_by_soap(eps: float) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(eps=eps)

    def init(params: Params) -> SoapState:
        leaves = jax.tree.leaves(params)
        bases = list(map(_identities, leaves))
        return SoapState(adam.init(leaves), jax.tree.map(jnp.zeros_like, bases), bases)

    def update(grads: Params, state: Any, params: Params = None) -> tuple[Params, SoapState]:
        leaves, structure = jax.tree.flatten(grads)
        state = jax.lax.cond(
            state.adam.count % _OBSERVE_EVERY == 0, _observed, lambda state, _: state, state, leaves
        )
        rotated, moments = adam.update(list(map(rotate, leaves, state.bases)), state.adam)
        moves = map(rotate, jax.tree.leaves(rotated), map(transposed, state.bases))
        return jax.tree.unflatten(structure, moves), state._replace(adam=moments)

    return optax.GradientTransformation(init, update)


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
