"""Writes a run's files while it trains: its config, checkpoints and policies."""

import time
from collections.abc import Mapping
from typing import Any

from learner.replay.ring import Ring
from learner.report.log import Log
from learner.state import RunState
from learner.storage import checkpoints
from learner.storage.checkpoints import Checkpoint, CheckpointWriter, Manifest
from learner.storage.run_folder import RunFolder
from paramserver.core.config import toml_file
from paramserver.core.formats import files
from paramserver.core.formats.files import CHECKPOINTS, CONFIG


class RunWriter:
    def __init__(
        self, run: RunState, folder: RunFolder, last: Checkpoint | None, saved: Mapping[str, Any]
    ) -> None:
        self._run, self.folder = run, folder
        folder.reopen()
        config = toml_file.dumps(run.spec.describe(**run.sampler.chosen))
        folder.write(CONFIG, config.encode(errors="replace"))
        if saved.get("demos_are_new"):
            demos = Ring(run.sampler.buffer.schema, len(saved["demos"]["reward"]))
            demos.add(saved["demos"])
            sealed = files.seal("segment", demos.export(0, len(demos)))
            folder.write(f"{CHECKPOINTS}/{checkpoints.DEMOS}", sealed)
        self.checkpoints = CheckpointWriter(folder, run.sampler.buffer, last)
        self.log = Log(folder.path, saved.get("log", {}))
        self._saved_at, self._kept_up_to = time.monotonic(), run.server.steps

    @property
    def checkpoint_is_due(self) -> bool:
        due = self._saved_at + self._run.settings.checkpoint_seconds
        return not self.checkpoints.busy and time.monotonic() >= due

    def checkpoint(self) -> None:
        """Starts one, which a thread then writes."""
        run, segments = self._run, self.checkpoints.plan()
        manifest = Manifest(**run.save(), log=dict(self.log.sizes), segments=segments)
        self.checkpoints.start(manifest, self.log.sync, run.last_policy_file())
        self._saved_at = time.monotonic()

    def keep_policies(self) -> None:
        """Writes one for each multiple of `save_every` that the run has passed."""
        every, server = self._run.settings.save_every, self._run.server
        if every and (server.idle or not (server.in_rounds or server.collected)):
            for steps in range((self._kept_up_to // every + 1) * every, server.steps + 1, every):
                self.folder.write(f"policies/{steps}.msgpack", self._run.policy_file())
            self._kept_up_to = server.steps
