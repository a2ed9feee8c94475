"""Checks the ranks, the hosts and the links between them, and says what to change."""

import itertools
import os
import shutil
import socket
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING

from paramserver.core import VERSION
from paramserver.core.comm import messages as m
from paramserver.core.comm import mpi
from paramserver.core.comm.client_protocol import Checked
from paramserver.core.comm.job_session import Role
from paramserver.core.system import extras, resources

if TYPE_CHECKING:
    from learner.ranks import RemoteRanks

_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
_TRIPS = 20
_LOAD_BYTES = 4 * 2**20
_SLOW_TRIP, _SLOW_BYTES_A_SECOND = 0.02, 20e6
BOUND = (
    "the launcher bound the learner to one core, which slows larger networks. Give it more: "
    "--bind-to none for mpiexec, or --cpus-per-task=N or --cpu-bind=none for srun."
)


def is_bound() -> bool:
    """Whether this rank may use only one of its host's cores, with any hyperthreads of it."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    lists = [Path(_SIBLINGS.format(cpu)) for cpu in allowed]
    cores = {path.read_text() if path.exists() else path for path in lists}
    return len(cores) == 1 and len(allowed) < (os.cpu_count() or 1)


class ProbeResponder(Role):
    def handle(self, message: object) -> None:
        if isinstance(message, m.Probe):
            self.session.send(m.Echo(resources.cores(), os.cpu_count() or 1, bytes(message.size)))


def _ask(ranks: "RemoteRanks", explorer: int, size: int) -> tuple[float, m.Echo]:
    began = time.monotonic()
    ranks.send(explorer, m.Probe(size))
    (echo,) = ranks.gather(m.Echo, [explorer])
    return time.monotonic() - began, echo


def report(ranks: "RemoteRanks", world_size: int) -> Checked:
    echoes = [_ask(ranks, explorer, 0)[1] for explorer in range(ranks.size)]
    from learner.kernels import library
    from learner.updates import devices

    device, here = devices.local("auto", 0), socket.gethostname()
    lines = [
        f"paramserver {VERSION} on {mpi.library()}",
        f"World:   {world_size} ranks on {len({here, *ranks.hosts.values()})} host(s)",
        f"Learner: rank 0 on {here}, {resources.cores()} core(s), "
        f"{resources.ram() / 2**30:.1f} GiB, device {device.platform} ({device.device_kind})",
        f"Updates: {library.choice()}",
    ]
    advice = [BOUND] if is_bound() else []
    if device.platform == "cpu" and shutil.which("nvidia-smi"):
        fix = extras.install_extra("cuda")
        advice.append(
            "this host has NVIDIA's driver, but JAX sees no GPU. The job needs one (--gpus=1 under "
            f"SLURM), and JAX its CUDA plugin. {fix}"
        )

    by_host = sorted(range(ranks.size), key=ranks.hosts.__getitem__)
    for host, group in itertools.groupby(by_host, ranks.hosts.__getitem__):
        first, *others = group
        trip = statistics.median(_ask(ranks, first, 0)[0] for _ in range(_TRIPS))
        rate = _LOAD_BYTES / min(_ask(ranks, first, _LOAD_BYTES)[0] for _ in range(3))
        cores = "/".join(map(str, sorted({echoes[e].cores for e in (first, *others)})))
        lines.append(
            f"Host {host}: {1 + len(others)} explorer(s) with {cores} core(s) each, round trip "
            f"{trip * 1e3:.2f} ms, {rate / 1e6:,.0f} MB/s to rank 0"
        )
        if len(others) >= echoes[first].host_cores:
            advice.append(f"{host} has more explorers than cores. That helps only if envs wait.")
        if trip > _SLOW_TRIP or rate < _SLOW_BYTES_A_SECOND:
            advice.append(f"the link to {host} is slow. The site's MPI may use a faster network.")
    lines += [f"Change:  {text}" for text in advice] or ["Nothing to change."]
    return Checked("\n".join(lines))
