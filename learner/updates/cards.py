"""Which GPU each learner takes. It asks the CUDA driver, since JAX must know before it starts."""

import ctypes
import functools
import importlib.util
import os

from paramserver.core.errors import InputError

_DRIVER = "libcuda.so.1"
# The package into which JAX's CUDA plugin is installed.
_PLUGINS = "jax_plugins"


@functools.cache
def visible() -> tuple[str, ...]:
    """The UUID of each card that JAX could use in this process."""
    if importlib.util.find_spec(_PLUGINS) is None:
        return ()
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return ()
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    # The newer call tells the partitions of one card apart.
    get_uuid, found = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid, []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        get_uuid(uuid, device)
        found.append(uuid.raw.hex())
    return tuple(found)


def choose(device: str, of_other_trainings: int, neighbours_before: int) -> int:
    """The card after those of the learners that come before this one on its host.

    They are those `of_other_trainings`, and this training's `neighbours_before`. A scheduler may
    show each process its own card, and more learners than cards go round again.
    """
    if device == "cpu":
        return 0
    named = device.partition(":")[2]
    first = int(named) if named else of_other_trainings
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible()) or (shown.count(",") + 1 if shown else 1)
    if named and first >= count:  # It is refused under the number that the user gave.
        return first + neighbours_before
    return (first + neighbours_before) % count


def identity(device: str, card: int) -> str | None:
    """None if the learner will use no card."""
    return visible()[card] if device != "cpu" and card < len(visible()) else None


def require_distinct(identities: list[str | None], hosts: list[str]) -> None:
    """Of one training's learners, in the order of their ranks."""
    for rank, card in enumerate(identities):
        if card is not None and (other := identities.index(card)) < rank:
            raise InputError(
                f"the learners {other} and {rank} would share one GPU on {hosts[rank]}, and cannot "
                "exchange gradients there. Give each its own, as with srun --gpus-per-task=1, or "
                "use fewer learners."
            )
