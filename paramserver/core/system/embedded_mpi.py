"""The MPICH of the `mpich` wheel: its files, and the network that it may use."""

import contextlib
import os
import socket
import sys
from importlib import metadata

LIBRARY = "libmpi.12.dylib" if sys.platform == "darwin" else "libmpi.so.12"
# Ranks on one host need no network port.
SHARED_MEMORY = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}
_LOOPBACK = "lo"


def find(name: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or []:
            if file.name == name:
                return str(file.locate())
    return None


def network() -> dict[str, str]:
    """The variables with which it starts under a launcher. The user's own come first."""
    environ, wanted = os.environ, {}
    if {"SLURM_STEP_ID", "PMI_JOBID"} <= environ.keys():
        # UCX sends uninitialised memory with its address, which then outgrows SLURM's buffer.
        wanted = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
        if environ.get("SLURM_STEP_NUM_NODES") == "1" and "SLURM_HET_SIZE" not in environ:
            wanted["FI_TCP_IFACE"] = _LOOPBACK
    elif _all_ranks_are_here():
        wanted = SHARED_MEMORY
    if "MPIR_CVAR_CH4_NETMOD" in environ or "MPIR_CVAR_NOLOCAL" in environ:
        return {}
    return {name: environ.get(name, value) for name, value in wanted.items()}


def unlink_shared_memory() -> None:
    """Call it once MPI has started. The ranks keep the memory, and a kill leaves no file behind.

    A local cluster's files are named after its launcher's process id. A later cluster that got the
    same id would take them for its own, and wait in vain for ranks that are gone.
    """
    import psutil

    for region in psutil.Process().memory_maps() if sys.platform == "linux" else ():
        if region.path.startswith("/dev/shm/mpich_"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(region.path)


def confine_launcher() -> None:
    """MPICH's mpiexec listens on every interface, and reads from whoever connects.

    Its ranks inherit that socket. If all are on this host, they tie it to the loopback interface.
    """
    if sys.platform != "linux" or not _all_ranks_are_here():
        return
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        here = psutil.Process()
        launchers = [one for one in here.parents() if one.name().startswith(("mpiexec", "mpirun"))]
        theirs = {one.laddr for parent in launchers for one in parent.net_connections("tcp")}
        for own in here.net_connections("tcp"):
            if own.status == psutil.CONN_LISTEN and own.laddr in theirs:
                with socket.socket(fileno=os.dup(own.fd)) as listener:
                    listener.setsockopt(
                        socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _LOOPBACK.encode()
                    )


def _all_ranks_are_here() -> bool:
    """As MPICH's mpiexec tells it."""
    return "PMI_SIZE" in os.environ and os.environ["PMI_SIZE"] == os.environ.get("MPI_LOCALNRANKS")
