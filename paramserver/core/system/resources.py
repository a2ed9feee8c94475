"""The cores and the memory that this job may use, which can be far less than the machine has."""

import functools
import math
import os
import resource
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PROCESSOR = Path("/proc/cpuinfo")
_trainings = 1


def share_among(trainings: int) -> None:
    """From now on, this process counts only its own training's share of the host."""
    global _trainings
    _trainings = trainings


def cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits.append(_variable("SLURM_CPUS_ON_NODE"))
    for words in _cgroup("cpu.max") + _cgroup("cpu.cfs_quota_us", "cpu.cfs_period_us"):
        if words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(min((limit for limit in limits if limit), default=1) // _trainings, 1)


def ram() -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    limits.append(_variable("SLURM_MEM_PER_NODE") << 20)
    limits.append(_variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE") << 20)
    groups = _cgroup("memory.max") + _cgroup("memory.limit_in_bytes")
    limits += [int(words[0]) for words in groups if words[0].isdigit()]
    return min(limit for limit in limits if limit > 0) // _trainings


def address_space_left() -> float:
    """Under `ulimit -v`, in bytes. Libraries and threads reserve far more of it than they use."""
    import psutil

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return limit - psutil.Process().memory_info().vms if limit > 0 else math.inf


@functools.cache
def processor_flags() -> frozenset[str]:
    """The words of Linux's description of the processor, such as avx2 and AuthenticAMD."""
    described = _PROCESSOR.read_text() if _PROCESSOR.exists() else ""
    return frozenset(described.partition("\n\n")[0].split())


def quick_bfloat16() -> bool:
    """Whether bfloat16 products beat float32 ones. On Intel's processors they were no quicker."""
    return processor_flags() >= {"avx512_bf16", "AuthenticAMD"}


def _variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0


def _cgroup(*names: str) -> list[list[str]]:
    """The words of the files `names`, for each control group that holds this process."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            paths = [_CGROUPS / controllers / level.relative_to("/") / name for name in names]
            if all(os.access(path, os.R_OK) for path in paths):
                found.append([word for path in paths for word in path.read_text().split()])
    return found
