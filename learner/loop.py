"""The learner's loop: take in chunks, grant credit, update, evaluate, report and save."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

from learner.controls import RunControls
from learner.evaluation.ranking import EvalResult, Snapshot
from learner.failures import explained
from learner.ranks import RemoteRanks
from learner.report.log import strict_json
from learner.report.records import Ending
from learner.report.reporter import Reporter
from learner.run_writer import RunWriter
from learner.state import RunState
from paramserver.core.comm.messages import Chunk, EvalEpisodeResult, LearnerBatch
from paramserver.core.errors import Stopped
from paramserver.core.formats.files import SUMMARY

# After a failure, an update that is still running gets this long before its state is given up.
_SETTLE_SECONDS = 1.5
# The same after a signal, which leaves more time.
_STOP_SECONDS = 15.0
# A checkpoint waits this long for the explorers' last steps, since a launcher may soon kill the
# job. Those that come until the second time get another checkpoint.
_LAST_STEPS_SECONDS, _LATE_STEPS_SECONDS = 0.05, 1.5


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
        run.stats.hosts[: ranks.size] = ranks.hosts_with(range(ranks.size))[1:]
        self._began, self._interrupted_at = time.monotonic(), math.inf
        self._ending = Ending("finished", "steps")
        self._latest: EvalResult | None = None
        self._closing: EvalResult | None = None

    def train(self, resumed: bool) -> None:
        run, server, evaluator = self._run, self._server, self._evaluator
        self._reporter.record(to_log=not resumed)
        self._reporter.deliver(self._controls, at_once=True)
        evaluator.begin_owed(server.steps)
        while not (server.collected and server.idle and evaluator.task is None):
            self._turn()
        self._reporter.deliver(self._controls, at_once=True)
        if run.settings.eval_every != 0:
            if evaluator.ranks_last(server.steps):
                self._play(run.last_policy(), closing=False)
            self._play(run.chosen_policy(), closing=True)
            self._closing = self._latest
        self._reporter.record()
        self._reporter.check_info()
        self._reporter.deliver(self._controls, at_once=True)

    def _play(self, snapshot: Snapshot, closing: bool) -> None:
        self._evaluator.begin(snapshot, self._server.steps, closing)
        while self._evaluator.task is not None:
            self._turn()

    def _turn(self) -> None:
        run, server, ranks = self._run, self._server, self._ranks
        exact = run.settings.deterministic and not server.is_pretraining
        self._receive()
        self._finish_updates()
        # An exact run decides things only between rounds, where timing cannot matter.
        if not exact or (server.settled and server.rule.drained):
            self._evaluate()
            self._writer.keep_policies()
            for opponent in run.opponents.news(server.steps, server.weights[0]):
                for explorer in range(ranks.size):
                    ranks.send(explorer, opponent)
            self._reporter.deliver(self._controls, at_once=exact)
            self._stop_if_due()
        if self._reporter.record_is_due:
            self._reporter.record()

        if interrupted := ranks.stop_reason:
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
            if server.running and time.monotonic() > self._interrupted_at + _STOP_SECONDS:
                raise Stopped("", interrupted)
        saving = self._writer.checkpoint_is_due or interrupted is not None
        if saving and (server.settled if exact else not server.running):
            if interrupted:
                raise Stopped("", interrupted)
            self._writer.checkpoint()
            saving = False

        if not interrupted:
            for explorer, grant in server.grants(run.progress, self._evaluator.gate, run.guidance):
                ranks.send(explorer, grant)
        if server.update_is_due and (exact or not saving):
            self._start_update()
        else:
            ranks.rest(
                run.updater.wait, self._evaluator.task is not None or server.rule.may_run_out
            )

    def _receive(self) -> None:
        run = self._run
        for explorer, message in self._ranks.receive():
            if isinstance(message, Chunk):
                if (ready := run.accept(explorer, message)) is not None:
                    self._reporter.chunk(ready)
            elif isinstance(message, EvalEpisodeResult) and run.evaluator.task is not None:
                run.evaluator.task.record(explorer, message)
        self._count()

    def _count(self) -> None:
        stats, ranks = self._run.stats, self._ranks
        stats.restarts += ranks.restarts
        stats.other_steps += ranks.other_steps
        ranks.restarts = ranks.other_steps = 0

    def _take_last_steps(self, seconds: float) -> None:
        self._run.accept_last(self._ranks.last_chunks(seconds))
        self._count()

    def _start_update(self) -> None:
        run, progress, started = self._run, self._run.progress, self._server.started
        samples = run.replay.next(progress)
        if run.settings.action_noise == "parameter" and (sample := samples[0]):
            stack = {name: column[0] for name, column in sample["obs"].items()}
            stack["vector"] = run.replay.origin.add(stack["vector"])
            run.noise.adapt(run.server.weights[0], stack, run.replay.samplers[0].rng)
        ours, *theirs = run.updater.placement.slices(samples)
        run.updater.start(ours, progress, started)
        run.server.start_update()
        for learner, part in zip(self._ranks.extra_learners, theirs, strict=True):
            self._ranks.send(learner, LearnerBatch(part, progress, started))

    def _finish_updates(self) -> None:
        run = self._run
        while (update := run.updater.finished()) is not None:
            run.server.finish_update(run.for_explorers(update.weights))
            gamma = run.replay.samplers[0].gamma(run.progress)
            run.stats.updated(update.metrics, gamma, update.seconds)
            run.replay.learnt(update.errors)

    def _evaluate(self) -> None:
        run, server, evaluator = self._run, self._server, self._evaluator
        if (result := evaluator.result()) is not None:
            self._latest = result
            run.evaluated(result)
            self._reporter.evaluation(result)
            if result.best:
                self._writer.write_best()
        evaluator.begin_owed(server.steps)
        server.closed |= evaluator.state.at_target is not None
        # In rounds, the policy to evaluate is the one that has learnt from the last round.
        if not (server.closed or server.collected) and (server.settled or not server.in_rounds):
            length = run.stats.episode_length or run.setup.env.time_limit or server.steps
            if evaluator.is_due(server.steps, run.stats.seconds, length):
                evaluator.begin(run.snapshot(), server.steps)
        if evaluator.task is not None:
            for explorer, episode in evaluator.task.hand_out():
                self._ranks.send(explorer, episode)

    def _stop_if_due(self) -> None:
        server, limit = self._server, self._run.settings.max_seconds
        if self._controls.stop_wanted and not (server.closed or server.collected):
            self._ending, server.closed = Ending("stopped", "callback"), True
        if limit is not None and self._run.stats.seconds >= limit and not server.closed:
            server.closed = True
            if server.steps < (self._run.settings.steps or math.inf):
                self._ending = Ending("finished", "max_seconds")

    def finish(self, ending: Ending | None = None) -> dict[str, Any]:
        """Saves all that can be saved, and returns the summary. None is the run's own ending.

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

        def save() -> None:
            if ending is not None:
                attempt(writer.folder.require_ownership, self._reporter.record)
            attempt(writer.checkpoints.wait)
            if not run.server.running and not run.updater.diverged:
                attempt(writer.checkpoint, writer.checkpoints.wait)

        attempt(self._settle)
        if ending is None:
            save()
        else:
            attempt(lambda: self._take_last_steps(_LAST_STEPS_SECONDS))
            save()
            saved = run.server.steps, run.stats.other_steps
            attempt(lambda: self._take_last_steps(_LATE_STEPS_SECONDS))
            if saved != (run.server.steps, run.stats.other_steps) and not problems:
                save()
        if problems or run.server.running:
            attempt(writer.write_policies)
        attempt(writer.write_best)

        failed_before = ending is not None and ending.error is not None
        if problems and not failed_before:
            ending = Ending("failed", "error", str(explained(problems[0])))
        if ending is None and run.evaluator.state.at_target and self._ending.status != "stopped":
            ending = Ending("target_reached", "target")
        seconds = time.monotonic() - self._began
        summary = self._reporter.records.summary(ending or self._ending, self._closing, seconds)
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
