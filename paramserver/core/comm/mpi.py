"""The one module that touches MPI. It uses only calls that return at once."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from paramserver.core.comm import messages
from paramserver.core.errors import InputError, RunError
from paramserver.core.system import embedded_mpi, launcher_env

_TAG = 20563
# MPI is started for one thread at a time.
_lock = threading.Lock()


def started() -> bool:
    """Whether this process has started MPI, through us or on its own, and not yet ended it."""
    module = sys.modules.get("mpi4py.MPI")
    return module is not None and module.Is_initialized() and not module.Is_finalized()


def _load() -> Any:
    """The library, not yet started."""
    needs_open_mpi = {"OMPI_COMM_WORLD_SIZE", "SLURM_PMIX_MAPPING_SERV"} & os.environ.keys()
    # mpi4py would ignore the user's library once the ABI is set.
    if needs_open_mpi and not os.environ.get("MPI4PY_LIBMPI"):
        # The mpich wheel would win over the library that belongs to this launcher.
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"cannot load the MPI library ({error}). Load your site's MPI module, or start the "
            "embedded MPICH with its own mpiexec or with srun --mpi=pmi2."
        ) from None
    return MPI


def library() -> str:
    name, version = _load().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def srun_plugin() -> str:
    """What `srun --mpi=` must be: the user's choice, or that of the selected library."""
    if chosen := os.environ.get("SLURM_MPI_TYPE"):
        return chosen
    if "CRAY" in _load().Get_library_version().upper():
        return "cray_shasta"
    return "pmix" if library().startswith("Open MPI") else "pmi2"


def _is_embedded(MPI: Any) -> bool:
    """Whether the library that mpi4py has loaded is that of the mpich wheel."""
    if (path := embedded_mpi.find(embedded_mpi.LIBRARY)) is None:
        return False
    try:
        ours = ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Init_thread
    except OSError:
        return False
    used = ctypes.CDLL(MPI.__file__).MPI_Init_thread
    return ctypes.cast(ours, ctypes.c_void_p).value == ctypes.cast(used, ctypes.c_void_p).value


def _start() -> Any:
    MPI = _load()
    if not MPI.Is_initialized():
        # Start-up waits for every rank. Unlike mpi4py, ctypes lets go of the GIL meanwhile, so a
        # timer can say why when some rank never comes.
        provided = ctypes.c_int()
        start = ctypes.CDLL(MPI.__file__).MPI_Init_thread
        # A site's own library is left as the site has set it up.
        with launcher_env.changed(embedded_mpi.network() if _is_embedded(MPI) else {}):
            start(None, None, MPI.THREAD_SERIALIZED, ctypes.byref(provided))
        embedded_mpi.confine_launcher()
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise InputError(
            "MPI was started without support for threads, which heartbeats need. Leave "
            "mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults."
        )
    return MPI


class MpiLink:
    def __init__(self, ranks: Sequence[int] | None = None, number: int = 0) -> None:
        """It joins the world's `ranks`, numbered from 0. Links of another `number` stay apart."""
        with _lock:
            self._mpi = _start()
            self._rank = self._mpi.COMM_WORLD
            self._members = list(range(self._rank.Get_size()) if ranks is None else ranks)
            self.rank, self.size = self._members.index(self._rank.Get_rank()), len(self._members)
        self._status, self._tag = self._mpi.Status(), _TAG + number
        self._places = {rank: place for place, rank in enumerate(self._members)}
        # MPI does not copy, so each buffer is kept until its request completes.
        self._sends: list[tuple[Any, bytes]] = []
        self._receives: list[tuple[Any, int, bytearray]] = []

    @property
    def busy(self) -> bool:
        return bool(self._sends or self._receives)

    def send(self, rank: int, data: bytes) -> None:
        with _lock:
            self._sends.append((self._rank.Isend(data, self._members[rank], self._tag), data))

    def receive(self) -> list[tuple[int, bytes | bytearray]]:
        with _lock:
            return self._receive()

    def _receive(self) -> list[tuple[int, bytes | bytearray]]:
        self._sends = [send for send in self._sends if not send[0].Test()]
        # A probe may only move a message to where the next one finds it.
        while (found := self._probe() or self._probe()) is not None:
            rank, size = self._places[self._status.Get_source()], self._status.Get_count()
            if size > messages.MAX_BYTES:
                raise RunError(f"rank {rank} sent {size:,} bytes, over the limit for a message.")
            buffer = bytearray(size)
            self._receives.append((found.Irecv(buffer), rank, buffer))

        arrived: list[tuple[int, bytes | bytearray]] = []
        waiting, stalled = [], set()
        for request, rank, buffer in self._receives:
            if rank not in stalled and request.Test():
                arrived.append((rank, buffer))
            else:
                stalled.add(rank)
                waiting.append((request, rank, buffer))
        self._receives = waiting
        return arrived

    def _probe(self) -> Any:
        return self._rank.Improbe(self._mpi.ANY_SOURCE, self._tag, self._status)

    def flush(self) -> None:
        """Gives the transfers that are under way a moment to end."""
        deadline = time.monotonic() + 2
        while self.busy and time.monotonic() < deadline:
            self.receive()
            time.sleep(1e-3)

    def close(self) -> None:
        self.flush()
        self._mpi.Finalize()

    def abort(self, status: int) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # The launcher drops what it has not yet forwarded.
        self._rank.Abort(status)
        os._exit(status)
