"""Settings that suit well-known tasks."""

import fnmatch
import tomllib
from importlib import resources
from typing import Any


def table() -> dict[str, Any]:
    return tomllib.loads(resources.files("paramserver").joinpath("presets.toml").read_text())


def find(env: object) -> tuple[str | None, dict[str, Any]]:
    """The first pattern that matches this id, and its preset."""
    name = env.rpartition(":")[2] if isinstance(env, str) else ""
    for patterns, preset in table().items():
        for pattern in patterns.split():
            if fnmatch.fnmatchcase(name, pattern):
                return pattern, dict(preset)
    return None, {}
