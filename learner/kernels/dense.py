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
    instructions: str


def outputs(members: Sequence[Params], x: Array, activation: str, precision: str) -> Array:
    """(members, rows, outputs): `networks.mlp` of each member's list of layers."""
    instructions = library.choice().instructions
    if instructions is None or not _fits(members, x):
        return _each(members, x, activation, precision)
    layers = tuple((len(layer["b"]), "gain" in layer) for layer in members[0])
    weights = [layer[name] for one in members for layer in one for name in _NAMES if name in layer]
    stacks = Stacks(len(members), layers, activation, precision, instructions)
    result: Array = _forward.bind(x, *weights, stacks=stacks)[0]
    return result


def _fits(members: Sequence[Params], x: Array) -> bool:
    """The kernels trust these shapes. JAX broadcasts any others, or names what is wrong."""
    expected, inputs = [], x.shape[-1]
    for layer in members[0]:
        width = jnp.size(layer["b"])
        has_norm = "gain" in layer and layer is not members[0][-1]
        expected.append(
            {"w": (inputs, width), "b": (width,)} | ({"gain": (width,)} if has_norm else {})
        )
        inputs = width
    return (
        x.ndim == 3
        and len(x) in (1, len(members))
        and all(jnp.result_type(a) == jnp.float32 for a in jax.tree.leaves([x, members]))
        and all(jax.tree.map(jnp.shape, list(one)) == expected for one in members)
    )


def _each(members: Sequence[Params], x: Array, activation: str, precision: str) -> Array:
    xp = xla_forms.Namespace(precision)
    return jnp.stack(
        [networks.mlp(xp, one, x[i % len(x)], activation) for i, one in enumerate(members)]
    )


def _plain(stacks: Stacks, x: Array, *weights: Array) -> Array:
    """In float32, whose products have derivatives of every kind."""
    rest = iter(weights)
    members = [
        [{name: next(rest) for name in _NAMES[: 2 + has_norm]} for _, has_norm in stacks.layers]
        for _ in range(stacks.members)
    ]
    return _each(members, x, stacks.activation, "float32")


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
    target = library.target("dense_forward", stacks.instructions)
    return primitive.call(target, _forward_shapes(x, stacks=stacks), _options(stacks), x, *weights)


def _forward_batched(args: Sequence[Array], axes: Sequence[Any], stacks: Stacks) -> Any:
    """A batch of inputs is more rows, and a batch of weights takes turns."""
    batched = {i: jnp.moveaxis(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def one(own: dict[int, Array]) -> Any:
        return _forward.bind(*(own.get(i, arg) for i, arg in enumerate(args)), stacks=stacks)

    if batched.keys() != {0}:
        return jax.lax.map(one, batched), [0, 0]
    count, _, rows, _ = batched[0].shape
    x = jax.lax.collapse(batched[0].swapaxes(0, 1), 1, 3)
    result = _forward.bind(x, *args[1:], stacks=stacks)[0]
    result = result.reshape(stacks.members, count, rows, result.shape[-1])
    # Hardly anything reads this `kept`, and JAX then drops its loop.
    return [result, jax.lax.map(one, batched)[1]], [1, 0]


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
    target = library.target("dense_backward", stacks.instructions)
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


_forward = primitive.primitive("dense", _forward_shapes, _fused_forward)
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
