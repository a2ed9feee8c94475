"""Format versions, and the steps that bring a stored file up to date."""

from collections.abc import Callable
from typing import Any

from paramserver.core.errors import InputError

# Raise a number only together with a migration and a new sample in tests/stored.
VERSIONS = {"policy": 1, "checkpoint": 1, "segment": 1, "config": 1, "metrics": 1, "summary": 1}
# Each function takes a file's content at (kind, version), and returns it at the next version.
MIGRATIONS: dict[tuple[str, int], Callable[[Any], Any]] = {}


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
