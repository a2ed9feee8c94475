"""Pieces that several algorithms share: the optimiser and common losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from learner.algorithms import soap
from learner.kernels import optimizer
from paramserver.core.arrays import Params
from paramserver.core.config.declarations import Settings
from paramserver.core.spaces.actions import ActionLayout


def stochastic_head(actions: ActionLayout, of_numbers: str) -> str:
    """The head that draws choices from their logits, and numbers as `of_numbers` does."""
    if actions.continuous:
        return of_numbers
    return "categorical" if actions.discrete else f"categorical+{of_numbers}"


def take(rows: Any, picked: Array, count: int) -> Any:
    """The parts `picked` of a tree of rows that is cut into `count` equal parts.

    Recurrent networks need their sequences whole, so a part is `sequence_length` rows.
    """

    def of(x: Array) -> Array:
        parts = x.reshape(count, len(x) // count, *x.shape[1:])
        return jax.lax.collapse(parts[picked], 0, 2)

    return jax.tree.map(of, rows)


def scheduled(schedule: Any, progress: Array) -> Any:
    """The value of a number, of values at even distances, or of (progress, value) points."""
    if not (shape := np.shape(schedule)):
        return schedule
    if shape == (2,):
        return schedule[0] + (schedule[1] - schedule[0]) * progress
    points = jnp.asarray(schedule)
    places, values = points.T if shape[1:] else (jnp.linspace(0, 1, len(points)), points)
    return jnp.interp(progress, places, values)


class TrainState(NamedTuple):
    """Parameters, their optimiser's state, and their target network if they have one."""

    params: Params
    optimizer: Any
    target: Params = None

    def follow(self, tau: float) -> "TrainState":
        moved = optax.incremental_update(self.params, self.target, tau)
        return self._replace(target=optax.tree.cast_like(moved, self.target))


class Optimizer:
    """Adam or SOAP, with the run's clipping and schedule. Every gradient passes through here.

    Its learning rate is `share` of the run's.
    """

    def __init__(
        self, settings: Settings, eps: float = 1e-8, method: str = "adam", share: float = 1.0
    ) -> None:
        self._settings, self._share = settings, share
        self._eps, self._is_soap = eps, method == "soap"

    def init(self, params: Params, target: bool = False) -> TrainState:
        adam = optax.scale_by_adam().init
        state = soap.init(adam(jax.tree.leaves(params))) if self._is_soap else adam(params)
        return TrainState(params, state, params if target else None)

    def step(
        self, model: TrainState, progress: Array, loss: Callable[..., tuple[Array, Any]], *args: Any
    ) -> tuple[TrainState, Array, Any]:
        """One step down `loss(params, *args)`. Returns the new model and both results of `loss`."""
        (value, extra), grads = jax.value_and_grad(loss, has_aux=True)(model.params, *args)
        rate = self._share * scheduled(self._settings.learning_rate, progress)
        state, longest = model.optimizer, self._settings.max_grad_norm or 0
        if self._is_soap:
            grads = optimizer.clipped(grads, longest)  # The covariances are those of these.
            state = soap.follow(state, jax.tree.leaves(grads))
            params, adam = self._adam(model.params, state.adam, grads, rate, 0, state.bases)
            state = state._replace(adam=adam)
        else:
            params, state = self._adam(model.params, state, grads, rate, longest)
        return model._replace(params=params, optimizer=state), value, extra

    def _adam(
        self, params: Params, adam: Any, grads: Params, rate: Any, longest: float, bases: Any = None
    ) -> tuple[Params, Any]:
        trees, count = (params, adam.mu, adam.nu), optax.safe_increment(adam.count)
        each = list(zip(*map(jax.tree.leaves, (*trees, grads)), strict=True))
        arrays = [optimizer.Moving(*x, *(bases[i] if bases else ())) for i, x in enumerate(each)]
        moved = optimizer.step(arrays, count, rate, self._eps, longest)
        params, means, squares = (
            jax.tree.unflatten(jax.tree.structure(tree), [array[i] for array in moved])
            for i, tree in enumerate(trees)
        )
        return params, adam._replace(count=count, mu=means, nu=squares)


def without_last_output(params: Params) -> Params:
    """For a policy network whose last output is a value."""
    *hidden, last = params["layers"]
    return {**params, "layers": [*hidden, {name: x[..., :-1] for name, x in last.items()}]}


def td_target(reward: Array, discount: Array, next_value: Array) -> Array:
    """One backup. `discount` is 0 at termination and gamma**n otherwise."""
    return reward + discount * jax.lax.stop_gradient(next_value)


def squared_error(values: Array, target: Array, weight: Array) -> Array:
    """`values` is (critics, batch). The critics' losses add up."""
    return (weight * (values - target) ** 2).mean(axis=-1).sum()
