"""A training job from start to end. Nothing is written until all of its input has proved good."""

import dataclasses
import math
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from learner import extra_learners
from learner.controls import RunControls
from learner.evaluation.task import EvalSetup
from learner.loop import Loop
from learner.ranks import RemoteRanks, explained
from learner.replay.goals import GoalEnv, Goals
from learner.replay.origin import Origin
from learner.report import opening
from learner.report.records import Ending, Records
from learner.report.reporter import Reporter
from learner.run_writer import RunWriter
from learner.server.open_episodes import MAX_REPLAYED, OpenEpisodes
from learner.setup import resolve_settings
from learner.setup.run_spec import RunSpec
from learner.setup.user_code import UserCode, is_users
from learner.state import RunState
from learner.storage import checkpoints, restore
from learner.storage.checkpoints import Checkpoint
from learner.storage.copies import Copies
from learner.storage.ended import summary_if_ended
from learner.updates import cards, devices, jax_setup
from learner.updates.updater import Updater
from paramserver.core.comm import env_calls
from paramserver.core.comm import messages as m
from paramserver.core.comm.client_protocol import (
    Began,
    Claimed,
    Client,
    Notice,
    Resolved,
    Trained,
    TrainRequest,
)
from paramserver.core.config.settings import OF_THE_COMMAND, proper_name, trusts_edits
from paramserver.core.errors import InputError, Stopped
from paramserver.core.formats import files
from paramserver.core.formats.run_folder import RunFolder, new_name
from paramserver.core.policy import matchup, policy

# Builds the env of a recipe and a slot number, for hindsight.
BuildEnv = Callable[[Any, int], GoalEnv]
# How long a job that ends well, and any other, waits for the compiler.
_PATIENT, _HURRIED = 600.0, 10.0


def train(
    ranks: RemoteRanks, request: TrainRequest, client: Client, build: BuildEnv
) -> Trained | Resolved:
    with ExitStack() as cleanup:
        training = _Training(ranks, request, client, cleanup)
        if request.dry_run:
            spec, _ = training.resolve(None)
            return Resolved(spec.describe(), spec.env.code)
        return training.run(build)


class _Training:
    def __init__(
        self, ranks: RemoteRanks, request: TrainRequest, client: Client, cleanup: ExitStack
    ) -> None:
        self._ranks, self._request, self._client, self._cleanup = ranks, request, client, cleanup
        self._resume = request.given.get("resume", False)
        self._folder = RunFolder(request.given["out"]) if "out" in request.given else None
        self._claimed = False

    def _say(self, text: str) -> None:
        self._client.tell(Notice(text))

    def run(self, build_goal_env: BuildEnv) -> Trained:
        request, folder = self._request, self._folder
        last = self._look_inside(folder) if folder else None
        spec, others = self.resolve(last)
        if last is not None and trusts_edits(request.given):
            env = dataclasses.replace(last.manifest.env, code=spec.env.code)
            last = dataclasses.replace(last, manifest=dataclasses.replace(last.manifest, env=env))
        has_band, ended, copies = spec.settings.updates_per_step is not None, None, None
        if folder and self._resume:
            ended = summary_if_ended(folder, last, spec, request, self._say)
            copies = last and Copies(folder, last, has_ended=ended is not None)
            if ended and not (copies and copies.faulty):
                return Trained(folder.name, ended, has_band, untouched=True)
        for notice in resolve_settings.without_effect(request.given, spec.settings):
            self._say(notice)
        if last is None:
            saved = restore.borrowed(spec, others)
        else:
            saved = restore.resumed(spec, last, others, self._say)
            if ended:  # Its files are only rebuilt, as they were.
                saved["referee"] = last.manifest.referee
        run, goal_env, mask_source = self._build(spec, saved, last, others, build_goal_env)

        folder = folder or RunFolder(new_name(spec.env.name, spec.algorithm_name))
        if not self._claimed:
            self._claim(folder)
            folder.require_no_run()
        if last and saved.get("sets_aside") and not ended:
            kept = shlex.quote(str(checkpoints.set_aside(last)))
            self._say(
                "the env has changed, so the run learns from new steps alone. If its rewards and "
                f"dynamics are as before, resume with --replay-from {kept} to use the old ones too."
            )
        # Only a replay that is the checkpoint's own keeps its files.
        own = last if saved.get("complete") or last is None else dataclasses.replace(last, whole=[])
        writer = RunWriter(run, folder, own, self._say)
        if copies:
            copies.announce(request.given, self._say)
        if ended and last:
            writer.write_copies(last.manifest.settings)
            writer.write_best()
            writer.write_policies()
            return Trained(folder.name, ended, has_band, untouched=True)
        self._client.tell(Claimed(folder.name))
        run.stats.relaunches += request.relaunched
        writer.open(saved)
        saved.clear()  # The sampler has its own copy of the demonstrations.

        records = Records(spec, run.server, run.sampler, run.stats, run.evaluator)
        reporter = Reporter(records, writer.log, self._client, request.listening)
        loop = Loop(run, self._ranks, writer, reporter, RunControls(run, goal_env, reporter.say))
        lines = [_headline(run, folder.name, last is not None)]
        lines += opening.lines(spec, mask_source, request.preset_name, run.evaluator.setup)
        self._client.tell(Began("\n".join(lines), run.server.steps, spec.settings.steps))
        return Trained(folder.name, _train(loop, writer, last is not None), has_band)

    def resolve(self, last: Checkpoint | None) -> tuple[RunSpec, restore.Others]:
        request, env = self._request, self._ranks.env()
        stated = {name for name in request.given if name not in OF_THE_COMMAND}
        if last is not None:
            old = last.manifest
            stated |= set(old.stated) - set(map(proper_name, request.given.get("unset", ())))
            request = dataclasses.replace(request, stored=request.stored or old.settings)
            request = resolve_settings.following(request, stated, old.steps)
        others = restore.other_runs(request.given, last, self._say)
        inherited = {} if last else restore.inherited(others, request.given)
        request = dataclasses.replace(request, stored=inherited | request.stored)
        env = restore.as_stored(env, last, others)
        code = UserCode(request.code)
        values = resolve_settings.resolve(request, env, self._ranks.size, code)
        return RunSpec(values, env, code, stated), others

    def _build(
        self,
        spec: RunSpec,
        saved: dict[str, Any],
        last: Checkpoint | None,
        others: restore.Others,
        build_goal_env: BuildEnv,
    ) -> tuple[RunState, GoalEnv | None, str | None]:
        """The run, the env for hindsight, and where the envs give their masks."""
        ranks, settings = self._ranks, spec.settings
        # The learners of the host's earlier trainings have taken the cards before ours.
        before = self._request.job.place_on_host * settings.learners
        card = cards.choose(settings.device, before, 0)
        jax_setup.configure(spec, card)
        self._cleanup.enter_context(extra_learners.connected(ranks, spec, card, self._say))
        # The explorers build their envs while the networks compile.
        episodes = self._start_explorers(spec, saved)
        updater = self._start_updater(spec, card, last or others.get("init_from"), last is not None)
        origin = Origin([one.layout for one in spec.policies], settings, saved.get("origin"))
        goal_env, goals = None, None
        if settings.her:
            goal_env = build_goal_env(self._request.job.recipe, settings.envs + ranks.size)
            self._cleanup.callback(goal_env.close)
            for call in env_calls.unpack_all(saved.get("calls", ())):
                goal_env.call(call)
            functions = goal_env.compute_reward, goal_env.compute_terminated
            goals = Goals(spec.layout, *functions, origin.add)
        readies = ranks.gather(m.Ready)
        eval_env = readies[0].eval_env
        mask_source = next(filter(None, (ready.mask_source for ready in readies)), None)
        if mask_source and not spec.separate:
            saved["masked"] = [True]
        masked = bool(mask_source) or any(saved.get("masked", ()))
        if source := others.get("replay_from"):
            if masked and not (last and source.folder == last.folder):
                restore.require_masks(source, spec)
            masked |= any(source.manifest.masked)
        saved |= restore.load_demos(spec, last, masked, origin, self._say)
        sampler = spec.sampler(masked or "mask" in saved.get("demos", ()), goals)
        saved["borrowed_rows"] = map(origin.subtract, saved.get("borrowed_rows", ()))
        with files.reading(settings.replay_from if others else settings.out, "checkpoint"):
            sampler.restore(saved)
        eval_setup = EvalSetup()
        if eval_env is not None:
            eval_setup = EvalSetup.of(
                eval_env, self._request.opponent, settings.self_play, settings.log_info
            )
        run = RunState(spec, episodes, updater, sampler, origin, saved, eval_setup)
        first_policy = _loaded(run)
        for env in filter(None, (ready.eval_env for ready in readies)):
            if problem := matchup.misfit(first_policy, env) or env.unlike(eval_env or env):
                raise InputError(
                    f"the evaluation env ({env.name}) differs from the first env: {problem}. "
                    "Make them alike."
                )
        if sampler.update_ratio.high:
            example = updater.placement.slices(sampler.example())[0]
            extra_learners.require_sendable(ranks, "a batch of one update", example)
            updater.compile_ahead(example)
            if settings.learning_starts >= (settings.steps or math.inf):
                self._say("learning_starts is not below steps, so nothing will be learnt.")
        return run, goal_env, mask_source

    def _start_explorers(self, spec: RunSpec, saved: dict[str, Any]) -> OpenEpisodes:
        settings, exact = spec.settings, spec.settings.deterministic
        stored, agents = saved.get("episodes", []), len(spec.env.agents)
        episodes = OpenEpisodes(settings.envs, spec.layout, exact, stored, agents)
        if "steps" in saved and episodes.inexact:
            self._say(
                "the open episodes cannot be replayed: the number of envs has changed, the run was "
                f"not deterministic, or one has several agents or over {MAX_REPLAYED:,} steps. "
                "They are closed as truncated, and the run goes on."
            )
        current = episodes.current()[: settings.envs]
        for explorer in range(settings.explorers):
            start = m.Start(
                policy_specs=[one.actor.spec for one in spec.policies],
                setups=[one.env_setup for one in spec.policies],
                episodes=current[explorer :: settings.explorers],
                calls=saved.get("calls", env_calls.pack_all([])),
                noise=settings.action_noise,
                noise_scale=settings.noise_scale,
                held_actions=settings.held_actions,
                evaluates=settings.eval_every != 0,
                self_play=settings.self_play,
            )
            self._ranks.send(explorer, start)
        return episodes

    def _start_updater(
        self, spec: RunSpec, card: int, source: Checkpoint | None, resumed: bool
    ) -> Updater:
        updater = Updater(spec, devices.local(spec.settings.device, card))

        def close(failure: type[BaseException] | None, *_: object) -> None:
            self._ranks.learner_is_stuck = not updater.close(_HURRIED if failure else _PATIENT)

        self._cleanup.push(close)
        if source is not None:
            restore.load_networks(updater, spec, source, whole=resumed)
        for learner in self._ranks.extra_learners:
            state = updater.save()
            extra_learners.require_sendable(self._ranks, "the networks' state", state)
            self._ranks.send(learner, m.LearnerState(**state))
        updater.replicate()
        return updater

    def _claim(self, folder: RunFolder) -> None:
        folder.claim(self._say, self._ranks.require_no_signal)
        self._cleanup.callback(folder.release)
        self._claimed = True

    def _look_inside(self, folder: RunFolder) -> Checkpoint | None:
        if not folder.path.exists():
            return None
        if not self._resume:
            folder.require_no_run()
        self._claim(folder)
        if not self._resume:
            folder.require_no_run()
        return checkpoints.find(folder.path, self._say)


def _loaded(run: RunState) -> policy.Policy:
    try:
        return policy.from_bytes(run.policy_file())
    except files.DamagedFileError:
        if is_users(run.settings.algo):
            raise InputError(
                f"what {run.spec.algorithm_name}.policy returns does not fit its head. Return the "
                "parameters of a policy_network() with the default outputs, and for a gaussian "
                "head add log_std to them."
            ) from None
        raise InputError(
            "this policy could not be loaded again: its images have over 1,024 channels, or its "
            "first outputs are not finite. Use a smaller frame_stack, or fewer channels."
        ) from None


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


def _headline(run: RunState, out: str, resumed: bool) -> str:
    settings, steps = run.settings, run.server.steps
    size = f"{settings.explorers} x {settings.envs_per_explorer} envs"
    verb = f"Resuming at step {steps:,}:" if resumed else "Training"
    size += f", {run.spec.learners} learners" if run.spec.learners > 1 else ""
    size += f", on {device}" if (device := run.updater.placement.device).platform != "cpu" else ""
    return f"{verb} {run.spec.algorithm_name} on {run.spec.env.name}, {size}, into {out}"
