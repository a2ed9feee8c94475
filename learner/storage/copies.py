"""Checks the files that are copies of what a checkpoint holds: the config and the policies."""

import itertools
from pathlib import Path

from learner.storage.checkpoints import Checkpoint, Say
from paramserver.core.config import settings, stored_run, toml_file
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.formats.files import BEST, CONFIG, LAST, POLICY
from paramserver.core.formats.run_folder import RunFolder


class Copies:
    """`faulty` names those that must be rebuilt. Looking changes nothing."""

    def __init__(self, folder: RunFolder, last: Checkpoint, has_ended: bool) -> None:
        evaluator = last.manifest.parts.evaluator
        has_last = has_ended and evaluator.fell_back and evaluator.at_target is None
        self._folder = folder
        stored = settings.parse(last.manifest.plan.values)
        self._edited, is_true_copy = stored_run.compare_config(folder.path, stored)
        self.faulty = [] if is_true_copy else [CONFIG]
        has_best = has_ended or evaluator.best_policy
        names = [POLICY, BEST] if has_best else [POLICY]
        for name in [*names, LAST] if has_last else names:
            try:
                files.read("policy", folder.path / name)
            except files.DamagedFileError:
                self.faulty.append(name)

    def announce(self, given: dict[str, object], say: Say) -> None:
        """Call it before they are rebuilt. A config that was edited is kept under another name."""
        folder = self._folder
        if ignored := settings.differing(self._edited, settings.parse(given)):
            say(
                f"the edits of {', '.join(ignored)} in {CONFIG} have no effect, since a run keeps "
                f"the settings in its checkpoint. To use them, add: --config {self._keep_config()}"
            )
        for name in self.faulty[bool(self._edited) :]:
            say(f"{folder.name}/{name} was missing or damaged, and is rebuilt from the checkpoint.")
            if name == CONFIG and (path := folder.path / name).is_file() and path.stat().st_size:
                say(f"what it held is kept in {self._keep_config()}.{_fault(path)}")

    def _keep_config(self) -> str:
        folder = self._folder
        names = (f"config.edited{f'-{n}' * (n > 1)}.toml" for n in itertools.count(1))
        name = next(name for name in names if not (folder.path / name).exists())
        folder.write(name, (folder.path / CONFIG).read_bytes())
        return f"{folder.name}/{name}"


def _fault(config: Path) -> str:
    try:
        toml_file.read(config)
    except InputError as error:
        return f" Its fault: {error}"
    return ""
