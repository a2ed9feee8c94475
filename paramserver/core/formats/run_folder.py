"""The run folder. One job owns it at a time, and only that job's rank 0 writes to it."""

import errno
import itertools
import json
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import SoftFileLease, Timeout

from paramserver.core.errors import DiskError, Error, FolderError, RunError, is_disk_error
from paramserver.core.formats import files, migrations
from paramserver.core.formats.files import CHECKPOINTS, CONFIG, METRICS, POLICIES, SUMMARY

# The content of each file, or None for one that must not exist.
Contents = dict[str, bytes | None]

# A run writes these only after its first checkpoint.
_RUN_FILES = (CONFIG, METRICS, SUMMARY, *POLICIES, "policies")
_OWNER = ".owner"
_LEFTOVER = re.compile(r"\.([\w-]+\.msgpack|config[.\w]*\.toml|\w+\.json|best\.toml)\.\d+\.tmp")
# Every release must agree on this number.
LEASE_SECONDS = 30.0
# A killed owner on this host can take a moment to disappear.
_DYING_SECONDS = 2.0
# A network file system may fail to read the lock for a moment. These are the waits before retries.
_RETRY_SECONDS = (0.01, 0.1, 0.5, 1, 2, 5)


def new_name(env: str, algo: str) -> str:
    """Makes a folder under runs/ that no other run has."""
    stem = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', env)[:100]}-{algo}"
    for number in itertools.count(1):
        path = Path("runs", f"{stem}-{number}")
        try:
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
        except OSError as error:
            raise _unwritable(path, error) from None
    return str(path)


def _unwritable(path: object, error: OSError) -> Error:
    if is_disk_error(error) and error.errno != errno.EROFS:
        return DiskError(f"cannot write to {path}: {error.strerror}. Make room, and run it again.")
    return FolderError(f"cannot write to {path}: {error.strerror}. Choose another --out.")


class RunFolder:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).absolute()
        self._lease = SoftFileLease(
            self.path / _OWNER,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=5,
            thread_local=False,
        )

    def require_no_run(self) -> None:
        for name in (*_RUN_FILES, CHECKPOINTS):
            if (self.path / name).exists():
                raise FolderError(
                    f"{self.name} already holds a run (it has {name}). Choose another --out, or "
                    "continue that run with --resume."
                )

    def require_no_files(self) -> None:
        """Without a checkpoint, nothing shows that files of these names are ours to replace."""
        if found := [name for name in _RUN_FILES if os.path.lexists(self.path / name)]:
            repeat = f", with --config {self.name}/{CONFIG}" if CONFIG in found else ""
            raise FolderError(
                f"{self.name} has {', '.join(found)} but no checkpoint, so there is no run to "
                f"continue, and a new one would replace that. Start it in another --out{repeat}."
            )

    def claim(self, say: Callable[[str], None], check_signals: Callable[[], object]) -> None:
        """A dead owner on this host is replaced at once, one elsewhere when its lease runs out."""
        for waited in itertools.count():
            if self._lease.is_locked:
                return
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lease.acquire(timeout=1)
            except Timeout:
                self._wait_for_owner(waited + 1, say)
                check_signals()
            except OSError as error:
                raise _unwritable(self.name, error) from None

    def _wait_for_owner(self, waited: int, say: Callable[[str], None]) -> None:
        owner = self._lease.owner
        with suppress(OSError):  # A crash can leave the file empty. Its owner would renew it.
            if owner is None and time.time() > (self.path / _OWNER).stat().st_mtime + LEASE_SECONDS:
                (self.path / _OWNER).unlink()
                return
        who = "another job" if owner is None else f"process {owner.pid} on {owner.hostname}"
        here = owner is not None and owner.hostname == socket.gethostname()
        if waited >= (_DYING_SECONDS if here else LEASE_SECONDS + 3):
            raise FolderError(f"{self.name} is in use by {who}. Stop it, or choose another --out.")
        if waited == 1 and not here:
            say(f"{self.name} was last held by {who}. Waiting {LEASE_SECONDS:g} s for its lease.")

    def require_ownership(self) -> None:
        # The lease's own reader names no owner for a file that has a hard link, or after any error.
        token = self._lease.token
        if token is None or token.encode() not in self._read_lock():
            raise RunError(
                f"{self.name} was moved, or another job has taken it over. This job writes no more."
            )

    def _read_lock(self) -> bytes:
        waits = iter(_RETRY_SECONDS)
        while True:
            try:
                return (self.path / _OWNER).read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return b""
            except OSError:
                if (seconds := next(waits, None)) is None:
                    raise
                time.sleep(seconds)

    def write_all(self, contents: Contents) -> None:
        for name, data in contents.items():
            if data is None:
                (self.path / name).unlink(missing_ok=True)
            else:
                self.write(name, data)

    def write(self, name: str, data: bytes) -> None:
        self.require_ownership()
        (self.path / name).parent.mkdir(exist_ok=True)
        files.replace(self.path / name, data, self.require_ownership)

    def summary(self) -> dict[str, Any] | None:
        """None if the run has no summary that can be read."""
        path = self.path / SUMMARY
        try:
            summary = json.loads(path.read_bytes())
            version = summary["format_version"]
        except (OSError, ValueError, TypeError, KeyError):
            return None
        migrations.check_version("summary", version, path)
        return dict(migrations.migrate("summary", version, summary))

    def reopen(self) -> None:
        """Removes what would be stale in a run that goes on."""
        (self.path / SUMMARY).unlink(missing_ok=True)
        self.remove_leftovers()

    def remove_leftovers(self) -> None:
        """What a kill left half written."""
        for folder in (self.path, self.path / CHECKPOINTS, self.path / "policies"):
            for leftover in folder.glob(f".*{files.TEMPORARY}"):
                if _LEFTOVER.fullmatch(leftover.name):
                    leftover.unlink()

    def release(self) -> None:
        self._lease.release()
