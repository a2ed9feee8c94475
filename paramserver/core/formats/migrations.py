"""Format versions, and the steps that bring a stored file up to date."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.errors import InputError
from paramserver.core.formats import old_checkpoints, old_spaces

# Raise a number at most once between releases, with a migration and a sample in tests/stored.
VERSIONS = {
    "policy": 3,
    "checkpoint": 3,
    "segment": 1,
    "config": 3,
    "metrics": 1,
    "summary": 3,
    "study": 2,
}


def _policy_1(old: Any) -> Any:
    """It obeyed no mask in its observation. Its spaces mark no image, which is their default."""
    return {**old, "blueprint": {**old["blueprint"], "mask_key": None}}


def _by_name(config: Any) -> dict[str, Any]:
    """Keys may be spelt in several ways, and none may then stand twice."""
    return {key.strip().lower().replace("-", "_"): value for key, value in config.items()}


def _config_1(old: Any) -> Any:
    """It lacks these settings, which decide its networks' shapes and the units of their values."""
    named = _by_name(old)
    of_algorithm: Any = {"sac": {"n_critics": 2}, "ppo": {"share_network": False}}
    added = {"normalize_rewards": False, "image_size": 0}
    added |= of_algorithm.get(str(named.get("algo")).lower(), {})
    return {key: value for key, value in added.items() if key not in named} | old


def _checkpoint_1(old: Any) -> Any:
    settings, state = old["settings"], dict(old["state"])
    if settings.get("her") and settings["algo"] != "dqn":
        state["algorithm/max_reward"] = np.zeros((), np.float32)
    return {**old, "settings": _config_1(settings), "state": state, "stated": list(settings)}


def _summary_1(old: Any) -> Any:
    return {**old, "format_version": 2, "stop_reason": None, "relaunches": 0, "learning": None}


def _policy_2(old: Any) -> Any:
    policies = []
    for agent, one in old.get("agents", {None: old}).items():
        spec = dict(one["blueprint"])
        spec["observation_space"] = old_spaces.with_readings(spec["observation_space"], None)
        spec["action_space"] = old_spaces.without_shrink(spec["action_space"])
        policies.append({"agent": agent, "spec": spec, "weights": one["weights"]})
    return {"policies": policies}


def _config_2(old: Any) -> Any:
    """Its effort was low. Naming `layer_norm` without a depth put it in every layer."""
    named, added = _by_name(old), {"effort": "low"}
    if "layer_norm" in named:
        added["layer_norm_depth"] = "all"
    return {key: value for key, value in added.items() if key not in named} | old


def _summary_2(old: Any) -> Any:
    unknown = dict.fromkeys(("eval_steps", "envs", "longest_episode", "controller"))
    known = {"policy": "last", "effort": "low", "left_out": [], "multipliers": {}}
    return old | unknown | known | {"format_version": 3}


def _study_1(old: Any) -> Any:
    """Only the text of an error told that a trial had diverged."""
    trials = [
        {**trial, "diverged": "training diverged" in (trial.get("error") or "")}
        for trial in old["trials"]
    ]
    return {**old, "settings": _config_2(old["settings"]), "trials": trials, "env_code": None}


# Each function takes a file's content at (kind, version), and returns it at the next version.
MIGRATIONS: dict[tuple[str, int], Callable[[Any], Any]] = {
    ("policy", 1): _policy_1,
    ("checkpoint", 1): _checkpoint_1,
    ("config", 1): _config_1,
    ("summary", 1): _summary_1,
    ("policy", 2): _policy_2,
    ("checkpoint", 2): old_checkpoints.from_version_2,
    ("config", 2): _config_2,
    ("summary", 2): _summary_2,
    ("study", 1): _study_1,
}


def check_version(kind: str, version: Any, source: object) -> int:
    if type(version) is not int or version < 1:
        raise InputError(f"format_version in {source} is {version!r}. Write a whole number from 1.")
    if version > VERSIONS[kind]:
        raise InputError(
            f"{source} has format version {version!r}, and this paramserver reads up to "
            f"{VERSIONS[kind]}. Upgrade paramserver."
        )
    return version


def migrate(kind: str, version: int, content: Any) -> Any:
    for step in range(version, VERSIONS[kind]):
        content = MIGRATIONS[kind, step](content)
    return content
