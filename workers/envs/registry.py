"""Finds an env by its id, in the registries of Gymnasium and of the old Gym."""

import difflib
import importlib
import re
import sys
from typing import Any

import gymnasium

from paramserver.core.errors import InputError
from paramserver.core.system import extras

# Ids that a well-known package registers when it is imported: (pattern, module, our extra).
_ADD_ONS = (
    (r"Fetch|Hand|Adroit|PointMaze|AntMaze|FrankaKitchen", "gymnasium_robotics", "robotics"),
    (r"ALE/|\w+NoFrameskip-v", "ale_py", "atari"),
    (r"SlimeVolley", "slimevolleygym", "slimevolley"),
    (r"\w+BulletEnv-v", "pybullet_envs_gymnasium", "bullet"),
)


def register(spec: Any) -> None:
    if spec.id not in gymnasium.registry and isinstance(spec.entry_point, str):
        # A package that registers its own ids would warn of each if it were imported later.
        importlib.import_module(re.split("[.:]", spec.entry_point)[0])
    gymnasium.registry[spec.id] = spec


def import_add_on(name: str) -> None:
    for pattern, module, extra in _ADD_ONS:
        if name not in gymnasium.registry and re.match(pattern, name):
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise InputError(
                    f"{name} is not registered, and {error.name}, which has such envs, is "
                    f"missing. {extras.install_extra(extra)}"
                ) from None


def old_gym_spec(name: str) -> Any:
    old = sys.modules.get("gym")
    if old is None or name in gymnasium.registry:
        return None
    registry = old.envs.registry
    return getattr(registry, "env_specs", registry).get(name)


def versions(name: str) -> list[Any]:
    return [spec for spec in gymnasium.registry.values() if spec.id.rsplit("-v", 1)[0] == name]


def spec_of(name: str) -> Any:
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if found := versions(name):
        return max(found, key=lambda spec: spec.version or 0)
    known = {key.lower(): key for key in gymnasium.registry}
    near = difflib.get_close_matches(name.lower(), known, n=1)
    raise InputError(
        f"unknown env {name}. "
        + (f"Did you mean {known[near[0]]}? " if near else "")
        + "For an env of your own, write module:Id-v0 or module:factory."
    )
