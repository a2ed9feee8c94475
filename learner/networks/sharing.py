"""Shares the rows of a network's pass among several learners."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from paramserver.core.arrays import Params


def by_rows(function: Callable[..., Array], params: Params, *rows: Any) -> Array:
    """`function(params, *rows)`, of which each learner computes an equal part.

    The rows are the second axis of the result.
    The parameters enter as one flat array, so that their gradient takes one exchange.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or any(len(x) % mesh.size for x in jax.tree.leaves(rows)):
        return function(params, *rows)
    flat, unravel = ravel_pytree(params)
    parts = PartitionSpec(*mesh.axis_names)
    shared: Callable[..., Array] = jax.shard_map(
        lambda flat, rows: function(unravel(flat), *rows),
        in_specs=(PartitionSpec(), parts),
        out_specs=PartitionSpec(None, *mesh.axis_names),
        check_vma=False,
    )
    return shared(flat, rows)


def as_on_first(tree: Any) -> Any:
    """Every learner gets the first one's copy of arrays that each has computed for itself."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not jax.tree.leaves(tree):
        return tree
    flat, unravel = ravel_pytree(tree)

    def of_first(own: Array) -> Array:
        summed: Array = jax.lax.psum(
            own * (jax.lax.axis_index(mesh.axis_names) == 0), mesh.axis_names
        )
        return summed

    whole = PartitionSpec()
    return unravel(jax.shard_map(of_first, in_specs=whole, out_specs=whole, check_vma=False)(flat))
