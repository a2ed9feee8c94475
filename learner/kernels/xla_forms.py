"""Forms of common operations that XLA runs faster than the obvious ones.

A CPU is quick at short loops and slow at short rows. A GPU launches kernels for each turn of a
loop, and has cuDNN for convolutions. So some have a form for each.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from paramserver.core.policy import networks

# Narrower layers gain nothing, and this leaves the first and the last of most networks exact.
NARROWEST_ROUNDED = 128

Carry = TypeVar("Carry")
Output = TypeVar("Output")


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


class Namespace:
    """`jax.numpy`, with `stop_gradient`, for the code that also runs in NumPy.

    At the `precision` bfloat16, wide layers multiply in it. Sums and results stay float32.
    """

    stop_gradient = staticmethod(lax.stop_gradient)

    def __init__(self, precision: str = "float32") -> None:
        self._rounds = precision == "bfloat16"

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def matmul(self, x: Array, w: Array) -> Array:
        return (
            _rounded_product(x, w) if self._rounds and min(w.shape) >= NARROWEST_ROUNDED else x @ w
        )


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _forward(x: Array, w: Array) -> tuple[Array, tuple[Array, Array]]:
    x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    return _product(x, w), (x, w)


def _backward(kept: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    (x, w), slope = kept, slope.astype(jnp.bfloat16)
    # XLA would fold the transpose into the product, and then has only a kernel half as fast.
    return _product(slope, w.T), _product(lax.optimization_barrier(x.T), slope)


@jax.custom_vjp
def _rounded_product(x: Array, w: Array) -> Array:
    return _forward(x, w)[0]


_rounded_product.defvjp(_forward, _backward)


def correlate(xp: Any, cells: Array, w: Array) -> Array:
    """As `networks.correlate`. Where it can, it copies the outputs and not the wider cells."""
    if not is_cpu():
        return lax.conv_general_dilated(
            cells, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
        )
    cells = lax.optimization_barrier(cells)
    if cells.shape[-1] < w.shape[-1] or len(w) > 2:
        return jnp.asarray(networks.correlate(xp, cells, w))
    return _narrowing(cells, w)


@jax.custom_vjp
def _narrowing(cells: Array, w: Array) -> Array:
    """Each cell meets all taps in one product, whose parts are then shifted and added."""
    taps, _, width, outputs = w.shape
    each = cells.reshape(-1, width) @ w.transpose(2, 0, 1, 3).reshape(width, -1)
    each = each.reshape(*cells.shape[:3], taps, taps, outputs)
    rows, columns = cells.shape[1] - taps + 1, cells.shape[2] - taps + 1
    parts = [each[:, i : i + rows, j : j + columns, i, j] for i, j in np.ndindex(taps, taps)]
    return functools.reduce(jnp.add, parts)


def _narrowing_backward(kept: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    cells, w = kept
    taps, _, width, outputs = w.shape
    margins = (0, 0), (taps - 1,) * 2, (taps - 1,) * 2, (0, 0)
    reached = networks.windows(jnp, lax.optimization_barrier(jnp.pad(slope, margins)), taps)
    flipped = lax.optimization_barrier(w[::-1, ::-1].swapaxes(2, 3).reshape(-1, width))
    of_w = (cells.reshape(-1, width).T @ reached).reshape(width, taps, taps, outputs)
    return (reached @ flipped).reshape(cells.shape), of_w.transpose(1, 2, 0, 3)[::-1, ::-1]


_narrowing.defvjp(lambda cells, w: (_narrowing(cells, w), (cells, w)), _narrowing_backward)


def random_words(key: Array, count: int) -> Array:
    """Uniform uint32, as a hash of the key and the place. JAX's generators take ten times as long.

    Each round is MurmurHash3's finaliser, in which every bit affects all others.
    """
    words = lax.iota(jnp.uint32, count)
    for word in jax.random.key_data(key):
        words ^= word
        words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
        words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
        words ^= words >> 16
    return words


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normal noise. Left alone, XLA works it out anew in every expression that uses it."""
    steps = (random_words(key, math.prod(shape)) >> 9).astype(jnp.int32).astype(jnp.float32)
    noise: Array = lax.optimization_barrier(math.sqrt(2) * lax.erf_inv((steps + 0.5) / 2**22 - 1))
    return noise.reshape(shape)


def permutations(key: Array, count: int, size: int) -> Array:
    """(count, size). Each place is sorted within a random word, since `argsort` is far slower."""
    low = np.uint32(2 ** (size - 1).bit_length() - 1)
    words = random_words(key, count * size).reshape(count, size) & ~low
    return (jnp.sort(words | lax.iota(jnp.uint32, size), stable=False) & low).astype(jnp.int32)


def short_scan(
    step: Callable[[Carry, Any], tuple[Carry, Output]], first: Carry, xs: Any
) -> tuple[Carry, Output]:
    """`lax.scan`, for some dozens of cheap steps."""
    return lax.scan(step, first, xs, unroll=1 if is_cpu() else True)


def discounted_sums(terms: Array, discounts: Array) -> Array:
    """Each is its term, plus its discount times the next sum."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    def join(later: Any, earlier: Any) -> tuple[Array, Array]:
        return earlier[0] + earlier[1] * later[0], earlier[1] * later[1]

    if is_cpu():
        return lax.scan(step, jnp.zeros_like(terms[0]), (terms, discounts), reverse=True)[1]
    sums: Array = lax.associative_scan(join, (terms, discounts), reverse=True)[0]
    return sums


def elementwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function` of arrays of one shape, computed flat: XLA does not vectorise short rows."""
    if not is_cpu():
        return function(*arrays)
    results = function(*lax.optimization_barrier([array.ravel() for array in arrays]))
    return jax.tree.map(lambda y: y.reshape(arrays[0].shape), lax.optimization_barrier(results))
