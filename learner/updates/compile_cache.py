"""Keeps compiled code for later runs, in the user's cache folder.

JAX's own cache writes in place, never replaces an entry that a kill cut short, and needs `flock`
for a bound, which a cluster's file system may lack. So it is given this one.
"""

import contextlib
import os
import sys
import zlib
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

MAX_BYTES = 2**29
_CHECKSUM_BYTES = 4


class CompileCache:
    """Past `MAX_BYTES`, it drops the entries that have not been used for longest."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this name.

    def _entry(self, key: str) -> Path:
        """JAX compresses in a way that depends on Python's version, which its key leaves out."""
        return self._path / f"{key}.{sys.implementation.cache_tag}"

    def get(self, key: str) -> bytes | None:
        """None for an entry that is missing or damaged. JAX then compiles, and calls `put`."""
        try:
            data = self._entry(key).read_bytes()
            os.utime(self._entry(key))
        except OSError:
            return None
        value = data[_CHECKSUM_BYTES:]
        return value if value and data[:_CHECKSUM_BYTES] == _checksum(value) else None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk, or another run that drops entries too.
            self._path.mkdir(exist_ok=True)
            self._entry(key).write_bytes(_checksum(value) + value)
            entries = sorted((path.stat().st_mtime, path) for path in self._path.iterdir())
            excess = sum(path.stat().st_size for _, path in entries) - MAX_BYTES
            for _, path in entries:
                if excess > 0 and path.is_file():
                    excess -= path.stat().st_size
                    path.unlink()


def _checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(_CHECKSUM_BYTES)


def enable() -> None:
    """A cache that the user has set up for JAX is left alone."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        folder = platformdirs.user_cache_path("paramserver", ensure_exists=True)
    except (OSError, RuntimeError):
        return
    if folder.is_absolute() and os.access(folder, os.W_OK):
        cache: Any = CompileCache(folder / "xla")
        compilation_cache.get_file_cache = lambda path: (cache, path)
        jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
