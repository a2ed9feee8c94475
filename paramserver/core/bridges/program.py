"""One copy of a user's program: its folder, its log, its processes and its two pipes."""

import contextlib
import json
import math
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paramserver.core.bridges import keeper
from paramserver.core.errors import SimulatorError
from paramserver.core.formats import files
from paramserver.core.system import launcher_env

OBSERVATIONS, ACTIONS = "PARAMSERVER_OBSERVATIONS", "PARAMSERVER_ACTIONS"
_SHARED_MEMORY = Path("/dev/shm")
SEVERAL_WRITERS = (
    "Let one rank alone open the pipes, and write one line for each action. If each rank takes "
    "itself for rank 0, the command needs the path of the mpiexec of the program's own MPI"
)
# After each of a copy's first lines, it is checked who has the pipe open.
_CHECKED_LINES = 3
_LOG_BYTES, _LOG_LINES = 4000, 20
_LONGEST_LINE = 64 * 2**20
# A launcher leaves its ranks on the cores that it was given, which they may share.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "I_MPI_PIN": "0",
}


def environment() -> dict[str, str]:
    """A launcher that saw SLURM's variables would spread its ranks over the whole allocation."""
    inherited = launcher_env.without_launcher(os.environ).items()
    return _UNBOUND | {name: value for name, value in inherited if not name.startswith("SLURM")}


def copy_folder(source: Path, target: Path) -> None:
    """Links stay links, so a large mesh need not be copied."""

    def is_own(folder: str, names: list[str]) -> list[str]:
        """This copy, runs and virtual environments."""
        paths = (Path(folder, name) for name in names)
        return [
            path.name
            for path in paths
            if path == target.parent or (path / "pyvenv.cfg").exists() or files.manifests(path)
        ]

    shutil.copytree(source, target, symlinks=True, ignore=is_own)
    for link in [path for path in target.rglob("*") if path.is_symlink()]:
        pointed = (source / link.relative_to(target)).resolve()
        link.unlink()
        is_inside = pointed.is_relative_to(source)
        link.symlink_to(target / pointed.relative_to(source) if is_inside else pointed)


class Program:
    """It can be started again and again. Any thread may `close` it."""

    def __init__(self, command: list[str], source: Path | None, timeout: float | None) -> None:
        self._command, self._source, self._timeout = command, source, timeout or math.inf
        self._home = Path(tempfile.mkdtemp(prefix="paramserver-program-")).resolve()
        self.folder, self._log = self._home / "work", self._home / "log"
        # An MPI job that is cut off leaves its files behind, so it gets folders of its own.
        self._scratch = {"TMPDIR": str(self._home / "tmp")}
        if os.access(_SHARED_MEMORY, os.W_OK):
            names = (f"OMPI_MCA_btl_{part}_backing_directory" for part in ("vader", "sm"))
            self._scratch |= dict.fromkeys(names, str(_SHARED_MEMORY / self._home.name))
        self._unchecked = _CHECKED_LINES
        self._keeper = subprocess.Popen(
            [sys.executable, "-IS", keeper.__file__, self._home, *set(self._scratch.values())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._keeper.stdin and self._keeper.stdout
        self._orders, self._exits = self._keeper.stdin, self._keeper.stdout
        self.is_running = False

    def start(self, seed: int) -> None:
        if not self.folder.exists():
            copy_folder(self._source, self.folder) if self._source else self.folder.mkdir()
        self._paths = {OBSERVATIONS: self._home / "observations", ACTIONS: self._home / "actions"}
        with contextlib.ExitStack() as stack:
            # Opened both ways, a pipe waits for nobody. So the program may open them in any order.
            for path in self._paths.values():
                path.unlink(missing_ok=True)
                os.mkfifo(path)
            self._reader, self._writer = (
                stack.enter_context(open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", 0))
                for path in self._paths.values()
            )
            self._pipes = stack.pop_all()
        self._readable, self._writable = select.poll(), select.poll()
        for poll, pipe, event in (
            (self._readable, self._reader, select.POLLIN),
            (self._writable, self._writer, select.POLLOUT),
        ):
            poll.register(pipe, event)
            poll.register(self._exits, select.POLLIN)
        variables = {name: str(path) for name, path in self._paths.items()}
        variables |= {"PARAMSERVER_SEED": str(seed), "PWD": str(self.folder)}
        where = {"cwd": str(self.folder), "log": str(self._log)}
        self._order(
            {"args": self._command, "env": environment() | self._scratch | variables, **where}
        )
        self._pending, self._has_written, self.is_running = bytearray(), False, True
        self._awaits_episode = False

    def _order(self, order: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # The keeper was killed, which `_ended` tells.
            self._orders.write(json.dumps(order).encode() + b"\n")

    def write(self, line: str, is_seed: bool = False) -> None:
        self._awaits_episode = is_seed and self._has_written
        if (self._reader.read(2**16) or b"").strip():
            raise self.failure(f"wrote a line out of turn. {SEVERAL_WRITERS}.")
        data, deadline = f"{line}\n".encode(), time.monotonic() + self._timeout
        while data := data[self._writer.write(data) or 0 :]:
            if not self._wait(self._writable, deadline):
                raise self.failure(f"did not read its action {self._in_time}.")

    def read(self) -> bytes:
        """Its next line that is not empty."""
        deadline = time.monotonic() + self._timeout
        while not (self._pending.endswith(b"\n") and self._pending.strip()):
            if not self._wait(self._readable, deadline):
                raise self.failure(self._silence())
            self._pending += self._reader.read(2**16) or b""
            if len(self._pending) > _LONGEST_LINE:
                raise self.failure(f"wrote over {_LONGEST_LINE >> 20} MiB without ending its line.")
        line, self._pending, self._has_written = bytes(self._pending.strip()), bytearray(), True
        if self._unchecked:
            self._unchecked -= 1
            if (writers := self._writers()) > 1:
                raise self.failure(f"has {writers} processes on its pipe. {SEVERAL_WRITERS}.")
        return line

    def _writers(self) -> int:
        """A process that has only inherited the pipe does not count."""
        holders, count = set(), 0
        for pid, parent in keeper.descendants(self._keeper.pid):
            with contextlib.suppress(OSError):
                if self._paths[OBSERVATIONS] in map(
                    Path.readlink, Path(f"/proc/{pid}/fd").iterdir()
                ):
                    count += parent not in holders
                    holders.add(pid)
        return count

    def _wait(self, poll: "select.poll", deadline: float) -> bool:
        """Whether the pipe is ready in time. What an ended program has written is still read."""
        left = deadline - time.monotonic()
        ready = poll.poll(None if left == math.inf else max(1000 * left, 0))
        if [number for number, _ in ready] == [self._exits.fileno()]:
            raise self.failure(self._early_exit(self._ended()))
        return bool(ready)

    @property
    def _in_time(self) -> str:
        return f"within env_timeout ({self._timeout:g} s)"

    def _silence(self) -> str:
        if not self._paths[OBSERVATIONS].is_fifo():
            return f"has replaced the pipe ${OBSERVATIONS} by a file. Open it as it is."
        if self._pending.strip():
            return f"did not end its line {self._in_time}. End it with a newline, and flush."
        if not self._has_written:
            return (
                f"never connected {self._in_time}. Let it write its first line to the path in "
                f"${OBSERVATIONS}, and flush, or raise env_timeout."
            )
        return f"wrote no next line {self._in_time}. Flush each line, or raise env_timeout."

    def _early_exit(self, status: int | str) -> str:
        if isinstance(status, str):
            return f"could not be started: {status}. Check the command, which no shell reads."
        how = f"died of {signal.strsignal(-status)}" if status < 0 else f"exited with {status}"
        if not self._has_written:
            return f"{how} before it wrote a line to ${OBSERVATIONS}."
        if self._awaits_episode:
            return f"{how} after an episode. Let it read the next seed, or turn persistent off."
        return f"{how} before it ended its episode with a status of 1 or 2."

    def _ended(self) -> int | str:
        self.is_running = False
        self._pipes.close()
        status: int | str = json.loads(self._exits.readline() or "-9")
        return status

    def stop(self, patience: float = 0.0) -> None:
        """It first gets `patience` seconds to exit by itself, once its pipes are closed."""
        if self.is_running:
            self._pipes.close()
            poll = select.poll()
            poll.register(self._exits, select.POLLIN)
            if not poll.poll(1000 * patience):
                self._order("stop")
            self._ended()

    def failure(self, what: str) -> SimulatorError:
        """Stops the program. Its folder is kept, so that the user can look inside."""
        if not self._orders.closed:
            self.stop()
            self._order("keep")
        end = ""
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            lines = log.read().decode(errors="replace").rstrip().splitlines()[-_LOG_LINES:]
            end = "".join(f"\n  {line}" for line in lines)
        return SimulatorError(
            f"the program {shlex.join(self._command)} {what}\nIt ran in {self.folder}. Its log "
            f"{self._log} " + (f"ends with:{end}" if end else "is empty.")
        )

    def close(self) -> None:
        self._orders.close()
        self._keeper.wait()
