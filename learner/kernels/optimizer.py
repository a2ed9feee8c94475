"""One kernel for a step of Adam or SOAP on all arrays of a model, in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from learner.kernels import library, primitive

MEAN_DECAY, SQUARE_DECAY = 0.9, 0.999
# It stands for a side that is not rotated.
_NO_BASIS = np.zeros((0, 0), np.float32)


class Moving(NamedTuple):
    """One array of parameters, and Adam's moments. With bases, the moments are in those."""

    values: Array
    means: Array
    squares: Array
    gradient: Array
    inputs_basis: Array | None = None
    outputs_basis: Array | None = None

    @property
    def bases(self) -> tuple[Array | None, Array | None]:
        return self.inputs_basis, self.outputs_basis


def step(
    arrays: Sequence[Moving], count: Array, rate: Array | float, eps: float, longest: float
) -> list[Moving]:
    """`count` includes this step. The whole gradient is cut to the length `longest`, unless 0."""
    instructions = library.choice().instructions
    flat: list[Any] = [_NO_BASIS if x is None else x for array in arrays for x in array]
    numbers = jnp.asarray(rate, jnp.float32), count.astype(jnp.float32)
    is_fused = instructions and all(x.dtype == jnp.float32 for x in flat)
    form = _step.bind if is_fused else _plain
    results = iter(form(*numbers, *flat, eps=eps, longest=longest, instructions=instructions))
    return [Moving(next(results), next(results), next(results), *array[3:]) for array in arrays]


def clipped(gradients: Any, longest: float) -> Any:
    """A tree of gradients, cut to the length `longest` unless that is 0."""
    if not longest:
        return gradients
    return optax.clip_by_global_norm(longest).update(gradients, optax.EmptyState())[0]


def _grouped(flat: Sequence[Array]) -> list[Moving]:
    size = len(Moving._fields)
    return [Moving(*flat[first : first + size]) for first in range(0, len(flat), size)]


def _is_rotation(basis: Array | None) -> TypeGuard[Array]:
    return basis is not None and basis.size > 0


def rotate(x: Array, bases: Sequence[Array | None], back: bool = False) -> Array:
    """From a matrix's own axes into the bases of its inputs and outputs, or `back`."""
    inputs, outputs = bases
    if _is_rotation(inputs):
        x = (inputs if back else inputs.T) @ x
    if _is_rotation(outputs):
        x = x @ (outputs.T if back else outputs)
    return x


def _plain(
    rate: Array, count: Array, *flat: Array, eps: float, longest: float, instructions: str | None
) -> list[Array]:
    arrays = _grouped(flat)
    gradients = clipped([array.gradient for array in arrays], longest)
    before = optax.ScaleByAdamState(
        count.astype(jnp.int32) - 1, [a.means for a in arrays], [a.squares for a in arrays]
    )
    adam = optax.scale_by_adam(MEAN_DECAY, SQUARE_DECAY, eps)
    moves, after = adam.update(list(map(rotate, gradients, [a.bases for a in arrays])), before)
    results = []
    for array, move, means, squares in zip(arrays, moves, after.mu, after.nu, strict=True):
        values = array.values - rate * rotate(move, array.bases, back=True)
        results += [values.astype(array.values.dtype), means, squares]
    return results


def _shapes(rate: Array, count: Array, *flat: Array, **_: object) -> list[tuple[int, ...]]:
    return [array.values.shape for array in _grouped(flat) for _ in range(3)]


def _fused(
    rate: Array, count: Array, *flat: Array, eps: float, longest: float, instructions: str
) -> list[Array]:
    arrays = _grouped(flat)
    options = jnp.array([rate, count, MEAN_DECAY, SQUARE_DECAY, eps, longest], jnp.float32)
    room = sum(2 * a.values.size for a in arrays if any(map(_is_rotation, a.bases)))
    # The first argument is the options, and the first result the room.
    aliases = {1 + 6 * i + j: 1 + 3 * i + j for i in range(len(arrays)) for j in range(3)}
    target = library.target("optimizer_step", instructions)
    shapes = [(room,), *_shapes(rate, count, *flat)]
    return primitive.call(target, shapes, options, *flat, input_output_aliases=aliases)[1:]


_step = primitive.primitive("optimizer_step", _shapes, _fused, _plain)
