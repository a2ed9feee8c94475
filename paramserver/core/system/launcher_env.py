"""What an MPI launcher tells a process through its environment, before MPI has started."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

# The variable of the rank, and one that must be set beside it, the most trustworthy first.
# SLURM_NTASKS is not among them, since a plain batch script has it too.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMI_ID", "PMI_PORT"),
    ("PALS_RANKID", "PALS_RANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMIX_RANK", "PMIX_RANK"),
    ("PMI_RANK", "PMI_RANK"),
)
# The other launchers state no size, so only MPI knows it.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_PREFIXES = (
    *("PMI_", "PMIX_", "PALS_", "HYDI_", "MPI_LOCAL", "SLURM_PMIX_", "SLURM_STEP_NUM_TASKS"),
    *("OMPI_COMM_", "OMPI_MCA_orte", "OMPI_MCA_ess", "OMPI_MCA_pmix", "OMPI_APP_", "PRTE_"),
    *("OMPI_UNIVERSE_", "OMPI_FIRST_", "OMPI_NUM_APP_"),
)
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
RIGHT_FORM = (
    "Call paramserver.train(...) on every rank, and not under `if rank == 0`. "
    "What follows the call then runs on rank 0 alone."
)


class Launch(NamedTuple):
    rank: int
    size: int | None
    variable: str


def launch() -> Launch | None:
    """This process's place among the launcher's ranks, or None if it was started alone."""
    for rank, size in _VARIABLES:
        if os.environ.get(rank, "").isdigit() and (text := os.environ.get(size)):
            count = int(text) if size in _SIZES and text.isdigit() else None
            found = Launch(int(os.environ[rank]), count, size)
            # One task of srun, or its interactive shell, is a place to start a local cluster in.
            # Jobs that are started from that shell inherit its variables, but not its terminal.
            shell = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
            alone = {"SLURM_PROCID": shell or found.size == 1, "PMI_RANK": shell}
            return None if alone.get(rank) else found
    return None


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child, which must not take itself for one of the launcher's ranks."""
    return {name: value for name, value in environment.items() if not name.startswith(_PREFIXES)}


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    """None stands for a variable that was removed."""
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


@contextmanager
def changed(variables: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    _apply(variables)
    try:
        yield
    finally:
        _apply(before)


def for_job(callers_changes: Mapping[str, str | None] | None) -> AbstractContextManager[None]:
    """The environment that envs see. An MPI program that one starts must not join our world."""
    wanted = {**os.environ, **(callers_changes or {})}
    kept = without_launcher({name: value for name, value in wanted.items() if value is not None})
    return changed(changes(os.environ, kept))


def _apply(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
