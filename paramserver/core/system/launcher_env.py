"""What an MPI launcher tells a process through its environment, before MPI has started."""

import os
from collections.abc import Mapping
from typing import NamedTuple

# The variables of rank and size, the most trustworthy first. SLURM_NTASKS is not among them,
# since a plain batch script has it too.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_", "OMPI_MCA_orte", "OMPI_MCA_ess", "SLURM_PMIX_")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
RIGHT_FORM = (
    "Call paramserver.train(...) on every rank, and not under `if rank == 0`. "
    "What follows the call then runs on rank 0 alone."
)


class Launch(NamedTuple):
    rank: int
    size: int
    variable: str


def launch() -> Launch | None:
    """This process's place among the launcher's ranks, or None if it was started alone."""
    for rank, size in _VARIABLES:
        if os.environ.get(rank, "").isdigit() and os.environ.get(size, "").isdigit():
            found = Launch(int(os.environ[rank]), int(os.environ[size]), size)
            # One task of srun, or its interactive shell, is a place to start a local cluster in.
            # Jobs that are started from that shell inherit its variables, but not its terminal.
            shell = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
            alone = {"SLURM_PROCID": shell or found.size == 1, "PMI_RANK": shell}
            return None if alone.get(rank) else found
    return None


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child, which must not take itself for one of the launcher's ranks."""
    prefixes = *_PREFIXES, "SLURM_STEP_NUM_TASKS"
    return {name: value for name, value in environment.items() if not name.startswith(prefixes)}
