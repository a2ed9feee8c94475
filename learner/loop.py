"""The learner's loop: take in chunks, grant credit, update, evaluate, report and save."""

import json
import time
from collections.abc import Callable
from typing import Any

from learner.evaluation.evaluator import EvalResult
from learner.failures import explained
from learner.ranks import RemoteRanks
from learner.report import records
from learner.report.log import Log, strict_json
from learner.report.reporter import Reporter
from learner.state import RunState
from learner.storage import checkpoints
from learner.storage.run_folder import RunFolder
from paramserver.core.comm.client_protocol import Client
from paramserver.core.comm.messages import Chunk, EvalEpisodeResult
from paramserver.core.config import toml_file
from paramserver.core.errors import Stopped
from paramserver.core.formats import files
from paramserver.core.formats.files import BEST, CHECKPOINTS, CONFIG, POLICY, SUMMARY

# After a failure, an update that is still running gets this long before its state is given up.
_SETTLE_SECONDS = 1.5


class Loop:
    def __init__(
        self, run: RunState, ranks: RemoteRanks, folder: RunFolder, client: Client, listening: bool
    ) -> None:
        self._run, self._ranks, self._folder = run, ranks, folder
        self._server, self._evaluator, self._settings = run.server, run.referee, run.settings
        folder.reopen()
        folder.write(CONFIG, toml_file.dumps(run.described).encode(errors="replace"))
        if run.new_demos is not None:
            demos = files.seal("segment", run.new_demos)
            folder.write(f"{CHECKPOINTS}/{checkpoints.DEMOS}", demos)
            run.new_demos = None
        self._writer = checkpoints.CheckpointWriter(folder, run.memory, run.saved)
        self._log = Log(folder.path, run.saved.manifest.log if run.saved else {})
        self._reporter = Reporter(run, self._log, client, listening)
        run.tally.hosts[: ranks.size] = [ranks.hosts[explorer] for explorer in range(ranks.size)]
        self._began = self._saved_at = time.monotonic()
        self._kept_up_to = self._server.steps
        self._stopped = False
        self._verdict: EvalResult | None = None
        self._closing: EvalResult | None = None

    def train(self) -> None:
        server, referee = self._server, self._evaluator
        self._reporter.record(to_log=self._run.saved is None)
        self._checkpoint()
        self._reporter.deliver(at_once=True)
        while not (server.collected and server.idle and referee.match is None):
            self._turn()
        self._reporter.deliver(at_once=True)
        if self._settings.eval_every != 0:
            last = referee.winner or {"env_steps": server.steps, "updates": server.updates}
            referee.begin(self._last_policy(), last["env_steps"], last["updates"], closing=True)
            while referee.match is not None:
                self._turn()
            self._closing = self._verdict
        self._reporter.record()
        self._reporter.deliver(at_once=True)

    def _turn(self) -> None:
        run, server, ranks, exact = (
            self._run,
            self._server,
            self._ranks,
            self._settings.deterministic,
        )
        self._receive()
        run.finish_updates()
        # An exact run decides things only between rounds, where timing has no say.
        if not exact or (server.idle and server.rule.drained):
            self._evaluate()
            self._keep_policies()
            self._reporter.deliver(at_once=exact)
            self._stop_if_due()
        if self._reporter.record_is_due:
            self._reporter.record()

        interrupted = ranks.interrupted
        due = time.monotonic() >= self._saved_at + self._settings.checkpoint_seconds
        saving = (not self._writer.busy and due) or interrupted
        if saving and (server.idle if exact else not server.running):
            if interrupted:
                raise Stopped("stopped by a signal")
            self._checkpoint()
            saving = False

        if not interrupted:
            for explorer, grant in server.grants(run.progress, self._evaluator.gate):
                ranks.send(explorer, grant)
        if server.update_is_due and (exact or not saving):
            for learner, work in zip(ranks.extra_learners, run.start_update(), strict=True):
                ranks.send(learner, work)
        else:
            ranks.rest(run.updater.wait)

    def _receive(self) -> None:
        for explorer, message in self._ranks.receive():
            if isinstance(message, Chunk):
                if (stored := self._run.accept(explorer, message)) is not None:
                    self._reporter.chunk(stored)
            elif isinstance(message, EvalEpisodeResult) and self._evaluator.match is not None:
                self._evaluator.match.record(explorer, message)
        self._run.tally.restarts += self._ranks.restarts
        self._ranks.restarts = 0

    def _evaluate(self) -> None:
        run, server, referee = self._run, self._server, self._evaluator
        if (verdict := referee.verdict()) is not None:
            self._verdict = verdict
            self._reporter.verdict(verdict)
            if verdict.best:
                self._folder.write(BEST, verdict.policy)
        server.closed |= referee.winner is not None
        # In rounds, the policy worth judging is the one that has learnt from the last of them.
        if not (server.closed or server.collected) and (server.idle or not server.in_rounds):
            length = run.tally.episode_length or run.plan.env.time_limit or server.steps
            if referee.is_due(server.steps, run.seconds, length):
                referee.begin(run.policy_file(), server.steps, server.updates)
        if referee.match is not None:
            for explorer, order in referee.match.hand_out():
                self._ranks.send(explorer, order)

    def _keep_policies(self) -> None:
        every, server = self._settings.save_every, self._server
        if every and (server.idle or not (server.in_rounds or server.collected)):
            for steps in range((self._kept_up_to // every + 1) * every, server.steps + 1, every):
                self._folder.write(f"policies/{steps}.msgpack", self._run.policy_file())
            self._kept_up_to = server.steps

    def _stop_if_due(self) -> None:
        server, limit = self._server, self._settings.max_seconds
        if self._reporter.stop_wanted and not (server.closed or server.collected):
            self._stopped = server.closed = True
        if limit is not None and self._run.seconds >= limit:
            server.closed = True

    def _last_policy(self) -> bytes:
        """Training went on during the evaluation that hit the target. Its policy counts."""
        winner = self._evaluator.winner
        return winner["policy"] if winner else self._run.policy_file()

    def _checkpoint(self) -> None:
        manifest = self._run.manifest(self._writer.plan(), self._log.sizes)
        self._writer.start(manifest, self._log.sync, {POLICY: self._last_policy()})
        self._saved_at = time.monotonic()

    def finish(self, status: str | None, error: str | None) -> dict[str, Any]:
        """Saves all that can be saved, and returns the summary. None is the run's own status.

        Where nothing had failed before, the first thing that cannot be saved is raised.
        """
        self._ranks.stop()
        problems: list[Exception] = []

        def attempt(step: Callable[[], object]) -> None:
            try:
                step()
            except Exception as problem:
                problems.append(problem)

        attempt(self._settle)
        if status is not None:
            attempt(self._last_record)
        attempt(self._writer.wait)
        if not self._server.running and not self._run.updater.diverged:
            attempt(self._checkpoint)
            attempt(self._writer.wait)
        if problems or self._server.running:
            attempt(lambda: self._folder.write(POLICY, self._last_policy()))
        attempt(
            lambda: self._folder.write(BEST, self._evaluator.best_policy or self._last_policy())
        )

        failed_before = error is not None
        if problems and not failed_before:
            status, error = "failed", str(explained(problems[0]))
        if status is None:
            reached = "target_reached" if self._evaluator.winner else "finished"
            status = "stopped" if self._stopped else reached
        seconds = time.monotonic() - self._began
        summary = records.summary(self._run, status, self._closing, seconds, error)
        attempt(lambda: self._folder.write(SUMMARY, strict_json(summary, indent=2)))
        self._writer.close()
        self._log.close()
        if problems and not failed_before:
            raise problems[0]
        return dict(json.loads(strict_json(summary)))

    def _settle(self) -> None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (
            self._server.running and not self._run.updater.diverged and time.monotonic() < deadline
        ):
            self._run.updater.wait(0.01)
            self._run.finish_updates()

    def _last_record(self) -> None:
        self._folder.require_ownership()
        self._reporter.record()
