"""Sets JAX up for a learner, before its backend starts."""

import os
from typing import Any

import jax
import jax.extend.backend
import platformdirs

from learner.setup.run_spec import RunSpec
from learner.setup.user_code import is_users
from paramserver.core.config.settings import Settings
from paramserver.core.system import resources

# XLA reads it when a backend starts. A value that the user has set is left alone.
_THREADS_VARIABLE = "PJRT_NPROC"
_USERS_THREADS = os.environ.get(_THREADS_VARIABLE)
# Handing a smaller product to another thread takes longer than computing it.
_WORK_PER_THREAD = 4e6
_configured: tuple[str, bool, int] | None = None


def configure(spec: RunSpec, neighbours_before: int = 0) -> int:
    """Returns the GPU that this learner may use. Learners on one host take one after another."""
    global _configured
    settings = spec.settings
    card = card_for(settings.device, neighbours_before)
    # Learners are taken to share their cores, unless SLURM has given each task its own.
    sharing = 1 if "SLURM_CPUS_PER_TASK" in os.environ else spec.learners
    wanted = min(spec.work // _WORK_PER_THREAD // spec.learners, resources.cores() // sharing)
    threads = _USERS_THREADS or str(max(int(wanted), 1))
    now = threads, settings.device == "cpu", card
    # The user's own code may have started a backend before the first job.
    if _configured != now and (_configured or spec.encoder or is_users(settings.algo)):
        jax.extend.backend.clear_backends()
    if settings.device == "cpu" or (_configured and _configured[1]):
        jax.config.update("jax_platforms", "cpu" if now[1] else os.environ.get("JAX_PLATFORMS"))
    _configured = now
    os.environ[_THREADS_VARIABLE] = threads
    jax.config.update("jax_cuda_visible_devices", str(card))
    _keep_compilations()
    return card


def card_for(device: str, neighbours_before: int) -> int:
    """Counts among the cards that this process is shown. A scheduler may show each its own one."""
    first = int(device.partition(":")[2] or 0)
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shown or first > shown.count(","):
        return first + neighbours_before
    return (first + neighbours_before) % (shown.count(",") + 1)


def precision(settings: Settings, device: Any) -> str:
    """Settles auto. Several learners must run the same code, whatever processor each has."""
    if settings.precision != "auto":
        return settings.precision
    alone_on_cpu = device.platform == "cpu" and settings.learners == 1
    return "bfloat16" if alone_on_cpu and resources.quick_bfloat16() else "float32"


def _keep_compilations() -> None:
    """Later runs reuse this run's compiled code, if the user has a cache folder to keep it in."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        folder = platformdirs.user_cache_path("paramserver", ensure_exists=True)
    except (OSError, RuntimeError):
        return
    if folder.is_absolute() and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
