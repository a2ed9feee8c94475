"""The settings of a stored run. Its checkpoint is the truth, and `config.toml` a copy to read."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from paramserver.core.config import settings, toml_file
from paramserver.core.config.declarations import FIELDS, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.formats.codec import UnknownFieldError
from paramserver.core.formats.files import CONFIG
from paramserver.core.formats.migrations import VERSIONS

T = TypeVar("T")


def newest_checkpoint(run: Path) -> tuple[dict[str, Any], int] | None:
    """The settings and the steps of the newest one that can be read."""
    return _newest(run, lambda c: (parse(c["plan"]["values"]), int(c["parts"]["server"]["steps"])))


def env_code(run: Path) -> str | None:
    """The fingerprint of the env's code, if the run has one."""
    return _newest(run, lambda content: content["plan"]["env"].get("code"))


def left_to_the_clock(runs: list[Path]) -> set[str]:
    """The settings that auto may have chosen otherwise for each run, after timing a slow env."""
    plans = [_newest(run, lambda content: content["plan"]) or {} for run in runs]
    if not any(plan.get("fills_time") for plan in plans):
        return set()
    chosen = [*having(Trait.PER_ALGORITHM), "effort", "algo", "layer_norm_depth"]
    return set(chosen).difference(*(plan.get("stated", ()) for plan in plans))


def _newest(run: Path, read: Callable[[Any], T]) -> T | None:
    for _, path in files.manifests(run):
        with suppress(files.DamagedFileError):
            content = files.read("checkpoint", path)
            with files.reading(path, "checkpoint"):
                return read(content)
    return None


def parse(stored: dict[str, Any]) -> dict[str, Any]:
    """Call it inside `files.reading`."""
    if unknown := stored.keys() - FIELDS.keys():
        raise UnknownFieldError(f"there is no setting {min(map(str, unknown))[:100]}")
    return settings.parse(stored)


def read(run: Path) -> dict[str, Any]:
    """A run whose checkpoints were deleted still has its `config.toml`. Empty if it has neither."""
    if (found := newest_checkpoint(run)) is not None:
        return found[0]
    return toml_file.read(run / CONFIG) if (run / CONFIG).is_file() else {}


def compare_config(run: Path, stored: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The values that were edited in `config.toml`, and whether it is a true copy of `stored`."""
    try:
        found = toml_file.read(run / CONFIG)
    except InputError:
        return {}, False
    expected = settings.parse(toml_file.writable(toml_file.describe(stored)))
    edited = {name: found[name] for name in settings.differing(found, expected)}
    # A migrated checkpoint may spell out a value that the file of its time left open.
    is_old = toml_file.load(run / CONFIG).get("format_version") in range(VERSIONS["config"])
    return edited, not edited and (is_old or expected.keys() <= found.keys())
