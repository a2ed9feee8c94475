"""Writes a run's files while it trains: its config, checkpoints and policies."""

import time
from collections.abc import Callable

from learner.report.log import Log
from learner.state import RunState
from learner.storage import demo_copy
from learner.storage.checkpoint_writer import CheckpointWriter
from learner.storage.checkpoints import Checkpoint, Say
from learner.storage.manifest import Manifest
from paramserver.core.config import toml_file
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.formats.files import BEST, CONFIG, METRICS
from paramserver.core.formats.run_folder import RunFolder


class RunWriter:
    def __init__(self, run: RunState, folder: RunFolder, say: Say) -> None:
        self._run, self.folder, self._say = run, folder, say
        self._kept_up_to = run.server.steps

    def open(self, last: Checkpoint | None, keeps_segments: bool, has_new_demos: bool) -> None:
        """A checkpoint comes first, since it shows that the folder's other files are ours."""
        run, folder = self._run, self.folder
        folder.reopen()
        if has_new_demos and run.replay.demos is not None:
            demo_copy.write(folder, run.replay.demos)
        self.checkpoints = CheckpointWriter(folder, run.replay.buffer, last, keeps_segments)
        log_bytes = last.manifest.log_bytes if last else 0
        self._start_checkpoint(log_bytes, lambda: None)
        self.checkpoints.wait()
        self.write_copies(run.setup.plan)
        self.log = Log(folder.path, log_bytes, last.manifest.steps if last else None)
        if self.log.was_cut:
            self._say(f"{METRICS} was missing or cut short. Its lost records cannot be rebuilt.")

    def write_copies(self, plan: RunPlan) -> None:
        """The config and the best policy, which the checkpoint holds too."""
        self.folder.write(CONFIG, toml_file.dumps(plan.values, plan.reasons).encode())
        if self._run.evaluator.state.best_policy is not None:
            self.write_best()

    def write_best(self) -> None:
        best = self._run.evaluator.state.best_policy
        self.folder.write(BEST, best or self._run.last_policy().policy)

    def write_policies(self) -> None:
        self.folder.write_all(self._run.policy_files())

    @property
    def checkpoint_is_due(self) -> bool:
        due = self._saved_at + self._run.settings.checkpoint_seconds
        return not self.checkpoints.busy and time.monotonic() >= due

    def checkpoint(self) -> None:
        """Starts one, which a thread then writes."""
        self._start_checkpoint(self.log.sizes[METRICS], self.log.sync)

    def _start_checkpoint(self, log_bytes: int, sync_log: Callable[[], None]) -> None:
        run, segments = self._run, self.checkpoints.segments()
        stored = log_bytes, segments, len(run.replay.demos or ())
        manifest = Manifest(run.setup.plan, run.updater.save(), run.save(), *stored)
        self.checkpoints.start(manifest, sync_log, self._run.policy_files())
        self._saved_at = time.monotonic()

    def keep_policies(self) -> None:
        """Writes one for each multiple of `save_every` that the run has passed."""
        every, server = self._run.settings.save_every, self._run.server
        if every and (server.settled or not (server.in_rounds or server.collected)):
            for steps in range((self._kept_up_to // every + 1) * every, server.steps + 1, every):
                self.folder.write(f"policies/{steps}.msgpack", self._run.policy_file())
            self._kept_up_to = server.steps
