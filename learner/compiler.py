"""Sets JAX up for a learner."""

import os

import jax
import jax.extend.backend
import platformdirs

from paramserver.core import resources

# XLA reads it when a backend starts. A value that the user has set is left alone.
_THREADS_VARIABLE = "PJRT_NPROC"
_WORK_PER_THREAD = 4e6
_threads: int | None = None


def keep_compilations() -> None:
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


def use_threads(work: float) -> None:
    """Sizes XLA's thread pool for updates of `work` multiplications in their widest layer.

    Handing a small product to other threads takes longer than computing it, and takes cores from
    the explorers.
    """
    global _threads
    if _threads is None and _THREADS_VARIABLE in os.environ:
        return
    wanted = max(min(int(work // _WORK_PER_THREAD), resources.cores()), 1)
    if _threads not in (None, wanted):
        jax.extend.backend.clear_backends()
    _threads = wanted
    os.environ[_THREADS_VARIABLE] = str(wanted)
