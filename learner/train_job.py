"""A training job from start to end. Nothing is written until all of its input has proved good."""

import dataclasses
import math
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from learner.controls import RunControls
from learner.loop import Loop
from learner.ranks import RemoteRanks, explained
from learner.replay.goals import GoalEnv, Goals
from learner.report.records import Records
from learner.report.reporter import Reporter
from learner.run_writer import RunWriter
from learner.server.open_episodes import MAX_REPLAYED, OpenEpisodes
from learner.setup.resolve_settings import resolve
from learner.setup.run_spec import RunSpec
from learner.state import RunState
from learner.storage import checkpoints, restore
from learner.storage.checkpoints import Checkpoint
from learner.storage.run_folder import RunFolder, new_name
from learner.updates import devices, jax_setup
from learner.updates.updater import Updater
from paramserver.core.comm import env_calls
from paramserver.core.comm import messages as m
from paramserver.core.comm.client_protocol import Began, Client, Notice, Trained, TrainRequest
from paramserver.core.errors import InputError, Stopped
from paramserver.core.formats import files
from paramserver.core.formats.files import CONFIG, POLICY

# Builds the env of a recipe and a slot number, for hindsight.
BuildEnv = Callable[[Any, int], GoalEnv]


def train(ranks: RemoteRanks, request: TrainRequest, client: Client, build: BuildEnv) -> Trained:
    with ExitStack() as cleanup:
        return _Training(ranks, request, client, cleanup).run(build)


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
        ranks, request, folder = self._ranks, self._request, self._folder
        last = self._look_inside(folder) if folder else None
        if last and not request.stored:
            request = dataclasses.replace(request, stored=last.manifest.settings)
        env = ranks.env()
        spec = RunSpec(resolve(request, env, ranks.size), env)
        settings = spec.settings
        has_band = settings.updates_per_step is not None
        if folder and last:
            restore.require_resumable(last.manifest, spec, folder.name)
            if (folder.summary() or {}).get("status") == "finished":
                restore.require_room(last.manifest, spec, folder.name)
        if folder and self._resume and (summary := self._finished(folder, last, spec)):
            return Trained(folder.name, summary, has_band, untouched=True)

        # The explorers build their envs while the networks compile.
        saved = restore.starting_point(spec, last, self._say)
        card = jax_setup.configure(spec)
        if ranks.extra_learners:
            self._connect_learners(spec)
        episodes = self._start_explorers(spec, saved)
        updater = self._start_updater(spec, last, card)
        goal_env, goals = None, None
        if settings.her:
            goal_env = build_goal_env(request.job.recipe, settings.envs + ranks.size)
            self._cleanup.callback(goal_env.close)
            for call in env_calls.unpack_all(saved.get("calls", ())):
                goal_env.call(call)
            goals = Goals(spec.layout, goal_env.compute_reward, goal_env.compute_terminated)
        if len(masks := {ready.masked for ready in ranks.gather(m.Ready)}) > 1:
            raise InputError("only some envs give an action mask. Give one from every reset.")
        sampler = spec.sampler(masks.pop(), goals)
        saved |= restore.load_demos(spec, last, sampler.buffer.schema)
        with files.reading(folder.name if folder else settings.replay_from, "checkpoint"):
            sampler.restore(saved)
        run = RunState(spec, episodes, updater, sampler, saved)
        if sampler.update_ratio.high:
            updater.compile_ahead(updater.placement.slices(sampler.example())[0])
            if settings.learning_starts >= (settings.steps or math.inf):
                self._say("learning_starts is not below steps, so nothing will be learnt.")

        folder = folder or RunFolder(new_name(env.name, settings.algo))
        if not self._claimed:
            self._claim(folder)
            folder.require_no_run()
        writer = RunWriter(run, folder, last, saved)
        saved.clear()  # The sampler has its own copy of the demonstrations.
        records = Records(spec, run.server, sampler, run.stats, run.evaluator)
        reporter = Reporter(records, writer.log, self._client, request.listening)
        loop = Loop(run, ranks, writer, reporter, RunControls(run, goal_env))
        self._client.tell(_began(run, folder.name, last is not None))
        return Trained(folder.name, _train(loop, folder.name, last is not None), has_band)

    def _start_explorers(self, spec: RunSpec, saved: dict[str, Any]) -> OpenEpisodes:
        settings, exact = spec.settings, spec.settings.deterministic
        episodes = OpenEpisodes(settings.envs, spec.layout, exact, saved.get("episodes", []))
        if "steps" in saved and episodes.inexact:
            self._say(
                "the open episodes cannot be replayed: the number of envs has changed, the run was "
                f"not deterministic, or one is over {MAX_REPLAYED:,} steps long. They are closed "
                "as truncated, and the run goes on."
            )
        current = episodes.current()[: settings.envs]
        for explorer in range(settings.explorers):
            start = m.Start(
                policy_spec=spec.actor.spec,
                spaces=spec.spaces,
                episodes=current[explorer :: settings.explorers],
                calls=saved.get("calls", env_calls.pack_all([])),
                noise=settings.action_noise,
                noise_scale=settings.noise_scale,
                exact=exact,
                evaluates=settings.eval_every != 0,
                keep_info=settings.her,
                log_info=settings.log_info,
            )
            self._ranks.send(explorer, start)
        return episodes

    def _start_updater(self, spec: RunSpec, last: Checkpoint | None, card: int) -> Updater:
        updater = Updater(spec, devices.local(spec.settings.device, card))
        self._cleanup.callback(updater.close)
        restore.load_networks(updater, spec, last, self._say)
        for learner in self._ranks.extra_learners:
            self._ranks.send(learner, m.LearnerState(**updater.save()))
        updater.replicate()
        return updater

    def _connect_learners(self, spec: RunSpec) -> None:
        ranks, hosts = self._ranks, self._ranks.learner_hosts()
        for rank, learner in enumerate(ranks.extra_learners, 1):
            neighbours = hosts[:rank].count(hosts[rank])
            ranks.send(learner, m.LearnerSetup(spec.describe(), spec.env, neighbours))
        ranks.gather(m.Ready, ranks.extra_learners)
        address = devices.free_address(one_host=len(set(hosts)) == 1)
        for learner in ranks.extra_learners:
            ranks.send(learner, m.LearnerAddress(address))
        devices.connect(address, len(hosts), 0)

        def disconnect(kind: type[BaseException] | None, *_: object) -> None:
            # After a failure, a learner may be inside an update that the others will never join.
            # The extra learners then wait in vain, and the job ends by an abort.
            if kind is None or issubclass(kind, Stopped | InputError):
                ranks.stop()
                devices.disconnect()

        self._cleanup.push(disconnect)

    def _claim(self, folder: RunFolder) -> None:
        folder.claim(self._say, lambda: self._ranks.interrupted)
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

    def _finished(
        self, folder: RunFolder, saved: Checkpoint | None, spec: RunSpec
    ) -> dict[str, Any] | None:
        """The summary of a run that needs nothing more."""
        summary = folder.summary()
        before = saved.manifest.settings if saved else self._request.stored
        ended = summary is not None and summary.get("status") in ("finished", "target_reached")
        if ended and not restore.asks_for_more(before, spec.settings):
            return summary
        failed_at_once = summary is not None and summary.get("updates") == 0
        if saved is None and (folder.path / POLICY).exists() and not failed_at_once:
            raise InputError(
                f"{folder.name} has a policy but no checkpoint, so its run cannot go on. Repeat it "
                f"in another out, with --config {folder.name}/{CONFIG}."
            )
        return None


def _train(loop: Loop, out: str, resumed: bool) -> dict[str, Any]:
    """Returns the summary. However the loop ends, the run is saved."""
    try:
        loop.train(resumed)
    except Stopped:
        steps = loop.finish("stopped", None)["env_steps"]
        raise Stopped(
            f"Stopped by a signal at step {steps:,}, with a checkpoint. Continue with: "
            f"paramserver train --resume --out {shlex.quote(out)}"
        ) from None
    except BaseException as error:
        loop.finish("failed", str(explained(error)))
        raise
    return loop.finish(None, None)


def _began(run: RunState, out: str, resumed: bool) -> Began:
    settings, steps = run.settings, run.server.steps
    size = f"{settings.explorers} x {settings.envs_per_explorer} envs"
    verb = f"Resuming at step {steps:,}:" if resumed else "Training"
    size += f", {settings.learners} learners" if settings.learners > 1 else ""
    size += f", on {device}" if (device := run.updater.placement.device).platform != "cpu" else ""
    masks = ", with action masks" if "mask" in run.sampler.buffer.columns else ""
    extras = f"{' with hindsight' if settings.her else ''} on {run.spec.env.name}{masks}"
    return Began(f"{verb} {settings.algo}{extras}, {size}, into {out}", steps, settings.steps)
