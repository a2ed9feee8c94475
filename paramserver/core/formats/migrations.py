"""Format versions, and the steps that bring a stored file up to date."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.errors import InputError

# Raise a number at most once between releases, with a migration and a sample in tests/stored.
VERSIONS = {
    "policy": 2,
    "checkpoint": 2,
    "segment": 1,
    "config": 2,
    "metrics": 1,
    "summary": 2,
    "study": 1,
}
# The settings that runs of version 1 lack, with the values that do what that release did.
_ADDED_SETTINGS = {
    "max_relaunches": 0,
    "normalize_rewards": False,
    "presets": True,
    "image_size": 0,
}
_ADDED_FOR_ALGORITHM: dict[str, dict[str, Any]] = {
    "sac": {"held_actions": 0.0, "n_critics": 2, "entropy_annealing": 0.0},
    "ppo": {"overlap_rounds": False, "share_network": False},
    **{algo: {"held_actions": 0.0} for algo in ("td3", "ddpg", "tqc", "dqn")},
}
_NOISE_SCALES_1 = {
    "normal": [0.05, 0.4],
    "ornstein-uhlenbeck": [0.05, 0.3],
    "parameter": [0.1, 0.5],
    "epsilon": [0.01, 0.2],
}


def _policy_1(old: Any) -> Any:
    """It obeyed no mask in its observation. Its spaces mark no image, which is their default."""
    return {**old, "blueprint": {**old["blueprint"], "mask_key": None}}


def _config_1(old: Any) -> Any:
    # Keys may be spelt in several ways, and none may then stand twice.
    named = {key.lower().replace("-", "_"): value for key, value in old.items()}
    added = _ADDED_SETTINGS | _ADDED_FOR_ALGORITHM.get(str(named.get("algo")).lower(), {})
    return {key: value for key, value in added.items() if key not in named} | old


def _checkpoint_1(old: Any) -> Any:
    settings, state = old["settings"], dict(old["state"])
    if settings.get("her") and settings["algo"] != "dqn":
        # SAC and TQC did not cap their values.
        uncapped = settings["algo"] in ("sac", "tqc")
        state["algorithm/max_reward"] = np.array(uncapped * 1e30, np.float32)
    # It did not note which settings the user chose. Only this default can be told by its value.
    is_default = settings.get("noise_scale") == _NOISE_SCALES_1.get(settings.get("action_noise"))
    stated = [name for name in settings if not (name == "noise_scale" and is_default)]
    return {**old, "settings": _config_1(settings), "state": state, "stated": stated}


def _summary_1(old: Any) -> Any:
    return {**old, "format_version": 2, "stop_reason": None, "relaunches": 0, "learning": None}


# Each function takes a file's content at (kind, version), and returns it at the next version.
MIGRATIONS: dict[tuple[str, int], Callable[[Any], Any]] = {
    ("policy", 1): _policy_1,
    ("checkpoint", 1): _checkpoint_1,
    ("config", 1): _config_1,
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
