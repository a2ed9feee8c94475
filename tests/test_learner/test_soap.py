"""SOAP, against Adam in NumPy."""

import jax
import numpy as np
import optax

from learner.algorithms.common import Optimizer
from paramserver.core.config.declarations import Settings


def moves(grads):
    """Of each of a sequence of gradients, and the last state."""
    soap = Optimizer(Settings.of({"learning_rate": 1.0, "max_grad_norm": 0}), method="soap")
    zeros = jax.tree.map(lambda x: 0 * x[0], grads)

    def step(state, grad):
        model = soap.init(zeros)._replace(optimizer=state)
        model, _, _ = soap.step(model, 0, lambda x: (optax.tree.vdot(x, grad), None))
        return model.optimizer, jax.tree.map(lambda x: -x, model.params)

    state, found = jax.lax.scan(step, soap.init(zeros).optimizer, grads)
    return found, state


def adam(grads):
    mean = square = 0
    count = len(grads)
    for grad in grads:
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
    return mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)


def test_vectors_kernels_and_huge_matrices_get_adam():
    rng = np.random.default_rng(0)
    shapes = {"bias": (5,), "kernel": (2, 3, 4), "huge": (300, 1)}
    grads = {name: rng.normal(size=(50, *s)).astype(np.float32) for name, s in shapes.items()}
    for name, found in moves(grads)[0].items():
        np.testing.assert_allclose(found[-1], adam(grads[name]), atol=1e-4)


def test_it_is_adam_in_the_axes_of_the_gradients():
    """These gradients are diagonal in two known bases, with well separated sizes."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(3, 3)))[0] for _ in range(2))
    diagonals = rng.normal(size=(150, 3)) * [1, 5, 25]
    diagonals[:32] *= 1e-3  # What came before the first bases then counts for nothing.
    grads = np.einsum("ik,tk,jk->tij", left, diagonals, right).astype(np.float32)
    found = left.T @ np.array(moves(grads)[0][-1]) @ right
    np.testing.assert_allclose(np.diag(found), adam(diagonals), atol=0.02)


def test_gradients_of_zero_move_nothing():
    found, state = moves(np.zeros((40, 3, 3), np.float32))
    assert not np.any(found) and all(np.isfinite(x).all() for x in jax.tree.leaves(state))
