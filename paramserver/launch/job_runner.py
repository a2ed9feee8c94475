"""Rank 0 of a world, or of a group of its ranks: it runs one job after another."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from paramserver.core.comm import client_protocol as protocol
from paramserver.core.comm import job_session
from paramserver.core.comm import messages as m
from paramserver.core.comm.transport import Channel, MemoryLink
from paramserver.core.errors import InputError, RunError
from paramserver.core.system import imports, launcher_env
from paramserver.launch import doctor, packages

if TYPE_CHECKING:
    from learner.ranks import RemoteRanks
    from learner.replay.goals import GoalEnv


class JobRunner:
    def __init__(self, channel: Channel, first_environ: dict[str, str]) -> None:
        """`first_environ` is the environment with which the ranks started."""
        self.channel, self.first_environ = channel, first_environ
        self.size = max(channel.size, 2)
        # A rank that never answered Stop can only be ended by an abort.
        self.stuck = False
        self.status = 0

    def run(self, request: protocol.Request, client: protocol.Client) -> protocol.Response:
        with self._started(request.job, client) as (ranks, job):
            request = replace(request, job=job)
            if isinstance(request, protocol.CheckRequest):
                return doctor.report(ranks, self.channel.size)
            if isinstance(request, protocol.ScoreRequest):
                from learner import eval_job

                return eval_job.score(ranks, request)
            # The explorers build their envs while JAX loads.
            from learner import train_job

            return train_job.train(ranks, request, client, _build_goal_env)

    def hosts(self, job: m.Job, client: protocol.Client) -> list[str]:
        """Of every rank. `job` has no env."""
        with self._started(job, client) as (ranks, _):
            return ranks.hosts_with(range(ranks.size))

    @contextlib.contextmanager
    def _started(
        self, job: m.Job, client: protocol.Client
    ) -> Iterator[tuple["RemoteRanks", m.Job]]:
        if self.stuck and self.channel.size > 1:
            raise RunError("a rank is still stuck in the last job. Start the program again.")
        if job.learners >= self.size:
            raise InputError(
                f"{self.channel.size} rank(s) leave no explorer beside {job.learners} "
                "learners. Start more ranks."
            )
        if job.environ is None:  # This process is the caller.
            job = replace(job, environ=launcher_env.changes(self.first_environ, os.environ))
        else:
            imports.forget_namesakes(Path(job.folder))
        with launcher_env.for_job(job.environ):
            job.enter(0)
            packages.load("learner")
            from learner.failures import explained
            from learner.ranks import RemoteRanks

            channel = self.channel if self.channel.size > 1 else _explorer_thread()
            ranks, self.status = RemoteRanks(channel, client, job), 0
            try:
                ranks.start()
                with threadpool_limits(1, "blas"):
                    yield ranks, job
            except Exception as error:
                problem = explained(error)
                self.status = problem.exit_status
                raise problem from None
            finally:
                with contextlib.suppress(Exception):  # MPI itself may be what failed.
                    # Ranks that another training waits for get time to close after a failure too.
                    goes_on = client.stop_reason() in (None, protocol.PRUNED)
                    is_needed = job.trainings_on_host is not None and goes_on
                    ranks.join(patient=not self.status or is_needed)
                self.stuck = bool(ranks.working) or ranks.learner_is_stuck
                if channel is not self.channel:
                    channel.send(1, m.Shutdown())

    def shut_down(self) -> None:
        for rank in range(1, self.channel.size):
            self.channel.send(rank, m.Shutdown())


def choose_role(session: job_session.JobSession) -> job_session.Role:
    if session.channel.rank < session.job.learners:
        packages.load("learner")
        from learner.updates.extra_learner import ExtraLearner

        return ExtraLearner(session)
    if session.job.eval_recipe is None:
        return doctor.ProbeResponder(session)
    packages.load("workers")
    from workers.explorer import Explorer

    return Explorer(session)


def _build_goal_env(recipe: bytes, number: int) -> "GoalEnv":
    packages.load("workers")
    from workers.envs.goal_env import GoalEnv

    return GoalEnv(recipe, number)


def _explorer_thread() -> Channel:
    boxes: list[deque[tuple[int, bytes | bytearray]]] = [deque(), deque()]
    theirs = Channel(MemoryLink(1, boxes))
    threading.Thread(target=job_session.serve, args=(theirs, choose_role), daemon=True).start()
    return Channel(MemoryLink(0, boxes))
