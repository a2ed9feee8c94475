"""A training job from start to end. Nothing is written until all of its input has proved good."""

import shlex
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from learner.assembly import Assembly, BuildEnv
from learner.controls import RunControls
from learner.demos import reader, spaces
from learner.failures import explained
from learner.kernels import library
from learner.loop import Loop
from learner.ranks import RemoteRanks
from learner.report import env_check, opening
from learner.report.records import Ending, Records
from learner.report.reporter import Reporter
from learner.run_writer import RunWriter
from learner.setup import cost, effort, setting_checks
from learner.setup.planner import Machine
from learner.setup.run_setup import RunSetup
from learner.setup.user_code import UserCode
from learner.storage import changes, checkpoints, restore
from learner.storage.checkpoints import Checkpoint
from learner.storage.copies import Copies
from learner.storage.ended import summary_if_ended
from learner.storage.sources import Sources
from paramserver.core.comm import client_protocol as protocol
from paramserver.core.comm.messages import CheckEnv, Findings, StepTimes, TimeSteps
from paramserver.core.config.declarations import Settings
from paramserver.core.config.run_plan import RunPlan, Timing
from paramserver.core.config.settings import parse, trusts_edits
from paramserver.core.config.traits import Trait
from paramserver.core.errors import Stopped
from paramserver.core.formats.run_folder import RunFolder, new_name
from paramserver.core.policy import matchup
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.system import resources

_MOST_TIMED = 16


def train(
    ranks: RemoteRanks, request: protocol.TrainRequest, client: protocol.Client, build: BuildEnv
) -> protocol.Response:
    with ExitStack() as cleanup:
        training = _Training(ranks, request, client, cleanup)
        if request.checks_env:
            return _check_env(ranks, training.set_up(None)[0], request.preset_name)
        if request.dry_run:
            plan = training.set_up(None)[0].plan
            return protocol.Resolved(plan.values, plan.env.code)
        return training.run(build)


def _check_env(ranks: RemoteRanks, setup: RunSetup, preset: str | None) -> protocol.Checked:
    ranks.send(0, CheckEnv([replace(one.env_setup, keep_info=True) for one in setup.policies]))
    (found,) = ranks.gather(Findings, [0])
    demos = None
    if setup.settings.demos:
        demos = reader.read_through(setup.settings, setup.policies[0], bool(found.mask_source))
    return protocol.Checked(env_check.report(setup, preset, found, demos))


@dataclass
class _Training:
    ranks: RemoteRanks
    request: protocol.TrainRequest
    client: protocol.Client
    cleanup: ExitStack
    is_claimed: bool = False

    def _say(self, text: str) -> None:
        self.client.tell(protocol.Notice(text))

    def set_up(self, last: Checkpoint | None) -> tuple[RunSetup, Sources]:
        request, env = self.request, self._env(last)
        if request.controller is not None:
            matchup.require_fit(request.controller, env, "controller")
        if last is not None and trusts_edits(request.given):
            plan = last.manifest.plan
            plan = replace(plan, env=replace(plan.env, code=env.code))
            last = replace(last, manifest=replace(last.manifest, plan=plan))
        sources = Sources.find(request.given, last, self._say)
        timing = self._timing() if last is None and effort.needs_timing(request) else None
        machine = Machine(self.ranks.size, resources.ram(), request.job.spare, timing)
        return RunSetup(sources.plan(request, env, machine), UserCode(request.code)), sources

    def _env(self, last: Checkpoint | None) -> EnvDescription:
        if self.request.job.recipe is not None:
            return self.ranks.env()
        if last is not None:
            return last.manifest.plan.env
        return spaces.describe(Settings(**parse(self.request.stored | self.request.given)))

    def _timing(self) -> Timing:
        """Explorers step at the same time, since those that share a core slow each other down."""
        explorers = range(min(self.ranks.size, _MOST_TIMED))
        for explorer in explorers:
            self.ranks.send(explorer, TimeSteps(self.request.controller or matchup.RANDOM))
        seconds = [x for times in self.ranks.gather(StepTimes, explorers) for x in times.seconds]
        return Timing(statistics.median(seconds), cost.learner_speed())

    def run(self, build_goal_env: BuildEnv) -> protocol.Trained:
        request, given = self.request, self.request.given
        folder = RunFolder(given["out"]) if "out" in given else None
        setup, sources = self.set_up(self._look_inside(folder) if folder else None)
        plan, last = setup.plan, sources.last
        ended, copies = None, None
        if folder and given.get("resume"):
            ended = summary_if_ended(folder, last, plan, request, self._say)
            copies = last and Copies(folder, last, has_ended=ended is not None)
            if ended and not (copies and copies.faulty):
                return protocol.Trained(folder.name, ended, plan.on_policy, untouched=True)
        self._say_what_has_no_effect(plan, last)
        start = restore.beginning(plan, sources)
        if ended and last:  # Its files are only rebuilt, as they were.
            start = replace(start, parts=last.manifest.parts)
        assembly = Assembly(setup, sources, start, request, self.ranks, self.cleanup, self._say)
        run = assembly.build(build_goal_env)

        folder = folder or RunFolder(new_name(plan.env.name, setup.algorithm_name))
        if not self.is_claimed:
            self._claim(folder)
            folder.require_no_run()
        if last and start.sets_aside and not ended:
            kept = shlex.quote(str(checkpoints.set_aside(last)))
            self._say(
                "the env has changed, so the run learns from new steps alone. If its rewards and "
                f"dynamics are as before, resume with --replay-from {kept} to use the old ones too."
            )
        writer = RunWriter(run, folder, self._say)
        if copies:
            copies.announce(given, self._say)
        if ended and last:
            writer.write_copies(last.manifest.plan)
            writer.write_best()
            writer.write_policies()
            return protocol.Trained(folder.name, ended, plan.on_policy, untouched=True)
        self.client.tell(protocol.Claimed(folder.name))
        run.stats.relaunches += request.relaunched
        writer.open(last, start.keeps_segments, bool(assembly.demos and assembly.demos.is_new))

        records = Records(setup, run.server, run.replay, run.stats, run.evaluator, run.penalties)
        reporter = Reporter(records, writer.log, self.client, request.listening)
        controls = RunControls(run, assembly.goal_env, reporter.say)
        resumed_at = last.manifest.steps if last else None
        lines = [opening.headline(setup, run.updater.placement.device, folder.name, resumed_at)]
        lines += opening.lines(
            setup, assembly.mask_source, request.preset_name, run.evaluator.setup, run.server.steps
        )
        lines += opening.aligned({"Updates": str(library.choice())})
        lines += opening.start(plan.settings, assembly.demos)
        self.client.tell(protocol.Began("\n".join(lines), *run.work, plan.settings.is_offline))
        loop = Loop(run, self.ranks, writer, reporter, controls)
        return protocol.Trained(folder.name, _train(loop, writer, last is not None), plan.on_policy)

    def _say_what_has_no_effect(self, plan: RunPlan, last: Checkpoint | None) -> None:
        for notice in setting_checks.without_effect(self.request.given, plan.settings):
            self._say(notice)
        if last is None:
            return
        for name in changes.changed(last.manifest.plan, plan, Trait.FIRST_JOB):
            if name in self.request.given:
                self._say(f"{name} has no effect on a run that has already begun.")
        for name in changes.too_late(last.manifest, plan, self.request.given):
            self._say(
                f"the new {name} has no effect, since the run is past the steps that it applies to."
            )

    def _claim(self, folder: RunFolder) -> None:
        folder.claim(self._say, self.ranks.require_no_signal)
        self.cleanup.callback(folder.release)
        self.is_claimed = True

    def _look_inside(self, folder: RunFolder) -> Checkpoint | None:
        if not folder.path.exists():
            return None
        resumes = self.request.given.get("resume")
        if not resumes:  # Such a run is refused at once, whoever holds its folder.
            folder.require_no_run()
        self._claim(folder)
        if not resumes:
            folder.require_no_run()
        return checkpoints.find(folder.path, self._say)


def _train(loop: Loop, writer: RunWriter, resumed: bool) -> dict[str, Any]:
    """Returns the summary. However the loop ends, the run is saved."""
    try:
        loop.train(resumed)
    except Stopped as stop:
        loop.finish(Ending("stopped", stop.reason))
        raise Stopped(
            f"Stopped by a signal at step {writer.checkpoints.steps:,}, with a checkpoint. "
            f"Continue with: paramserver train --resume --out {shlex.quote(writer.folder.name)}",
            stop.reason,
        ) from None
    except BaseException as error:
        loop.finish(Ending("failed", "error", str(explained(error))))
        raise
    return loop.finish()
