"""Picks and loads the kernels for this processor. A cluster's nodes differ from its login host."""

import ctypes
import functools
import os
from typing import NamedTuple

import jax

from learner.kernels import xla_forms
from learner.kernels.build import INSTRUCTION_SETS, library_path
from paramserver.core.errors import InputError
from paramserver.core.system import resources

VARIABLE, PLAIN = "PARAMSERVER_KERNELS", "plain"
_KERNELS = "dense_forward", "dense_backward", "optimizer_step"


class Choice(NamedTuple):
    """The kernels' instruction set, or None and the reason why updates run as plain JAX."""

    instructions: str | None
    reason: str = ""

    def __str__(self) -> str:
        if self.instructions is None:
            return f"plain JAX, since {self.reason}"
        return f"fused kernels for {self.instructions}"


def supported() -> list[str]:
    """The instruction sets that this processor has, the quickest first."""
    flags = resources.processor_flags()
    return [name for name, needed in INSTRUCTION_SETS.items() if flags >= set(needed)]


def choice() -> Choice:
    """For the device that JAX computes on. Asking starts JAX's backend."""
    if not xla_forms.is_cpu():
        return Choice(None, "the kernels are for CPUs")
    expected = for_cpu()
    try:
        if expected.instructions is not None:
            _loaded(expected.instructions)  # Before the backend starts, XLA would not check it.
    except (OSError, RuntimeError) as error:
        return Choice(None, f"the kernels did not load: {error}")
    return expected


def for_cpu() -> Choice:
    """What a CPU will get if it loads. This can be asked before the backend starts."""
    allowed, wanted = [*supported(), PLAIN], os.environ.get(VARIABLE)
    if wanted and wanted not in allowed:
        raise InputError(
            f"{VARIABLE} is {wanted!r}, and this processor has only {', '.join(allowed)}. Give one "
            "of those, or unset it."
        )
    if wanted == PLAIN:
        return Choice(None, f"{VARIABLE} is {PLAIN}")
    if allowed == [PLAIN]:
        return Choice(None, "the kernels need Linux and an x86 processor with AVX2")
    instructions = wanted or allowed[0]
    if not library_path(instructions).exists():
        return Choice(None, "the kernels were not built. `pip install -v` shows why")
    return Choice(instructions)


@functools.cache
def _loaded(instructions: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path(instructions)))
    for kernel in _KERNELS:
        capsule = jax.ffi.pycapsule(getattr(library, kernel))
        jax.ffi.register_ffi_target(target(kernel, instructions), capsule, platform="cpu")
    return library


def target(kernel: str, instructions: str) -> str:
    return f"paramserver_{kernel}_{instructions}"


def set_threads(instructions: str, count: int) -> None:
    """It takes effect at the next kernel, and changes no result."""
    _loaded(instructions).set_threads(count)
