"""The groups of ranks for several trainings: local clusters, or parts of a launcher's world."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

from paramserver.api import explorers_for, with_spare_ranks
from paramserver.client import requests
from paramserver.client.callbacks import CallbackRunner
from paramserver.client.display import Display
from paramserver.client.requests import Submission
from paramserver.core.comm.client_protocol import Client, Notice, Response, TrainRequest
from paramserver.core.errors import InputError
from paramserver.core.system import resources
from paramserver.launch import groups, relaunch
from paramserver.launch.job_runner import JobRunner
from paramserver.launch.local_cluster import LocalRanks


class Group(Protocol):
    @property
    def stuck(self) -> bool:
        """Whether a rank never finished its last job, so that the group can take no other."""

    def run(self, task: Submission, client: Client) -> Response: ...


class _Share(NamedTuple):
    """A group's place among the `trainings` whose learners share its host."""

    trainings: int
    place: int


def _request(task: Submission, share: _Share) -> TrainRequest:
    assert isinstance(task.request, TrainRequest)
    job = replace(task.request.job, trainings_on_host=share.trainings, place_on_host=share.place)
    return replace(task.request, job=job)


class _LocalGroup:
    """A cluster of its own, so a rank that crashes costs only its own training a relaunch."""

    stuck = False

    def __init__(self, share: _Share, display: Display) -> None:
        self._share, self._display = share, display
        self._ranks = LocalRanks(0, display.write)

    def run(self, task: Submission, client: Client) -> Response:
        cores = resources.cores() // self._share.trainings
        size = task.request.job.learners + explorers_for(task, cores)
        if size != self._ranks.size:
            self.close()
            self._ranks = LocalRanks(size, self._display.write)
        if not (task.explorers or task.usual):
            task = with_spare_ranks(task, cores)
        request = _request(task, self._share)
        return relaunch.supervise(self._ranks.run, request, client, task.max_relaunches)

    def close(self) -> None:
        self._ranks.close()


class _LaunchedGroup:
    def __init__(self, ranks: JobRunner | groups.RemoteGroup, share: _Share) -> None:
        self._ranks, self._share = ranks, share

    @property
    def stuck(self) -> bool:
        return self._ranks.stuck

    def run(self, task: Submission, client: Client) -> Response:
        if task.explorers not in (None, explorers := self._ranks.size - task.request.job.learners):
            client.tell(Notice(f"explorers={task.explorers} is ignored: a group has {explorers}."))
        return self._ranks.run(_request(task, self._share), client)


@contextmanager
def pool(
    world: JobRunner | None, first: Submission, parallel: int | None, most: int, display: Display
) -> Iterator[list[Group]]:
    """By default, as many groups as fit, each with the learners and explorers of `first`."""
    smallest = first.request.job.learners + 1
    wanted = smallest - 1 + (first.explorers or 1)
    fitting = max((world.size if world else resources.cores()) // wanted, 1)
    count = min(parallel or fitting, most)
    if world is None:
        with ExitStack() as cleanup:
            local = (_LocalGroup(_Share(count, place), display) for place in range(count))
            yield [cleanup.enter_context(closing(group)) for group in local]
        return
    if count == 1:
        yield [_LaunchedGroup(world, _Share(1, 0))]
        return
    if count * smallest > world.size:
        raise InputError(
            f"{world.channel.size} ranks are too few for {count} trainings at a time, which need "
            f"{smallest} each. Lower parallel, or start {count * smallest} ranks."
        )
    if idle := world.size % count:
        display.tell(
            Notice(f"{idle} of {world.size} ranks stay idle, so that {count} groups are equal.")
        )
    check = requests.checking_cluster()
    hosts = world.hosts(check.request.job, CallbackRunner(display, check))
    parts = groups.partition(hosts, count)
    homes = [hosts[ranks[0]] for ranks in parts]
    shares = [_Share(homes.count(home), homes[:i].count(home)) for i, home in enumerate(homes)]
    with groups.formed(world, parts, first.request.job.silence_limit) as each:
        yield [_LaunchedGroup(group, share) for group, share in zip(each, shares, strict=True)]
