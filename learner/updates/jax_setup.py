"""Sets JAX up for a learner, before its backend starts."""

import os
from typing import Any

import jax
import jax.extend.backend

from learner.kernels import library
from learner.setup.run_setup import RunSetup
from learner.setup.user_code import is_users
from learner.updates import compile_cache, threads
from paramserver.core.config.declarations import Settings
from paramserver.core.system import resources

# Handing a smaller product to another thread takes longer than computing it.
_WORK_PER_THREAD = 4e6
_configured: tuple[str, bool, int] | None = None


def configure(setup: RunSetup, card: int = 0) -> None:
    """`card` is the GPU that this learner may use."""
    global _configured
    settings = setup.settings
    count = str(_xla_threads(setup))
    now = count, settings.device == "cpu", card
    # The user's own code may have started a backend before the first job.
    if _configured != now and (_configured or settings.network or is_users(settings.algo)):
        jax.extend.backend.clear_backends()
    if settings.device == "cpu" or (_configured and _configured[1]):
        jax.config.update("jax_platforms", "cpu" if now[1] else os.environ.get("JAX_PLATFORMS"))
    _configured = now
    os.environ[threads.VARIABLE] = count
    jax.config.update("jax_cuda_visible_devices", str(card))
    compile_cache.enable()


def _xla_threads(setup: RunSetup) -> int:
    if setup.settings.deterministic:  # XLA's threads split sums, which changes their bits.
        return 1
    if given := threads.users_count():
        return given
    shapes = [policy.shapes for policy in setup.policies]
    is_dense = not any(one.actor.has_weights or one.critic.has_weights for one in shapes)
    # The kernels have threads of their own, but a user's algorithm may have other networks too.
    if is_dense and library.for_cpu().instructions and not is_users(setup.settings.algo):
        return 1
    wanted = setup.work // _WORK_PER_THREAD // setup.learners
    return max(int(min(wanted, threads.own_cores(setup.learners))), 1)


def precision(settings: Settings, device: Any) -> str:
    """Settles auto. Several learners must run the same code, whatever processor each has."""
    if settings.precision != "auto":
        return settings.precision
    alone_on_cpu = device.platform == "cpu" and settings.learners == 1
    is_quick = resources.quick_bfloat16() and library.choice().instructions in (
        None,
        "avx512_bf16",
    )
    return "bfloat16" if alone_on_cpu and is_quick else "float32"
