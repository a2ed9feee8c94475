"""A training job from start to end. Nothing is written until all of its input has proved good."""

import dataclasses
import math
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from learner.failures import explained
from learner.loop import Loop
from learner.ranks import RemoteRanks
from learner.setup import resolve_settings
from learner.setup.run_spec import RunSpec
from learner.state import GoalEnv, RunState
from learner.storage import checkpoints, restore
from learner.storage.run_folder import RunFolder, new_name
from learner.updates import devices, jax_setup
from paramserver.core.comm.client_protocol import Began, Client, Notice, Trained, TrainRequest
from paramserver.core.comm.messages import LearnerAddress, LearnerSetup, LearnerState, Ready
from paramserver.core.errors import InputError, Stopped
from paramserver.core.formats.files import CONFIG, POLICY


def train(
    ranks: RemoteRanks, request: TrainRequest, client: Client, goal_env: Callable[[int], GoalEnv]
) -> Trained:
    """`goal_env` builds the env of a slot number, for hindsight."""
    with ExitStack() as cleanup:
        return _Training(ranks, request, client, cleanup).run(goal_env)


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

    def run(self, goal_env: Callable[[int], GoalEnv]) -> Trained:
        ranks, request, folder = self._ranks, self._request, self._folder
        saved = self._look_inside(folder) if folder else None
        if saved and not request.stored:
            request = dataclasses.replace(request, stored=saved.manifest.settings)
        env = ranks.env()
        plan = RunSpec(resolve_settings.choose(request, env, ranks.size), env)
        if folder and saved:
            restore.require_resumable(saved.manifest, plan, folder.name)
            if (folder.summary() or {}).get("status") == "finished":
                restore.require_room(saved.manifest, plan, folder.name)
        if folder and self._resume and (summary := self._finished(folder, saved, plan)):
            return Trained(folder.name, summary, not plan.on_policy, untouched=True)

        if plan.pace.high and plan.settings.learning_starts >= (plan.settings.steps or math.inf):
            self._say("learning_starts is not below steps, so nothing will be learnt.")
        run = RunState(plan, saved, self._say)
        card = jax_setup.configure(plan)
        if ranks.extra_learners:
            self._start_extra_learners(run)
        device = devices.local(plan.settings.device, card)
        for explorer, start in enumerate(run.starts()):
            ranks.send(explorer, start)
        run.prepare_networks(device)
        for learner in ranks.extra_learners:
            ranks.send(learner, LearnerState(run.updater.save()))
        run.updater.spread()
        self._cleanup.callback(run.updater.close)
        if plan.settings.her:
            run.goal_env = goal_env(plan.envs + ranks.size)
            self._cleanup.callback(run.goal_env.close)
        masks = {ready.masked for ready in ranks.gather(Ready)}
        if len(masks) > 1:
            raise InputError("only some envs give an action mask. Give one from every reset.")
        run.prepare_memory(masks.pop())
        run.compile_ahead()

        folder = folder or RunFolder(new_name(env.name, plan.settings.algo))
        if not self._claimed:
            self._claim(folder)
            folder.require_no_run()
        return self._loop(run, folder)

    def _start_extra_learners(self, run: RunState) -> None:
        ranks, hosts = self._ranks, self._ranks.learner_hosts()
        for rank, learner in enumerate(ranks.extra_learners, 1):
            ranks.send(
                learner, LearnerSetup(run.described, run.plan.env, hosts[:rank].count(hosts[rank]))
            )
        ranks.gather(Ready, ranks.extra_learners)
        address = devices.free_address(one_host=len(set(hosts)) == 1)
        for learner in ranks.extra_learners:
            ranks.send(learner, LearnerAddress(address))
        devices.meet(address, len(hosts), 0)

        def part(kind: type[BaseException] | None, *_: object) -> None:
            # After a failure, a learner may be inside an update that the others will never join.
            # The assistants then wait here in vain, and the job ends by an abort.
            if kind is None or issubclass(kind, Stopped | InputError):
                ranks.stop()
                devices.part()

        self._cleanup.push(part)

    def _claim(self, folder: RunFolder) -> None:
        folder.claim(self._say, lambda: self._ranks.interrupted)
        self._cleanup.callback(folder.release)
        self._claimed = True

    def _look_inside(self, folder: RunFolder) -> checkpoints.Checkpoint | None:
        if not folder.path.exists():
            return None
        if not self._resume:
            folder.require_no_run()
        self._claim(folder)
        if not self._resume:
            folder.require_no_run()
        return checkpoints.find(folder.path, self._say)

    def _finished(
        self, folder: RunFolder, saved: checkpoints.Checkpoint | None, plan: RunSpec
    ) -> dict[str, Any] | None:
        """The summary of a run that needs nothing more."""
        summary = folder.summary()
        before = saved.manifest.settings if saved else self._request.stored
        ended = summary is not None and summary.get("status") in ("finished", "target_reached")
        if ended and not restore.asks_for_more(before, plan.values):
            return summary
        failed_at_once = summary is not None and summary.get("updates") == 0
        if saved is None and (folder.path / POLICY).exists() and not failed_at_once:
            raise InputError(
                f"{folder.name} has a policy but no checkpoint, so its run cannot go on. Repeat it "
                f"in another out, with --config {folder.name}/{CONFIG}."
            )
        return None

    def _loop(self, run: RunState, folder: RunFolder) -> Trained:
        loop = Loop(run, self._ranks, folder, self._client, self._request.listening)
        self._client.tell(_began(run, folder.name))
        try:
            loop.train()
        except Stopped:
            steps = loop.finish("stopped", None)["env_steps"]
            raise Stopped(
                f"Stopped by a signal at step {steps:,}, with a checkpoint. Continue with: "
                f"paramserver train --resume --out {shlex.quote(folder.name)}"
            ) from None
        except BaseException as error:
            loop.finish("failed", str(explained(error)))
            raise
        return Trained(folder.name, loop.finish(None, None), not run.plan.on_policy)


def _began(run: RunState, out: str) -> Began:
    settings, steps = run.settings, run.server.steps
    ranks = f"{settings.explorers} x {settings.envs_per_explorer} envs"
    verb = f"Resuming at step {steps:,}:" if run.saved else "Training"
    ranks += f", {settings.learners} learners" if settings.learners > 1 else ""
    ranks += f", on {device}" if (device := run.updater.placement.device).platform != "cpu" else ""
    masks = ", with action masks" if "mask" in run.memory.ring.columns else ""
    extras = f"{' with hindsight' if settings.her else ''} on {run.plan.env.name}{masks}"
    return Began(f"{verb} {settings.algo}{extras}, {ranks}, into {out}", steps, settings.steps)
