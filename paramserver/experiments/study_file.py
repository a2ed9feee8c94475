"""What a search has done so far, as `study.json`. Field names are keys of that file."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from paramserver.core.config import settings
from paramserver.core.formats import files, from_dict, migrations
from paramserver.core.formats.run_folder import RunFolder
from paramserver.experiments import search_space

NAME = "study.json"
_SCORED = ("finished", "pruned")


@dataclass
class Trial:
    """`settings` are its point in the space. `checks` are its returns where pruning looks.

    The first trial is trained with the settings as given, and its point shows their values.

    `mean_return` is that of its closing evaluation, or for a pruned trial that of its last check.
    """

    number: int
    settings: dict[str, Any]
    status: Literal["running", "finished", "pruned", "failed"] = "running"
    checks: list[float] = field(default_factory=list)
    mean_return: float | None = None
    env_steps: int = 0
    error: str | None = None
    diverged: bool = False
    # With limits: the `excess` that goes with each check, and with `mean_return`.
    check_excesses: list[float] = field(default_factory=list)
    excess: float = 0.0

    def standing(self, check: int | None = None) -> tuple[float, float]:
        """Higher is better, at its end or at a check. The limits come first."""
        if check is None:
            return -self.excess, self.mean_return or 0
        return -sum(self.check_excesses[check : check + 1]), self.checks[check]


@dataclass
class StudyFile:
    """`settings` are the user's, as a config holds them. `env_code` is the env's fingerprint."""

    settings: dict[str, Any]
    space: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    env_code: str | None = None

    def dumps(self) -> bytes:
        content = {"format_version": migrations.VERSIONS["study"], **asdict(self)}
        return json.dumps(content, indent=1).encode()


def read(folder: RunFolder) -> StudyFile | None:
    if not (path := folder.path / NAME).exists():
        return None
    with files.reading(path, "study"):
        content = json.loads(files.read_bytes(path, files.MAX_FILE_BYTES))
        version = content.pop("format_version")
    migrations.check_version("study", version, path)
    with files.reading(path, "study"):
        study = from_dict.build(StudyFile, migrations.migrate("study", version, content))
        _check(study)
    return study


def _check(study: StudyFile) -> None:
    """Raises ValueError for a file that was edited into what no search writes."""
    settings.parse(study.settings)
    study.space = search_space.parse(study.space)
    for number, trial in enumerate(study.trials):
        if trial.number != number:
            raise ValueError(f"trial {number} is missing, or out of order")
        if number and not search_space.contains(study.space, trial.settings):
            raise ValueError(f"the settings of trial {number} do not lie in its space")
        figures = [*trial.checks, *([trial.mean_return] if trial.status in _SCORED else [])]
        if not all(figure is not None and math.isfinite(figure) for figure in figures):
            raise ValueError(f"trial {number} is {trial.status}, but lacks a return")
