"""The Python API."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, Unpack

from paramserver.client import requests
from paramserver.client.callbacks import CallbackRunner
from paramserver.client.closing_report import closing_report
from paramserver.client.display import Display
from paramserver.core.comm.client_protocol import Notice, Trained, TrainRequest
from paramserver.core.config.declarations import Code
from paramserver.core.config.settings import parse
from paramserver.core.errors import Error, Stopped
from paramserver.core.policy.policy import Policy, load
from paramserver.core.score import Score
from paramserver.core.system import resources, signals
from paramserver.keywords import (
    PolicyLike,
    Scoring,
    StrPath,
    Training,
    also_taking,
    spelt_out,
    taking,
)
from paramserver.launch import doctor, rank, relaunch
from paramserver.launch.local_cluster import LocalRanks

_MOST_DEFAULT_EXPLORERS = 32


@dataclass(frozen=True)
class Result:
    """A run that has ended: the content of its `summary.json`, its policy and its folder.

    The policy is the last, unless an earlier one proved better.
    """

    summary: dict[str, Any]
    policy: Policy
    out: Path


class LocalCluster:
    """Ranks on this machine that stay warm between jobs. Use it in a `with` block.

    Under `mpiexec` or `srun`, the launcher's ranks are the cluster.
    """

    def __init__(self, explorers: int | None = None) -> None:
        self._explorers: int | None = parse({"explorers": explorers}).get("explorers")
        # Whether nobody has chosen the number, so that it follows the cores.
        self._fills_cores = False
        self._ranks: LocalRanks | None = None
        self._display = Display()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the ranks. A later job starts new ones."""
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            ranks.close()

    @also_taking(Training)
    def train(
        self, env: Code | None = None, *, config: StrPath | None = None, **settings: Any
    ) -> Result:
        """As `paramserver.train`, on this cluster."""
        trained: Trained = self._run(lambda: requests.training({"env": env, **settings}, config))
        self._display.report(closing_report(trained))
        return Result(trained.summary, load(trained.out), Path(trained.out))

    def evaluate(
        self, policy: PolicyLike, env: Code | None = None, **options: Unpack[Scoring]
    ) -> Score:
        """As `paramserver.evaluate`, on this cluster."""
        score: Score = self._run(lambda: requests.scoring(policy, env=env, **options))
        return score

    def _local(self, task: requests.Submission) -> LocalRanks:
        learners = task.request.job.learners
        if self._explorers is None:
            self._explorers = explorers_for(task, resources.cores())
            self._fills_cores = not (task.explorers or task.usual)
        if self._ranks is None or self._ranks.size != learners + self._explorers:
            self.close()
            self._ranks = LocalRanks(learners + self._explorers, self._display.write)
        return self._ranks

    def _notices(self, task: requests.Submission, size: int, launched: bool) -> Iterator[str]:
        wanted, explorers = task.explorers or self._explorers, size - task.request.job.learners
        if wanted and not explorers - task.request.job.spare <= wanted <= explorers:
            yield f"explorers={wanted} is ignored, since this cluster has {explorers}."
        if launched and isinstance(task.request, TrainRequest):
            if doctor.is_bound():
                yield doctor.BOUND
            if task.request.given.get("max_relaunches") and not os.getenv(relaunch.FILE_VARIABLE):
                yield (
                    "max_relaunches has no effect, since nothing would start this launcher again. "
                    "See paramserver should-relaunch --help."
                )

    def _run(self, submit: Callable[[], requests.Submission]) -> Any:
        launched = rank.enter()
        with reported(self._display):
            task = submit()
            self._display.quiet = task.quiet
            return self._submit(task, launched)

    def _submit(self, task: requests.Submission, launched: rank.Rank | None) -> Any:
        ranks = launched or self._local(task)
        if self._fills_cores:
            task = with_spare_ranks(task, resources.cores())
        request = task.request
        for text in (*task.notices, *self._notices(task, ranks.size, launched is not None)):
            self._display.tell(Notice(text))

        callbacks = CallbackRunner(self._display, task)
        try:
            with signals.catching():
                if not isinstance(request, TrainRequest):
                    return ranks.run(request, callbacks)
                if launched is None:
                    return relaunch.supervise(ranks.run, request, callbacks, task.max_relaunches)
                out, resumes = request.given.get("out", ""), request.given.get("resume", False)
                with relaunch.tracked(out, resumes, task.max_relaunches) as relaunched:
                    return ranks.run(replace(request, relaunched=relaunched), callbacks)
        finally:
            callbacks.close()


def explorers_for(task: requests.Submission, cores: int) -> int:
    """Of a local cluster: as asked for, as the run had before, or one for each core."""
    return task.explorers or task.usual or _one_for_each(cores)


def with_spare_ranks(task: requests.Submission, cores: int) -> requests.Submission:
    """For a cluster with an explorer for each core. Rank 0 finds out if learners need theirs."""
    request = task.request
    # PPO would take them all, and they build their envs sooner if they get the job at once.
    if not isinstance(request, TrainRequest) or request.given.get("algo") == "ppo":
        return task
    spare = _one_for_each(cores) - _one_for_each(cores - request.job.learners)
    return replace(task, request=replace(request, job=replace(request.job, spare=spare)))


def _one_for_each(cores: int) -> int:
    return min(max(cores, 1), _MOST_DEFAULT_EXPLORERS)


@contextmanager
def reported(display: Display) -> Iterator[None]:
    """Around a job. Its error leaves without our frames, and a stop by a signal is said."""
    try:
        if signal := signals.final():
            raise Stopped(f"{signal} stopped an earlier job, so this one does not start.", signal)
        yield
    except Error as error:
        display.end()
        if isinstance(error, Stopped):
            signals.note(error.reason)
            display.write(str(error), sys.stderr)  # Python does not print a SystemExit.
        raise error.with_traceback(None) from None
    finally:
        display.end()


@taking(Training)
def train(env: Code | None = None, *, config: StrPath | None = None, **settings: Any) -> Result:
    """Trains a policy on `env`: a Gymnasium id, `module:Id-v0`, `module:factory` or a callable.

    `settings` are those of `paramserver train --help`, and override the TOML file `config`.
    Under `mpiexec`, call it on every rank: it returns on rank 0 alone.
    """
    with LocalCluster() as cluster:
        return cluster.train(env, config=config, **settings)


def evaluate(policy: PolicyLike, env: Code | None = None, **options: Unpack[Scoring]) -> Score:
    """Scores a policy, a policy file, a run folder, which also knows its env, or a rule.

    A rule is any callable from an observation to an action. It plays 100 `episodes` by default.
    The same `seed` gives the same returns on any number of explorers.
    """
    with LocalCluster() as cluster:
        return cluster.evaluate(policy, env, **options)


spelt_out(evaluate, *Scoring.__annotations__)
spelt_out(LocalCluster.evaluate, *Scoring.__annotations__)


def is_main() -> bool:
    """False on the explorers' ranks of a script under `mpiexec`, and True anywhere else."""
    return rank.is_main()
