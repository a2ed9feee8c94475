"""The user's own encoder: the setting `network`, for one observation space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from learner.networks import libraries
from learner.networks.tracing import Trace
from paramserver.core.arrays import Params
from paramserver.core.errors import InputError
from paramserver.core.policy.graph import Graph, Interpreter
from paramserver.core.spaces.space import CATEGORICAL, Space

# No layer is likely to have this size, so that the batch's axis can be told from the others.
_TRIAL_ROWS = 7


@dataclass(frozen=True)
class _Slot:
    """Stands for an array among what the user's `init` returns."""

    dtype: Any


class Encoder:
    """Its parameters are the float arrays that the user's `init` returns, flat and as float32.

    Those that are statistics get no gradient, and whatever else it returns stays fixed too. Making
    one computes nothing, so JAX can still be set up afterwards.
    """

    def __init__(self, network: Any, space: Space, example: Sequence[Any]) -> None:
        """`example` has each leaf of `space`, for a batch of one."""
        self._network, self._space, self._example = network, space, tuple(example)

        def trial(key: Array, parts: Sequence[Array]) -> tuple[Params, Any]:
            params = network.init(key, self._observation(self._example))
            self._outline = jax.tree.map(
                lambda x: _Slot(x.dtype) if libraries.is_array(x) else x, params
            )
            self._statistics = libraries.statistics(params)
            return libraries.trainable(network, params), libraries.applied(
                network, params, self._observation(parts)
            )

        rows = [jax.ShapeDtypeStruct((_TRIAL_ROWS, *x.shape[1:]), x.dtype) for x in example]
        given = jax.tree.map(
            lambda x: f"{x.dtype}{list(x.shape)}", jax.eval_shape(self._observation, rows)
        )
        with libraries.explained(f"on a batch of {_TRIAL_ROWS}, x = {given}"):
            self._shapes, result = jax.eval_shape(
                trial, jax.ShapeDtypeStruct((2,), np.uint32), rows
            )
        shape: tuple[int, ...] = getattr(result, "shape", ())
        if len(shape) != 2 or shape[0] != _TRIAL_ROWS or not shape[1]:
            found = f"shape {shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
            raise InputError(
                f"network must return one array of (batch, features), but for a batch of "
                f"{_TRIAL_ROWS} it returned {found}. Flatten or pool all other axes."
            )
        self.width: int = shape[1]
        self.size: int = sum(x.size for k, x in self._shapes.items() if k not in self._statistics)

    def _observation(self, parts: Sequence[Array]) -> Any:
        leaves = {
            path: jnp.asarray(part, jnp.int32 if leaf.kind in CATEGORICAL else jnp.float32)
            for (path, leaf), part in zip(self._space.leaves(), parts, strict=True)
        }
        return self._space.assemble(leaves)

    def init(self, key: Array) -> Params:
        return libraries.trainable(
            self._network, self._network.init(key, self._observation(self._example))
        )

    @cached_property
    def _first(self) -> dict[str, Array]:
        """Every array of one initialisation, which is the same in every run."""

        def init(key: Array) -> dict[str, Array]:
            return libraries.arrays(self._network.init(key, self._observation(self._example)))

        with jax.core.eval_context(), jax.default_prng_impl("threefry2x32"):
            return dict(jax.jit(init)(jax.random.PRNGKey(0)))

    def apply(self, params: Params, parts: Sequence[Array]) -> Array:
        def filled(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, _Slot):
                return leaf
            name = libraries.name_of(path)
            value = params[name].astype(leaf.dtype) if name in params else self._first[name]
            return jax.lax.stop_gradient(value) if name in self._statistics else value

        whole = jax.tree.map_with_path(filled, self._outline)
        return jnp.asarray(self._network.apply(whole, self._observation(parts)), jnp.float32)

    @cached_property
    def _trace(self) -> Trace:
        with libraries.explained("on a batch of 1"):
            return Trace(self.apply, self._shapes, self._example)

    def weights(self, params: Params) -> list[Array]:
        """What `graph` needs in place of `params`."""
        return self._trace.graph(params)[1]

    @cached_property
    def graph(self) -> Graph:
        """It has given the same features as JAX, for a batch of random observations."""
        rng, parts = np.random.default_rng(0), []
        for (_, leaf), like in zip(self._space.leaves(), self._example, strict=True):
            parts.append(_random(rng, leaf, (_TRIAL_ROWS, *like.shape[1:])).astype(np.float32))
        # A layer that starts at zero would hide whatever comes before it.
        noise = {name: rng.normal(0, 0.02, x.shape) for name, x in self._shapes.items()}
        noise |= dict.fromkeys(noise.keys() & self._statistics, np.zeros(()))
        params = {
            k: np.float32(np.asarray(self._first[k], np.float32) + x) for k, x in noise.items()
        }
        graphs = []

        @jax.jit
        def run(params: Params) -> tuple[list[Array], Array]:
            graph, weights = self._trace.graph(params)
            graphs.append(graph)
            with jax.default_matmul_precision("highest"):
                return weights, self.apply(params, parts)

        (weights, expected), (graph,) = jax.tree.map(np.asarray, run(params)), graphs
        try:
            interpreter = Interpreter(graph)
            interpreter.check(weights, self._example)
        except ValueError as error:
            raise InputError(f"explorers cannot run this network: {error}. Change that.") from None
        found, share = (
            interpreter(weights, parts),
            0.05 if self._trace.uses_half_precision else 2e-3,
        )
        tolerance = share * np.abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-6
        if not np.isclose(found, expected, 0, tolerance, equal_nan=True).all():
            raise InputError(self._mismatch(params, parts, tolerance))
        return graph

    def _mismatch(self, params: Params, parts: Sequence[Any], tolerance: float) -> str:
        """Why the explorers' features differ from JAX's."""

        def gap(a: Any, b: Any) -> float:
            return float(np.nan_to_num(np.abs(np.asarray(a) - np.asarray(b))).max())

        with jax.default_matmul_precision("highest"):
            batch, again = self.apply(params, parts), self.apply(params, parts)
            rows = [self.apply(params, [x[i : i + 1] for x in parts]) for i in range(_TRIAL_ROWS)]
        if self._trace.draws_random_numbers or gap(batch, again):
            return f"network draws random numbers. {libraries.NO_RANDOM}"
        if (largest := gap(batch, np.concatenate(rows))) > tolerance:
            return (
                "network gives other features for one observation at a time than for a batch, by "
                f"up to {largest:.2g}. Rows of a batch must not affect each other: use a layer "
                "norm in place of a batch norm, and check each axis of a sum."
            )
        return (
            "explorers would get other features from network than JAX does. They compute in "
            f"float32: keep whole numbers within {2**24:,} of 0, and avoid steps that magnify "
            "rounding errors."
        )


def _random(rng: np.random.Generator, leaf: Space, shape: tuple[int, ...]) -> Any:
    if leaf.kind == "Box":
        # Normalised or not, these are values that the encoder may meet.
        low, high = (0, 1) if leaf.is_image else (x.astype(float).clip(-3, 3) for x in leaf.bounds)
        return rng.uniform(low, high, shape)
    return rng.integers(np.reshape(leaf.counts, leaf.shape), size=shape)
