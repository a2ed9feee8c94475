"""The ways in which Flax, Equinox and plain JAX give a network, and its parameters."""

import importlib
import inspect
import operator
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from paramserver.core.errors import InputError

_PROTOCOL = (
    "network must be a Flax or Equinox module, or have init(key, x) and apply(params, x). A class "
    "or a function that makes one, with no arguments or with only NNX's rngs, will do too."
)


NO_RANDOM = (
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
            return SimpleNamespace(init=partial(_made_with_rngs, network), apply=operator.call)
        with explained("when it was made"):
            network = network()
    if hasattr(network, "init") and hasattr(network, "apply"):
        return network
    if _is_from("flax.nnx", network):
        return SimpleNamespace(init=lambda *_: network, apply=operator.call)
    if not _is_from("equinox", network):
        raise InputError(f"{_PROTOCOL} This is a {type(network).__name__}.")
    # It holds its first weights itself, and takes one observation.
    return SimpleNamespace(init=lambda *_: network, apply=lambda model, x: jax.vmap(model)(x))


def _made_with_rngs(make: Any, key: Array, _: Any) -> Any:
    nnx = importlib.import_module("flax.nnx")
    # While JAX traces, NNX would take a plain array for a static attribute.
    nnx.register_data_type(type(key))
    return make(rngs=nnx.Rngs(key))


def _signature(make: Any) -> inspect.Signature:
    """The metaclass of an NNX module hides the arguments of its `__init__`."""
    is_nnx = isinstance(make, type) and any(
        c.__module__.startswith("flax.nnx") for c in make.__mro__
    )
    return inspect.signature(partial(make.__init__, None) if is_nnx else make)


def _is_from(library: str, network: Any) -> bool:
    return any(cls.__module__.startswith(f"{library}.") for cls in type(network).__mro__)


@contextmanager
def explained(when: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        trace = "".join(traceback.format_exception(error, chain=False)).rstrip()
        frames = traceback.extract_tb(error.__traceback__)
        is_random = any(Path(frame.filename).stem in ("stochastic", "_dropout") for frame in frames)
        is_random |= type(error).__name__ == "InvalidRngError"
        advice = f"\n{NO_RANDOM}" if is_random else ""
        raise InputError(f"network raised {when}:\n{trace}{advice}") from None


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def arrays(params: Any) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(params)
    return {name_of(path): jnp.asarray(leaf) for path, leaf in leaves if is_array(leaf)}


def applied(network: Any, params: Any, x: Any) -> Any:
    """On a copy, since a module of NNX may change itself."""
    return network.apply(jax.tree.map(lambda leaf: leaf, params), x)


def statistics(params: Any) -> set[str]:
    """The names of the arrays that their library does not count among a model's parameters."""
    names = {name for name in arrays(params) if _STATISTICS.intersection(name.split("/")[:-1])}
    if nnx := sys.modules.get("flax.nnx"):
        names |= _arrays_in(params, nnx.Module | nnx.Variable) - _arrays_in(params, nnx.Param)
    if equinox := sys.modules.get("equinox"):
        names |= _arrays_in(params, equinox.nn.State | equinox.nn.StateIndex)
    return names


def _arrays_in(params: Any, kind: Any) -> set[str]:
    """The names of the arrays that lie inside a node of this kind."""
    names = set()
    for path, node in jax.tree.leaves_with_path(params, is_leaf=lambda x: isinstance(x, kind)):
        if isinstance(node, kind):
            names |= {name_of(path + inner) for inner, _ in jax.tree.leaves_with_path(node)}
    return names


def trainable(network: Any, params: Any) -> dict[str, Array]:
    if _is_from("flax.linen", network):  # Its other collections hold statistics.
        params = {"params": params.get("params", {})}
    floats = {k: x for k, x in arrays(params).items() if jnp.issubdtype(x.dtype, jnp.floating)}
    return {name: x.astype(jnp.float32) for name, x in floats.items()}
