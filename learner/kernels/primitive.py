"""Makes a kernel an operation of JAX. Under `vmap` and `jvp` it becomes its plain form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Form = Callable[..., Sequence[Array]]


def primitive(
    name: str,
    shapes: Callable[..., Sequence[tuple[int, ...]]],
    compiled: Form,
    plain: Form | None = None,
) -> Primitive:
    """All three functions take the same float32 arrays, and the same static keywords.

    Without a `plain` form, the caller adds the rules for `vmap` and `jvp`.
    """
    made = Primitive(name)
    made.multiple_results = True
    made.def_impl(compiled)
    made.def_abstract_eval(
        lambda *args, **static: [ShapedArray(s, "float32") for s in shapes(*args, **static)]
    )
    mlir.register_lowering(made, mlir.lower_fun(compiled, multiple_results=True))
    if plain is not None:
        ad.primitive_jvps[made] = functools.partial(_jvp, plain)
        batching.primitive_batchers[made] = functools.partial(_batched, plain)
    return made


def _jvp(plain: Form, args: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    filled = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(plain, **static), tuple(args), filled)


def _batched(plain: Form, args: Sequence[Array], axes: Sequence[int | None], **static: Any) -> Any:
    results = jax.vmap(functools.partial(plain, **static), tuple(axes))(*args)
    return results, [0] * len(results)


def call(target: str, shapes: Sequence[tuple[int, ...]], *args: Any, **options: Any) -> list[Array]:
    results = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return list(jax.ffi.ffi_call(target, results, **options)(*args))
