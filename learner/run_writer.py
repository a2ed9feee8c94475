"""Writes a run's files while it trains: its config, checkpoints and policies."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from learner.replay.ring import Ring, complete
from learner.report.log import Log
from learner.state import RunState
from learner.storage import checkpoints
from learner.storage.checkpoints import Checkpoint, CheckpointWriter, Say
from learner.storage.manifest import Manifest
from paramserver.core.arrays import Columns
from paramserver.core.config import toml_file
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.formats.files import BEST, CHECKPOINTS, CONFIG, METRICS
from paramserver.core.formats.run_folder import RunFolder


class RunWriter:
    def __init__(self, run: RunState, folder: RunFolder, last: Checkpoint | None, say: Say) -> None:
        self._run, self.folder, self._last, self._say = run, folder, last, say
        self._kept_up_to = run.server.steps

    def open(self, saved: Mapping[str, Any]) -> None:
        """A checkpoint comes first, since it shows that the folder's other files are ours."""
        run, folder = self._run, self.folder
        folder.reopen()
        if saved.get("demos_are_new"):
            self._keep_demos(saved["demos"])
        self.checkpoints = CheckpointWriter(folder, run.sampler.buffer, self._last)
        self._start_checkpoint(saved.get("log", {}), lambda: None)
        self.checkpoints.wait()
        self.write_copies()
        self.log = Log(folder.path, saved.get("log", {}), saved.get("steps"))
        if self.log.was_cut:
            self._say(f"{METRICS} was missing or cut short. Its lost records cannot be rebuilt.")

    def _keep_demos(self, rows: Columns) -> None:
        demos = Ring(self._run.sampler.buffer.schema, len(rows["reward"]))
        demos.add(complete(rows, demos.schema))
        try:
            sealed = files.seal("segment", demos.export(0, len(demos)))
        except (InputError, ValueError):  # msgpack itself refuses an array of 4 GiB.
            (self.folder.path / CHECKPOINTS / checkpoints.DEMOS).unlink(missing_ok=True)
            self._say("the demonstrations are too large to copy. Keep their source for resuming.")
        else:
            self.folder.write(f"{CHECKPOINTS}/{checkpoints.DEMOS}", sealed)

    def write_copies(self, described: dict[str, Any] | None = None) -> None:
        """The config and the best policy, which the checkpoint holds too."""
        run = self._run
        described = described or run.spec.describe(**run.sampler.chosen)
        self.folder.write(CONFIG, toml_file.dumps(described).encode())
        if run.evaluator.best_policy is not None:
            self.folder.write(BEST, run.evaluator.best_policy)

    def write_best(self) -> None:
        self.folder.write(
            BEST, self._run.evaluator.best_policy or self._run.last_policy()["policy"]
        )

    def write_policies(self) -> None:
        self.folder.write_all(self._run.policy_files())

    @property
    def checkpoint_is_due(self) -> bool:
        due = self._saved_at + self._run.settings.checkpoint_seconds
        return not self.checkpoints.busy and time.monotonic() >= due

    def checkpoint(self) -> None:
        """Starts one, which a thread then writes."""
        self._start_checkpoint({METRICS: self.log.sizes[METRICS]}, self.log.sync)

    def _start_checkpoint(self, log: dict[str, int], sync_log: Callable[[], None]) -> None:
        manifest = Manifest(**self._run.save(), log=log, segments=self.checkpoints.plan())
        self.checkpoints.start(manifest, sync_log, self._run.policy_files())
        self._saved_at = time.monotonic()

    def keep_policies(self) -> None:
        """Writes one for each multiple of `save_every` that the run has passed."""
        every, server = self._run.settings.save_every, self._run.server
        if every and (server.settled or not (server.in_rounds or server.collected)):
            for steps in range((self._kept_up_to // every + 1) * every, server.steps + 1, every):
                self.folder.write(f"policies/{steps}.msgpack", self._run.policy_file())
            self._kept_up_to = server.steps
