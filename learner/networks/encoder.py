"""The user's own encoder: the setting `network`, for one observation space."""

import importlib
import inspect
import operator
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from learner.networks.tracing import Trace
from paramserver.core.arrays import Params
from paramserver.core.errors import InputError
from paramserver.core.policy.graph import Graph, Interpreter
from paramserver.core.spaces.space import CATEGORICAL, Space

# No layer is likely to have this size, so that the batch's axis can be told from the others.
_TRIAL_ROWS = 7
_PROTOCOL = (
    "network must be a Flax or Equinox module, or have init(key, x) and apply(params, x). A class "
    "or a function that makes one, with no arguments or with only NNX's rngs, will do too."
)


_NO_RANDOM = (
    "An encoder gets no random numbers, since explorers could not draw the same ones. Remove its "
    "dropout or noise, or turn that off, as with deterministic=True."
)
# Flax Linen's collections that are not parameters, wherever they lie in a tree.
_STATISTICS = {"batch_stats", "cache", "constants", "intermediates"}


def instantiate(network: Any) -> Any:
    """Something with `init` and `apply`, from whatever the user gave."""
    is_model = _is_from("equinox", network) or _is_from("flax.nnx", network)
    if isinstance(network, type) or not (hasattr(network, "apply") or is_model):
        signature = _signature(network)
        arguments = {"rngs": None} if "rngs" in signature.parameters else {}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"{_PROTOCOL} This one cannot be called so: {error}.") from None
        if arguments:  # It is made anew from each key, and so follows the run's seed.
            make, nnx = network, importlib.import_module("flax.nnx")
            return SimpleNamespace(
                init=lambda key, _: make(rngs=nnx.Rngs(key)), apply=operator.call
            )
        with _explained("when it was made"):
            network = network()
    if hasattr(network, "init") and hasattr(network, "apply"):
        return network
    if _is_from("flax.nnx", network):
        return SimpleNamespace(init=lambda *_: network, apply=operator.call)
    if not _is_from("equinox", network):
        raise InputError(f"{_PROTOCOL} This is a {type(network).__name__}.")
    # It holds its first weights itself, and takes one observation.
    return SimpleNamespace(init=lambda *_: network, apply=lambda model, x: jax.vmap(model)(x))


def _signature(make: Any) -> inspect.Signature:
    """The metaclass of an NNX module hides the arguments of its `__init__`."""
    is_nnx = isinstance(make, type) and any(
        c.__module__.startswith("flax.nnx") for c in make.__mro__
    )
    return inspect.signature(partial(make.__init__, None) if is_nnx else make)


def _is_from(library: str, network: Any) -> bool:
    return any(cls.__module__.startswith(f"{library}.") for cls in type(network).__mro__)


@contextmanager
def _explained(when: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        trace = "".join(traceback.format_exception(error, chain=False)).rstrip()
        frames = traceback.extract_tb(error.__traceback__)
        is_random = any(Path(frame.filename).stem in ("stochastic", "_dropout") for frame in frames)
        is_random |= type(error).__name__ == "InvalidRngError"
        advice = f"\n{_NO_RANDOM}" if is_random else ""
        raise InputError(f"network raised {when}:\n{trace}{advice}") from None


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
            self._outline = jax.tree.map(lambda x: _Slot(x.dtype) if _is_array(x) else x, params)
            self._statistics = _statistics(params)
            return _trainable(network, params), _applied(network, params, self._observation(parts))

        rows = [jax.ShapeDtypeStruct((_TRIAL_ROWS, *x.shape[1:]), x.dtype) for x in example]
        given = jax.tree.map(
            lambda x: f"{x.dtype}{list(x.shape)}", jax.eval_shape(self._observation, rows)
        )
        with _explained(f"on a batch of {_TRIAL_ROWS}, x = {given}"):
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
        return _trainable(self._network, self._network.init(key, self._observation(self._example)))

    @cached_property
    def _first(self) -> dict[str, Array]:
        """Every array of one initialisation, which is the same in every run."""

        def init(key: Array) -> dict[str, Array]:
            return _arrays(self._network.init(key, self._observation(self._example)))

        with jax.core.eval_context(), jax.default_prng_impl("threefry2x32"):
            return dict(jax.jit(init)(jax.random.PRNGKey(0)))

    def apply(self, params: Params, parts: Sequence[Array]) -> Array:
        def filled(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, _Slot):
                return leaf
            name = _name(path)
            value = params[name].astype(leaf.dtype) if name in params else self._first[name]
            return jax.lax.stop_gradient(value) if name in self._statistics else value

        whole = jax.tree.map_with_path(filled, self._outline)
        return jnp.asarray(self._network.apply(whole, self._observation(parts)), jnp.float32)

    @cached_property
    def _trace(self) -> Trace:
        with _explained("on a batch of 1"):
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
            return f"network draws random numbers. {_NO_RANDOM}"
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


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _arrays(params: Any) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(params)
    return {_name(path): jnp.asarray(leaf) for path, leaf in leaves if _is_array(leaf)}


def _applied(network: Any, params: Any, x: Any) -> Any:
    """On a copy, since a module of NNX may change itself."""
    return network.apply(jax.tree.map(lambda leaf: leaf, params), x)


def _statistics(params: Any) -> set[str]:
    """The names of the arrays that their library does not count among a model's parameters."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")

    def is_state(node: Any) -> bool:
        if nnx is not None and isinstance(node, nnx.Variable):
            return not isinstance(node, nnx.Param)
        return equinox is not None and isinstance(node, equinox.nn.State | equinox.nn.StateIndex)

    names = set()
    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_state):
        if is_state(node) or _STATISTICS.intersection(_name(path).split("/")[:-1]):
            names |= {_name(path + inner) for inner, _ in jax.tree.leaves_with_path(node)}
    return names


def _trainable(network: Any, params: Any) -> dict[str, Array]:
    if _is_from("flax.linen", network):  # Its other collections hold statistics.
        params = {"params": params.get("params", {})}
    floats = {k: x for k, x in _arrays(params).items() if jnp.issubdtype(x.dtype, jnp.floating)}
    return {name: x.astype(jnp.float32) for name, x in floats.items()}
