"""Any tree of JAX arrays as named NumPy arrays that a checkpoint can hold, and back."""

from typing import Any

import jax
import numpy as np

from learner.networks.libraries import name_of
from paramserver.core.arrays import Array

# A run that starts from another's networks has its own of these.
_COUNTERS = {
    f"algorithm/{name}" for name in ("key", "step", "actor_loss", "max_reward", "has_terminated")
}
# With `overlap_rounds`: by how much the latest call changed the policy.
LAST_MOVE = "last_move"


def key_type(leaf: Any) -> str:
    """The generator of a typed random key, or "" for any other array."""
    is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return str(jax.random.key_impl(leaf)) if is_key else ""


def without_keys(state: Any) -> Any:
    """With each typed random key as its bits."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if key_type(x) else x, state)


def with_keys(state: Any, types: Any) -> Any:
    """The inverse of `without_keys`. `types` has the `key_type` of each leaf."""
    return jax.tree.map(
        lambda x, of: jax.random.wrap_key_data(x, impl=of) if of else x, state, types
    )


def named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {name_of(path): leaf for path, leaf in leaves}


def storable(leaf: Any) -> Array:
    """Types that msgpack files lack, such as bfloat16, are stored as their bits."""
    array: Array = np.array(leaf)
    return np.asarray(array.view(stored_dtype(array.dtype)))


def stored_dtype(dtype: Any) -> Any:
    is_plain = dtype.isbuiltin == 1 and dtype.kind != "c"
    return dtype if is_plain else np.dtype(f"u{dtype.itemsize}")


def unmoved(state: dict[str, Any]) -> dict[str, Any]:
    """After a call that has left it as it was."""
    return {k: jax.tree.map(lambda x: 0 * x, v) if k == LAST_MOVE else v for k, v in state.items()}


def is_optional(name: str) -> bool:
    """Whether a run can go on with or without it."""
    return name.startswith(f"{LAST_MOVE}/")


def is_network(name: str) -> bool:
    """The user's parameters may have any name, `key` and `optimizer` included."""
    outside_params = name.split("/params/")[0].split("/target/")[0]
    return not (name in _COUNTERS or is_optional(name) or "optimizer" in outside_params.split("/"))


def misfit(saved: dict[str, Array], ours: dict[str, Any]) -> str | None:
    """The first array in which two named states differ."""
    for name in sorted(ours.keys() | saved.keys()):
        if name not in saved or name not in ours:
            if not is_optional(name):
                return f"only one of them has {name}"
        elif saved[name].shape != ours[name].shape:
            return f"{name} has shape {saved[name].shape}, not {ours[name].shape}"
        elif saved[name].dtype != stored_dtype(ours[name].dtype):
            return f"{name} is not of the type {ours[name].dtype}"
    return None
