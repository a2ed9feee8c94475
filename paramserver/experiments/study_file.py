"""What a search has done so far, as `study.json`. Field names are keys of that file."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from paramserver.core.formats import files, from_dict, migrations
from paramserver.core.formats.run_folder import RunFolder

NAME = "study.json"


@dataclass
class Trial:
    """`settings` are its point in the space. `checks` are its returns where pruning looks.

    `mean_return` is that of its closing evaluation, or for a pruned trial that of its last check.
    """

    number: int
    settings: dict[str, Any]
    status: Literal["running", "finished", "pruned", "failed"] = "running"
    checks: list[float] = field(default_factory=list)
    mean_return: float | None = None
    env_steps: int = 0
    error: str | None = None


@dataclass
class StudyFile:
    """`settings` are the user's, as a config holds them."""

    settings: dict[str, Any]
    space: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)

    def save(self, folder: RunFolder) -> None:
        content = {"format_version": migrations.VERSIONS["study"], **asdict(self)}
        folder.write(NAME, json.dumps(content, indent=1).encode())


def read(folder: RunFolder) -> StudyFile | None:
    if not (path := folder.path / NAME).exists():
        return None
    with files.reading(path, "study"):
        content = json.loads(files.read_bytes(path, files.MAX_FILE_BYTES))
        version = content.pop("format_version")
    migrations.check_version("study", version, path)
    with files.reading(path, "study"):
        return from_dict.build(StudyFile, migrations.migrate("study", version, content))
