"""The dense layers of several networks of one shape, in one kernel forward and one backward.

`x` is (members, rows, inputs), or (1, rows, inputs) where all read the same. `weights` has each
member's layers in order, each as `w`, `b` and any `gain`. `kept` is what the backward kernel needs
of the forward one. The plain forms ignore it, and compute the layers again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad, batching

from learner.kernels import library, primitive, xla_forms
from paramserver.core.arrays import Params
from paramserver.core.policy import networks

# In the order of rows.h.
_ACTIVATIONS = "relu", "tanh", "elu", "silu"
_NAMES = "w", "b", "gain"
_NEVER = 2**31 - 1

Shape = tuple[int, ...]


class Stacks(NamedTuple):
    members: int
    # Of each layer: its width, and whether it has a norm.
    layers: tuple[tuple[int, bool], ...]
    activation: str
    precision: str
    instructions: str | None


def outputs(members: Sequence[Params], x: Array, activation: str, precision: str) -> Array:
    """(members, rows, outputs): `networks.mlp` of each member's list of layers."""
    layers = tuple((len(layer["b"]), "gain" in layer) for layer in members[0])
    weights = [layer[name] for one in members for layer in one for name in _NAMES if name in layer]
    stacks = Stacks(len(members), layers, activation, precision, library.choice().instructions)
    is_float32 = all(array.dtype == jnp.float32 for array in (x, *weights))
    if stacks.instructions is None or not is_float32:
        return _plain(stacks, x, *weights)
    result: Array = _forward.bind(x, *weights, stacks=stacks)[0]
    return result


def _plain(stacks: Stacks, x: Array, *weights: Array) -> Array:
    xp, rest, each = xla_forms.Namespace(stacks.precision), iter(weights), []
    for member in range(stacks.members):
        layers = [{name: next(rest) for name in _NAMES[: 2 + norm]} for _, norm in stacks.layers]
        each.append(networks.mlp(xp, layers, x[member % len(x)], stacks.activation))
    return jnp.stack(each)


def _options(stacks: Stacks, wants_inputs: bool = False, wants_weights: bool = False) -> Any:
    rounded = xla_forms.NARROWEST_ROUNDED if stacks.precision == "bfloat16" else _NEVER
    activation = _ACTIVATIONS.index(stacks.activation)
    return np.array([len(stacks.layers), activation, rounded, wants_inputs, wants_weights], "int32")


def _kept_shape(stacks: Stacks, rows: int) -> Shape:
    """As `next_rows` in dense.c lays it out, where each array begins on a cache line."""
    sizes = []
    for width, has_norm in stacks.layers[:-1]:
        has_inner = has_norm or stacks.activation == "silu"
        sizes += [rows * width] * (1 + has_inner) + [rows]
    return (stacks.members * sum(-(-size // 16) * 16 for size in sizes),)


def _forward_shapes(x: Array, *weights: Array, stacks: Stacks) -> list[Shape]:
    return [(stacks.members, x.shape[1], stacks.layers[-1][0]), _kept_shape(stacks, x.shape[1])]


def _fused_forward(x: Array, *weights: Array, stacks: Stacks) -> list[Array]:
    target = library.target("dense_forward", str(stacks.instructions))
    return primitive.call(target, _forward_shapes(x, stacks=stacks), _options(stacks), x, *weights)


def _plain_forward(x: Array, *weights: Array, stacks: Stacks) -> list[Array]:
    return [_plain(stacks, x, *weights), jnp.zeros(_kept_shape(stacks, x.shape[1]), jnp.float32)]


def _forward_batched(args: Sequence[Array], axes: Sequence[Any], stacks: Stacks) -> Any:
    """A batch of inputs is more rows. Its `kept` is batched, so no backward kernel reads it."""
    if any(axis is not None for axis in axes[1:]):
        return primitive.batched(_plain_forward, args, axes, stacks=stacks)
    x = jnp.moveaxis(args[0], axes[0], 1)
    _, count, rows, _ = x.shape
    result = _forward.bind(jax.lax.collapse(x, 1, 3), *args[1:], stacks=stacks)[0]
    result = result.reshape(stacks.members, count, rows, result.shape[-1])
    return [result, jnp.zeros((count, *_kept_shape(stacks, rows)), jnp.float32)], [1, 0]


def _forward_jvp(args: Sequence[Array], tangents: Sequence[Any], stacks: Stacks) -> Any:
    result, kept = _forward.bind(*args, stacks=stacks)
    varied = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    given = [tangents[i] for i in varied]
    (moved,) = _tangent.bind(kept, *args, *given, stacks=stacks, varied=varied)
    return [result, kept], [moved, ad.Zero(jax.typeof(kept))]


def _of_varied(stacks: Stacks, args: Sequence[Array], varied: Shape) -> Callable[..., Array]:
    """The plain form, as a function of the arguments at the places `varied`."""

    def of(*values: Array) -> Array:
        changed = dict(zip(varied, values, strict=True))
        return _plain(stacks, *(changed.get(i, arg) for i, arg in enumerate(args)))

    return of


def _plain_tangent(kept: Array, *rest: Array, stacks: Stacks, varied: Shape) -> list[Array]:
    """`rest` has the forward pass's arguments, and then the tangents of the varied ones."""
    args, tangents = rest[: -len(varied)], rest[-len(varied) :]
    function = _of_varied(stacks, args, varied)
    return [jax.jvp(function, tuple(args[i] for i in varied), tangents)[1]]


def _tangent_transposed(
    slopes: Sequence[Any], kept: Array, *rest: Any, stacks: Stacks, varied: Shape
) -> list[Any]:
    args, tangents = rest[: -len(varied)], rest[-len(varied) :]
    slope = ad.instantiate_zeros(slopes[0])
    gradients = _backward.bind(slope, kept, *args, stacks=stacks, varied=varied)
    asked = zip(tangents, gradients, strict=True)
    return [None] * (1 + len(args)) + [g if ad.is_undefined_primal(t) else None for t, g in asked]


def _fused_backward(
    slope: Array, kept: Array, x: Array, *weights: Array, stacks: Stacks, varied: Shape
) -> list[Array]:
    wants_inputs, wants_weights = varied[0] == 0, varied[-1] > 0
    shapes = {0: (stacks.members, *x.shape[1:])} if wants_inputs else {}
    shapes |= {i: w.shape for i, w in enumerate(weights, 1) if wants_weights}
    target = library.target("dense_backward", str(stacks.instructions))
    args = _options(stacks, wants_inputs, wants_weights), slope, kept, x, *weights
    _room, *results = primitive.call(target, [kept.shape, *shapes.values()], *args)
    gradients = dict(zip(shapes, results, strict=True))
    if wants_inputs and len(x) == 1:
        gradients[0] = functools.reduce(jnp.add, gradients[0])[None]
    return [gradients[i] for i in varied]


def _plain_backward(
    slope: Array, kept: Array, *args: Array, stacks: Stacks, varied: Shape
) -> list[Array]:
    return list(jax.vjp(_of_varied(stacks, args, varied), *(args[i] for i in varied))[1](slope))


_forward = primitive.primitive("dense", _forward_shapes, _fused_forward, _plain_forward)
ad.primitive_jvps[_forward] = _forward_jvp
batching.primitive_batchers[_forward] = _forward_batched

# It is computed only under `jvp`. A gradient transposes it into the backward kernel.
_tangent = primitive.primitive(
    "dense_tangent",
    lambda kept, x, *_, stacks, varied: _forward_shapes(x, stacks=stacks)[:1],
    _plain_tangent,
    _plain_tangent,
)
ad.primitive_transposes[_tangent] = _tangent_transposed

_backward = primitive.primitive(
    "dense_backward",
    lambda slope, kept, *args, stacks, varied: [args[i].shape for i in varied],
    _fused_backward,
    _plain_backward,
)
