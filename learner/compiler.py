"""Sets JAX up for a learner."""

import os

import jax
import platformdirs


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
