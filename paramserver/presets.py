"""Settings that suit well-known tasks."""

import fnmatch
import tomllib
from importlib import resources
from typing import Any


def table() -> dict[str, Any]:
    return tomllib.loads(resources.files("paramserver").joinpath("presets.toml").read_text())


def find(env: object) -> dict[str, Any]:
    """The first preset with a pattern that matches this id, or an empty one."""
    name = env.rpartition(":")[2] if isinstance(env, str) else ""
    for patterns, preset in table().items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return dict(preset)
    return {}
