"""Format versions, and the steps that bring a stored file up to date."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.errors import InputError

# Raise a number at most once between releases, with a migration and a sample in tests/stored.
VERSIONS = {"policy": 2, "checkpoint": 2, "segment": 1, "config": 1, "metrics": 1, "summary": 2}
# The settings that runs of version 1 lack, with the values that do what that release did.
ADDED_SETTINGS = {"max_relaunches": 0}
_NOISE_SCALES_1 = {
    "normal": [0.05, 0.4],
    "ornstein-uhlenbeck": [0.05, 0.3],
    "parameter": [0.1, 0.5],
    "epsilon": [0.01, 0.2],
}


def _policy_1(old: Any) -> Any:
    """It obeyed no mask in its observation. Its spaces mark no image, which is their default."""
    return {**old, "blueprint": {**old["blueprint"], "mask_key": None}}


def _checkpoint_1(old: Any) -> Any:
    settings, state = old["settings"], dict(old["state"])
    if settings.get("her") and settings["algo"] in ("td3", "ddpg"):
        state["algorithm/max_reward"] = np.zeros((), np.float32)
    # It did not note which settings the user chose. Only this default can be told by its value.
    is_default = settings.get("noise_scale") == _NOISE_SCALES_1.get(settings.get("action_noise"))
    stated = [name for name in settings if not (name == "noise_scale" and is_default)]
    return {**old, "settings": ADDED_SETTINGS | settings, "state": state, "stated": stated}


def _summary_1(old: Any) -> Any:
    return {**old, "format_version": 2, "stop_reason": None, "relaunches": 0}


# Each function takes a file's content at (kind, version), and returns it at the next version.
MIGRATIONS: dict[tuple[str, int], Callable[[Any], Any]] = {
    ("policy", 1): _policy_1,
    ("checkpoint", 1): _checkpoint_1,
    ("summary", 1): _summary_1,
}


def check_version(kind: str, version: Any, source: object) -> int:
    if type(version) is not int or not 1 <= version <= VERSIONS[kind]:
        raise InputError(
            f"{source} has format version {version!r}, and this paramserver reads up to "
            f"{VERSIONS[kind]}. Upgrade paramserver."
        )
    return version


def migrate(kind: str, version: int, content: Any) -> Any:
    for step in range(version, VERSIONS[kind]):
        content = MIGRATIONS[kind, step](content)
    return content
