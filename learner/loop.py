"""The learner's loop: take in chunks, grant credit, update, evaluate, report and save."""

import json
import time
from collections.abc import Callable
from typing import Any

from learner.controls import RunControls
from learner.evaluation.evaluator import EvalResult
from learner.ranks import RemoteRanks, explained
from learner.report.log import strict_json
from learner.report.reporter import Reporter
from learner.run_writer import RunWriter
from learner.state import RunState
from paramserver.core.comm.messages import Chunk, EvalEpisodeResult, LearnerBatch
from paramserver.core.errors import Stopped
from paramserver.core.formats.files import BEST, POLICY, SUMMARY

# After a failure, an update that is still running gets this long before its state is given up.
_SETTLE_SECONDS = 1.5


class Loop:
    def __init__(
        self,
        run: RunState,
        ranks: RemoteRanks,
        writer: RunWriter,
        reporter: Reporter,
        controls: RunControls,
    ) -> None:
        self._run, self._ranks, self._writer, self._reporter = run, ranks, writer, reporter
        self._server, self._evaluator, self._controls = run.server, run.evaluator, controls
        run.stats.hosts[: ranks.size] = [ranks.hosts[explorer] for explorer in range(ranks.size)]
        self._began, self._stopped = time.monotonic(), False
        self._latest: EvalResult | None = None
        self._closing: EvalResult | None = None

    def train(self, resumed: bool) -> None:
        run, server, evaluator = self._run, self._server, self._evaluator
        self._reporter.record(to_log=not resumed)
        self._writer.checkpoint()
        self._reporter.deliver(self._controls, at_once=True)
        while not (server.collected and server.idle and evaluator.task is None):
            self._turn()
        self._reporter.deliver(self._controls, at_once=True)
        if run.settings.eval_every != 0:
            last = evaluator.at_target or {"env_steps": server.steps, "updates": server.updates}
            evaluator.begin(run.last_policy_file(), last["env_steps"], last["updates"], True)
            while evaluator.task is not None:
                self._turn()
            self._closing = self._latest
        self._reporter.record()
        self._reporter.deliver(self._controls, at_once=True)

    def _turn(self) -> None:
        run, server, ranks = self._run, self._server, self._ranks
        exact = run.settings.deterministic
        self._receive()
        self._finish_updates()
        # An exact run decides things only between rounds, where timing cannot matter.
        if not exact or (server.idle and server.rule.drained):
            self._evaluate()
            self._writer.keep_policies()
            self._reporter.deliver(self._controls, at_once=exact)
            self._stop_if_due()
        if self._reporter.record_is_due:
            self._reporter.record()

        interrupted = ranks.interrupted
        saving = self._writer.checkpoint_is_due or interrupted
        if saving and (server.idle if exact else not server.running):
            if interrupted:
                raise Stopped("stopped by a signal")
            self._writer.checkpoint()
            saving = False

        if not interrupted:
            for explorer, grant in server.grants(run.progress, self._evaluator.gate):
                ranks.send(explorer, grant)
        if server.update_is_due and (exact or not saving):
            self._start_update()
        else:
            ranks.rest(run.updater.wait)

    def _receive(self) -> None:
        run = self._run
        for explorer, message in self._ranks.receive():
            if isinstance(message, Chunk):
                if (ready := run.accept(explorer, message)) is not None:
                    self._reporter.chunk(ready)
            elif isinstance(message, EvalEpisodeResult) and run.evaluator.task is not None:
                run.evaluator.task.record(explorer, message)
        run.stats.restarts += self._ranks.restarts
        self._ranks.restarts = 0

    def _start_update(self) -> None:
        run, progress, started = self._run, self._run.progress, self._server.started
        sample, slots = run.sampler.next(progress)
        if run.settings.action_noise == "parameter":
            stack = {name: column[0] for name, column in sample["obs"].items()}
            run.noise.adapt(run.server.weights, stack, run.sampler.rng)
        ours, *theirs = run.updater.placement.slices(sample)
        run.updater.start(ours, slots, progress, started)
        run.server.start_update()
        for learner, part in zip(self._ranks.extra_learners, theirs, strict=True):
            self._ranks.send(learner, LearnerBatch(part, progress, started))

    def _finish_updates(self) -> None:
        run = self._run
        while (update := run.updater.finished()) is not None:
            run.server.finish_update(run.noise.attach(update.weights))
            run.stats.updated(update.metrics, update.seconds)
            if update.errors is not None:
                run.sampler.set_priorities(update.slots, update.errors)

    def _evaluate(self) -> None:
        run, server, evaluator = self._run, self._server, self._evaluator
        if (result := evaluator.result()) is not None:
            self._latest = result
            self._reporter.evaluation(result)
            if result.best:
                self._writer.folder.write(BEST, result.policy)
        server.closed |= evaluator.at_target is not None
        # In rounds, the policy to evaluate is the one that has learnt from the last round.
        if not (server.closed or server.collected) and (server.idle or not server.in_rounds):
            length = run.stats.episode_length or run.spec.env.time_limit or server.steps
            if evaluator.is_due(server.steps, run.stats.seconds, length):
                evaluator.begin(run.policy_file(), server.steps, server.updates)
        if evaluator.task is not None:
            for explorer, episode in evaluator.task.hand_out():
                self._ranks.send(explorer, episode)

    def _stop_if_due(self) -> None:
        server, limit = self._server, self._run.settings.max_seconds
        if self._controls.stop_wanted and not (server.closed or server.collected):
            self._stopped = server.closed = True
        if limit is not None and self._run.stats.seconds >= limit:
            server.closed = True

    def finish(self, status: str | None, error: str | None) -> dict[str, Any]:
        """Saves all that can be saved, and returns the summary. None is the run's own status.

        Where nothing had failed before, the first thing that cannot be saved is raised.
        """
        run, writer, write = self._run, self._writer, self._writer.folder.write
        self._ranks.stop()
        problems: list[Exception] = []

        def attempt(*steps: Callable[[], object]) -> None:
            try:
                for step in steps:
                    step()
            except Exception as problem:
                problems.append(problem)

        attempt(self._settle)
        if status is not None:
            attempt(writer.folder.require_ownership, self._reporter.record)
        attempt(writer.checkpoints.wait)
        if not run.server.running and not run.updater.diverged:
            attempt(writer.checkpoint, writer.checkpoints.wait)
        if problems or run.server.running:
            attempt(lambda: write(POLICY, run.last_policy_file()))
        attempt(lambda: write(BEST, run.evaluator.best_policy or run.last_policy_file()))

        failed_before = error is not None
        if problems and not failed_before:
            status, error = "failed", str(explained(problems[0]))
        if status is None:
            reached = "target_reached" if run.evaluator.at_target else "finished"
            status = "stopped" if self._stopped else reached
        seconds = time.monotonic() - self._began
        summary = self._reporter.records.summary(status, self._closing, seconds, error)
        attempt(lambda: write(SUMMARY, strict_json(summary, indent=2)))
        writer.checkpoints.close()
        writer.log.close()
        if problems and not failed_before:
            raise problems[0]
        return dict(json.loads(strict_json(summary)))

    def _settle(self) -> None:
        deadline, updater = time.monotonic() + _SETTLE_SECONDS, self._run.updater
        while self._server.running and not updater.diverged and time.monotonic() < deadline:
            updater.wait(0.01)
            self._finish_updates()
