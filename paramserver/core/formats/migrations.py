"""Format versions, and the steps that bring a stored file up to date."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.errors import InputError
from paramserver.core.formats import old_spaces

# Raise a number at most once between releases, with a migration and a sample in tests/stored.
VERSIONS = {
    "policy": 3,
    "checkpoint": 3,
    "segment": 1,
    "config": 2,
    "metrics": 1,
    "summary": 3,
    "study": 2,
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


def _policy_2(old: Any) -> Any:
    if "agents" in old:
        return {"agents": {name: _policy_2(one) for name, one in old["agents"].items()}}
    spec = old["blueprint"]
    seen = old_spaces.with_readings(spec["observation_space"], None)
    actions = old_spaces.without_shrink(spec["action_space"])
    return {**old, "blueprint": {**spec, "observation_space": seen, "action_space": actions}}


def _checkpoint_2(old: Any) -> Any:
    image_size, state = old["settings"].get("image_size", 0), {}
    for name, value in old["state"].items():
        if re.fullmatch(r"(policies/\d+/)?normalizer/variance", name):
            # The networks have learnt from inputs that were scaled with this floor.
            name, value = name.replace("variance", "spread"), np.sqrt(value + np.float32(1e-8))
        state[name] = value
    evaluator = dict(old["referee"])
    if best := evaluator.get("best"):  # Only the mean of its returns was kept.
        evaluator["best_returns"] = [best["mean_return"]] * best["episodes"]
        # Its episodes may have been cut too early, so it is scored again.
        if best.get("capped"):
            evaluator |= {"best": None, "unscored": best["env_steps"], "random_returns": None}
    return {
        **old,
        "state": state,
        "referee": evaluator,
        "env": old_spaces.env_with_readings(old["env"], image_size),
        "spaces": [old_spaces.with_readings(space, image_size) for space in old["spaces"]],
        # How near a goal ends an episode is found again from the replay.
        "memory": {name: value for name, value in old["memory"].items() if name != "goals"},
        "origin": np.zeros((1, 1)),
        "masked": [],
    }


def _summary_2(old: Any) -> Any:
    return {**old, "format_version": 3, "policy": "last"}


def _study_1(old: Any) -> Any:
    """Only the text of an error told that a trial had diverged."""
    trials = [
        {**trial, "diverged": "training diverged" in (trial.get("error") or "")}
        for trial in old["trials"]
    ]
    return {**old, "trials": trials, "env_code": None}


# Each function takes a file's content at (kind, version), and returns it at the next version.
MIGRATIONS: dict[tuple[str, int], Callable[[Any], Any]] = {
    ("policy", 1): _policy_1,
    ("checkpoint", 1): _checkpoint_1,
    ("config", 1): _config_1,
    ("summary", 1): _summary_1,
    ("policy", 2): _policy_2,
    ("checkpoint", 2): _checkpoint_2,
    ("summary", 2): _summary_2,
    ("study", 1): _study_1,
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
